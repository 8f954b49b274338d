"""scripts/gpu_check.py, with no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
FAULTY = """
import os, time
import pytest, torch

pytestmark = [pytest.mark.slow, pytest.mark.part(name="kernels")]

def test_wrong(figure):
    figure("An error", "0.5", "0.1")
    assert 0.5 < 0.1

def test_dies():
    os._exit(7)

def test_hangs():
    time.sleep(600)

def test_faults():
    def poisoned():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, poisoned
    torch.cuda.synchronize()

def test_comes_last(figure):
    assert not torch.cuda.is_initialized()
    figure("A later check", "0.0", "0.1")
    figure("A speed", "2 s", "1 s", False)
"""


def check(root, *arguments, **environment):
    command = [sys.executable, root / "scripts/gpu_check.py", "--small", *arguments]
    result = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in result.stdout.splitlines() if "│" in line]
    return result, {row[0]: row[-1] for row in rows}


def test_the_small_form_passes_with_only_the_libraries_that_a_gpu_machine_is_sure_to_have(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['hydra', 'omegaconf', 'wandb', 'datasets', 'matplotlib']))\n"
    )
    only_xdist = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p xdist"}  # Hydra brings a plugin
    result, verdicts = check(ROOT, PYTHONPATH=str(tmp_path), **only_xdist)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (verdicts["Kill and resume"], verdicts["Decode, 8 rows, context 32"]) == ("passed", "not an H100")


def test_a_test_that_fails_dies_hangs_or_faults_hides_no_other(tmp_path):
    for name in ("scripts", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("stored", "test_*"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "tests/gpu/test_faulty.py").write_text(FAULTY)
    result, verdicts = check(tmp_path, "kernels", "--limit=10", PYTHONPATH=str(ROOT))
    failed = dict.fromkeys(["An error", "test_dies", "test_hangs", "test_faults"], "FAILED")
    assert (result.returncode, verdicts) == (1, failed | {"A later check": "passed", "A speed": "not an H100"})
