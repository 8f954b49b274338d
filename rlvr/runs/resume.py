"""Where a stored run picks up again, and whether it is still the same run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlvr.config import Config, flatten
from rlvr.config.schema import as_settings
from rlvr.console import say, warn
from rlvr.errors import UserError
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.folder import METRICS, REWOUND, RunFolder
from rlvr.runs.settings import differences, frozen, recorded_settings


@dataclass(frozen=True)
class Resume:
    manifest: dict[str, Any]
    checkpoints: Checkpoints
    step: int  # of the newest sound checkpoint; 0 if there is none
    logged: int  # the last step in the logs
    unusable: dict[int, str]  # newer checkpoints, and what is wrong with each

    @property
    def latest(self) -> dict[str, Any]:
        """The set-up and reward under which the run last went on."""
        return [self.manifest, *self.manifest["resumes"]][-1]

    def check_same(self, found: Mapping[str, Any]) -> None:
        """Refuse if one of the manifest's entries in `found` has changed."""
        if changes := differences({key: self.manifest[key] for key in found}, found):
            raise _refusal(self.checkpoints.run, changes)

    def check_code(self, code: Mapping[str, Any], allow_change: bool) -> None:
        """`code` identifies the reward, and the user's own advantages and loss."""
        recorded = {key: self.latest[key] for key in code if key in self.latest}
        changes = differences(recorded, code)
        before, now = (
            {key: value for key, value in flatten(each).items() if not key.endswith("source_hash")}
            for each in (recorded, code)
        )
        if "components" in code["reward"]:  # its fingerprint covers the source hashes too
            before["reward.fingerprint"] = now["reward.fingerprint"]
        repairable = before == now  # only the user's own code has changed
        if changes and not (repairable and allow_change):
            hint = " If you have only repaired your code, add reward.allow_change=true." if repairable else ""
            raise _refusal(self.checkpoints.run, changes, hint)

    def go_back(self) -> None:
        """Leave the folder as it was after `step`. What came later is moved aside, not deleted."""
        for step, fault in self.unusable.items():
            aside = self.checkpoints.set_aside(step)
            warn(f"The checkpoint of step {step} cannot be used: {fault}. It is now called {aside.name}.")
        self.checkpoints.run.rewind(self.step)
        say(f"Resuming after step {self.step}")
        if self.logged > self.step:
            say(f"Steps {self.step + 1} to {self.logged} have no checkpoint. Their log lines are now in {REWOUND}/.")


def find_resume(run: RunFolder, command: str, config: Config) -> Resume:
    """Changes nothing on the disk, since the resume may yet be refused."""
    manifest = run.read_manifest()
    if manifest["command"] != command:
        raise UserError(
            f"{run.path} is a run of rlvr {manifest['command']}, and only that resumes it. To start a new run from "
            "its weights, give a checkpoint as model.name."
        )
    if changes := differences(frozen(recorded_settings(manifest)), flatten(as_settings(config))):
        raise _refusal(run, changes)
    checkpoints = Checkpoints(run, manifest["run_id"])
    step, unusable = 0, {}
    for candidate in reversed(checkpoints.steps()):
        if (fault := checkpoints.fault(candidate)) is None:
            step = candidate
            break
        unusable[candidate] = fault
    if unusable and not step:
        newest = max(unusable)
        raise UserError(
            f"{checkpoints.path(newest)} cannot be used: {unusable[newest]}, and there is no sound checkpoint before "
            "it. Restore it, or move the run's step-* folders away to start again from the beginning."
        )
    if step > config.train.steps:
        raise UserError(f"{run.path} is at step {step}, past train.steps={config.train.steps}. Raise train.steps.")
    logged = {record["step"] for record in run.stream(METRICS)}
    if missing := set(range(1, step + 1)) - logged:
        raise UserError(
            f"{run.path / METRICS} lacks step {min(missing)}, though the run reached step {step}. Restore it, or "
            f"start a new run with model.name={checkpoints.path(step)}."
        )
    return Resume(manifest, checkpoints, step, max(logged, default=0), unusable)


def _refusal(run: RunFolder, changes: list[str], hint: str = "") -> UserError:
    return UserError(
        f"{run.path} cannot be resumed: {'; '.join(changes)}. Restore that, or start a new run from a checkpoint "
        f"with model.name.{hint}"
    )
