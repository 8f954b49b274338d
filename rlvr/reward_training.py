"""`rlvr reward-model`: learn to tell a run's passes from its failures."""

import json
import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch

from rlvr.config import Config
from rlvr.config.inputs import LORA_RATE_FACTOR
from rlvr.console import say
from rlvr.data import preferences
from rlvr.data.preferences import Contest, pair_accuracy, scored, scored_by
from rlvr.data.problems import identity
from rlvr.errors import UserError, impossible
from rlvr.hardware import free_bytes, pick_device
from rlvr.models.lora import ADAPTER_CONFIG
from rlvr.rewards.judges.reading import load_judge
from rlvr.rewards.judges.reward_model import Scorer
from rlvr.runs.checkpoints import write_record
from rlvr.runs.folder import ROLLOUTS, RunFolder
from rlvr.runs.history import History, Ledger, Stage, open_checked
from rlvr.runs.naming import NamedRun, model_path
from rlvr.runs.records import stored_group
from rlvr.runs.shapes import RolloutLine
from rlvr.runs.stored import StoredRun
from rlvr.text import user_path

_BYTES_TO_TRAIN = 12  # a parameter, beside its weight: a gradient and two moments in float32


@dataclass(frozen=True)
class Recipe:
    output: str | None = None
    model: str | None = None
    epochs: int = 2
    lr: float | None = None
    seed: int = 0
    device: str = "auto"


def train_reward_model(named: NamedRun, recipe: Recipe) -> dict[str, object]:
    """From the run's steps up to the one that is named. Returns the summary that it prints."""
    run = named.folder
    stored = StoredRun(run, run.read_manifest())
    config = stored.config
    # A reward model trains all its weights, for which an adapter's rate is too high.
    is_lora = config.lora.rank or run.has_adapter or Path(config.model.name, ADAPTER_CONFIG).is_file()
    lr = config.optim.lr / (LORA_RATE_FACTOR if is_lora else 1) if recipe.lr is None else recipe.lr
    if not 1 <= recipe.epochs <= 1000:
        raise impossible("--epochs", recipe.epochs, "from 1 to 1000")
    if not 0 <= lr <= 1:
        raise impossible("--lr", lr, "from 0 to 1")
    output = user_path(recipe.output).absolute() if recipe.output else run.path / "reward-model"
    if output.exists():
        raise UserError(f"{output} exists, and is never overwritten. Name a new folder with --output.")
    training, held_out = preferences.split(_contests(run, named.step or math.inf))
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=output.parent) as scratch:
        name = model_path(recipe.model) if recipe.model else _own_checkpoint(named)
        history = _history(name)
        scorer = _untrained(name, config, pick_device(recipe.device))
        for contest in (*training, *held_out):
            sealed = history.sealed.find(contest.problem)
            if cause := f"the problem is sealed ({sealed})" if sealed else scorer.fault(contest.problem):
                raise UserError(f"{contest.problem.origin}: {cause}. Choose another --model.")
        say(f"Training {scorer.folder.name} on {_size(training)}; holding out {_size(held_out)}")
        _fit(scorer, training, recipe, lr)
        seen = [scored(scorer, contest) for contest in training]
        summary = {
            "pair_accuracy": pair_accuracy(scored(scorer, contest) for contest in held_out),
            "shorter_wins": pair_accuracy(scored_by(lambda text: -len(text), contest) for contest in held_out),
            "pairs": sum(contest.pairs for contest in held_out),
            "problems": _problems(held_out),
            "training_pair_accuracy": pair_accuracy(seen),
            "training_pairs": sum(contest.pairs for contest in training),
            "training_problems": _problems(training),
        }
        origin = {"run_id": stored.manifest["run_id"], "epochs": recipe.epochs, "lr": lr, "seed": recipe.seed}
        scorer.save(Path(scratch, "model"), preferences.threshold(seen), {**origin, **summary})
        _leave_history(Path(scratch, "model"), history, stored, training)
        Path(scratch, "model").rename(output)
    say(
        "Held-out pair accuracy {pair_accuracy:.3f}, against {training_pair_accuracy:.3f} in training. "
        "Choosing the shorter response gets {shorter_wins:.3f}.".format(**summary)
    )
    say(f"To train on it, add: reward.name=reward_model judge.reward_model={output}")
    print(json.dumps(result := {**summary, "folder": str(output)}))
    return result


def _contests(run: RunFolder, last: float) -> list[Contest]:
    groups = groupby(run.between(ROLLOUTS, 1, last, RolloutLine), lambda record: (record["step"], record["group"]))
    found = list(preferences.contests(stored_group(list(records)) for _, records in groups))
    if (problems := _problems(found)) < 2:
        raise UserError(
            f"A reward model needs groups with both a pass and a failure, on two problems or more, and {run.path} has "
            f"them on {problems}. Give a run whose mixed_groups are above 0."
        )
    return found


def _own_checkpoint(run: NamedRun) -> str:
    if not run.checkpoints.steps():
        raise UserError(f"{run.folder.path} has no checkpoint to start from. Name a model with --model.")
    return str(run.checkpoint())


def _history(name: str) -> History:
    try:
        return open_checked(name)[1]
    except UserError as error:
        raise UserError(str(error).replace("model.name=", "--model=")) from error


def _leave_history(folder: Path, history: History, stored: StoredRun, trained: Sequence[Contest]) -> None:
    """A reward model is a checkpoint too: its bytes are checked when it is loaded, and it may be trained further."""
    stage = Stage.begin(
        uuid.uuid4().hex[:12], "reward-model", stored.config, stored.manifest["reward"], stored.sealed()
    )
    problems = [contest.problem.text for contest in trained]
    (ledger := Ledger(history, stage, problems)).add(problems)
    ledger.history(stage.step).write(folder)
    write_record(folder, {"step": stage.step, "run_id": stage.run_id})


def _untrained(name: str, config: Config, device: torch.device) -> Scorer:
    folder, model = load_judge("--model", name, device)
    if not folder.tokenizer.stop_ids:
        raise UserError(f"{name} names no end-of-text token, at which a score is read. Choose another --model.")
    needed, free = _BYTES_TO_TRAIN * sum(parameter.numel() for parameter in model.parameters()), free_bytes(device)
    if needed > free:
        raise UserError(
            f"Training {name} takes {needed / 2**30:.1f} GiB more, and {device} has {free / 2**30:.1f} GiB free. "
            "Choose a smaller --model."
        )
    return Scorer(folder, model, config.prompt, torch.zeros(folder.spec.hidden, device=device))


def _fit(scorer: Scorer, training: Sequence[Contest], recipe: Recipe, lr: float) -> None:
    steps = math.ceil(recipe.epochs * len(training) / preferences.GROUPS_PER_STEP)
    losses, shown = [], time.monotonic()
    for step, loss in enumerate(preferences.fit(scorer, training, recipe.epochs, lr, recipe.seed), 1):
        if not math.isfinite(loss):
            raise UserError(f"The reward model's loss is not finite at step {step}. Lower --lr.")
        losses.append(loss)
        if step == steps or time.monotonic() > shown + 10:
            say(f"step {step}/{steps} | loss {fmean(losses):.3f}")
            losses, shown = [], time.monotonic()


def _problems(contests: Sequence[Contest]) -> int:
    return len({identity(contest.problem.text) for contest in contests})


def _size(contests: Sequence[Contest]) -> str:
    return f"{sum(contest.pairs for contest in contests)} pairs of {_problems(contests)} problems"
