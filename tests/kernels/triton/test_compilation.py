"""What the compiler makes of the kernels for real GPUs. None is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MORE_CARDS = ["qwen3:float32:75", "qwen3:bfloat16:80", "qwen3:bfloat16:89", "qwen2:bfloat16:86", "smollm2:float32:86"]
SHARED_KIB = {"75": 64, "80": 163, "86": 99, "89": 99, "90": 227}  # the most that a program gets


@pytest.fixture(
    scope="module",
    params=[["qwen3:bfloat16:90", "qwen3:float16:75"], pytest.param(MORE_CARDS, marks=pytest.mark.slow)],
    ids=["newest-and-oldest", "between"],
)
def compiled(request, tmp_path_factory):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", *request.param]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    return {result["case"]: result for result in map(json.loads, lines)}


def kernels_of(compiled):
    return [(case, kernel) for case, result in compiled.items() for kernel in result["kernels"]]


def test_every_kernel_compiles_within_the_limits_of_its_card(compiled):
    sources = "".join(file.read_text() for file in (ROOT / "rlvr/kernels/triton").glob("*.py"))
    launched = set(re.findall(r"^ +(?:_launch\()?(_\w+)[\[,]", sources, re.MULTILINE))
    assert {kernel["name"] for _, kernel in kernels_of(compiled)} == launched
    for case, kernel in kernels_of(compiled):
        assert kernel["shared"] <= SHARED_KIB[case[-2:]] * 1024 and kernel["spilled"] <= 32, (case, kernel)


def test_no_kernel_rounds_to_tf32_or_uses_atomics(compiled):
    assert [kernel for _, kernel in kernels_of(compiled) if {"tf32", "atomics"} & set(kernel["uses"])] == []


def test_other_row_counts_spans_and_offsets_compile_nothing_new(compiled):
    """So the variants that passed the start-up check are the ones that run."""
    assert [name for result in compiled.values() for name in result["added"]] == []


def test_bfloat16_attention_prefetches_and_uses_tensor_cores(compiled):
    names = "_attend", "_mix", "_query_gradient", "_key_gradient"
    uses = [kernel["uses"] for case, kernel in kernels_of(compiled) if "bfloat16" in case and kernel["name"] in names]
    assert set(map(tuple, uses)) == {("tensor cores", "prefetch")}
