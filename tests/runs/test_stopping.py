import asyncio
import importlib
import itertools
import os
import random
import signal
import sys
import time

import psutil
import pytest
import torch

import rlvr
from rlvr import trainer
from rlvr.cli.main import main
from rlvr.errors import RewardError, Stopped
from rlvr.learner.learner import Learner
from rlvr.rollout import RolloutWorker
from tests import tiny

if sys.platform == "win32":
    pytest.skip("needs POSIX signals", allow_module_level=True)

from tests import killable

# Where the 20 kills fall. The line within each function is drawn from all that an unbroken run passes.
KILLED_IN = [
    *["Checkpoints.save"] * 5,
    *["write_weights", "ModelFolder.export", "Checkpoints.prune", "_delete_within", "_delete_within"],
    *["RunFolder.write", "RunFolder.replace", "RunFolder.append", "Logger.step", "Session._close_step"],
    *[
        "Optimizer.step",
        "Learner._optimizer_step",
        "RolloutWorker._generate",
        "Runtime.evaluate",
        "Session.remaining_steps",
    ],
]


@pytest.fixture
def command(overrides, tmp_path):
    dev = tiny.write_problems(tmp_path / "dev.jsonl", 6, start=50)
    changes = ["train.steps=7", "train.prompts_per_step=2", "checkpoint.every=3", "checkpoint.keep=1", "resume=auto"]
    changes += ["train.max_rounds=2", "train.curriculum=true", "loss=grpo", "loss.kl=0.05", "optim.warmup_steps=3"]
    reward = "reward.function=tests.rewards.examples.starts_with_a_digit"
    return lambda name: [*overrides, *changes, reward, f"data.dev_path={dev}", "eval.every=2", f"run.dir={name}"]


@pytest.mark.slow
def test_a_run_killed_at_any_of_20_moments_resumes_to_the_unbroken_run(command, tmp_path):
    """With dynamic sampling, a curriculum and a KL term.

    Every other resume is killed as well, while it rewinds or writes the manifest.
    """
    _, lines = killable.traced_train(command("unbroken"), lambda *_: None)
    draw, mid_save = random.Random(0), 0
    for index, function in enumerate(KILLED_IN):
        run, moment = tmp_path / f"killed-{index}", (function, draw.randint(1, lines[function]))
        assert killable.exit_code(command(run), {moment: signal.SIGKILL}) == -signal.SIGKILL, moment
        mid_save += (run / ".saving").exists()
        if index % 2:
            again = {
                ("RunFolder.rewind", draw.randint(1, 12)): signal.SIGKILL,
                ("Session.remaining_steps", 1): signal.SIGKILL,
            }
            assert killable.exit_code(command(run), again) == -signal.SIGKILL
        assert main(["train", *command(run)]) == 0, moment
        tiny.assert_same_run(run, tmp_path / "unbroken")
        assert tiny.saved_steps(run) == tiny.saved_steps(tmp_path / "unbroken"), moment
        assert main(["audit", str(run)]) == 0, moment
    assert mid_save >= 3


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM])
def test_a_signal_saves_the_last_whole_step_and_exits(command, tmp_path, number):
    moments = {}  # by function and steps logged: its first line then

    def note(function, count):
        if function in ("RolloutWorker._generate", "Optimizer.step", "Runtime.evaluate", "write_weights"):
            moments.setdefault((function, len(tiny.read_log("unbroken", "metrics"))), (function, count))

    killable.traced_train(command("unbroken"), note)
    # Sampling and evaluation are abandoned; an update or a save is finished first.
    for function, before, saved in [
        ("RolloutWorker._generate", 1, 1),
        ("Optimizer.step", 4, 5),
        ("Runtime.evaluate", 4, 4),
        ("write_weights", 3, 3),
    ]:
        run = tmp_path / function
        assert killable.exit_code(command(run), {moments[function, before]: number}) == 128 + number
        assert tiny.saved_steps(run)[-1] == len(tiny.read_log(run, "metrics")) == saved
        assert main(["train", *command(run)]) == 0
        tiny.assert_same_run(run, tmp_path / "unbroken")


def test_a_second_ctrl_c_does_not_wait_for_the_update(command, tmp_path):
    twice = {("Optimizer.step", 1): signal.SIGINT, ("Optimizer.step", 2): signal.SIGINT}
    assert killable.exit_code(command("run"), twice) == 130
    assert tiny.saved_steps(tmp_path / "run") == []


