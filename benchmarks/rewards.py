"""What slow rewards add to a step: 32 rollouts, each of whose rewards waits 0.25 s. The target is under 1 s.

The model is the built-in tiny one, so that the waiting stands out. The exit status is 1 if the target is missed.
"""

import asyncio
import contextlib
import io
import sys
import tempfile
import time
from statistics import median
from typing import Any

import rlvr

WAIT, TARGET = 0.25, 1.0


def at_once(response: str, task: dict[str, Any]) -> float:
    return len(response) % 2


def waiting(response: str, task: dict[str, Any]) -> float:
    time.sleep(WAIT)
    return at_once(response, task)


async def awaiting(response: str, task: dict[str, Any]) -> float:
    await asyncio.sleep(WAIT)
    return at_once(response, task)


def step_seconds(reward: Any, concurrency: int | None = None) -> float:
    settings = {"data": "arithmetic", "prompt": "plain", "tiny.steps": 20, "rollout.max_new_tokens": 8, "eval.every": 0}
    settings |= {"train.steps": 3, "train.prompts_per_step": 4, "reward.concurrency": concurrency}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = rlvr.train(
            model="tiny", rewards=reward, settings=settings | {"run.dir": folder, "wandb.mode": "disabled"}
        )
        return median(metrics["step_seconds"] for metrics in run.metrics)


def main() -> int:
    base = step_seconds(at_once)
    together = {"async": step_seconds(awaiting), "plain, reward.concurrency=32": step_seconds(waiting, 32)}
    print(f"A step with no waiting takes {base:.2f} s.")
    for name, seconds in {**together, "plain, one at a time": step_seconds(waiting)}.items():
        print(f"{name}: {seconds - base:+.2f} s")
    return int(max(together.values()) - base >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
