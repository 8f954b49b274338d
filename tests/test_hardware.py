import json
import platform
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import rlvr
from rlvr.cli.main import main
from rlvr.distributed import join_ranks
from rlvr.errors import UserError
from rlvr.hardware import Determinism, is_out_of_memory, pick_device, pick_dtype
from tests import tiny
from tests.rewards.examples import starts_with_a_digit

SCRIPT = """
import psutil, sys
from unittest.mock import MagicMock
sys.modules.update(dict.fromkeys(["torch", "torch.utils", "torch.utils.deterministic"], MagicMock()))
from rlvr.hardware import keeping_freed_memory
resident = lambda: print(psutil.Process().memory_info().rss >> 20)
with keeping_freed_memory():
    resident()
    blocks = [b"x" * 2**22 for _ in range(25)]
    del blocks
    resident()
resident()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_until_it_is_released():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1])
    before, kept, released = map(int, output.split())
    assert kept > before + 90 > released + 80


# What torch raises, from c10/cuda/CUDAFunctions.cpp.
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by"
MISMATCH = "Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported display driver"
NO_DRIVER, NO_CARD = "Found no NVIDIA driver on your system. Please check", "No CUDA GPUs are available"


@pytest.fixture
def machine(monkeypatch):
    """torch's answers on a machine with this card, or with this fault when CUDA starts or first computes."""

    def pretend(name="Tesla T4", capability=(7, 5), starting=None, computing=None, build="13.0"):
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch, "ones", Mock(side_effect=computing and RuntimeError(computing)))
        answers = {
            "is_available": Mock(return_value=bool(build and not starting)),
            "device_count": Mock(return_value=1),
            "init": Mock(side_effect=starting and RuntimeError(starting)),
            "get_device_name": Mock(return_value=name),
            "get_device_capability": Mock(return_value=capability),
            "get_arch_list": Mock(return_value=["sm_75", "sm_90"]),
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, answer)

    return pretend


def test_bfloat16_is_refused_on_a_card_without_it_where_auto_takes_float16(machine):
    machine()
    assert pick_dtype("auto", pick_device("auto")) == torch.float16
    with pytest.raises(UserError, match=r"Tesla T4 has no bfloat16.*model\.dtype=auto"):
        pick_dtype("bfloat16", pick_device("auto"))
    assert pick_dtype("bfloat16", pick_device("cpu")) == torch.bfloat16
    machine("A10G", (8, 6))
    assert {pick_dtype(name, pick_device("auto")) for name in ("auto", "bfloat16")} == {torch.bfloat16}


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"starting": OLD_DRIVER}, r"too old \(found version 12020\)\. It needs .* CUDA 13\.0\. Update the driver"),
        ({"starting": MISMATCH}, "Error 803.*Update the driver"),
        ({"computing": "CUDA error: no kernel image is", "name": "V100", "capability": (7, 0)}, r"V100 \(sm_70.*12\.6"),
        ({"computing": "CUDA error: no kernel image is", "capability": (13, 0)}, "sm_130.*a newer CUDA"),
        ({"computing": "CUDA error: CUDA-capable device(s) is/are busy"}, "busy.*another program"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause_and_the_cure(machine, device, fault, message):
    machine(**fault)
    with pytest.raises(UserError, match=message):
        pick_device(device)
    assert pick_device("cpu").type == "cpu"


def test_several_processes_do_not_take_the_cpu_for_a_driver_that_is_too_old(machine, monkeypatch):
    machine(starting=OLD_DRIVER)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("accelerate.PartialState", Mock(side_effect=AssertionError))
    with pytest.raises(UserError, match="too old"):
        join_ranks("auto")


@pytest.mark.parametrize("absence", [NO_DRIVER, NO_CARD])
def test_a_machine_with_no_gpu_takes_the_cpu_in_silence(machine, capsys, absence):
    machine(starting=absence)
    assert (pick_device("auto").type, capsys.readouterr().err) == ("cpu", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
@pytest.mark.parametrize(("listing", "warned"), [("echo GPU 0: RTX 4090", True), ("exit 6", False)])
def test_a_build_without_cuda_says_so_if_there_is_a_gpu(machine, monkeypatch, tmp_path, capsys, listing, warned):
    machine(build=None)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert pick_device("auto").type == "cpu"
    assert ("Install a build with CUDA" in capsys.readouterr().err) == warned
    with pytest.raises(UserError, match="Install a build with CUDA"):
        pick_device("cuda")


def unrepeatable():
    """torch has no deterministic `put_`, on any device."""
    torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def plain_loss(logprobs, advantages):
    assert torch.are_deterministic_algorithms_enabled()
    return -advantages * logprobs


@pytest.mark.filterwarnings("ignore:put_")
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_operation_with_no_deterministic_form_is_said_and_recorded_and_changes_no_gradient(
    model_folder, tmp_path, capsys, in_backward
):
    """It comes in a step's second micro-batch, when the first one's gradient has already been added."""
    calls = []

    def loss(logprobs, advantages):
        calls.append(None)
        if len(calls) > 1:
            logprobs.register_hook(lambda _: unrepeatable()) if in_backward else unrepeatable()
        return plain_loss(logprobs, advantages)

    settings = {"device": "cpu", "prompt": "plain", "wandb.mode": "disabled", "rollout.max_new_tokens": 4}
    settings |= {"train.steps": 2, "train.prompts_per_step": 2, "train.micro_batch_tokens": 16, "optim.lr": 1e-3}
    given = {"model": model_folder, "data": tiny.write_problems(tmp_path / "p.jsonl"), "rewards": starts_with_a_digit}
    plain, run = (rlvr.train(**given, loss=function, settings=settings) for function in (plain_loss, loss))
    assert capsys.readouterr().err.count("put_ has no deterministic form") == 1
    manifests = [json.loads((folder.path / "manifest.json").read_text()) for folder in (plain, run)]
    assert [(found["deterministic"], found.get("nondeterministic")) for found in manifests] == [
        (True, None),
        (True, "put_"),
    ]
    tiny.assert_same_run(plain.path, run.path)
    assert main(["audit", str(run.path)]) == 0


def test_the_callers_own_determinism_is_left_as_it_was():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert not Determinism(True).run(torch.is_deterministic_algorithms_warn_only_enabled)
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not Determinism(False).run(torch.are_deterministic_algorithms_enabled)


@pytest.mark.parametrize(
    "message", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"]
)
def test_the_drivers_and_cublas_words_for_a_lack_of_memory_are_known(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
