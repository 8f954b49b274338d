"""An `async` judge beside a plain reward, with a KL term and two optimiser steps on each batch.

python examples/trl/async_judge.py [MODEL]
"""

import asyncio
import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlvr.trl import GRPOConfig, GRPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


async def ask_judge(text, letter):
    """Stands in for a request to a judge's server. It gives no mark to an empty text."""
    await asyncio.sleep(0.05)
    return text.count(letter) / len(text) if text else None


async def judge(completions, letter, log_metric, **kwargs):
    marks = await asyncio.gather(*map(ask_judge, completions, letter))
    log_metric("judge/unmarked", marks.count(None) / len(marks))
    return marks


def brevity(completion_ids, trainer_state, **kwargs):
    """Length costs more as the run goes on."""
    progress = trainer_state.global_step / trainer_state.max_steps
    return [-0.01 * progress * len(ids) for ids in completion_ids]


rows = [{"prompt": f"Words that are full of the letter {letter}:", "letter": letter} for letter in "abcdefgh"]
args = GRPOConfig(
    output_dir="checkpoints/trl-judge",
    max_steps=4,
    learning_rate=1e-5,
    lr_scheduler_type="cosine",
    warmup_steps=1,
    per_device_train_batch_size=8,
    num_generations=4,
    num_iterations=2,
    max_completion_length=12,
    loss_type="grpo",
    beta=0.04,
    logging_steps=2,
    save_strategy="no",
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    processing_class=AutoTokenizer.from_pretrained(MODEL, padding_side="left"),
    reward_funcs=[judge, brevity],
    args=args,
    train_dataset=Dataset.from_list(rows),
)
print(trainer.train().metrics)
