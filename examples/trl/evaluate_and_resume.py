"""Evaluation, a callback that stops the run halfway, and a second trainer that resumes it.

python examples/trl/evaluate_and_resume.py [MODEL]
"""

import sys

import torch
from datasets import Dataset
from transformers import EarlyStoppingCallback, TrainerCallback

from rlvr.trl import GRPOConfig, GRPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


class StopHalfway(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == state.max_steps // 2:
            control.should_save = control.should_training_stop = True


def has_answer(completions, answer, **kwargs):
    return [float(right in completion) for completion, right in zip(completions, answer, strict=True)]


def make_trainer(*callbacks):
    sums = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in range(4) for b in range(4)]
    data = Dataset.from_list(sums).train_test_split(test_size=4, seed=0)
    args = GRPOConfig(
        output_dir="checkpoints/trl-resume",
        max_steps=6,
        learning_rate=1e-5,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=6,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="eval_reward",
        bf16=torch.cuda.is_available(),
    )
    patience = EarlyStoppingCallback(early_stopping_patience=4)
    return GRPOTrainer(MODEL, has_answer, args, data["train"], data["test"], callbacks=[patience, *callbacks])


make_trainer(StopHalfway()).train()

trainer = make_trainer()
trainer.train(resume_from_checkpoint=True)
print("Reward on held-out sums:", trainer.evaluate()["eval_reward"])
trainer.save_model("checkpoints/trl-resume/final")
