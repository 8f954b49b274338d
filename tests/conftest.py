import atexit
import gc
import os
import shlex
import shutil
import tempfile
from pathlib import Path

# Before any library reads them: the tests use no network.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", WANDB_ERROR_REPORTING="false")
os.environ.update(WANDB__DISABLE_STATS="true", WANDB__DISABLE_MACHINE_INFO="true")

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this once, and transformers imports Triton
    os.environ["TRITON_INTERPRET"] = "1"
    if "BUILT_KERNELS" not in os.environ:  # every process that the tests start would build the same C kernels again
        os.environ["BUILT_KERNELS"] = tempfile.mkdtemp()
        os.environ["CC"] = (
            f"sh {shlex.quote(str(Path(__file__).with_name('build_once.sh')))} {os.environ.get('CC') or 'cc'}"
        )
        atexit.register(shutil.rmtree, os.environ["BUILT_KERNELS"], ignore_errors=True)

from rlvr.cli.main import main
from tests import tiny

torch.set_num_threads(1)  # tiny matmuls only lose time to a thread pool
gc.set_threshold(50_000)  # Hydra makes thousands of nodes for each command


def pytest_collection_finish():
    gc.freeze()  # a sweep collects before each job, and need not walk through all the libraries each time


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(model_folder):
    return tiny.load(model_folder)


@pytest.fixture
def overrides(model_folder, tmp_path):
    """A run of a few seconds in which some groups carry signal and some do not."""
    return [
        f"model.name={model_folder}",
        f"data.path={tiny.write_problems(tmp_path / 'problems.jsonl')}",
        "device=cpu",
        "prompt=plain",
        "rollout.max_new_tokens=6",
        "train.steps=4",
        "optim.lr=1e-3",
        "wandb.mode=disabled",
    ]


@pytest.fixture
def train(overrides, tmp_path):
    def run(*changes, name="run"):
        assert main(["train", *overrides, f"run.dir={tmp_path / name}", *changes]) == 0
        return tmp_path / name

    return run


@pytest.fixture
def refusal(overrides, capsys):
    """The message with which a command fails."""

    def run(*changes, base=overrides):
        capsys.readouterr()
        assert main(["train", *base, *changes]) == 1
        return capsys.readouterr().err

    return run
