"""What the compiler makes of the kernels for real GPUs. None is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
CASES = ["qwen3:bfloat16:80", "qwen3:bfloat16:90", "smollm2:float32:86"]
SHARED_BYTES = 99 * 1024  # the most that a program gets on sm_86 and sm_89; sm_80 and sm_90 give more


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", *CASES]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    return {each["case"]: each for each in map(json.loads, lines)}


@pytest.mark.parametrize("case", CASES)
def test_every_kernel_compiles_within_the_limits_of_every_card(compiled, case):
    sources = "".join(each.read_text() for each in (ROOT / "rlvr/kernels/triton").glob("*.py"))
    kernels = compiled[case]["kernels"]
    assert {each["name"] for each in kernels} == set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
    assert [each for each in kernels if each["shared"] > SHARED_BYTES or each["spilled"] > 32] == []


@pytest.mark.parametrize("case", CASES)
def test_no_kernel_rounds_to_tf32_or_uses_atomics(compiled, case):
    assert [each for each in compiled[case]["kernels"] if {"tf32", "atomics"} & set(each["uses"])] == []


@pytest.mark.parametrize("case", CASES)
def test_other_row_counts_spans_and_offsets_compile_nothing_new(compiled, case):
    """So the variants that passed the start-up check are the ones that run."""
    assert compiled[case]["added"] == []


@pytest.mark.parametrize("case", CASES[:2])
def test_bfloat16_attention_prefetches_and_uses_tensor_cores(compiled, case):
    uses = [each["uses"] for each in compiled[case]["kernels"] if each["name"] == "_attend"]
    assert uses == [["tensor cores", "prefetch"]] * 2  # split and whole
