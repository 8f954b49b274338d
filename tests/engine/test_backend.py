import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

pytest.importorskip("triton")

from rlvr.config.training import RolloutConfig
from rlvr.engine import backend
from rlvr.engine.backend import Backend, Kernels, triton_kernels
from rlvr.engine.cache import Capacity
from rlvr.engine.sampling import Sampling
from rlvr.kernels.cpu import decoding as cpu_decoding
from rlvr.kernels.reference.decoding import REFERENCE_DECODING
from rlvr.kernels.reference.layer import REFERENCE_LAYER
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.triton import attention, decoding
from rlvr.kernels.triton.decoding import TRITON_DECODING
from rlvr.kernels.triton.layer import TRITON_LAYER
from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS
from tests.kernels.triton.fixtures import kernels_run  # noqa: F401
from tests.kernels.triton.interpreter import DEVICE

CONFIG = RolloutConfig()
SAMPLER = Sampling(0.8, 0.9, 0.8, (), 4), Capacity(2, 7, 2)
QUICK = replace(TRITON_DECODING, prefill_width=2)
PAGING = {"block_size": 16, "speculate": "auto"}


def backend_of(model, config):
    return Backend(model.spec, model.device, model.dtype, config)


@pytest.fixture
def check(model, monkeypatch):
    monkeypatch.setattr(attention, "PROGRAMS", 8)  # fewer rows then reach the unsplit kernel
    monkeypatch.setattr("rlvr.engine.parity._LENGTHS", [(5, 2, 3)])
    monkeypatch.setattr("rlvr.engine.parity._SPAN", 40)
    monkeypatch.setattr("rlvr.engine.parity._ROWS", 3)
    monkeypatch.setattr(decoding, "TRITON_DECODING", QUICK)
    return lambda: triton_kernels(model.spec, DEVICE, model.dtype)


@pytest.fixture
def pretend_gpu(model, monkeypatch):
    """A model that says it is on a GPU. Streams are distinct objects, and an engine is just its arguments."""
    monkeypatch.setattr(torch, "cuda", MagicMock(Stream=object))
    monkeypatch.setattr(backend, "CudaCapture", lambda stream: stream)
    monkeypatch.setattr(backend, "Engine", lambda *arguments: arguments[-2:])
    monkeypatch.setattr(
        backend,
        "triton_kernels",
        lambda *_: Kernels("triton", TRITON_DECODING, TRITON_LOGPROBS, TRITON_LAYER),
    )
    return SimpleNamespace(spec=model.spec, device=torch.device("cuda"), dtype=model.dtype)


def test_kernels_that_agree_are_used_in_silence_and_no_seed_is_disturbed(check, capsys):
    seed = torch.get_rng_state()
    assert check() == Kernels("triton", QUICK, TRITON_LOGPROBS, TRITON_LAYER)
    assert capsys.readouterr().err == ""
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize(
    ("name", "fault", "named"),
    [
        ("attend", lambda mixed: mixed * 1.01, "keys and values"),
        ("draw", lambda drawn: drawn._replace(tokens=drawn.tokens // 2), "top-p tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_kernel_that_disagrees_is_replaced_by_the_references_with_a_warning(
    check, monkeypatch, capsys, name, fault, named
):
    faulty = {name: lambda *arguments: fault(getattr(TRITON_DECODING, name)(*arguments))}
    monkeypatch.setattr(decoding, "TRITON_DECODING", replace(QUICK, **faulty))
    kernels = check()
    assert replace(kernels, fallback=None) == Kernels("torch", REFERENCE_DECODING, LogprobKernels())
    assert named in kernels.fallback
    assert f"NOT USED: {kernels.fallback}" in capsys.readouterr().err


def with_wrong_gradient(x):
    return x + 0.01 * (x - x.detach())


def wrong_attention(*given):
    return lambda *heads: with_wrong_gradient(TRITON_LAYER.attention(*given)(*heads))


@pytest.mark.parametrize(
    ("target", "faulty", "named"),
    [
        ("layer.TRITON_LAYER", replace(TRITON_LAYER, attention=wrong_attention), "attention"),
        ("logprobs.TRITON_LOGPROBS", replace(TRITON_LOGPROBS, add_product=lambda *_: None), "matmul"),
    ],
)
def test_a_fault_in_the_updates_attention_or_matmul_is_found_at_start_up(
    check, monkeypatch, capsys, target, faulty, named
):
    monkeypatch.setattr(f"rlvr.kernels.triton.{target}", faulty)
    assert check().layer == REFERENCE_LAYER
    assert f"the update's {named} differ" in capsys.readouterr().err


def test_a_kernel_that_cannot_be_built_is_replaced_and_the_root_cause_is_named(check, monkeypatch):
    def fail(*_):
        raise ValueError("at 12:4:") from RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(attention, "rotate_and_cache", fail)
    assert check() == Kernels(fallback="they cannot be built (RuntimeError: Failed to find C compiler)")


def test_a_missing_triton_is_a_fallback_too(check, monkeypatch):
    for name in [each for each in sys.modules if each.startswith("rlvr.kernels.triton.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "ModuleNotFoundError" in check().fallback


def test_the_cpu_uses_the_c_kernels_for_float32_unless_they_are_switched_off(model):
    assert backend_of(model, CONFIG).record == {
        "kernels": "c",
        "kernels_fallback": None,
        "cuda_graphs": False,
        **PAGING,
    }
    references = {"kernels": "torch", "kernels_fallback": None, "cuda_graphs": False, **PAGING}
    assert backend_of(model, replace(CONFIG, kernels="torch")).record == references
    assert backend_of(model.bfloat16(), CONFIG).record == references


@pytest.mark.parametrize(("compiler", "named"), [("no-such-cc", "no-such-cc"), ("cc --no-such-flag", "--no-such-flag")])
def test_without_a_working_compiler_the_cpu_uses_the_references_with_a_warning(
    model, monkeypatch, capsys, compiler, named
):
    monkeypatch.setattr(cpu_decoding, "build", cpu_decoding.build.__wrapped__)
    monkeypatch.setenv("CC", compiler)
    record = backend_of(model, CONFIG).record
    assert record["kernels"] == "torch"
    assert named in record["kernels_fallback"]
    assert "THE C KERNELS ARE NOT USED" in capsys.readouterr().err


def test_a_c_kernel_that_disagrees_is_replaced_by_the_references(model, monkeypatch):
    sound = cpu_decoding._Operations.attend
    monkeypatch.setattr(cpu_decoding._Operations, "attend", lambda *arguments: sound(*arguments) * 1.01)
    assert "differ from torch's" in backend_of(model, CONFIG).record["kernels_fallback"]


def test_kernels_and_graphs_are_switched_off_separately(pretend_gpu):
    references, eager = (
        backend_of(pretend_gpu, replace(CONFIG, **each)) for each in ({"kernels": "torch"}, {"cuda_graphs": False})
    )
    assert references.record == {"kernels": "torch", "kernels_fallback": None, "cuda_graphs": True, **PAGING}
    assert (references.engine(MagicMock(), *SAMPLER)[0], references.logprob_kernels) == (
        REFERENCE_DECODING,
        LogprobKernels(),
    )
    assert eager.record == {"kernels": "triton", "kernels_fallback": None, "cuda_graphs": False, **PAGING}
    assert eager.engine(MagicMock(), *SAMPLER) == (TRITON_DECODING, None)
    assert (eager.logprob_kernels, eager.layer_kernels) == (TRITON_LOGPROBS, TRITON_LAYER)
    assert references.layer_kernels == REFERENCE_LAYER
