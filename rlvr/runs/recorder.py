"""Writes a run as it goes. Every rank calls this, the main one alone writes, and all learn of its faults."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from rlvr.algo.curriculum import PromptSampler
from rlvr.config.outputs import CheckpointConfig
from rlvr.console import say
from rlvr.distributed import Ranks
from rlvr.learner.optimizer import Optimizer, State
from rlvr.models.policy import Policy, Weights
from rlvr.runs.checkpoints import OPTIMIZER, ORDER, Checkpoints, provenance
from rlvr.runs.disk import FALLBACKS
from rlvr.runs.evals import best_step, best_steps, has_stalled
from rlvr.runs.folder import EVALS, RunFolder
from rlvr.runs.history import Ledger
from rlvr.runs.shapes import EvalLine
from rlvr.runs.stored import StoredRun
from rlvr.types import Record


@dataclass
class RunState:
    """All that a checkpoint saves. Randomness follows from the seed and the step, so it has no state."""

    step: int  # the last that was taken
    policy: Policy
    optimizer: Optimizer
    prompts: PromptSampler
    ledger: Ledger

    def write(self, masters: Weights, moments: State, folder: Path) -> None:
        """`masters` and `moments` are the optimiser's, collected from all ranks."""
        self.policy.save(folder, masters)
        torch.save(moments, folder / OPTIMIZER)
        (folder / ORDER).write_text(json.dumps(self.prompts.state()) + "\n", encoding="utf-8")
        self.ledger.history(self.step).write(folder)

    def restore(self, checkpoints: Checkpoints, step: int) -> None:
        """All but the weights and the ledger, which were made from the checkpoint's folder."""
        if checkpoints.has_optimizer(step):  # else the run has no step left to take
            self.optimizer.load_state_dict(checkpoints.read_optimizer(step))
        self.step, self.prompts = step, self.prompts.restored(checkpoints.read_order(step))


class Log(Protocol):
    def step(self, metrics: Record, rollouts: Iterable[Record]) -> Record:
        """Returns the metrics as they were written."""

    def evaluation(self, record: Record) -> None: ...


class Recorder:
    def __init__(
        self,
        run: RunFolder,
        manifest: Mapping[str, Any],
        config: CheckpointConfig,
        saved: int,
        log: Log | None,
        ranks: Ranks,
    ) -> None:
        """`saved` is the step of the newest checkpoint. Only the main rank has a `log`."""
        self.run, self._checkpoints, self._origin = run, Checkpoints(run, manifest["run_id"]), provenance(manifest)
        self._config, self._saved, self._log, self._lead = config, saved, log, ranks.lead
        self._manifest, self._finished = manifest, StoredRun(run, dict(manifest)).finished_steps
        self._gather = ranks.gather
        self._evals: list[Record] = self._lead(lambda: list(run.stream(EVALS, EvalLine)))

    def step(self, metrics: Record, rollouts: Iterable[Record]) -> Record:
        return self._lead(lambda: self._log.step(metrics, rollouts) if self._log else metrics)

    def nondeterministic(self, operation: str | None) -> None:
        """The manifest names the first operation that had no deterministic form, on any rank."""
        if "nondeterministic" not in self._manifest and (found := [*filter(None, self._gather(lambda: operation))]):
            self._amend(nondeterministic=found[0])

    def has_evaluated(self, step: int) -> bool:
        return any(record["step"] == step for record in self._evals)

    def has_stalled(self, patience: int | None) -> bool:
        return has_stalled(self._evals, patience)

    def evaluation(self, record: Record, state: RunState) -> None:
        """The best weights so far are written."""
        self._lead(lambda: self._log.evaluation(record) if self._log else None)
        self._evals.append(record)
        if best_step(self._evals) == state.step:
            self.write(state)

    def write(self, state: RunState) -> None:
        """A checkpoint, unless this step has one."""
        if self._saved != state.step:
            write = partial(state.write, *state.optimizer.collect())
            record = {**self._origin, "evaluations": len(self._evals)}
            self._lead(lambda: self._checkpoints.save(state.step, write, record))
            self._saved = state.step

    def save(self, state: RunState, announced: bool = False) -> None:
        if self._saved != state.step:
            self.write(state)
            self.prune(state)
        if announced and state.step and self._log:
            say(f"Saved after step {state.step}.")

    def finish_early(self, state: RunState, cause: str) -> None:
        """The model of a finished run is never pruned, should the run be taken further."""
        self.write(state)
        self._finished.add(state.step)
        self._amend(finished=sorted(self._finished), ended_by=cause)
        self.prune(state, last=True)

    def prune(self, state: RunState, last: bool = False) -> None:
        """Only while the present weights are on the disk, since an older checkpoint may yet be resumed from."""
        if self._saved == state.step:
            self._lead(lambda: self._prune(state.step, last))

    def _prune(self, step: int, last: bool) -> None:
        spared: set[int | None] = {*self._finished}
        for end in {*self._finished, step}:  # each finished run has announced its last model and its best
            spared |= best_steps([record for record in self._evals if record["step"] <= end])
        self._checkpoints.prune(self._config.keep, spared)
        if self._config.optimizer == "last":
            for older in [*self._checkpoints.records()][: -1 if last else -1 - FALLBACKS]:
                self._checkpoints.free_optimizer(older)

    def _amend(self, **entries: Any) -> None:
        self._manifest = {**self._manifest, **entries}
        self._lead(lambda: self.run.write_manifest(self._manifest))
