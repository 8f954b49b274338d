"""The GPU check's small form, with only the libraries that a GPU machine is sure to have."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scripts import gpu_check
from scripts.gpu.form import SMALL, Row

ROOT = Path(__file__).parents[1]


def test_the_small_form_passes_without_hydra_wandb_or_datasets(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['hydra', 'omegaconf', 'wandb', 'datasets', 'matplotlib']))\n"
    )
    command = [sys.executable, ROOT / "scripts/gpu_check.py", "--small"]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (result.stdout.count("passed"), result.stdout.count("not an H100")) == (10, 6)


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda: os._exit(7), "its process ended with status 7"),
        (lambda: time.sleep(60), "stopped after 2 s"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_part_that_fails_keeps_its_earlier_rows_and_says_how(tmp_path, monkeypatch, fault, shown):
    def part(*_):
        yield Row("first", "fine", passed=True)
        fault()

    monkeypatch.setattr(gpu_check.pkgutil, "resolve_name", lambda _: part)
    limit = 2 if "stopped" in shown else 60
    rows = list(gpu_check.run_part("kernels", SMALL, tmp_path, multiprocessing.get_context("fork"), limit))
    assert rows == [Row("first", "fine", passed=True), Row("kernels", shown, passed=False)]
