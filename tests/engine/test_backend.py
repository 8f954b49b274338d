import sys
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

pytest.importorskip("triton")

from rlvr.config.training import RolloutConfig
from rlvr.engine import backend, c_runner, triton_runner
from rlvr.engine.backend import Backend, Kernels, triton_kernels
from rlvr.engine.cache import CacheShape
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.kernels.cpu.library import Library
from rlvr.kernels.reference.layer import REFERENCE_LAYER
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.triton import attention, layer
from rlvr.kernels.triton.layer import TRITON_LAYER
from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS
from tests.kernels.triton.fixtures import kernels_run  # noqa: F401
from tests.kernels.triton.interpreter import DEVICE

CONFIG = RolloutConfig(8, 0.8, 0.9, 16, None, cuda_graphs=True, kernels="auto")
SAMPLER = Sampling(0.8, 0.9, 0.8, ()), 2, CacheShape(2, 1, 3, 4)


def backend_of(model, config):
    return Backend(model.spec, model.device, model.dtype, config)


@pytest.fixture
def check(model, monkeypatch):
    monkeypatch.setattr(attention, "PROGRAMS", 8)  # fewer rows then reach the unsplit kernel
    monkeypatch.setattr("rlvr.engine.update_parity._LENGTHS", [(5, 2, 3)])
    return lambda: triton_kernels(model.spec, DEVICE, model.dtype)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A model that says it is on a GPU. Streams are distinct objects, and an engine is just its arguments."""
    monkeypatch.setattr(torch, "cuda", MagicMock(Stream=object))
    monkeypatch.setattr(backend, "CudaCapture", lambda stream: stream)
    monkeypatch.setattr(backend, "Engine", lambda *arguments: arguments[-2:])
    monkeypatch.setattr(
        backend,
        "triton_kernels",
        lambda *_: Kernels("triton", triton_runner.TritonRunner, TRITON_LOGPROBS, TRITON_LAYER),
    )
    return MagicMock(device=torch.device("cuda"))


def test_kernels_that_agree_are_used_in_silence_and_no_seed_is_disturbed(check, capsys):
    seed = torch.get_rng_state()
    assert check() == Kernels("triton", triton_runner.TritonRunner, TRITON_LOGPROBS, TRITON_LAYER)
    assert capsys.readouterr().err == ""
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize(
    ("name", "fault", "named"),
    [
        ("attend", lambda mixed: mixed * 1.01, "keys and values"),
        ("swiglu", lambda product: product * torch.nan, "keys and values"),
        ("draw_top_p", lambda drawn: (drawn[0] // 2, drawn[1]), "top-p tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_kernel_that_disagrees_is_replaced_by_the_references_with_a_warning(
    check, monkeypatch, capsys, name, fault, named
):
    sound = getattr(triton_runner, name)
    monkeypatch.setattr(triton_runner, name, lambda *arguments: fault(sound(*arguments)))
    kernels = check()
    assert replace(kernels, fallback=None) == Kernels("torch", ModelRunner, LogprobKernels())
    assert named in kernels.fallback
    assert f"NOT USED: {kernels.fallback}" in capsys.readouterr().err


def with_wrong_gradient(x):
    return x + 0.01 * (x - x.detach())


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (
            {"attention": lambda *given: lambda *heads: with_wrong_gradient(TRITON_LAYER.attention(*given)(*heads))},
            "attention",
        ),
        ({"add_product": lambda total, left, right: total.copy_(left @ right)}, "matmul"),
    ],
)
def test_a_fault_in_the_updates_attention_or_matmul_is_found_at_start_up(check, monkeypatch, capsys, fault, named):
    monkeypatch.setattr(layer, "TRITON_LAYER", replace(TRITON_LAYER, **fault))
    assert check().layer == REFERENCE_LAYER
    assert f"the update's {named} differ" in capsys.readouterr().err


def test_a_kernel_that_cannot_be_built_is_replaced_and_the_root_cause_is_named(check, monkeypatch):
    def fail(*_):
        raise ValueError("at 12:4:") from RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton_runner, "add_norm", fail)
    assert check() == Kernels(fallback="they cannot be built (RuntimeError: Failed to find C compiler)")


def test_a_missing_triton_is_a_fallback_too(check, monkeypatch):
    for name in [
        each for each in sys.modules if each.startswith(("rlvr.kernels.triton.", "rlvr.engine.triton_runner"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "ModuleNotFoundError" in check().fallback


def test_the_cpu_uses_the_c_kernels_for_float32_unless_they_are_switched_off(model):
    assert backend_of(model, CONFIG).record == {"kernels": "c", "kernels_fallback": None, "cuda_graphs": False}
    references = {"kernels": "torch", "kernels_fallback": None, "cuda_graphs": False}
    assert backend_of(model, replace(CONFIG, kernels="torch")).record == references
    assert backend_of(model.bfloat16(), CONFIG).record == references


@pytest.mark.parametrize(("compiler", "named"), [("no-such-cc", "no-such-cc"), ("cc --no-such-flag", "--no-such-flag")])
def test_without_a_working_compiler_the_cpu_uses_the_references_with_a_warning(
    model, monkeypatch, capsys, compiler, named
):
    monkeypatch.setattr(c_runner, "build", c_runner.build.__wrapped__)
    monkeypatch.setenv("CC", compiler)
    record = backend_of(model, CONFIG).record
    assert record["kernels"] == "torch"
    assert named in record["kernels_fallback"]
    assert "THE C KERNELS ARE NOT USED" in capsys.readouterr().err


def test_a_c_kernel_that_disagrees_is_replaced_by_the_references(model, monkeypatch):
    sound = Library.swiglu
    monkeypatch.setattr(Library, "swiglu", lambda *arguments: sound(*arguments) * 1.01)
    assert "differ from torch's" in backend_of(model, CONFIG).record["kernels_fallback"]


def test_kernels_and_graphs_are_switched_off_separately(pretend_gpu):
    references, eager = (
        backend_of(pretend_gpu, replace(CONFIG, **each)) for each in ({"kernels": "torch"}, {"cuda_graphs": False})
    )
    assert references.record == {"kernels": "torch", "kernels_fallback": None, "cuda_graphs": True}
    assert (references.engine("train", MagicMock(), *SAMPLER)[1], references.logprob_kernels) == (
        ModelRunner,
        LogprobKernels(),
    )
    assert eager.record == {"kernels": "triton", "kernels_fallback": None, "cuda_graphs": False}
    assert eager.engine("train", MagicMock(), *SAMPLER) == (None, triton_runner.TritonRunner)
    assert (eager.logprob_kernels, eager.layer_kernels) == (TRITON_LOGPROBS, TRITON_LAYER)
    assert references.layer_kernels == REFERENCE_LAYER


def test_evaluations_share_one_stream_that_is_not_trainings(pretend_gpu):
    gpu = backend_of(pretend_gpu, CONFIG)
    train, first, second = (gpu.engine(purpose, MagicMock(), *SAMPLER)[0] for purpose in ("train", "eval", "eval"))
    assert first is second is not train
