"""TRL's options. Each is honoured, or ignored because it cannot change the result, or refused when it is set."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, Field, dataclass, fields
from numbers import Integral
from typing import Any, Self, get_args

import torch
from transformers import TrainingArguments

from rlvr.config.training import Scheduler
from rlvr.errors import UserError, first_line, impossible

NORMALISERS = {"dapo": "mean_tokens", "grpo": "length", "dr_grpo": "cap", "cispo": "mean_tokens", "luspo": "rollouts"}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit")
ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


HONOURED = _names("""
    adam_beta1 adam_beta2 adam_epsilon beta bf16 chat_template_kwargs disable_dropout do_eval do_train epsilon
    epsilon_high eval_delay eval_on_start eval_steps eval_strategy fp16 full_determinism generation_batch_size
    gradient_accumulation_steps greater_is_better hub_model_id hub_private_repo hub_revision hub_strategy hub_token
    importance_sampling_level include_num_input_tokens_seen learning_rate load_best_model_at_end logging_first_step
    logging_steps logging_strategy loss_type lr_scheduler_kwargs lr_scheduler_type mask_truncated_completions
    max_completion_length max_grad_norm max_steps metric_for_best_model model_init_kwargs num_generations
    num_generations_eval num_iterations num_train_epochs optim output_dir
    max_tool_calling_iterations per_device_train_batch_size project push_to_hub remove_unused_columns report_to
    restore_callback_states_from_checkpoint resume_from_checkpoint reward_weights run_name save_steps save_strategy
    save_total_limit scale_rewards seed shuffle_dataset steps_per_generation temperature top_k top_p trackio_bucket_id
    trackio_space_id trackio_static_space_id trust_remote_code use_bias_correction_kl use_cpu warmup_steps weight_decay
""")
IGNORED = _names(
    # Speed, memory and precision
    """
    activation_checkpointing activation_checkpointing_kwargs bf16_full_eval cache_implementation cast_lm_head_to_fp32
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
    ddp_find_unused_parameters ddp_static_graph ddp_timeout ds3_gather_for_generation eval_accumulation_steps
    fp16_full_eval fsdp fsdp_config gradient_checkpointing gradient_checkpointing_kwargs liger_kernel_config
    pad_to_multiple_of per_device_eval_batch_size save_only_model tf32 torch_compile torch_compile_backend
    torch_compile_mode torch_empty_cache_steps transformers_continuous_batching_config use_cache use_liger_kernel
    use_transformers_continuous_batching use_transformers_paged use_vllm vllm_enable_sleep_mode
    vllm_gpu_memory_utilization vllm_group_port vllm_importance_sampling_cap vllm_importance_sampling_clip_max
    vllm_importance_sampling_clip_min vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_max_model_length vllm_mode vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port
    vllm_server_timeout vllm_tensor_parallel_size
    """
    # What is shown or kept on the side
    """
    disable_tqdm enable_jit_checkpoint hub_always_push log_completions log_level log_level_replica log_multimodal
    log_on_each_node log_unique_prompts logging_nan_inf_filter num_completions_to_print skip_memory_metrics
    """
    # With no effect on GRPO in TRL either, or only beside an option that is refused
    """
    average_tokens_across_devices batch_eval_metrics data_seed dataloader_drop_last do_predict entropy_coef_delta
    entropy_coef_max entropy_coef_min entropy_target eval_do_concat_batches eval_use_gather_object include_for_metrics
    label_names label_smoothing_factor length_column_name local_rank prediction_loss_only
    ref_model_mixup_alpha ref_model_sync_steps sapo_temperature_neg sapo_temperature_pos train_sampling_strategy
    vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
    """
)
# Honoured options of which only some values are.
CHOICES: dict[str, tuple[Any, ...]] = {
    "loss_type": tuple(NORMALISERS),
    "scale_rewards": ("group", "batch", "none", True, False),
    "importance_sampling_level": ("token", "sequence"),
    "lr_scheduler_type": get_args(Scheduler),
    "optim": (*_ADAMW, *ADAMW_8BIT),
    "hub_strategy": ("every_save", "end"),
}
_COUNTS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_generations": 2,
    "num_iterations": 1,
    "max_completion_length": 1,
}
# transformers would act on these as it checks them: it would change torch's settings, or want another GPU or package.
_KEPT_FROM_TRANSFORMERS = _names("""
    bf16 bf16_full_eval ddp_backend fsdp fsdp_config tf32 torch_compile torch_compile_backend
    torch_compile_mode
