import asyncio
import enum
import functools
import json
import shutil
from pathlib import Path
from statistics import fmean
from typing import Literal

import pytest
from transformers import AutoTokenizer

import rlvr
from rlvr.cli.main import main
from rlvr.concurrency import Dispatcher
from rlvr.config.rewards import CodeConfig
from rlvr.envs.tools import Toolbox, make_tool
from rlvr.errors import RewardError, UserError
from rlvr.rewards.code.interpreter import python_tool
from rlvr.types import ToolCall
from tests import chats, tiny
from tests.tool_use import EXAMPLE, add, broken, call, echo, write_caller

WORDS = [call(), call("echo", r'{"text": "\\boxed{0}"}'), call("nothing"), "<tool_call>?", r"\boxed{0}", r"\boxed{1}"]
TOOLS = "env.tools=[tests.tool_use.add,tests.tool_use.echo]"
SHORT = ["rollout.max_new_tokens=4", "env.max_turns=3", "train.prompts_per_step=2", "rollout.temperature=1"]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = write_caller(tmp_path_factory.mktemp("caller"), WORDS)
    model = tiny.load_reference(folder)
    model.lm_head.weight.data[tiny.EOS, 0] += 0.25  # most actions then end before the cap
    model.save_pretrained(folder)
    return folder


def run_calls(tools, *calls):
    box = Toolbox([tool if hasattr(tool, "schema") else make_tool("tool", tool, {}) for tool in tools])
    return Dispatcher(timeout=60).run([box.job(ToolCall(name, json.dumps(own), 0), "row 1") for name, own in calls])


class Colour(enum.Enum):
    RED = "red"


def typed(x: float, colour: Colour = Colour.RED, pair: tuple[int, int] = (0, 0), mode: Literal["a", "b"] = "a") -> str:
    """Shows its arguments.

    Args:
        x: A number.
        colour: A colour.
        pair: Two numbers.
        mode: A mode.
    """
    return f"{x} {colour.name} {pair} {mode}"


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("typed", {"x": 3, "colour": "red", "pair": [1, 2]}, "3 RED (1, 2) a"),
        ("echo", {"text": "7", "tags": None}, "7"),
        ("subtract", {}, "{'error': 'Tool subtract not found.'}"),
        ("add", {"a": 1}, "{'error': 'add needs the argument b.'}"),
        ("add", {"a": 1, "b": 2, "c": 3}, """{'error': "add has no argument 'c'. It has: a, b."}"""),
        ("add", {"a": "1", "b": "2"}, """{'error': 'The argument a of add must fit {"type": "integer"}.'}"""),
        ("add", {"a": True, "b": 2}, """{'error': 'The argument a of add must fit {"type": "integer"}.'}"""),
        ("broken", {"a": 1, "b": 2}, """{'error': "'no database'"}"""),
    ],
)
def test_the_model_sees_each_result_and_each_of_its_mistakes(name, arguments, result):
    (found,) = run_calls([add, echo, broken, typed], (name, arguments))
    assert (found.result, found.error is not None) == (result, "error" in result)


def test_async_calls_are_in_flight_together_and_their_exceptions_are_shown():
    barrier = asyncio.Barrier(3)

    @functools.wraps(add)
    async def waits(a, b):
        await barrier.wait()
        return a / b

    found = run_calls([waits], *(("add", {"a": 6, "b": b}) for b in (3, 0, 2)))
    assert [call.result for call in found] == ["2.0", "{'error': 'division by zero'}", "3.0"]


@pytest.mark.parametrize("error", [UserError("The server is down"), SystemExit()])
def test_a_fault_that_is_not_the_models_stops_the_run(error):
    @functools.wraps(add)
    def fails(a, b):
        raise error

    with pytest.raises(RewardError, match=rf"The tool 'add' raised {type(error).__name__}.* on row 1"):
        run_calls([fails], ("add", {"a": 1, "b": 2}))


def untyped(a):
    """Has no hint.

    Args:
        a: Anything.
    """


def undescribed(a: int):
    """Says nothing of its argument."""


def custom(a: Path):
    """Takes what JSON lacks.

    Args:
        a: A file.
    """


