"""The speed benchmark gives every contender the work that it claims to."""

from dataclasses import replace

import pytest

from benchmarks.contenders import book, generate, ours
from benchmarks.limits import Limits
from benchmarks.workload import Prompt, Work
from tests.shapes import SHAPES


@pytest.mark.parametrize("run", [ours.train, generate.sample, book.train], ids=["ours", "generate", "book"])
def test_no_rollout_stops_early(model_folder, run):
    batch = [Prompt("1+2", (4, 13, 5)), Prompt("7", (10,), mixed=False)]
    (timing,) = run(Work(str(model_folder), "cpu", "float32", 12, 8), [batch])
    assert timing.tokens == 2 * 8 * 12


def test_the_floor_is_that_of_the_weights_read_or_of_the_arithmetic():
    """Qwen3-0.6B has 596 million parameters. One prompt token and eight drawn ones go through them."""
    spec, work, prompt = SHAPES["qwen3"], Work("", "cuda", "bfloat16", 2, 8), Prompt("", (0,))
    assert Limits(1e30, 1.0).floor(spec, work, [prompt], trains=False) == pytest.approx(2 * 596e6, rel=0.01)
    compute = Limits(1.0, 1e30)
    assert compute.floor(spec, work, [prompt], trains=False) == pytest.approx(9 * 2 * 596e6, rel=0.01)
    assert compute.floor(spec, work, [prompt], trains=True) == pytest.approx(9 * 8 * 596e6, rel=0.01)
    unmixed = [replace(prompt, mixed=False)]
    assert compute.floor(spec, work, unmixed, trains=True) == pytest.approx(9 * 2 * 596e6, rel=0.01)
