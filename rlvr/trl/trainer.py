"""`GRPOTrainer`: what a TRL script calls."""

import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi
from transformers import DefaultFlowCallback, PrinterCallback, TrainerControl, TrainerState, set_seed
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from rlvr import evaluation
from rlvr.api import Arguments, prepare
from rlvr.config import Config, flatten
from rlvr.config.inputs import ModelConfig
from rlvr.console import say
from rlvr.data.dataset import load_evaluation
from rlvr.data.prompts import encode_dataset
from rlvr.distributed import Ranks, join_ranks
from rlvr.errors import UserError, file_errors_explained, first_line
from rlvr.hardware import memory_errors_explained
from rlvr.learner.schedule import learning_rate
from rlvr.models.folder import open_model
from rlvr.models.loaded import LoadedModel
from rlvr.runs.history import loaded_history
from rlvr.session import open_session
from rlvr.text import user_path
from rlvr.trl.config import GRPOConfig
from rlvr.trl.flow import Flow
from rlvr.trl.inputs import IGNORED_MODEL_KWARGS, Row, load_model, read_rows, stop_ids
from rlvr.trl.metrics import batch_figures, eval_loss, has_eval_loss, means
from rlvr.trl.output import MODEL_FILES, STATE, Output
from rlvr.trl.rewards import Rewards
from rlvr.trl.settings import Batching, batching, in_trl_words, sampling_settings, tool_settings, training_settings
from rlvr.types import Objects

# How the names begin of TRL's methods that a subclass overrides to change the algorithm. None is called here.
_NEVER_CALLED = re.compile(
    "_*(calculate_rewards|compute_loss|create_optimizer|create_scheduler|generate|get_eval|get_per_token|get_train"
    "|prediction_step|prepare_inputs|tokenize_prompts|training_step)"
)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with file_errors_explained(), memory_errors_explained():
            yield
    except UserError as error:
        in_trl_words(error)
        raise