""")


@dataclass(repr=False)
class GRPOConfig(TrainingArguments):
    """TRL 1.20's options and defaults. One that only tunes speed is ignored, and one not supported is refused."""

    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *TrainingArguments._VALID_DICT_FIELDS,
        "chat_template_kwargs",
        "generation_kwargs",
        "model_init_kwargs",
    ]

    # Where TRL's default is not transformers'
    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = None  # type: ignore[assignment]
    gradient_checkpointing: bool | None = None
    remove_unused_columns: bool = False

    # The model and its prompts
    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False
    shuffle_dataset: bool = True
    chat_template_kwargs: dict[str, Any] | str | None = None
    pad_to_multiple_of: int | str | None = "auto"

    # Sampling
    num_generations: int = 8
    num_generations_eval: int | None = None
    max_completion_length: int | None = 512
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None
    max_tool_calling_iterations: int | None = None

    # Advantages and the loss
    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    loss_type: str = "dapo"
    num_iterations: int = 1
    importance_sampling_level: str = "token"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    mask_truncated_completions: bool = False
    off_policy_mask_threshold: float | None = None
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    # TRL's samplers
    cache_implementation: str | None = None
    ds3_gather_for_generation: bool = True
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    use_transformers_paged: bool = False
    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    # TRL's table of completions
    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    def __new__(cls, *_: Any, **options: Any) -> Self:
        known = [field.name for field in fields(cls)]
        if cls is GRPOConfig and (unknown := sorted(options.keys() - {*known})):
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(unknown[0], known, 1, 0.8))
            raise UserError(f"GRPOConfig has no option called {unknown[0]}, nor has TRL 1.20's. Remove it.{hint}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._usual = {field.name: _default(field) for field in fields(GRPOConfig)}
        self.check()
        given = {name: getattr(self, name) for name in self._usual if self._is_set(name)}
        self.bf16 = not self.fp16 if self.bf16 is None else self.bf16
        self.use_cpu = self.use_cpu or not torch.cuda.is_available()
        try:
            with self._hidden(_KEPT_FROM_TRANSFORMERS):
                super().__post_init__()
        except ValueError as error:
            raise UserError(f"GRPOConfig: {first_line(error)}.") from error
        # transformers has filled in some of what was left out. That is not the user's doing.
        self._usual |= {name: getattr(self, name) for name in self._usual.keys() - given.keys() - HONOURED}

        self.scale_rewards = {True: "group", False: "none"}.get(self.scale_rewards, self.scale_rewards)  # type: ignore[call-overload]
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = 5.0
        micro_batch = self.per_device_train_batch_size * self.world_size
        if self.steps_per_generation is None:
            size = self.generation_batch_size
            self.steps_per_generation = self.gradient_accumulation_steps if size is None else size // micro_batch
        if self.generation_batch_size is None:
            self.generation_batch_size = micro_batch * self.steps_per_generation

    def check(self) -> None:
        """The trainer calls this again, since a script may set options later."""
        for name, value in ((name, getattr(self, name)) for name in self._usual):
            if name not in HONOURED | IGNORED and self._is_set(name):
                raise UserError(
                    f"{name}={value!r:.80} would change the result, and rlvr.trl does not support it. Leave it out."
                )
            if name in CHOICES and value not in CHOICES[name]:
                why = ", since its result depends on the micro-batch" if value == "bnpo" else ""
                raise UserError(
                    f"rlvr.trl does not support {name}={getattr(value, 'value', value)!r:.80}{why}. "
                    f"Choose from {', '.join(map(str, CHOICES[name]))}."
                )
        for name, least in _COUNTS.items():
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise impossible(name, value, f"a whole number, {least} or more")

    @property
    def ignored(self) -> list[str]:
        """The options that are set, and have no effect here."""
        return sorted(filter(self._is_set, IGNORED & self._usual.keys()))

    def _is_set(self, name: str) -> bool:
        """To None, 0 or an empty dict, an option that is off by default is still off."""
        value, usual = getattr(self, name), self._usual[name]
        if usual is None and name in ("delta", "off_policy_mask_threshold"):  # for these, 0 is a bound
            return value is not None
        return bool(value != usual and (value or usual))

    @contextmanager
    def _hidden(self, names: frozenset[str]) -> Iterator[None]:
        kept = {name: getattr(self, name) for name in names & self._usual.keys()}
        vars(self).update({name: self._usual[name] for name in kept})
        yield
        vars(self).update({name: value for name, value in kept.items() if value != self._usual[name]})


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
