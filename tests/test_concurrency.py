import asyncio
import random
import threading
import time
from functools import partial

import pytest

import rlvr
from rlvr.concurrency import Dispatcher
from rlvr.engine.scheduler import Engine
from rlvr.errors import RewardError
from rlvr.user_code import Call
from tests import tiny


def jobs(function, count):
    return [(Call("judge", f"row {index}"), partial(function, index)) for index in range(count)]


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 64), (3, 3), (100, 100)])
def test_async_calls_are_in_flight_together_up_to_the_limit(concurrency, expected):
    live, peak, full = set(), [0], asyncio.Event()

    async def judge(index):
        live.add(index)
        peak[0] = max(peak[0], len(live))
        if len(live) == expected:
            asyncio.get_running_loop().call_later(0.05, full.set)
        await full.wait()
        live.remove(index)
        return index

    assert Dispatcher(concurrency, timeout=60).run(jobs(judge, 130)) == list(range(130))
    assert peak == [expected]


def test_plain_functions_run_in_the_callers_thread_unless_concurrency_is_set():
    assert set(Dispatcher().run(jobs(lambda _: threading.get_ident(), 4))) == {threading.get_ident()}
    barrier = threading.Barrier(4, timeout=60)
    assert sorted(Dispatcher(4).run(jobs(lambda _: barrier.wait(), 8))) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("kind", ["plain", "async", "blocking"])
def test_a_call_that_takes_too_long_is_named_and_never_scored(kind):
    released = threading.Event()

    async def waiting(index):
        await asyncio.sleep(600 * (index == 0))

    async def blocking(index):
        released.wait()

    function = {"plain": lambda _: released.wait(), "async": waiting, "blocking": blocking}[kind]
    with pytest.raises(RewardError, match=r"judge gave no answer within reward.timeout=0.2 seconds on row 0"):
        Dispatcher(timeout=0.2).run(jobs(function, 3))
    released.set()


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("concurrency", [None, 2])
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # the calls after it are dropped
def test_a_failure_names_its_row_however_the_call_ran(error, concurrency):
    def plain(index):
        if index == 2:
            raise error

    async def awaited(index):
        plain(index)

    for function in (plain, awaited):
        with pytest.raises(RewardError, match=rf"judge raised {error.__name__} .* test_concurrency.py:\d+ on row 2"):
            Dispatcher(concurrency).run(jobs(function, 4))


def test_the_order_of_replies_changes_no_bit_of_a_run(model_folder, tmp_path):
    def run(name, delay, **settings):
        class Echo:
            def __init__(self, task, seed):
                self.seed = seed

            async def step(self, action):
                await asyncio.sleep(delay())
                return None if action[:1].isdigit() else str(self.seed % 7)

            def score(self):
                time.sleep(delay())
                return self.seed % 2

        async def judge(response, task):
            await asyncio.sleep(delay())
            return len(response) % 3

        settings |= {"prompt": "plain", "rollout.max_new_tokens": 3, "train.steps": 2, "train.prompts_per_step": 2}
        settings |= {"env.max_turns": 3, "optim.lr": 1e-3, "run.dir": name, "wandb.mode": "disabled"}
        data = tiny.write_problems(tmp_path / "problems.jsonl")
        return rlvr.train(
            model=model_folder, data=data, env=Echo, rewards=["environment", judge], settings=settings
        ).path

    tiny.assert_same_run(
        run("shuffled", lambda: random.random() / 50, reward={"concurrency": 16}),
        run("in-turn", lambda: 0, reward={"concurrency": 1}),
    )


def train_unevenly(model_folder, tmp_path, name="run", reward=None, **arguments):
    """Rollouts of very different lengths, so that they end out of order."""
    settings = {"prompt": "plain", "rollout.max_new_tokens": 60, "rollout.temperature": 5, "rollout.top_p": 1}
    settings |= {"train.steps": 1, "train.prompts_per_step": 3, "run.dir": name, "wandb.mode": "disabled"}
    data = tiny.write_problems(tmp_path / "problems.jsonl")
    return rlvr.train(model=model_folder, data=data, settings=settings | {"reward": reward or {}}, **arguments)


@pytest.mark.parametrize("kind", ["async", "threads", "episodes"])
def test_a_rollout_is_scored_while_others_are_still_sampled(model_folder, tmp_path, monkeypatch, kind):
    """The last rollout to end is held until another has been scored."""
    scored, released, release = threading.Event(), [], Engine.release

    def held(engine, request):
        if len(released) == 23:
            assert scored.wait(30)
        released.append(request)
        release(engine, request)

    def plain(response, task):
        scored.set()
        return len(response) % 2

    async def awaited(response, task):
        return plain(response, task)

    class Long:
        def __init__(self, task, seed):
            self.left = seed % 3

        def step(self, action):
            self.left -= 1
            return "1" if self.left >= 0 else None

        def score(self):
            return 0

    monkeypatch.setattr(Engine, "release", held)
    arguments = {
        "async": {"rewards": [awaited]},
        "threads": {"rewards": [plain], "reward": {"concurrency": 2}},
        "episodes": {"rewards": [awaited], "env": Long},
    }
    (metrics,) = train_unevenly(model_folder, tmp_path, **arguments[kind]).metrics
    assert len(released) == 24
    assert (metrics["env_seconds"] > 0) == (kind == "episodes")
    phases = ("sample", "env", "reward", "update")
    assert metrics["step_seconds"] == pytest.approx(sum(metrics[f"{phase}_seconds"] for phase in phases))


def test_a_plain_function_keeps_its_thread_and_order_and_a_batch_reward_its_one_call(model_folder, tmp_path):
    seen, rounds = [], []

    def plain(response, task):
        assert threading.current_thread() is threading.main_thread()
        seen.append(response)
        return len(seen) % 2

    def batch(completions, **_):
        rounds.append(completions)
        return [0] * len(completions)

    rollouts = tiny.read_log(train_unevenly(model_folder, tmp_path, rewards=[plain, batch]).path, "rollouts")
    lengths = [len(rollout["completion_ids"]) for rollout in rollouts]
    assert lengths != sorted(lengths)
    assert [seen] == rounds == [[rollout["response"] for rollout in rollouts]]


def test_after_a_failure_no_call_that_was_waiting_is_made():
    dispatcher, made = Dispatcher(), []
    dispatcher.submit(jobs(made.append, 1)[0], made.append)
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        dispatcher.run(jobs(lambda index: 1 / index, 2))
    assert dispatcher.run(jobs(str, 2)) == ["0", "1"]
    assert made == []
