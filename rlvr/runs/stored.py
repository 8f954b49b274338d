"""A stored run's manifest, read as a timeline: what held at each step, and what must still hold now."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlvr.config import Config, flatten
from rlvr.config.schema import build_config
from rlvr.console import warn
from rlvr.errors import UserError
from rlvr.rewards.contracts import CORRECTION, corrected
from rlvr.runs.folder import SEALED, RunFolder
from rlvr.runs.settings import differences, recorded_settings, relocated
from rlvr.types import Record

REPAIRED = " If you have only repaired your code, add reward.allow_change=true."


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    manifest: dict[str, Any]
    use: str = "used"  # completes "It cannot be ..."

    @property
    def config(self) -> Config:
        """As the manifest has it. Keys that are newer than the run take their defaults."""
        return build_config(relocated(recorded_settings(self.manifest), self.folder.path))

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
        for before, entry in zip(self.entries, self.entries[1:], strict=False):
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
        """At which the run has come to an end before: at its `train.steps` of the time, or at a callback's wish."""
        finished, last = set(self.manifest.get("finished", ())), flatten(self.manifest["config"]).get("train.steps")
        for entry in self.manifest["resumes"]:
            finished |= {entry["step"]} & {last}
            last = entry["changed"].get("train.steps", last)
        return finished

    def sealed(self) -> frozenset[str]:
        """The identities that the run itself seals."""
        identities = self.folder.read_sealed() if (self.folder.path / SEALED).is_file() else frozenset()
        if sealed_record(identities) not in [entry.get("sealed") for entry in self.entries]:
            raise UserError(f"{self.folder.path / SEALED} is not the list that the manifest records. Restore it.")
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


def has_user_code(code: Mapping[str, Any]) -> bool:
    """Built-in rewards are frozen by their fingerprints, while a user's code can change in ways that no hash shows."""
    return any(key.endswith("source_hash") for key in flatten(code))


def sealed_record(identities: Collection[str]) -> dict[str, Any]:
    return {"problems": len(identities), "sha256": hashlib.sha256("".join(sorted(identities)).encode()).hexdigest()}
