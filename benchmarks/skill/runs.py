"""One run of each contender, in a process of its own."""

import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlvr
from benchmarks.skill.referee import Point, Referee, Rules, Task, held_out_accuracy, skill_config

LIBRARIES = TRL, OURS = "trl", "rlvr.trl"
RECIPE = "experiment=skill"


@dataclass(frozen=True)
class Entry:
    contender: str
    seed: int
    rate: float | None = None
    prompts: int | None = None  # in a step
    micro_batch: int | None = None  # in rollouts
    changes: str | None = None  # to the recipe, which takes none of the three above: "optim.lr=1e-4 lora.rank=null"


@dataclass(frozen=True)
class Result:
    entry: Entry
    points: list[Point]
    reached: Point | None  # the first that has the accuracy


def load(task: Task) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32), AutoTokenizer.from_pretrained(
        task.model
    )


def run_apart(entry: Entry, task: Task, rules: Rules) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, entry, task, rules).result()


def run(entry: Entry, task: Task, rules: Rules) -> Result:
    """The clock starts once the libraries are imported and the model is loaded, so a trainer's set-up counts."""
    train, (model, tokenizer) = _recipe if entry.contender == RECIPE else _script(entry.contender), load(task)
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        print(entry, flush=True)
        referee = Referee(rules, partial(held_out_accuracy, model, tokenizer, task))
        train(model, tokenizer, task, entry, folder, referee.after_step)
    return Result(
        entry, referee.points, next((point for point in referee.points if point.accuracy >= rules.accuracy), None)
    )


def _script(library: str) -> Callable[..., None]:
    path, names = Path(__file__).with_name("script.py"), dict[str, Any]()
    source = path.read_text(encoding="utf-8").replace("\nfrom trl import ", f"\nfrom {library} import ")
    exec(compile(source, path, "exec"), names)
    return names["train"]


def _recipe(
    model: Any, tokenizer: Any, task: Task, entry: Entry, folder: str, after_step: Callable[[int], bool]
) -> None:
    """PEFT puts the experiment's adapter into the model, so that the referee sees it while it is trained."""
    changes = {key: json.loads(value) for key, value in (word.split("=") for word in (entry.changes or "").split())}
    if (lora := skill_config(task.model, changes).lora).rank:
        torch.manual_seed(entry.seed)
        model = get_peft_model(model, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"))
    problems = [{"problem": row["prompt"][-1]["content"], "answer": row["answer"]} for row in task.train]
    settings = {
        "experiment": "skill",
        "seed": entry.seed,
        "device": "cpu",
        "train.steps": 10_000,
        "eval.every": 0,
        "checkpoint.every": 0,
        "run.dir": f"{folder}/run",
        "wandb.mode": "disabled",
    }

    def report(step: dict[str, Any]) -> bool:
        return after_step(sum(step["reasons"].values()))

    rlvr.train(model=model, tokenizer=tokenizer, data=problems, callbacks=[report], settings=settings | changes)
