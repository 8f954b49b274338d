"""The speed benchmark gives every contender the work that it claims to."""

import json
import sys

import pytest

from benchmarks import speed
from benchmarks.comparison import Contender, take_turns
from benchmarks.contenders import ours
from benchmarks.steps import ALL_MIXED, ONE_IN_TEN, Steps
from benchmarks.workload import Prompt, Timing, Work, batches_of
from tests import tiny

PROMPTS = [Prompt("1+2", 3), Prompt("7", 1)]


@pytest.mark.parametrize(("turns", "mixed"), [(1, 1), (3, 0)])
def test_no_rollout_stops_early(model_folder, tmp_path, monkeypatch, turns, mixed):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    work, timings = Work(str(model_folder), "cpu", "float32", 12, turns=turns, observation="a="), []
    ours.train(work, batches_of(PROMPTS, 2, [mixed]), timings.append)
    assert [timing.tokens for timing in timings] == [2 * 8 * 12 * turns]


def test_contenders_change_places_every_round_and_one_that_does_less_is_refused():
    class Process:
        def __init__(self, name, tokens=16):
            self.send, self.recv = lambda _: order.append(name), lambda: Timing(1.0, tokens)

    work, batches, order = Work("", "cpu", "float32", new_tokens=2), batches_of(PROMPTS, 1, [0] * 3), []
    contenders = [Contender(name, work, batches, Process(name)) for name in "ab"]
    for _ in batches:
        take_turns(contenders)
    assert "".join(order) == "abbaab"
    with pytest.raises(RuntimeError, match="other work"):
        Contender("c", work, batches, Process("c", tokens=15)).take_turn()


def test_one_group_in_ten_is_two_steps_with_a_mixed_group_and_three_with_none():
    seconds = [20, 12, 7, 22, 14, 9]
    steps = Steps(batches_of(PROMPTS, 4, [4, 1, 0] * 2), [Timing(own, 0) for own in seconds], [], None)
    assert steps.our_seconds(ALL_MIXED) == 21
    assert steps.our_seconds(ONE_IN_TEN) == pytest.approx((2 * 13 + 3 * 8) / 5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="contenders are forked")
def test_every_row_runs(tmp_path, capsys):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=512)
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"question": f"{n} + 1"}) + "\n" for n in range(10, 50)))
    speed.main(["data.jsonl", f"--model={model}", f"--instruct={model}", "--new-tokens=8"])
    rows = [line for line in capsys.readouterr().out.splitlines() if "│" in line]
    assert len(rows) == 12
    assert sum("met" in row or "MISSED" in row for row in rows) == 10  # llama.cpp is not at hand
