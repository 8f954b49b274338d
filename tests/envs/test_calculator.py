import runpy

import pytest
from transformers import AutoTokenizer

from tests import chats, tiny
from tests.tool_use import EXAMPLE, write_caller

SCRIPT = runpy.run_path(str(EXAMPLE / "train.py"))


def test_the_calculator_is_exact_and_runs_no_code():
    assert SCRIPT["calculate"](" -(7 - 9) * 10 / 4") == "5"
    for expression in ("print(1)", "9**9**9", "'a' * 3"):
        with pytest.raises(ValueError, match="Use only"):
            SCRIPT["calculate"](expression)


@pytest.mark.parametrize("with_tool", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_example_teaches_calls_and_then_trains_on_other_problems(tmp_path, with_tool):
    model = write_caller(tmp_path / "model", ["1"], chats.template("smollm2"))
    run = SCRIPT["main"](model, with_tool, tmp_path, sft_steps=1, rl_steps=1, held_out=2)
    tokenizer = AutoTokenizer.from_pretrained(run.last)
    target = tokenizer.decode(tiny.read_log(tmp_path / "sft", "rollouts")[0]["completion_ids"])
    assert target.startswith('<tool_call>{"name": "calculate"' if with_tool else r"\boxed")
    assert ("tool_calls_mean" in run.metrics[0]) == with_tool
    assert [scores["step"] for scores in run.evals] == [0, 1]
