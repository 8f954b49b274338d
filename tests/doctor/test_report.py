import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config

from rlvr.cli.main import main
from rlvr.doctor import fits, report
from rlvr.doctor.limits import Limits
from rlvr.engine.parity import Difference
from tests import tiny

QWEN3_NEEDS = cache(fits.qwen3_needs)


@pytest.fixture
def doctor(model_folder, monkeypatch, capsys):
    """The status and all that was printed, on a machine of known limits with 16 GiB free."""
    monkeypatch.setattr(report, "measure_limits", lambda *_: Limits(1e11, 2e10))
    monkeypatch.setattr(report, "qwen3_needs", QWEN3_NEEDS)
    for module in ("doctor.report", "doctor.timing", "engine.memory"):
        monkeypatch.setattr(f"rlvr.{module}.free_bytes", lambda _: 16 * 2**30)

    def run(*settings, model=model_folder):
        capsys.readouterr()
        status = main(["doctor", "device=cpu", *([f"model.name={model}"] if model else []), *settings])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(report, "time_work", lambda *_: ())


def test_a_sound_machine_passes_is_timed_and_is_left_as_it_was(doctor, model_folder, tmp_path):
    status, text = doctor()
    assert (status, text.splitlines()[-1]) == (0, "No check failed.")
    assert len(re.findall(r"^  ok ", text, re.MULTILINE)) >= 3
    assert len(re.findall(r"\d tokens/s, \d+% of the limit", text)) == 3
    assert str(model_folder.parent) not in text
    assert not list(tmp_path.iterdir())


def test_the_default_model_needs_no_download_and_its_memory_is_planned(doctor, untimed):
    status, text = doctor("rollout.kernels=torch", model=None)
    assert (status, "596.0 million parameters" in text) == (0, True)
    # In float32 a weight, its gradient and its two moments take 16 bytes, so 0.6B fits in 16 GiB and 1.7B does not.
    needed, largest = re.search(r"All weights +([\d.]+) GiB, fits +(\S+)", text).groups()
    assert (0 < float(needed) - 596e6 * 16 / 2**30 < 3, largest) == (True, "0.6B")


def test_a_model_that_is_too_large_is_no_fault_of_the_machine(doctor, untimed):
    status, text = doctor("rollout.kernels=torch", model="Qwen/Qwen3-4B-Base")
    assert (status, "your settings does not fit" in text) == (0, True)
    assert re.search(r"All weights .* too large", text) and re.search(r"nf4 .* fits", text)


def test_a_model_of_which_no_layer_fits_is_not_timed(doctor, monkeypatch):
    monkeypatch.setattr("rlvr.doctor.timing.free_bytes", lambda _: 4 * 2**30)
    status, text = doctor("rollout.kernels=torch", model="Qwen/Qwen3-14B")
    assert (status, "Nothing is timed" in text, "tokens/s" in text) == (0, True, False)


def test_another_family_is_timed_on_its_own_back_end_with_its_adapter(doctor, tmp_path):
    GPT2Config(vocab_size=40, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0).save_pretrained("gpt")
    tiny.write_tokenizer(tmp_path / "gpt")
    status, text = doctor("rollout.kernels=torch", "lora.rank=4", "lora.targets=[c_attn]", model="gpt")
    assert (status, "transformers back end, lora.rank=4" in text, text.count("tokens/s")) == (0, True, 3)


def test_a_wrong_kernel_fails_the_check_and_the_rest_goes_on(doctor, monkeypatch):
    monkeypatch.setattr(report, "c_differences", lambda *_: [Difference("sums", 0.01, 1e-4)])
    status, text = doctor()
    assert (status, text.splitlines()[-1], text.count("tokens/s")) == (1, "FAILED: kernels.", 3)


def test_an_update_whose_log_probabilities_are_not_finite_fails_the_check(doctor, monkeypatch):
    monkeypatch.setattr("rlvr.models.policies.token_logprobs", lambda hidden, *_: hidden.sum(dim=1) * torch.nan)
    status, text = doctor("rollout.kernels=torch")
    assert (status, text.splitlines()[-1]) == (1, "FAILED: log-probabilities.")


@pytest.mark.slow
def test_a_missing_compiler_fails_the_check_and_its_path_stays_private(model_folder, tmp_path):
    environment = {**os.environ, "CC": f"'{tmp_path}/Ada Lovelace/missing-cc'"}
    command = [sys.executable, "-m", "rlvr", "doctor", f"model.name={model_folder}", "device=cpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    text = result.stdout + result.stderr
    assert (result.returncode, "'missing-cc'" in text, text.count("tokens/s")) == (1, True, 3)
    assert not re.search(f"Lovelace|{tmp_path.name}|{model_folder.name}", text)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_cannot_be_used_is_reported_with_the_versions(doctor):
    status, text = doctor("device=cuda")
    assert (status, f"torch {torch.__version__}" in text, "FAILED: device=cuda" in text) == (1, True, True)


def test_a_model_that_cannot_be_opened_is_refused(doctor):
    status, text = doctor(model="owner/absent")
    assert (status, text.startswith("error: model.name=owner/absent")) == (1, True)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("/srv/people/ada/x/linear.c:3:1: error: no omp.h", "linear.c:3:1: error: no omp.h"),
        ("cannot open '/mnt/Some One/a b.so' for ada", "cannot open 'a b.so' for ***"),
        (r"C:\Users\Someone\cl.exe failed in ~/work/private", "cl.exe failed in private"),
        ("ada@lab-7.example.org, or LAB-7, sent hf_0123456789", "***@***, or ***, sent ***"),
        ("cannot write to /srv/people/ada", "cannot write to ***"),
        ("an adapter, 5 GB/s (https://pytorch.org/get-started/locally)", None),
    ],
)
def test_a_message_loses_its_user_host_paths_and_tokens(monkeypatch, message, shown):
    monkeypatch.setattr("getpass.getuser", lambda: "ada")
    monkeypatch.setattr("platform.node", lambda: "lab-7.example.org")
    monkeypatch.setattr(Path, "home", lambda: Path("/srv/people/ada"))
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    assert report.anonymous(message) == (shown or message)
