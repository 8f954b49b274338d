"""All that surrounds a training loop: starting or resuming the run, and when to evaluate, save and stop."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from statistics import fmean

from rlvr.config import Config
from rlvr.console import say
from rlvr.distributed import join_ranks
from rlvr.errors import RewardError, Stopped, UserError
from rlvr.hardware import is_out_of_memory
from rlvr.monitor.logger import open_logger
from rlvr.monitor.trackers.client import check_installed
from rlvr.plan import Command, Plan, announce, plan_run
from rlvr.runs.claim import claim
from rlvr.runs.disk import DiskNeeds, announce_disk, disk_needs
from rlvr.runs.folder import METRICS
from rlvr.runs.recorder import Recorder
from rlvr.runs.stopping import Health, StopSignals, check_finite, interruptible
from rlvr.runs.stored import StoredRun
from rlvr.runtime import Runtime, open_runtime
from rlvr.types import Objects, Record
from rlvr.user_code import Call, name_of

_STEPS_RECALLED = 100  # by a resumed run's check of its health


class Session:
    """Every rank runs this. The recorder sees to it that only the main one writes and speaks."""

    def __init__(self, runtime: Runtime, recorder: Recorder, signals: StopSignals, began: float) -> None:
        """`began` is when the command did, by `time.monotonic`."""
        self._runtime, self._plan, self._state = runtime, runtime.plan, runtime.state
        self.recorder, self._signals = recorder, signals
        self._stop_asked, self._updates = False, self._count_updates()
        self._began, self._out_of_time, self._longest_close = began, False, 0.0
        step, lead = self._state.step, self._plan.ranks.lead
        recent = lead(lambda: list(recorder.run.between(METRICS, step - _STEPS_RECALLED, step)))
        self._health = Health(recent, gap_corrected=bool(self._plan.config.loss.importance_cap))

    @property
    def between_steps(self) -> bool:
        """Whether the weights are still those of the last step that was recorded."""
        return self._count_updates() == self._updates

    def remaining_steps(self) -> Iterator[int]:
        self._close_step()  # a kill may have cut this short
        while self._state.step < self._plan.config.train.steps:
            if cause := self._cause_to_end():
                self._end_early(cause)
                break
            self._signals.check()
            yield self._state.step + 1
        self._signals.check()  # or a sweep would go on to its next run

    def abandonable(self) -> AbstractContextManager[None]:
        """Around work that changes neither the weights nor the logs."""
        return self._signals.safe()

    def record(self, metrics: Record, rollouts: Iterable[Record]) -> None:
        """Ends a step: it is logged, saved and evaluated as far as each is due, and shown to the callbacks."""
        metrics = {**metrics, **self._state.optimizer.metrics}
        state, rollouts = self._state, list(rollouts)
        check_finite(metrics, state.policy.parameters().values())
        self.recorder.nondeterministic(self._runtime.learner.determinism.lacking)
        logged = self.recorder.step(metrics, rollouts)
        self._health.check(metrics, last=metrics["step"] == self._plan.config.train.steps)
        state.ledger.add(rollout["problem"] for rollout in rollouts)
        state.step, self._updates = metrics["step"], self._count_updates()
        self._close_step()
        self._stop_asked, self._out_of_time = self._plan.ranks.lead(
            lambda: (self._call_back(logged), self._overruns(metrics["step_seconds"]))
        )

    def _close_step(self) -> None:
        config, step, began = self._plan.config, self._state.step, time.monotonic()

        def due(every: int) -> bool:
            return step == config.train.steps or (every > 0 and step % every == 0)

        if due(config.checkpoint.every):
            self.recorder.write(self._state)
        if due(config.eval.every):
            self._evaluate()
        self.recorder.prune(self._state, last=step == config.train.steps)
        self._longest_close = max(self._longest_close, time.monotonic() - began)

    def _evaluate(self, **marks: bool) -> None:
        if self._plan.evaluates and not self.recorder.has_evaluated(self._state.step):
            with self.abandonable():
                record = {**self._runtime.evaluate(), **marks}
            resume, temperature = self._plan.resume, self._plan.config.eval_temperature
            if resume and temperature != resume.stored.config_at(0).eval_temperature:
                record = {**record, "temperature": temperature}  # which sets it apart from the earlier ones
            self.recorder.evaluation(record, self._state)

    def _overruns(self, step_seconds: float) -> bool:
        """Whether one more step like the last, with a save and an evaluation after it, would pass the time budget."""
        minutes = self._plan.config.train.max_minutes
        needed = time.monotonic() - self._began + step_seconds + self._longest_close
        return minutes is not None and needed > 60 * minutes

    def _cause_to_end(self) -> str | None:
        if self._stop_asked:
            return "callback"
        if self.recorder.has_stalled(self._plan.config.eval.patience):
            return "eval.patience"
        return "train.max_minutes" if self._out_of_time else None

    def _end_early(self, cause: str) -> None:
        """Whatever the cause, a run ends with a score of its last weights, by which it is compared with others."""
        config = self._plan.config
        self.recorder.write(self._state)  # first, since the evaluation may be abandoned
        self._evaluate(unscheduled=True)
        self.recorder.finish_early(self._state, cause)
        why = {
            "callback": "a callback asked for that",
            "eval.patience": f"the last {config.eval.patience} evaluation(s) did not improve on the earlier ones",
            "train.max_minutes": "another step would pass train.max_minutes. A resume gives it that time again",
        }
        if self._plan.ranks.main:
            say(f"The run ends after step {self._state.step} of {config.train.steps}, since {why[cause]}.")

    def _count_updates(self) -> tuple[int, int]:
        """Rounds of problems dealt, and steps of the optimiser."""
        return self._state.prompts.drawn, self._state.optimizer.steps

    def _call_back(self, metrics: Record) -> bool:
        """Only true asks for a stop. A callback that ends in `file.write(...)` returns a count."""
        replies = [
            Call(f"The callback {name_of(callback)}", f"step {metrics['step']}")(callback, dict(metrics))
            for callback in self._plan.objects.callbacks
        ]
        return any(reply is True or (getattr(reply, "ndim", None) == 0 and reply.item() is True) for reply in replies)


@contextmanager
def open_session(command: Command, config: Config, objects: Objects) -> Iterator[tuple[Runtime, Session]]:
    began = time.monotonic()
    check_installed(config.log)
    ranks = join_ranks(config.device)
    with ExitStack() as stack:
        run = ranks.lead(lambda: stack.enter_context(claim(config.run.dir, resume=config.resume is not None)))
        with interruptible():
            plan = plan_run(command, config, objects, run, ranks)
        if config.eval.patience and not plan.evaluates:
            raise UserError(
                "eval.patience watches the run's evaluations, and this run has none. Give it a development set, as "
                "with data.dev_path, and an eval.every above 0."
            )
        if plan.resume:
            plan.resume.check_can_go_on()
        ranks.lead(lambda: announce(plan))
        if not (plan.resume and plan.resume.ended):
            ranks.lead(lambda: announce_disk(run.path, _disk_needs(plan)))
        runtime = stack.enter_context(open_runtime(plan))
        signals = stack.enter_context(StopSignals(ranks))
        # The folder is written only now, so a run that cannot start leaves nothing behind.
        manifest = ranks.lead(lambda: plan.write_folder(run, runtime.backend.record))
        logger = ranks.here_if_main(lambda: stack.enter_context(open_logger(run, runtime.state.step)))
        recorder = Recorder(run, manifest, config.checkpoint, runtime.state.step, logger, ranks)
        session = Session(runtime, recorder, signals, began)
        try:
            yield runtime, session
        except (Stopped, RewardError, MemoryError, RuntimeError) as error:
            # Only one rank meets a lack of memory, and the others would not know to join in a save.
            short = is_out_of_memory(error) and ranks.size == 1 and session.between_steps
            if short or isinstance(error, Stopped | RewardError):
                recorder.save(runtime.state, announced=True)
            raise


def has_finished(command: Command, config: Config, objects: Objects) -> bool:
    """Checks the run's files, data and reward as a resume does, but loads no weights and leaves the run as it is."""
    if not config.resume:
        return False
    ranks = join_ranks(config.device)
    with ExitStack() as stack:
        run = ranks.lead(lambda: stack.enter_context(claim(config.run.dir, resume=True)))
        if not ranks.lead(lambda: run.started and _is_over(StoredRun(run, run.read_manifest()))):
            return False
        with interruptible():
            resume = plan_run(command, config, objects, run, ranks).resume
    return resume is not None and not (resume.changes or resume.unusable)


def _is_over(stored: StoredRun) -> bool:
    return stored.finished and not stored.out_of_time


def _disk_needs(plan: Plan) -> DiskNeeds:
    config, prompt = plan.config, fmean(len(prompt.ids) for prompt in plan.data.train)
    if plan.targets.train:
        rollouts, completion = 1, fmean(len(target.rollouts[0].completion.ids) for target in plan.targets.train)
    else:
        rollouts = config.rollout.group_size * config.train.max_rounds
        completion = config.env.max_tokens if plan.reward.episodes else config.rollout.max_new_tokens
    return disk_needs(
        config,
        steps=range((plan.resume.step if plan.resume else 0) + 1, config.train.steps + 1),
        parameters=plan.footprint.adapter or plan.footprint.parameters,
        width=plan.dtype.itemsize,
        other_files=sum(map(len, plan.folder.files.values())),
        evaluates=plan.evaluates,
        rollouts=rollouts * config.train.prompts_per_step,
        tokens=prompt + completion,
    )
