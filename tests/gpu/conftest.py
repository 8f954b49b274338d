"""The GPU check. `scripts/gpu_check.py` runs it so that one test's fault hides no other's result."""

import gc

import pytest
import torch

from tests import tiny
from tests.gpu.form import FULL, SMALL
from tests.gpu.table import figure, print_table, survive_cuda_faults  # noqa: F401
from tests.kernels.triton import interpreter


def pytest_configure(config):
    config.addinivalue_line("markers", "part(name): what scripts/gpu_check.py calls this part of the GPU check")


def pytest_terminal_summary(terminalreporter):
    print_table(terminalreporter)


@pytest.fixture(
    scope="session",
    params=[pytest.param(FULL, marks=pytest.mark.gpu, id="gpu"), pytest.param(SMALL, marks=pytest.mark.slow, id="cpu")],
)
def form(request):
    if request.param.on_gpu and not torch.cuda.is_available():
        pytest.fail("torch sees no GPU. Check the driver and torch's build, or use --small.", pytrace=False)
    if not request.param.on_gpu and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is used only with no GPU in sight")
    interpreter.prepare()
    return request.param


@pytest.fixture(autouse=True)
def fresh_memory():
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def problems(tmp_path):
    return tiny.write_problems(tmp_path / "problems.jsonl")
