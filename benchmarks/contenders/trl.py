"""TRL's GRPOTrainer without vLLM, with the settings under which it is fastest."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workload import LEARNING_RATE, TEMPERATURE, TOP_P, Batch, Report, Timing, Work, peak_bytes
from rlvr.doctor.limits import clock


class Steps(TrainerCallback):
    """Scores each step's rollouts, and times it. The first step warms up, and allocates the optimiser's moments."""

    def __init__(self, work: Work, report: Report) -> None:
        self._work, self._report, self._began, self._tokens = work, report, 0.0, 0
        self.generation: Any = None  # transformers' settings

    def score(self, completion_ids: list[list[int]], mixed: list[bool], **_: Any) -> list[float]:
        self._tokens = sum(map(len, completion_ids))
        return [float(own and index % 2) for index, own in enumerate(mixed)]

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        tokens = self._work.new_tokens if state.global_step else 2
        self.generation.min_new_tokens = self.generation.max_new_tokens = tokens
        self._began = clock(args.device)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step > 1:
            self._report(Timing(clock(args.device) - self._began, self._tokens, peak_bytes(self._work)))


def train(work: Work, batches: Sequence[Batch], report: Report) -> None:
    """The setting `micro_batch` is in rollouts."""
    warm_up = [replace(prompt, text=prompt.text[:10]) for prompt in batches[0]]
    _trainer(work, [warm_up, *batches], report).train()


def micro_batches(work: Work, batches: Sequence[Batch], report: Report) -> None:
    """Forward and backward through TRL's own code, for one micro-batch with a rollout for each prompt of a batch."""
    trainer = _trainer(replace(work, group_size=2, settings={"micro_batch": 2}), batches, report)
    model, device = trainer.model.train(), trainer.args.device

    def seconds(rollouts: int, prompt: int, new_tokens: int) -> float:
        ids = torch.randint(model.config.vocab_size, (rollouts, prompt + new_tokens), device=device)
        began = clock(device)
        with suppress(torch.OutOfMemoryError):
            inputs = model, ids, torch.ones_like(ids), new_tokens
            trainer._get_per_token_logps_and_entropies(*inputs, compute_entropy=True)[0].sum().backward()
            return clock(device) - began
        return float("inf")

    seconds(1, 2, 2)  # allocates the gradients
    for batch in batches:
        tries = 3 if work.device == "cuda" else 1  # the first at a shape may compile
        spent = min(seconds(len(batch), batch[0].length, work.new_tokens) for _ in range(tries))
        report(Timing(spent, len(batch) * work.new_tokens))


def _trainer(work: Work, batches: Sequence[Batch], report: Report) -> GRPOTrainer:
    # On by default, and renamed in transformers 5.23.
    known = {field.name for field in fields(GRPOConfig)}
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in known else "gradient_checkpointing"
    config = GRPOConfig(
        tempfile.mkdtemp(),
        use_cpu=work.device == "cpu",
        bf16=work.dtype == "bfloat16",  # over float32 weights, like our masters
        fp16=work.dtype == "float16",
        model_init_kwargs={"dtype": "float32"},
        **{checkpointing: False},
        disable_dropout=True,
        beta=0.0,  # no reference model
        optim="adamw_torch_fused",
        per_device_train_batch_size=work.settings["micro_batch"],
        gradient_accumulation_steps=len(batches[0]) * work.group_size // work.settings["micro_batch"],
        num_generations=work.group_size,
        max_completion_length=work.new_tokens,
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
    steps, tokenizer = Steps(work, report), AutoTokenizer.from_pretrained(work.model)
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)  # TRL pads with it
    data = Dataset.from_list([{"prompt": prompt.text, "mixed": prompt.mixed} for batch in batches for prompt in batch])
    adapter = LoraConfig(r=work.lora_rank, lora_alpha=32, target_modules="all-linear") if work.lora_rank else None
    trainer = GRPOTrainer(
        work.model, steps.score, config, data, processing_class=tokenizer, callbacks=[steps], peft_config=adapter
    )
    trainer.remove_callback(PrinterCallback)
    steps.generation = trainer.generation_config
    return trainer
