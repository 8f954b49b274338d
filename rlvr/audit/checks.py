"""The checklist, and the checks that need more than the logs: the config, the data, the reward or a checkpoint."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch.utils._pytree import tree_leaves

from rlvr.algo.custom import custom_advantages
from rlvr.audit import logs
from rlvr.audit.logs import Skipped
from rlvr.config import flatten
from rlvr.config.values import each_of
from rlvr.console import say
from rlvr.data.dataset import Dataset
from rlvr.data.overlap import ProblemSet
from rlvr.errors import MissingObject, UserError, first_line
from rlvr.models.folder import ModelFolder, open_model
from rlvr.models.policies import load_merged
from rlvr.rewards.composite import Composite
from rlvr.rewards.contracts import CORRECTION, corrected
from rlvr.rewards.loading import open_reward
from rlvr.runs.checkpoints import provenance
from rlvr.runs.folder import CONFIG, EVALS, METRICS, ROLLOUTS, UNSEALINGS
from rlvr.runs.history import History, read_history, verify_judges
from rlvr.runs.reading import check_inputs, inputs_record, load_stored
from rlvr.runs.records import stored_problem
from rlvr.runs.settings import differences, objects_named, recorded_settings
from rlvr.runs.stopping import interruptible
from rlvr.runs.stored import StoredRun
from rlvr.runs.unchanged import place
from rlvr.types import Objects, Prompt
from rlvr.user_code import find_function

_FAULTS_SHOWN = 3


class _NotCheckable(Exception):
    """The check needs something from outside the run folder, and the audit stands without it."""


def audit(stored: StoredRun, objects: Objects, step: int | None) -> int:
    """The checkpoint of `step` is reloaded as well as the last. Returns the exit status."""
    run = _Audit(stored, objects)
    checks: dict[str, Callable[[], Iterator[str]]] = {
        "config.yaml is the frozen config": run.frozen_config,
        "The manifest is the one that the checkpoints were written under": run.manifest_unchanged,
        "The reward is the recorded contract": run.contract,
        "Every step has its metrics and all its rollouts": run.counts,
        "Prompts and responses are what their token ids spell": run.texts,
        "Problems and references are the data's, in the seed's order": run.problems,
        "Every rollout scores as recorded": run.rewards,
        "Advantages follow from the rewards": run.advantages,
        "Step metrics follow from the rollouts": lambda: logs.metrics(stored),
        "Every step had the rate that the run or its resume recorded": lambda: logs.rates(stored),
        "Every step ran on the recorded device": run.device,
        "No sealed problem was sampled": run.sealed,
        "Checkpoints are whole, and the last one reloads": lambda: run.checkpoints_whole(step),
    }
    with interruptible():
        outcomes = [_outcome(claim, check) for claim, check in checks.items()]
    failed, skipped = outcomes.count("FAIL"), outcomes.count("skip")
    if unsealings := stored.folder.records(UNSEALINGS):
        say(f"Evaluations of this run's checkpoints on sealed problems: {len(unsealings)}; see {UNSEALINGS}.")
    if skipped:
        say(f"Checks that could not be made, or not in full: {skipped}.")
    say(f"The audit failed {failed} of {len(checks)} checks." if failed else f"The run holds: {run.extent()}.")
    return int(failed > 0)


def _outcome(claim: str, check: Callable[[], Iterator[str]]) -> str:
    try:
        findings = list(check())
    except (_NotCheckable, MissingObject) as cause:
        findings = [Skipped(cause)]
    except (UserError, OSError) as error:
        findings = [f"It cannot be checked: {error}"]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        findings = [f"A record is malformed: {type(error).__name__}: {first_line(error)}"]
    faults = [finding for finding in findings if not isinstance(finding, Skipped)]
    notes = dict.fromkeys(finding for finding in findings if isinstance(finding, Skipped))
    say(f"[{(outcome := 'FAIL' if faults else 'skip' if notes else ' ok ')}] {claim}")
    more = [f"... and {len(faults) - _FAULTS_SHOWN} more"] * (len(faults) > _FAULTS_SHOWN)
    for line in (*faults[:_FAULTS_SHOWN], *more, *notes):
        say(f"       {' '.join(line.splitlines())}")
    return outcome


class _Audit:
    """Each check yields what it finds wrong."""

    def __init__(self, stored: StoredRun, objects: Objects) -> None:
        self.stored, self.objects = stored, objects
        self.run, self.config, self._checkpoints = stored.folder, stored.config, stored.checkpoints

    def frozen_config(self) -> Iterator[str]:
        if not (self.run.path / CONFIG).is_file():
            yield f"{CONFIG} is missing"
        recorded, found = recorded_settings(self.stored.manifest), flatten(self.run.read_settings())
        yield from differences(recorded, found)
        yield from (f"{key} has been added" for key in found.keys() - recorded.keys())

    def manifest_unchanged(self) -> Iterator[str]:
        contracts = [entry["reward"] for entry in self.stored.entries]
        sha256 = provenance(self.stored.manifest)["manifest_sha256"]
        for step, record in self._checkpoints.records().items():
            if record["manifest_sha256"] != sha256 or record["reward"] not in contracts:
                yield f"{self._checkpoints.path(step).name} was written under another"

    def contract(self) -> Iterator[str]:
        recorded, current = self.stored.at(self._last_step + 1, "reward"), self._reward.contract
        return iter(differences(corrected(recorded, current), current))

    def counts(self) -> Iterator[str]:
        yield from logs.counts(self.stored, reached=max(self._checkpoints.steps(), default=0))
        sizes = {entry["data"]["dev"]["problems"] for entry in self.stored.entries if "data" in entry}
        for record in self.run.stream(EVALS):
            if record["step"] > self._last_step or record["problems"] not in sizes:
                yield f"the evaluation at step {record['step']} is not of this run's steps and development set"

    def texts(self) -> Iterator[str]:
        return logs.texts(self.stored, self._folder)

    def problems(self) -> Iterator[str]:
        if isinstance(self._data, str):
            raise _NotCheckable(self._data)
        return logs.problems(self.stored, self._data.train)

    def rewards(self) -> Iterator[str]:
        if not self.config.reward.repeatable:
            raise _NotCheckable("The run has reward.repeatable=false, so the same score is not expected again.")
        if corrected(latest := self.stored.latest("reward"), self._reward.contract) != latest:
            raise _NotCheckable(f"{CORRECTION}.")
        if not self.config.reads_rows:
            return logs.rewards(self.stored, self._reward, None)
        if isinstance(self._data, str):
            raise UserError(f"the reward reads the data's rows. {self._data}")
        return logs.rewards(self.stored, self._reward, self._data.train)

    def advantages(self) -> Iterator[str]:
        if not (path := self.config.loss.advantages):
            return logs.advantages(self.stored)
        custom = find_function("loss.advantages", path, self.objects.code)
        return logs.advantages(self.stored, custom_advantages(custom.name, custom.function))

    def device(self) -> Iterator[str]:
        for record in self.run.stream(METRICS):
            if record["device"] != (recorded := self.stored.at(record["step"], "device")).partition(":")[0]:
                yield f"step {record['step']} ran on {record['device']}, and the manifest says {recorded}"
        used = self.stored.at(self._last_step + 1, "device")
        if self.config.device != "auto" and not used.startswith(self.config.device):
            yield f"the config asks for {self.config.device}, and the manifest says {used}"

    def sealed(self) -> Iterator[str]:
        """Its ancestors' seals count too."""
        sealed_here = ProblemSet(dict.fromkeys(self.stored.sealed(), "in this run"))
        seal = sealed_here | self._history.sealed if self._checkpoints.steps() else sealed_here
        for record in self.run.stream(ROLLOUTS):
            if origin := seal.find(stored_problem(record)):
                yield f"{place(record)}: the problem is sealed ({origin})"

    def checkpoints_whole(self, named: int | None) -> Iterator[str]:
        last, checkpoints = self._last_checkpoint, self._checkpoints
        if self._last_step == self.config.train.steps != last:
            yield f"the last step has no checkpoint: {checkpoints.path(self._last_step).name} is missing"
        # An older folder with no record has been pruned, and holds only files that the user put there.
        steps = [step for step in checkpoints.steps() if step == last or checkpoints.record(step)]
        faults = {step: fault for step in steps if (fault := checkpoints.fault(step))}
        yield from (f"{checkpoints.path(step).name}: {fault}" for step, fault in faults.items())
        for step in {last, named or last} - faults.keys():
            folder = self._folder if step == last else open_model(str(checkpoints.path(step)), None, self.config.model)
            lora = folder.lora
            weights = lora.weights().items() if lora else load_merged(folder, torch.float32).named_parameters()
            yield from (f"{name} is not finite" for name, weight in weights if not weight.isfinite().all())
            moments = tree_leaves(checkpoints.read_optimizer(step)) if checkpoints.has_optimizer(step) else []
            if not all(moment.isfinite().all() for moment in moments if isinstance(moment, torch.Tensor)):
                yield "the optimiser's state is not finite"

    def extent(self) -> str:
        devices = " and ".join(dict.fromkeys(entry["device_name"] for entry in self.stored.entries))
        return f"{self._last_step} of {self.config.train.steps} steps, on {devices}"

    @cached_property
    def _last_step(self) -> int:
        return max((record["step"] for record in self.run.stream(METRICS)), default=0)

    @cached_property
    def _last_checkpoint(self) -> int:
        if not (steps := self._checkpoints.steps()):
            raise UserError("the run has no checkpoint.")
        return steps[-1]

    @cached_property
    def _folder(self) -> ModelFolder:
        return open_model(str(self._checkpoints.path(self._last_checkpoint)), None, self.config.model)

    @cached_property
    def _history(self) -> History:
        return read_history(self._checkpoints.path(self._last_checkpoint))

    @cached_property
    def _reward(self) -> Composite:
        verify_judges(self.config)
        return open_reward(self.config, self.objects.code)

    @cached_property
    def _data(self) -> Dataset[Prompt] | str:
        """The run's data, or why it is not to be had."""
        if {*each_of(self.config.data.path), *each_of(self.config.data.dev_path)} & {*objects_named(self.config)}:
            raise MissingObject("The data is a Python object that a script gave to the run.")
        config, stored = self.config, self.stored
        try:
            data = load_stored(stored, self._reward, self.objects.data, self._folder, self._history)
        except MissingObject:
            raise
        except UserError as error:
            return f"The data cannot be loaded: {first_line(error)}."
        now = inputs_record(config, data, self._folder)
        if now["data"]["train"] == stored.latest("data")["train"]:
            return data
        try:
            check_inputs(stored, data, self._folder)
        except UserError:
            return "The data has changed since the run."
        raise _NotCheckable("The run read the data's rows under earlier rules.")
