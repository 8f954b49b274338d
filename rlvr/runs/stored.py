"""A stored run's manifest, read as a timeline: what held at each step, and what must still hold now."""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from rlvr.config import Config, flatten
from rlvr.config.schema import build_config
from rlvr.console import warn
from rlvr.errors import UserError
from rlvr.rewards.contracts import CORRECTION, corrected
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, SEALED, RunFolder
from rlvr.runs.settings import RATE_AND_BATCH, differences, dotted, only, recorded_settings, relocated
from rlvr.runs.shapes import MetricsLine
from rlvr.types import Record

REPAIRED = " If you have only repaired your code, add reward.allow_change=true."


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    manifest: dict[str, Any]
    use: str = "used"  # completes "It cannot be ..."
    _configs: dict[int, Config] = field(default_factory=dict, init=False, compare=False)  # each is built once

    @property
    def config(self) -> Config:
        """As the manifest has it now. Keys that are newer than the run take their defaults."""
        return self._config_after(len(self.manifest["resumes"]))

    def config_at(self, step: int) -> Config:
        """The config under which `step` was last taken."""
        earlier = (count for count, entry in enumerate(self.manifest["resumes"], 1) if entry["step"] < step)
        return self._config_after(max(earlier, default=0))

    @property
    def supervised(self) -> bool:
        """Whether its rollouts are the targets of rlvr sft."""
        return self.manifest["command"] == "sft"

    def round_at(self, step: int) -> tuple[int, int]:
        """The groups in a round of that step, and the rollouts in each."""
        config = self.config_at(step)
        return config.train.prompts_per_step, 1 if self.supervised else config.rollout.group_size

    def has_all_rollouts(self, step: int) -> bool:
        rounds = next(
            (metrics.get("rounds", 1) for metrics in self.folder.between(METRICS, step, step, MetricsLine)), 1
        )
        logged = sum(1 for _ in self.folder.between(ROLLOUTS, step, step))
        return logged >= rounds * math.prod(self.round_at(step))

    @property
    def changed_midway(self) -> dict[str, str]:
        """The settings of rate and batch that were not the same at every step, each with its values in words."""
        if not self.manifest["resumes"]:
            return {}
        firsts = sorted({1, *(entry["step"] + 1 for entry in self.manifest["resumes"])})
        stretches = [(first, only(dotted(self.config_at(first)), RATE_AND_BATCH)) for first in firsts]
        told: dict[str, str] = {}
        for (_, before), (first, settings) in pairwise(stretches):
            for key in (key for key in settings if settings[key] != before[key]):
                told[key] = f"{told.get(key, before[key])}, then {settings[key]} from step {first}"
        return told

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder, self.manifest["run_id"])

    @property
    def entries(self) -> list[dict[str, Any]]:
        """Of the start, and of each resume."""
        return [self.manifest, *self.manifest["resumes"]]

    def latest(self, key: str, default: Any = None) -> Any:
        return next((entry[key] for entry in reversed(self.entries) if key in entry), default)

    def at(self, step: int, key: str, default: Any = None) -> Any:
        """The value under which `step` was last taken."""
        entries = (entry for entry in reversed(self.entries) if entry.get("step", -1) < step)
        return next((entry[key] for entry in entries if key in entry), default)

    def steps_before(self, changes: Callable[[Record, Record], object]) -> int:
        """How many of the logged steps came before the last resume that `changes` something from the entry before."""
        steps = 0
        for before, entry in pairwise(self.entries):
            steps = entry["step"] if changes(before, entry) else min(steps, entry["step"])
        return steps

    @property
    def steps_under_other_code(self) -> int:
        """A helper module can change while no recorded hash does, so the user's word counts too."""
        keys = "reward", "functions"
        return self.steps_before(
            lambda before, entry: entry.get("allow_change") or any(before.get(key) != entry.get(key) for key in keys)
        )

    @property
    def steps_on_other_rows(self) -> int:
        return self.steps_before(lambda _, entry: {"rows", "targets"} & {*entry.get("reread", ())})

    @property
    def finished_steps(self) -> set[int]:
        """At which the run has come to an end before: at its `train.steps` of the time, or early and in order."""
        finished, last = set(self.manifest.get("finished", ())), flatten(self.manifest["config"]).get("train.steps")
        for entry in self.manifest["resumes"]:
            finished |= {entry["step"]} & {last}
            last = entry["changed"].get("train.steps", last)
        return finished

    @property
    def finished(self) -> bool:
        """Whether the run has ended in order, at its last step or before, and has not been taken further since."""
        step, config = max(self.checkpoints.records(), default=0), self.config
        if not step or next(self.folder.between(METRICS, step + 1, math.inf), None):
            return False
        if step == config.train.steps:
            evaluates = config.eval.every and self.latest("data")["dev"]["problems"]
            return not evaluates or self.folder.has_step(EVALS, step)
        since_last_resume = step > self.latest("step", 0)  # earlier releases did not record what ended a run
        return step in self.manifest.get("finished", ()) and (since_last_resume or "ended_by" in self.manifest)

    @property
    def out_of_time(self) -> bool:
        """Whether its time budget ended it, so that a resume takes it further."""
        return self.manifest.get("ended_by") == "train.max_minutes"

    def sealed(self) -> frozenset[str]:
        """The identities that the run itself seals."""
        file = self.folder.path / SEALED
        identities = frozenset(file.read_text(encoding="ascii", errors="replace").split() if file.is_file() else ())
        if sealed_record(identities) not in [entry.get("sealed") for entry in self.entries]:
            raise UserError(f"{file} is not the list that the manifest records. Restore it.")
        return identities

    def check_code(self, code: Mapping[str, Any], allow_change: bool) -> None:
        """`code` identifies the reward, and the user's own advantages and loss."""
        recorded = {key: self.entries[-1][key] for key in code if key in self.entries[-1]}
        if (current := corrected(recorded["reward"], code["reward"])) != recorded["reward"]:
            warn(f"{CORRECTION}, and goes on under that.")
            recorded["reward"] = current
        changes = differences(recorded, code)
        before, now = (
            {key: value for key, value in flatten(record).items() if not key.endswith("source_hash")}
            for record in (recorded, code)
        )
        if "components" in code["reward"]:  # its fingerprint covers the source hashes too
            before["reward.fingerprint"] = now["reward.fingerprint"]
        repairable = before == now  # only the user's own code has changed
        if changes and not (repairable and allow_change):
            raise self.refusal(changes, REPAIRED if repairable else "")

    def refusal(self, changes: Sequence[str], hint: str = "") -> UserError:
        return UserError(
            f"{self.folder.path} cannot be {self.use}: {'; '.join(changes)}. Restore that, or start afresh with one of "
            f"its checkpoints as model.name.{hint}"
        )

    def _config_after(self, resumes: int) -> Config:
        if resumes not in self._configs:
            settings = recorded_settings({**self.manifest, "resumes": self.manifest["resumes"][:resumes]})
            self._configs[resumes] = build_config(relocated(settings, self.folder.path))
        return self._configs[resumes]


def has_user_code(code: Mapping[str, Any]) -> bool:
    """Built-in rewards are frozen by their fingerprints, while a user's code can change in ways that no hash shows."""
    return any(key.endswith("source_hash") for key in flatten(code))


def sealed_record(identities: Collection[str]) -> dict[str, Any]:
    return {"problems": len(identities), "sha256": hashlib.sha256("".join(sorted(identities)).encode()).hexdigest()}
