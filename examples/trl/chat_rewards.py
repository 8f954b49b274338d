"""A chat data set with a format reward and an accuracy reward.

python examples/trl/chat_rewards.py [MODEL]
"""

import re
import sys

import torch
from datasets import Dataset

from rlvr.trl import GRPOConfig, GRPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
BOX = re.compile(r"\\boxed\{([^{}]*)\}")


def as_chat(row):
    example = [{"role": "user", "content": "3 + 4 ="}, {"role": "assistant", "content": r"\boxed{7}"}]
    return {"prompt": [*example, {"role": "user", "content": row["question"]}]}


def format_reward(completions, **kwargs):
    return [float(len(BOX.findall(completion[0]["content"])) == 1) for completion in completions]


def accuracy_reward(completions, solution, **kwargs):
    boxes = [BOX.findall(completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [right]) for found, right in zip(boxes, solution, strict=True)]


sums = [{"question": f"{a} + {b} =", "solution": str(a + b)} for a in range(4) for b in range(4)]
args = GRPOConfig(
    output_dir="checkpoints/trl-chat",
    learning_rate=1e-5,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=4,
    num_generations=8,
    max_completion_length=12,
    num_train_epochs=1,
    reward_weights=[0.2, 1.0],
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model=MODEL,
    reward_funcs=[format_reward, accuracy_reward],
    args=args,
    train_dataset=Dataset.from_list(sums).map(as_chat),
)
trainer.train()
trainer.save_model()
