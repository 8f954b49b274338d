"""rlvr's own training loop, timed by its own metrics."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.workload import LEARNING_RATE, TEMPERATURE, TOP_P, Batch, Report, Timing, Work, peak_bytes
from rlvr.api import prepare
from rlvr.engine.memory import training_needs
from rlvr.models.folder import open_model
from rlvr.session import open_session
from rlvr.trainer import train as take_steps


class Repeater:
    """An environment that takes no time, and gives the same observation at every turn."""

    def __init__(self, task: dict[str, Any], seed: int) -> None:
        self._observation = task["observation"]

    def step(self, action: str) -> str:
        return self._observation

    def score(self) -> float:
        return 0.0


def sample(work: Work, batches: Sequence[Batch], report: Report) -> None:
    _run(work, batches, report, "sample_seconds")


def train(work: Work, batches: Sequence[Batch], report: Report) -> None:
    _run(work, batches, report, "step_seconds")


def _run(work: Work, batches: Sequence[Batch], report: Report, clock: str) -> None:
    resident, scored = psutil.Process().memory_info().rss if work.device == "cpu" else 0, defaultdict(count)

    def score(response: str, task: dict[str, Any]) -> float:
        return float(task["mixed"] and next(scored[task["place"]]) % 2)

    def end_turn(step: dict[str, Any]) -> bool:
        mixed = sum(prompt.mixed for prompt in batches[step["step"] - 1])
        if step["mixed_groups"] != mixed or step["logprob_gap_alarm"] or step["update_skipped"]:
            raise RuntimeError(f"this step did not do the work that it was given: {step}")
        report(Timing(step[clock], step["sampled_tokens"], peak_bytes(work), budget, step["decode_passes"]))
        return step["step"] == len(batches)

    scratch = Path(tempfile.mkdtemp())
    rows = [
        {"problem": prompt.text, "mixed": prompt.mixed, "place": place, "observation": work.observation}
        for place, prompt in enumerate(prompt for batch in batches for prompt in batch)
    ]
    settings = {
        "model.dtype": work.dtype,
        "lora.rank": work.lora_rank,
        "device": work.device,
        "data.shuffle": False,
        "prompt.template": "{problem}",
        "rollout.group_size": work.group_size,
        "rollout.temperature": TEMPERATURE,
        "rollout.top_p": TOP_P,
        "rollout.max_new_tokens": work.new_tokens,
        "env.max_turns": work.turns,
        "optim.lr": LEARNING_RATE,
        "train.steps": len(batches) + 1,  # the last step saves before its callback
        "train.prompts_per_step": len(batches[0]),
        "checkpoint.every": 0,
        "run.dir": str(scratch / "run"),
        "wandb.mode": "disabled",
    }
    model = work.model if work.may_stop else _without_stop_tokens(work.model, scratch / "model")
    task = {"env": Repeater} if work.turns > 1 else {"rewards": score}
    given = {"model": model, "data": rows, **task, "callbacks": [end_turn], "settings": settings | dict(work.settings)}
    with open_session("train", *prepare("train", given)) as (runtime, session):
        plan = runtime.plan
        budget = resident + sum(training_needs(plan.footprint, plan.step_shape, None, plan.sizes).values())
        take_steps(runtime, session)


def _without_stop_tokens(name: str, target: Path) -> Path:
    folder = open_model(name)
    target.mkdir()
    folder.write_small_files(target, folder.general.config.dtype or torch.float32)
    for weights in folder.base.fetch().glob("model*.safetensors*"):
        (target / weights.name).symlink_to(weights.resolve())
    for file in ("special_tokens_map.json", "chat_template.jinja"):  # the end of a turn is a stop token too
        (target / file).unlink(missing_ok=True)
    for path in target.glob("*config.json"):
        unset = {"eos_token": None, "chat_template": None} if "tokenizer" in path.name else {"eos_token_id": None}
        path.write_text(json.dumps(json.loads(path.read_bytes()) | unset), encoding="utf-8")
    return target