@pytest.mark.parametrize("moment", [("plan_run", 1), ("Optimizer.step", 1)])
def test_two_processes_cannot_write_one_run(command, refusal, moment):
    first = killable.start(command("run"), {moment: signal.SIGSTOP})
    try:
        while psutil.Process(first.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        assert "Another process is writing" in refusal(*command("run"), base=[])
    finally:
        os.kill(first.pid, signal.SIGKILL)
        first.join()
    assert main(["train", *command("run")]) == 0


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (signal.SIGTERM, ["reward.function=tests.runs.catching.plain"]),
        (signal.SIGINT, ["reward.function=tests.runs.catching.renaming"]),
        (signal.SIGTERM, ["reward.function=tests.runs.catching.awaited"]),
        (signal.SIGINT, ["reward.function=tests.runs.catching.plain", "reward.concurrency=2"]),
        (signal.SIGTERM, ["env.name=tests.runs.catching.Game", "env.max_turns=1", "env.max_tokens=20"]),
    ],
)
def test_a_signal_that_a_users_code_catches_abandons_the_step(overrides, tmp_path, number, code):
    (tmp_path / "signal").write_text(f"{number:d}")  # at the second call of the second step
    assert main(["train", *overrides, *code, "run.dir=run"]) == 128 + number
    assert tiny.saved_steps(tmp_path / "run") == [len(tiny.read_log("run", "metrics"))] == [1]
    if len(code) != 2 and "awaited" not in code[0]:
        assert len((tmp_path / "calls").read_text()) == 10  # it stops at once
    else:
        time.sleep(0.5)  # calls in flight would else be counted in the next test's folder


@pytest.mark.parametrize("command", ["eval", "probe"])
def test_a_ctrl_c_that_a_reward_catches_gives_no_result(overrides, tmp_path, capsys, command):
    (tmp_path / "signal").write_text(f"{signal.SIGINT:d}")
    assert main([command, *overrides, "reward.function=tests.runs.catching.plain"]) == 130
    assert "{" not in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_a_reward_has_forked_can_be_terminated(train):
    run = train("reward.function=tests.runs.catching.ends_its_child", "train.steps=1", "rollout.group_size=2")
    assert {rollout["reward"] for rollout in tiny.read_log(run, "rollouts")} == {1}


def train_with(model, **arguments):
    settings = {"prompt": "plain", "rollout.max_new_tokens": 2, "wandb.mode": "disabled", "run.dir": "run"}
    return rlvr.train(model=model, data=[{"problem": "1 + 1", "answer": 2}], settings=settings, **arguments)


def test_a_signal_during_a_callback_is_not_raised_in_it(model_folder, tmp_path):
    ended = []
    with pytest.raises(Stopped):
        train_with(model_folder, callbacks=[lambda _: ended.append(signal.raise_signal(signal.SIGTERM))])
    assert (len(ended), tiny.saved_steps(tmp_path / "run")) == (1, [1])


@pytest.mark.parametrize("fault", [asyncio.CancelledError, SystemExit, KeyboardInterrupt, 1e308])
def test_whatever_an_async_reward_fails_with_is_named_and_the_run_is_saved(model_folder, tmp_path, fault):
    async def failing(completions, trainer_state, **_):
        if trainer_state.global_step and isinstance(fault, type):
            raise fault
        return [fault if trainer_state.global_step else 0] * len(completions)

    with pytest.raises(RewardError, match=r"failing (raised|returned)"):
        train_with(model_folder, rewards=failing)
    assert tiny.saved_steps(tmp_path / "run") == [1]


@pytest.mark.parametrize("line", ["import sys; sys.exit(0)", "import asyncio; raise asyncio.CancelledError"])
def test_a_module_that_exits_on_import_fails_the_run(refusal, tmp_path, line):
    (tmp_path / "exits.py").write_text(line)
    importlib.invalidate_caches()
    assert "cannot be imported" in refusal("reward.function=exits.reward")


@pytest.mark.parametrize(
    ("owner", "method", "saved"),
    [(RolloutWorker, "roll_out", [2]), (Learner, "step", [2]), (trainer, "update_metrics", [])],
)
def test_a_lack_of_memory_saves_the_run_unless_the_weights_are_between_two_steps(
    refusal, monkeypatch, tmp_path, owner, method, saved
):
    calls, work = itertools.count(1), getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given: torch.empty(2**58) if next(calls) == 3 else work(*given))
    message = refusal("run.dir=run")
    assert "ran out of memory" in message
    assert "rlvr train resume=" in message
    assert tiny.saved_steps(tmp_path / "run") == saved
