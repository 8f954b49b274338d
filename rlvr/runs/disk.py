"""What a run will write to the disk, said before its first step."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from rlvr.config import Config
from rlvr.console import say, warn
from rlvr.errors import UserError
from rlvr.runs.checkpoints import PARTIAL
from rlvr.runs.claim import START

FALLBACKS = 1  # checkpoints before the newest from which a resume may go on, if that one is damaged
_BYTES_A_TOKEN, _BYTES_A_ROLLOUT = 11, 400  # in rollouts.jsonl: an id and its text; the line's other keys


@dataclass(frozen=True)
class DiskNeeds:
    """In bytes."""

    model: int  # of one checkpoint, without the optimiser's state
    optimizer: int
    checkpoints: int  # all that are there at one time, at the most
    logs: int  # if every rollout is as long as it may be


def disk_needs(
    config: Config,
    steps: range,
    parameters: int,
    width: int,
    other_files: int,
    evaluates: bool,
    rollouts: int,
    tokens: float,
) -> DiskNeeds:
    """`width` is the bytes of a weight as it is computed with. A step has `rollouts`, each of that many `tokens`."""
    width = 4 if config.optim.master_weights else width
    model, optimizer = parameters * width + other_files, parameters * 2 * (1 if config.optim.state == "8bit" else width)

    def due(every: int) -> int:
        return (steps.stop - 2) // every - (steps.start - 1) // every if every else 0

    # The last step is saved, and so is any evaluation's, if it is the best. A new checkpoint comes before an old goes.
    periods = config.checkpoint.every, config.eval.every if evaluates else 0
    saves = 1 + sum(map(due, periods)) - due(math.lcm(*periods))
    held = min(saves, config.checkpoint.keep + evaluates + 1)
    with_state = held if config.checkpoint.optimizer == "all" else min(held, FALLBACKS + 2)
    logs = len(steps) * rollouts * (_BYTES_A_ROLLOUT + round(_BYTES_A_TOKEN * tokens))
    return DiskNeeds(model, optimizer, held * model + with_state * optimizer, logs)


def announce_disk(folder: Path, needs: DiskNeeds) -> None:
    """A run that could not save even once is refused, since all its work would be lost."""
    disk, one = shutil.disk_usage(folder), needs.model + needs.optimizer
    known = disk.total > 0  # some network drives report nothing
    free = disk.free + _size_of(folder / PARTIAL)  # the next save first deletes one that a kill cut short
    start = _size_of(folder / START)
    copy = f", beside {in_units(start)} for a copy of the starting model" if start else ""
    say(
        f"Disk: up to {in_units(needs.checkpoints)} of checkpoints, at {in_units(one)} each, and about "
        f"{in_units(needs.logs)} of logs{copy}" + (f"; {in_units(free)} is free" if known else "")
    )
    if known and free < one:
        raise UserError(
            f"A checkpoint takes {in_units(one)}, and {folder} has {in_units(free)} free. Choose another run.dir, "
            "free some space, as rlvr clean does for finished runs, or train an adapter with lora.rank=16."
        )
    if known and free < needs.checkpoints:
        warn(
            "The disk may fill up, which would stop the run at its last checkpoint. Free some space, or set "
            "checkpoint.keep=1 and checkpoint.optimizer=last."
        )


def in_units(size: float) -> str:
    power = min(max(1, int(math.log(max(size, 1), 1024))), 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
