"""Takes a run's steps as transformers' `Trainer` would: with its events, and doing what the callbacks ask for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from statistics import fmean
from types import SimpleNamespace
from typing import Any, Protocol

from transformers import TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler, ExportableState

from rlvr.console import warn
from rlvr.errors import ResumableError, UserError
from rlvr.learner.learner import OptimizerStep, Update
from rlvr.learner.schedule import learning_rate
from rlvr.models.loaded import LoadedModel
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runtime import Runtime
from rlvr.session import Session
from rlvr.trainer import Batch, take_step
from rlvr.trl.config import GRPOConfig
from rlvr.trl.metrics import Figures, batch_figures, means, step_figures
from rlvr.trl.output import Output
from rlvr.trl.rewards import Rewards
from rlvr.trl.settings import Batching


class Trainer(Protocol):
    """What a flow uses of `GRPOTrainer`, whose methods a script may override."""

    args: GRPOConfig
    state: TrainerState
    control: TrainerControl
    callback_handler: CallbackHandler
    model: Any
    processing_class: Any
    rewards: Rewards
    output: Output

    def fire(self, event: str) -> None: ...
    def log(self, logs: dict[str, Any]) -> None: ...
    def evaluate(self) -> dict[str, Any]: ...
    def push_to_hub(self, commit_message: str) -> Any: ...


class Flow:
    """One call of `train`. Every rank runs it."""

    def __init__(self, trainer: Trainer, batches: Batching, runtime: Runtime, session: Session) -> None:
        self._trainer, self._args, self._state, self._batches = trainer, trainer.args, trainer.state, batches
        self.runtime, self.session, self._ranks = runtime, session, runtime.plan.ranks
        self._figures: Figures = []  # since the last log
        self._latest: dict[str, Any] = {}  # figures that are logged as they last stood, not as a mean
        self.losses: list[float] = []  # of the optimiser steps
        self._logged = 0  # how many of those

    def run(self) -> None:
        trainer, in_epoch = self._trainer, False
        with self._optimizer_shown():
            trainer.fire("on_train_begin")
            if self._args.eval_on_start:
                trainer.evaluate()
            for step in self.session.remaining_steps():
                with self._saved_on_failure():
                    if not in_epoch:
                        trainer.fire("on_epoch_begin")
                    trainer.fire("on_step_begin")
                batch, update = take_step(self.runtime, self.session, step)
                with self._saved_on_failure():
                    self._end_steps(batch, update)
                    self._log_evaluate_and_save()
                    if not (in_epoch := self._state.global_step % self._batches.per_epoch > 0 and not self._stops()):
                        trainer.fire("on_epoch_end")
                        self._log_evaluate_and_save()
                    if self._stops():
                        if step < self.runtime.plan.config.train.steps:
                            self.session.recorder.finish_early(self.runtime.state, "callback")
                        break
        self.session.recorder.save(self.runtime.state)

    def unlogged(self) -> dict[str, Any]:
        """The means of the figures since the last call."""
        figures, self._figures, self._logged = means(self._figures), [], len(self.losses)
        return {"num_tokens": float(self._state.num_input_tokens_seen), **figures} if "reward" in figures else figures

    def rescue(self, error: BaseException) -> None:
        """After a failure: if the finished steps could be saved, they become a checkpoint to resume from."""
        run, step = self.session.recorder.run, self.runtime.state.step
        counted = self._state.global_step == min(step * self._batches.updates, self._batches.max_steps)
        if self._ranks.main and counted and step in Checkpoints(run, "").steps():
            with suppress(OSError, UserError):  # the first failure is the one to report
                self._remember_callbacks()
                path = self._trainer.output.publish(run, step, self._state)
                if isinstance(error, KeyboardInterrupt | ResumableError):
                    warn(f"With rlvr.trl, trainer.train(resume_from_checkpoint=True) goes on from {path}.")

    @contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        """Around the script's callbacks, so that none of them can lose a finished step."""
        try:
            yield
        except Exception:
            if self._ranks.size == 1:  # other ranks would not know to join in
                self.session.recorder.save(self.runtime.state)
            raise

    def _end_steps(self, batch: Batch, update: Update) -> None:
        """The batch's optimiser steps are over. Each has its events and its log now; the rest waits for the last."""
        trainer, args, state = self._trainer, self._args, self._state
        rollouts = [(group.prompt.ids, rollout.completion) for group in batch.groups for rollout in group.rollouts]
        state.num_input_tokens_seen += sum(len(prompt) + completion.sampled for prompt, completion in rollouts)
        stops = self.runtime.plan.folder.tokenizer.stop_ids
        scored = trainer.rewards.take(self._ranks)
        self._figures += batch_figures(scored, trainer.rewards, args.num_generations, stops, args)
        trained = [
            completion for _, completion in rollouts if not (completion.truncated and args.mask_truncated_completions)
        ]
        entropy = fmean([value for completion in trained for value in completion.entropies] or [0.0])
        seconds = sum(batch.seconds.values()) / len(update.steps)

        evaluate = save = False
        for index, step in enumerate(update.steps):
            if index:
                trainer.fire("on_step_begin")
            self._count(step, [("entropy", entropy), ("step_time", seconds)])
            trainer.fire("on_step_end")
            self._log()
            evaluate, save = evaluate or trainer.control.should_evaluate, save or trainer.control.should_save
        trainer.control.should_evaluate, trainer.control.should_save = evaluate, save

    def _count(self, step: OptimizerStep, figures: Figures) -> None:
        self._state.global_step += 1
        self._state.epoch = self._state.global_step / self._batches.per_epoch
        self._figures += [*step_figures(step, self._args), *figures]
        self._latest = {"grad_norm": step.gradient_norm, "learning_rate": step.rate}
        self.losses.append(step.loss)

    def _stops(self) -> bool:
        control = self._trainer.control
        if control.should_epoch_stop and not control.should_training_stop:
            raise UserError("A callback set should_epoch_stop, which rlvr.trl does not support. Leave that out of it.")
        return any(self._ranks.gather(lambda: control.should_training_stop))

    def _log(self) -> None:
        if self._trainer.control.should_log and self._figures:
            loss = fmean(self.losses[self._logged :])
            self._trainer.log({"loss": loss, **self._latest, **self.unlogged()})

    def _log_evaluate_and_save(self) -> None:
        trainer, args, state = self._trainer, self._args, self._state
        self._log()
        if any(self._ranks.gather(lambda: trainer.control.should_evaluate)):
            is_best = self._is_best(trainer.evaluate())
            if args.save_strategy == "best":
                trainer.control.should_save = is_best
        if any(self._ranks.gather(lambda: trainer.control.should_save)):
            self.session.recorder.save(self.runtime.state)
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(trainer.output.path / f"checkpoint-{state.global_step}")
            self._remember_callbacks()
            self._ranks.lead(self._publish)
            if args.push_to_hub and args.hub_strategy == "every_save":
                trainer.push_to_hub(f"Checkpoint of step {state.global_step}")
            trainer.fire("on_save")

    def _remember_callbacks(self) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        stateful: Any = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        self._state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks

    def _publish(self) -> None:
        output = self._trainer.output
        path = output.publish(self.session.recorder.run, self.runtime.state.step, self._state)
        output.rotate(path, self._args.save_total_limit, self._state.best_model_checkpoint)

    def _is_best(self, metrics: dict[str, Any]) -> bool:
        if not (name := self._args.metric_for_best_model):
            return False
        if (key := f"eval_{name.removeprefix('eval_')}") not in metrics:
            raise UserError(f"metric_for_best_model={name} is not measured. Choose from {', '.join(metrics)}.")
        state, value, sign = self._state, metrics[key], 1 if self._args.greater_is_better else -1
        if is_best := value is not None and (state.best_metric is None or sign * value > sign * state.best_metric):
            state.best_metric, state.best_global_step = value, state.global_step
        return is_best

    def _optimizer_shown(self) -> ExitStack:
        """Callbacks get the run's own AdamW, and around its step they find the clipped gradients on the model."""
        trainer, optimizer, policy = self._trainer, self.runtime.state.optimizer, self.runtime.state.policy
        config, stack = self.runtime.plan.config.optim, ExitStack()
        shown = LoadedModel(trainer.model, trainer.processing_class, trained=False).parameters()

        def before(*_: object) -> None:
            optimizer.clip_gradients()
            gradients = policy.in_transformers(dict(zip(optimizer.masters, optimizer.gradients, strict=True)))
            for name, gradient in gradients.items():
                shown[name].grad_dtype, shown[name].grad = None, gradient
            trainer.fire("on_pre_optimizer_step")

        def after(*_: object) -> None:
            trainer.fire("on_optimizer_step")
            trainer.model.zero_grad()

        def next_rate() -> list[float]:
            return [learning_rate(self._state.global_step + 1, self._batches.max_steps, config)]

        stack.enter_context(optimizer.adamw.register_step_pre_hook(before))
        stack.enter_context(optimizer.adamw.register_step_post_hook(after))
        handler = trainer.callback_handler
        handler.optimizer, handler.lr_scheduler = optimizer.adamw, SimpleNamespace(get_last_lr=next_rate)
        stack.callback(setattr, handler, "optimizer", None)  # or it would keep the moments in memory
        return stack