class GRPOTrainer:
    """TRL 1.20's trainer, on rlvr's sampler and learner. An argument that it does not support is refused by name.

    `settings` is rlvr's own: config keys, such as `reward.timeout`, which go over those that `args` gives.
    """

    @_explained()
    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        unsupported = {
            "quantization_config": quantization_config,
            "environment_factory": environment_factory,
            "rollout_func": rollout_func,
            "optimizers": next(filter(None, optimizers or ()), None),
        }
        if given := [name for name, value in unsupported.items() if value is not None]:
            raise UserError(f"{given[0]} would change the result, and rlvr.trl does not support it. Leave it out.")
        if overridden := list(filter(_NEVER_CALLED.match, dir(type(self)))):
            raise UserError(
                f"{type(self).__name__} defines {overridden[0]}, which rlvr.trl would never call. "
                "For a loss or advantages of your own, give them to rlvr.train."
            )
        name = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
        self.args = args = GRPOConfig(f"{Path(name).name}-GRPO") if args is None else args
        if not isinstance(args, GRPOConfig):
            raise UserError(
                f"args is a {type(args).__module__}.{type(args).__name__}. Import GRPOConfig from rlvr.trl."
            )
        args.check()
        if train_dataset is None:
            raise UserError("train_dataset is missing. Give a data set with a column called prompt.")
        set_seed(args.seed)
        self.train_dataset, self.eval_dataset, self._settings = train_dataset, eval_dataset, flatten(settings or {})
        self.tools = list(tools or ())
        self.model, self.processing_class = load_model(model, processing_class, args, peft_config)
        self.rewards = Rewards(reward_funcs, args.reward_weights, self.processing_class, lambda: self.state)
        self.output, self._ranks = Output(str(args.output_dir)), join_ranks("cpu" if args.use_cpu else "auto")
        self.state, self.control = self._new_state(), TrainerControl()
        self._flow: Flow | None = None
        self._training(self.output.path)  # whatever can be refused, is refused now

        try:
            trackers = [tracker() for tracker in get_reporting_integration_callbacks(args.report_to)]
        except (ValueError, RuntimeError, ImportError) as error:
            raise UserError(f"report_to={args.report_to} cannot be used: {first_line(error)}.") from error
        callbacks = [DefaultFlowCallback, *trackers, *(callbacks or ()), PrinterCallback]
        self.callback_handler = CallbackHandler(callbacks, self.model, self.processing_class, None, None)
        self.add_callback = self.callback_handler.add_callback
        self.pop_callback = self.callback_handler.pop_callback
        self.remove_callback = self.callback_handler.remove_callback
        self._ranks.lead(self._begin)
        self.fire("on_init_end")

    @_explained()
    def train(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> TrainOutput:
        """Train, or resume. `resume_from_checkpoint` is a `checkpoint-N`, or True for the newest in `output_dir`."""
        self.args.check()
        began, output, lead = time.perf_counter(), self.output, self._ranks.lead
        self.state, self.control = self._new_state(), TrainerControl()
        if resume := self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint:
            checkpoint = lead(lambda: output.find(resume))
            self._restore(checkpoint.path)
            batches, config, objects = self._training(lead(lambda: output.run_at(checkpoint)), resume=True)
        else:
            batches, config, objects = self._training(lead(lambda: output.unused("rlvr")))
        if self.state.global_step % batches.updates and self.state.global_step < batches.max_steps:
            raise UserError(
                f"Step {self.state.global_step} ended partway through a generation batch, so the run cannot go on from "
                "it. Resume from an earlier checkpoint, or give this one as model."
            )
        self.state.max_steps = batches.max_steps
        self.state.num_train_epochs = math.ceil(batches.max_steps / batches.per_epoch)
        self.state.compute_steps(self.args, batches.max_steps)

        self.rewards.take(Ranks())  # what a failed call has left
        try:
            with open_session("train", config, objects) as (runtime, session):
                self._flow = Flow(self, batches, runtime, session)
                self._flow.run()
                losses, unlogged = self._flow.losses, self._flow.unlogged()
        except BaseException as error:
            if self._flow:
                self._flow.rescue(error)
            raise
        finally:
            self._flow = None

        seconds, samples = time.perf_counter() - began, (self.args.generation_batch_size or 0) / batches.minibatches
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": len(losses) * samples / seconds,
            "train_steps_per_second": len(losses) / seconds,
            "train_loss": fmean(losses or [0.0]),
        }
        metrics |= unlogged
        self.log(metrics)
        if self.args.load_best_model_at_end and (best := self.state.best_model_checkpoint):
            self._load(best)
        self.fire("on_train_end")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    @_explained()
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """Sample and score a data set. Of several in a dict, each has its name in its metrics."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str) and isinstance(self.eval_dataset, Mapping):
            dataset = self.eval_dataset.get(dataset)
        if dataset is None:
            raise UserError("There is nothing to evaluate on. Give eval_dataset.")
        if isinstance(dataset, Mapping):
            parts = [self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in dataset.items()]
            return {name: value for part in parts for name, value in part.items()}

        began, args, rows = time.perf_counter(), self.args, self._rows("eval_dataset", dataset)
        self.rewards.take(Ranks())
        self._score(rows)
        scored, size = self.rewards.take(self._ranks), args.num_generations_eval or args.num_generations
        batch = scored, self.rewards, size, stop_ids(self.model, self.processing_class), args
        figures = [("loss", eval_loss(*batch))] if has_eval_loss(args) else []
        seconds = time.perf_counter() - began
        figures += [*batch_figures(*batch), ("runtime", seconds), ("samples_per_second", len(rows) / seconds)]
        self.log(metrics := {f"{metric_key_prefix}_{name}": value for name, value in means(figures).items()})
        self.fire("on_evaluate", metrics)
        return metrics

    @_explained()
    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the model and its tokenizer. With `push_to_hub`, they are uploaded too."""
        folder = user_path(output_dir) if output_dir else self.output.path
        self._on_main(lambda: self.output.write(folder, self._write_model, MODEL_FILES))
        if self.args.push_to_hub:
            self.push_to_hub("Model save")

    @_explained()
    def push_to_hub(self, commit_message: str = "End of training", blocking: bool = True, **options: Any) -> Any:
        """Uploads the model and its tokenizer, and nothing else of `output_dir`: the run's logs hold the data."""

        def upload() -> Any:
            with (
                self._hub(options.get("token"), options.get("private")) as (hub, repo),
                TemporaryDirectory() as scratch,
            ):
                self._write_model(Path(scratch))
                Path(scratch, "README.md").unlink(missing_ok=True)  # PEFT's blank card would replace the repository's
                revision = options.get("revision") or self.args.hub_revision
                return hub.upload_folder(
                    repo_id=repo, folder_path=scratch, commit_message=commit_message, revision=revision
                )

        self.fire("on_push_begin")
        return self._on_main(upload)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        if self.args.include_num_input_tokens_seen != "no":
            logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.fire("on_log", logs)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        lines = [f"{split}:", *(f"  {name} = {metrics[name]}" for name in sorted(metrics))]
        self._on_main(lambda: say("\n".join(lines)))

    @_explained()
    def save_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        name, text = f"{split}_results.json", json.dumps(metrics, indent=2, sort_keys=True)
        self._on_main(lambda: self.output.write(self.output.path, lambda folder: (folder / name).write_text(text)))

    @_explained()
    def save_state(self) -> None:
        self._on_main(
            lambda: self.output.write(self.output.path, lambda folder: self.state.save_to_json(str(folder / STATE)))
        )

    def is_world_process_zero(self) -> bool:
        return self._ranks.main

    def fire(self, event: str, *arguments: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *arguments)

    def _training(self, run: Path, resume: bool = False) -> tuple[Batching, Config, Objects]:
        args, rows = self.args, self._rows("train_dataset", self.train_dataset)
        batches = batching(args, len(rows))
        if not args.shuffle_dataset:  # TRL never reaches the rows after the last full batch
            rows = rows[: len(rows) // batches.prompts * batches.prompts]
        if args.eval_strategy != "no" or args.eval_on_start:
            self._check_evaluation()
        own = {**training_settings(args, batches), "run.dir": str(run), "resume": "auto" if resume else None}
        config, objects = prepare("train", self._arguments(rows, own))
        learning_rate(1, batches.max_steps, config.optim)  # refuses a schedule that lacks its options
        if (config.lora.rank or config.model.quantize) and not hasattr(self.model, "get_base_model"):
            raise UserError("lora.rank and model.quantize need PEFT's adapter here. Add peft_config=LoraConfig(r=16).")
        if config.model.chat_template:  # so that the model is saved with the template that it was trained with
            self.processing_class.chat_template = config.model.chat_template
        return batches, config, objects

    def _check_evaluation(self) -> None:
        if self.eval_dataset is None:
            raise UserError("eval_strategy or eval_on_start is set, and there is no eval_dataset. Give one.")
        for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]:
            self._rows("eval_dataset", dataset)
        if self.args.metric_for_best_model in ("loss", "eval_loss") and not has_eval_loss(self.args):
            raise UserError(
                "rlvr.trl measures no eval_loss under cispo or with beta above 0. "
                'Set metric_for_best_model="eval_reward".'
            )

    def _score(self, rows: list[Row]) -> None:
        """During training, the run's own engine samples. At other times, this is `rlvr.evaluate`."""
        if self._flow is None:
            own = {"run.dir": str(self.output.unused("rlvr-eval")), "eval.split": "train"}  # trained on or not
            self._ranks.lead(lambda: evaluation.evaluate(*prepare("eval", self._arguments(rows, own))))
            return
        runtime, session = self._flow.runtime, self._flow.session
        plan, config = runtime.plan, runtime.plan.config
        problems = load_evaluation(config.data, plan.reward, "auto", False, {str(config.data.path): rows})
        prompts = encode_dataset(
            problems, config.prompt, plan.folder, config.rollout.max_new_tokens, plan.reward.schemas
        ).dev
        with session.abandonable():
            runtime.sample_held_out(prompts, config.eval.samples)

    def _arguments(self, rows: list[Row], own: Mapping[str, Any]) -> Arguments:
        settings = {
            **sampling_settings(self.args, self.model.dtype),
            **(tool_settings(self.args) if self.tools else {}),
            **own,
            **self._settings,
            "run.dir": own["run.dir"],
        }
        rewards, weights = self.rewards.adapted()
        return Arguments(
            model=self.model,
            tokenizer=self.processing_class,
            data=rows,
            rewards=rewards,
            reward_weights=weights,
            tools=self.tools,
            settings=settings,
        )

    def _rows(self, name: str, dataset: Any) -> list[Row]:
        rows = read_rows(name, dataset, self.processing_class, self.args, bool(self.tools))
        if name == "train_dataset" and isinstance(rows[0]["prompt"], list):  # so that its turns still end later
            self.model.generation_config.eos_token_id = list(stop_ids(self.model, self.processing_class)) or None
        return rows

    def _new_state(self) -> TrainerState:
        return TrainerState(
            train_batch_size=self.args.per_device_train_batch_size,
            is_local_process_zero=self.args.local_process_index == 0,
            is_world_process_zero=self._ranks.main,
        )

    def _restore(self, checkpoint: Path) -> None:
        try:
            state = TrainerState.load_from_json(str(checkpoint / STATE))
        except (ValueError, TypeError) as error:
            raise UserError(f"{checkpoint / STATE} is damaged. Restore it, or resume from another.") from error
        state.is_local_process_zero, state.is_world_process_zero = self.state.is_local_process_zero, self._ranks.main
        self.state = state
        saved: Any = state.stateful_callbacks if self.args.restore_callback_states_from_checkpoint else {}
        for name, states in saved.items():
            callbacks = [callback for callback in self.callback_handler.callbacks if type(callback).__name__ == name]
            for callback, saved_state in zip(callbacks, states if isinstance(states, list) else [states], strict=False):
                vars(callback).update(vars(callback.from_state(saved_state)))

    def _begin(self) -> None:
        args = self.args
        self.output.path.mkdir(parents=True, exist_ok=True)
        ignored = args.ignored + [name for name in IGNORED_MODEL_KWARGS if name in (args.model_init_kwargs or {})]
        if ignored:
            corrects = args.use_vllm and args.vllm_importance_sampling_correction
            correction = " In TRL, use_vllm also turns on an importance correction, which is not made here." * corrects
            say(f"rlvr.trl ignores these options: {', '.join(ignored)}.{correction}")
        if args.push_to_hub:
            with self._hub():  # a missing token is found before the training, not after it
                pass

    def _on_main(self, work: Callable[[], Any]) -> Any:
        """The other ranks do not wait, since a script may call these on the main one alone."""
        return work() if self._ranks.main else None

    def _load(self, checkpoint: str) -> None:
        if hasattr(self.model, "get_base_model"):
            self.model.load_adapter(checkpoint, self.model.active_adapter, is_trainable=True)
        else:
            self.model.load_state_dict(type(self.model).from_pretrained(checkpoint).state_dict())

    def _write_model(self, folder: Path) -> None:
        flow, loaded = self._flow, LoadedModel(self.model, self.processing_class, trained=False)
        self.model.save_pretrained(folder)
        self.processing_class.save_pretrained(folder)
        if not loaded.has_adapter:  # so that other tools read it rightly
            options = ModelConfig(trust_remote_code=self.args.trust_remote_code)
            open_model(str(folder), None, options).write_small_files(folder, self.model.dtype)
        history = flow.runtime.state.ledger.history(flow.runtime.state.step) if flow else loaded_history(loaded)
        history.hand_on(folder)

    @contextmanager
    def _hub(self, token: str | None = None, private: bool | None = None) -> Iterator[tuple[HfApi, str]]:
        args = self.args
        name, hub = args.hub_model_id or self.output.path.name, HfApi(token=token or args.hub_token)
        try:
            private = args.hub_private_repo if private is None else private
            yield hub, hub.create_repo(name, private=private, exist_ok=True).repo_id
        except Exception as error:  # the hub's errors and its HTTP client's share no base class
            raise UserError(
                f"push_to_hub cannot write to {name}: {first_line(error)}. Check hub_model_id and the connection, "
                "and run `hf auth login`."
            ) from error
