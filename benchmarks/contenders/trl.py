"""TRL's GRPOTrainer, with the settings under which it is fastest."""

import tempfile
from collections.abc import Sequence
from dataclasses import fields, replace
from importlib.util import find_spec
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workload import (
    GROUP_SIZE,
    LEARNING_RATE,
    TEMPERATURE,
    TOP_P,
    Batch,
    Timing,
    Work,
    clock,
    peak_bytes,
    reward,
)


class Steps(TrainerCallback):
    """Scores each step's rollouts, and times it."""

    def __init__(self, work: Work) -> None:
        self._work, self._began, self._tokens = work, 0.0, 0
        self.timings: list[Timing] = []
        self.generation: Any = None  # transformers' settings; vLLM has none

    def score(self, completion_ids: list[list[int]], mixed: list[bool], **_: Any) -> list[float]:
        self._tokens = sum(map(len, completion_ids))
        return [reward(each, index) for index, each in enumerate(mixed)]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.generation:
            self.generation.min_new_tokens = self.generation.max_new_tokens = (
                self._work.new_tokens if self.timings else 2
            )
        self._began = clock(self._work)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.timings.append(Timing(clock(self._work) - self._began, self._tokens, peak_bytes(self._work)))


def train(work: Work, batches: Sequence[Batch]) -> list[Timing]:
    """A step on short prompts comes first, to warm it up and allocate the optimiser's moments."""
    batches = [[replace(each, text=each.text[:10]) for each in batches[0]], *batches]
    rollouts = len(batches[0]) * GROUP_SIZE
    micro_batch = min(work.trl_micro_batch, rollouts)
    vllm = work.device == "cuda" and find_spec("vllm") is not None
    # On by default, and renamed in transformers 5.23.
    known = {field.name for field in fields(GRPOConfig)}
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in known else "gradient_checkpointing"
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            use_cpu=work.device == "cpu",
            bf16=work.dtype == "bfloat16",  # over float32 weights, like our masters
            model_init_kwargs={"dtype": "float32"},
            **{checkpointing: False},
            disable_dropout=True,
            beta=0.0,  # no reference model
            optim="adamw_torch_fused",
            use_vllm=vllm,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rollouts // micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_tokens" if vllm else "min_new_tokens": work.new_tokens},
            temperature=TEMPERATURE,
            top_p=TOP_P,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_steps=len(batches),
            shuffle_dataset=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        steps, tokenizer = Steps(work), AutoTokenizer.from_pretrained(work.model)
        data = Dataset.from_list([{"prompt": each.text, "mixed": each.mixed} for batch in batches for each in batch])
        adapter = LoraConfig(r=work.lora_rank, lora_alpha=32, target_modules="all-linear") if work.lora_rank else None
        trainer = GRPOTrainer(
            work.model, steps.score, config, data, processing_class=tokenizer, callbacks=[steps], peft_config=adapter
        )
        trainer.remove_callback(PrinterCallback)
        steps.generation = None if vllm else trainer.generation_config
        trainer.train()
    return steps.timings[1:]
