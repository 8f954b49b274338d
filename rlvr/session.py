"""All that surrounds a training loop: starting or resuming the run, and when to evaluate, save and stop."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from rlvr.config import Config
from rlvr.distributed import join_ranks
from rlvr.errors import RewardError, Stopped
from rlvr.hardware import is_out_of_memory
from rlvr.monitor.logger import open_logger
from rlvr.monitor.trackers.client import check_installed
from rlvr.plan import Command, announce, plan_run
from rlvr.runs.claim import claim
from rlvr.runs.folder import METRICS
from rlvr.runs.health import Health, check_finite
from rlvr.runs.recorder import Recorder
from rlvr.runs.stopping import StopSignals, interruptible
from rlvr.runtime import Runtime, open_runtime
from rlvr.types import Objects, Record
from rlvr.user_code import Call, name_of

_STEPS_RECALLED = 100  # by a resumed run's check of its health


class Session:
    """Every rank runs this. The recorder sees to it that only the main one writes and speaks."""

    def __init__(self, runtime: Runtime, recorder: Recorder, signals: StopSignals) -> None:
        self._runtime, self._plan, self._state = runtime, runtime.plan, runtime.state
        self.recorder, self._signals = recorder, signals
        self._stop_asked, self._updates = False, self._count_updates()
        step, lead = self._state.step, self._plan.ranks.lead
        recent = lead(lambda: list(recorder.run.between(METRICS, step - _STEPS_RECALLED, step)))
        self._health = Health(recent, gap_corrected=bool(self._plan.config.loss.importance_cap))

    @property
    def between_steps(self) -> bool:
        """Whether the weights are still those of the last step that was recorded."""
        return self._count_updates() == self._updates

    def remaining_steps(self) -> Iterator[int]:
        self._close_step()  # a kill may have cut this short
        while self._state.step < self._plan.config.train.steps and not self._stop_asked:
            self._signals.check()
            yield self._state.step + 1
        (self.recorder.finish_early if self._stop_asked else self.recorder.save)(self._state)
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
        self._stop_asked = self._plan.ranks.lead(lambda: self._call_back(logged))

    def _close_step(self) -> None:
        config, step = self._plan.config, self._state.step

        def due(every: int) -> bool:
            return step == config.train.steps or (every > 0 and step % every == 0)

        if due(config.checkpoint.every):
            self.recorder.save(self._state)
        if self._plan.evaluates and due(config.eval.every) and not self.recorder.has_evaluated(step):
            with self.abandonable():
                record = self._runtime.evaluate()
            self.recorder.evaluation(record, self._state)
        self.recorder.prune(self._state)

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
    check_installed(config.log)
    ranks = join_ranks(config.device)
    with ExitStack() as stack:
        run = ranks.lead(lambda: stack.enter_context(claim(config.run.dir, resume=config.resume is not None)))
        with interruptible():
            plan = plan_run(command, config, objects, run, ranks)
        ranks.lead(lambda: announce(plan))
        runtime = stack.enter_context(open_runtime(plan))
        signals = stack.enter_context(StopSignals(ranks))
        # The folder is written only now, so a run that cannot start leaves nothing behind.
        manifest = ranks.lead(lambda: plan.write_folder(run, runtime.backend.record))
        logger = ranks.here_if_main(lambda: stack.enter_context(open_logger(run, runtime.state.step)))
        recorder = Recorder(run, manifest, config.checkpoint.keep, runtime.state.step, logger, ranks)
        session = Session(runtime, recorder, signals)
        try:
            yield runtime, session
        except (Stopped, RewardError, MemoryError, RuntimeError) as error:
            # Only one rank meets a lack of memory, and the others would not know to join in a save.
            short = is_out_of_memory(error) and ranks.size == 1 and session.between_steps
            if short or isinstance(error, Stopped | RewardError):
                recorder.save(runtime.state, announced=True)
            raise
