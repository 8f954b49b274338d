"""`rlvr train` itself, timed by its own metrics. Sampling is timed in steps in which no group is mixed."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import psutil
import torch

from benchmarks.workload import GROUP_SIZE, LEARNING_RATE, TEMPERATURE, TOP_P, Batch, Timing, Work, reward
from rlvr.cli.main import main
from rlvr.engine.cache import CacheShape
from rlvr.engine.footprint import footprint_of
from rlvr.engine.memory import GIB, Sizes, training_needs
from rlvr.models.folder import open_model, with_lora
from rlvr.runs.folder import RunFolder
from rlvr.runs.stored import StoredRun

_ROLLOUTS = count()


def score(response: str, task: dict[str, str]) -> float:
    return reward(task["mixed"] == "yes", next(_ROLLOUTS))


def sample(work: Work, batches: Sequence[Batch]) -> list[Timing]:
    return _timings(work, [[replace(each, mixed=False) for each in batch] for batch in batches], "sample_seconds")


def train(work: Work, batches: Sequence[Batch]) -> list[Timing]:
    return _timings(work, batches, "step_seconds")


def _timings(work: Work, batches: Sequence[Batch], clock: str) -> list[Timing]:
    resident = psutil.Process().memory_info().rss if work.device == "cpu" else 0
    with tempfile.TemporaryDirectory() as scratch:
        run = _run(work, batches, Path(scratch))
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
        budget = resident + _planned_bytes(work, batches, run)
    for step, batch in zip(steps, batches, strict=True):
        if step["mixed_groups"] != sum(each.mixed for each in batch) or step["logprob_gap_alarm"]:
            raise RuntimeError(f"this step did not do the work that it was given: {step}")
    return [Timing(step[clock], step["sampled_tokens"], int(step["peak_memory_gib"] * GIB), budget) for step in steps]


def _planned_bytes(work: Work, batches: Sequence[Batch], run: Path) -> int:
    manifest = RunFolder(run).read_manifest()
    config, sizes = StoredRun(RunFolder(run), manifest).config, Sizes(**manifest["sizes"])
    folder = with_lora(open_model(work.model, None, config.model), config.lora, config.seed)
    footprint = footprint_of(folder, torch.device(work.device), getattr(torch, work.dtype), optim=config.optim)
    prompts, longest = len(batches[0]), max(len(each.ids) for batch in batches for each in batch)
    step = CacheShape(prompts * GROUP_SIZE, prompts, longest, work.new_tokens)
    return sum(training_needs(footprint, step, None, sizes).values())


def _run(work: Work, batches: Sequence[Batch], scratch: Path) -> Path:
    rows = [{"problem": each.text, "mixed": "yes" if each.mixed else "no"} for batch in batches for each in batch]
    (scratch / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    _write_without_stop_tokens(work.model, scratch / "model")
    settings = {
        "model.name": scratch / "model",
        "model.dtype": work.dtype,
        "lora.rank": work.lora_rank or "null",
        "device": work.device,
        "data.path": scratch / "problems.jsonl",
        "data.shuffle": False,
        "prompt": "plain",
        "reward.function": f"{__name__}.score",
        "rollout.group_size": GROUP_SIZE,
        "rollout.temperature": TEMPERATURE,
        "rollout.top_p": TOP_P,
        "rollout.max_new_tokens": work.new_tokens,
        "optim.lr": LEARNING_RATE,
        "train.steps": len(batches),
        "train.prompts_per_step": len(batches[0]),
        "checkpoint.every": len(batches),
        "run.dir": scratch / "run",
        "wandb.mode": "disabled",
    }
    if main(["train", *(f"{key}={value}" for key, value in settings.items()), *work.overrides]):
        raise RuntimeError("rlvr train failed")
    return scratch / "run"


def _write_without_stop_tokens(name: str, target: Path) -> None:
    folder = open_model(name)
    target.mkdir()
    folder.write_small_files(target, folder.general.config.dtype or torch.float32)
    for weights in folder.base.fetch().glob("model*.safetensors*"):
        (target / weights.name).symlink_to(weights.resolve())
    (target / "special_tokens_map.json").unlink(missing_ok=True)
    for path in target.glob("*config.json"):
        unset = {"eos_token": None, "chat_template": None} if "tokenizer" in path.name else {"eos_token_id": None}
        path.write_text(json.dumps(json.loads(path.read_bytes()) | unset), encoding="utf-8")