def starred(*a: int):
    """Takes no names.

    Args:
        a: Numbers.
    """


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        *(([tool], "has no usable schema") for tool in (untyped, undescribed, custom, starred, lambda: 0, Colour)),
        ([functools.partial(add, 1)], "not a function with a name"),
        ([add, add], "Two tools are called add"),
        (["missing.tool"], "cannot be imported"),
        ([3], "tools has a int"),
        ([add], "no chat template with tool support"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_before_training(model_folder, tmp_path, tools, message):
    data = [{"problem": "1 + 1", "answer": 2}]
    with pytest.raises(UserError, match=message):
        rlvr.train(model=model_folder, data=data, tools=tools, settings={"run.dir": "run"})
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_python_tool_shows_output_and_errors_and_reaches_no_file(tmp_path):
    (tmp_path / "secret").write_text("1")
    expected = {
        "import math\nif __name__ == '__main__': print(1)\nmath.factorial(5)": "1\n120",
        "x = 1": "",
        "print(2); x": "2\nNameError: name 'x' is not defined",
        "(n for n in ())": "<generator object <genexpr> at 0x...>",
        "print('a' * 10**6 + 'b')": "a" * 2000 + "\n...\n" + "a" * 1999 + "b",
        f"open('{tmp_path}/secret')": f"FileNotFoundError: [Errno 2] No such file or directory: '{tmp_path}/secret'",
        "while True: pass": "The code ran out of time.",
        "import os; os._exit(0)": "The code ended without a result.",
    }
    found = run_calls([python_tool(CodeConfig(seconds=0.5))], *(("python", {"code": code}) for code in expected))
    assert [call.error or call.result for call in found] == list(expected.values())
    assert [call.error is not None for call in found] == [False, False, True, False, False, True, True, True]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_python_tool_trains_from_the_command_line_beside_an_environment(train, tmp_path):
    folder = write_caller(tmp_path / "model", [call("python", '{"code": "6 * 7"}'), "1", "2"])
    changes = ["env.tools=python", "env.name=tests.environments.Echo", "train.prompts_per_step=1", "train.steps=1"]
    run = train(f"model.name={folder}", *SHORT, *changes)
    turns = [turn for rollout in tiny.read_log(run, "rollouts") for turn in rollout["turns"][:-1]]
    assert {call["result"] for turn in turns for call in turn.get("calls", ())} == {"42"}
    assert any("calls" not in turn and turn["observation"] for turn in turns)
    assert main(["audit", str(run)]) == 0


def test_after_a_result_the_model_may_use_the_tokens_that_are_left(train, caller):
    run = train(
        f"model.name={caller}", TOOLS, *SHORT, "train.steps=1", "rollout.max_new_tokens=60", "env.max_tokens=61"
    )
    rollouts = tiny.read_log(run, "rollouts")
    assert max(len(rollout["turns"]) for rollout in rollouts) > 1
    assert max(len(rollout["completion_ids"]) for rollout in rollouts) <= 61
    assert main(["audit", str(run)]) == 0


def test_a_run_with_tools_resumes_exactly_and_passes_its_audit_also_after_a_change_of_rate(
    train, caller, tmp_path, capsys
):
    dev = tiny.write_problems(tmp_path / "dev.jsonl", 3, 50)
    changes = [f"model.name={caller}", TOOLS, *SHORT, f"data.dev_path={dev}", "eval.every=1", "data.shuffle=false"]
    train(*changes, "train.steps=1")
    run = train(*changes, "resume=auto", "train.steps=2")
    tiny.assert_same_run(run, unbroken := train(*changes, "train.steps=2", name="unbroken"))
    train(*changes, "resume=auto", "optim.lr=3e-3")
    for steps in (3, 4):
        train(*changes, "resume=auto", "optim.lr=3e-3", f"train.steps={steps}", name="unbroken")
    assert [step["learning_rate"] for step in tiny.read_log(run, "metrics")] == [1e-3] * 2 + [3e-3] * 2
    for name in ("rollouts.jsonl", "step-000004/model.safetensors"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    assert main(["audit", str(run)]) == 0
    assert "skip" not in capsys.readouterr().out

    rollouts, metrics = tiny.read_log(run, "rollouts"), tiny.read_log(run, "metrics")
    assert any(step["gradient_norm"] for step in metrics)
    assert max(step["logprob_gap"] or 0 for step in metrics) < 1e-4
    for step in metrics:
        turns = [turn for rollout in rollouts if rollout["step"] == step["step"] for turn in rollout["turns"]]
        lines = [line for turn in turns if turn["observation"] for line in turn["observation"].split("\n")]
        assert step["tool_calls_mean"] == len(lines) / 16
        assert step["tool_error_share"] == fmean(line.startswith("{'error'") for line in lines or [""])
    assert any(0 < step["tool_error_share"] < 1 for step in metrics)
    shown = [
        each for each in rollouts if r"< \boxed" in each["response"] and "boxed" not in each["turns"][-1]["action"]
    ]
    assert {rollout["reason"] for rollout in shown} == {"no_answer"}

    assert main(["eval", f"eval.run={run}"]) == 0
    assert "tool calls" in (printed := capsys.readouterr().out)
    assert json.loads(printed.splitlines()[-1])["tool_calls_mean"] == tiny.read_log(run, "evals")[-1]["tool_calls_mean"]
    assert main(["rollouts", str(run)]) == 0
    assert "tool calls 2 (1 failed)" in capsys.readouterr().out
    assert main(["report", str(run)]) == 0
    assert "Failed tool calls" in (run / "report.html").read_text()

    log = run / "rollouts.jsonl"
    log.write_text(log.read_text().replace(r'{\"a\": 1, \"b\": 2}", "start"', r'{\"a\": 2, \"b\": 1}", "start"'))
    assert main(["audit", str(run)]) == 1
    assert "does not make the tool calls that are logged" in capsys.readouterr().out


def test_functions_from_python_are_tools_and_rewards_get_the_chat(caller, tmp_path, capsys):
    chats_seen = []

    def reward(completions, **_):
        chats_seen.extend(completions)
        return [len(chat) % 2 for chat in completions]

    fails = functools.wraps(add)(lambda a, b: broken(a, b))
    settings = dict(setting.split("=") for setting in SHORT)
    settings = {key: int(value) for key, value in settings.items()} | {"train.steps": 2, "wandb.mode": "disabled"}
    data = tiny.write_problems(tmp_path / "problems.jsonl")
    run = rlvr.train(
        model=caller, data=data, tools=[fails, echo], rewards=reward, settings=settings | {"run.dir": "run"}
    )
    assert capsys.readouterr().err.count("Nearly every tool call fails") == 1
    first = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    asked = [chat for chat in chats_seen if chat[0].get("tool_calls") == [first] and "?" not in str(chat[0])]
    assert {"role": "tool", "name": "add", "content": """{'error': "'no database'"}"""} in [chat[1] for chat in asked]
    assert all(chat[-1]["role"] == "assistant" for chat in chats_seen)
    assert main(["audit", str(run.path)]) == 0
    assert "[ ok ] Prompts and responses" in capsys.readouterr().out


def test_a_template_that_is_given_goes_into_the_checkpoints(train, refusal, overrides, tmp_path, capsys):
    folder = write_caller(tmp_path / "model", WORDS, chats.template("smollm2"))
    changes = [f"model.name={folder}", TOOLS, *SHORT, "train.steps=1"]
    assert "model.chat_template=FILE" in refusal(*changes)
    assert "is for a whole episode" in refusal(*changes, "env.max_tokens=4")
    (tmp_path / "other.jinja").write_text(chats.template("llama3_2"))
    assert "would never stop" in refusal(*changes, "model.chat_template=other.jinja")
    assert "cannot be read" in refusal(*changes, "model.chat_template=missing.jinja")

    shutil.copy(EXAMPLE / "template.jinja", tmp_path)
    run = train(*changes, "model.chat_template=template.jinja")
    assert AutoTokenizer.from_pretrained(run / "step-000001").chat_template == (EXAMPLE / "template.jinja").read_text()
    (tmp_path / "template.jinja").unlink()
    assert main(["train", f"resume={run}", "train.steps=2"]) == 0
    assert main(["probe", *overrides, f"model.name={run}/step-000002", TOOLS, *SHORT, "probe.problems=2"]) == 0
    assert "  tool calls  " in capsys.readouterr().out
