"""Plain GRPO, as a script for TRL. To run it under rlvr, the benchmark replaces `from trl` with `from rlvr.trl`."""

from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rlvr import boxed_reward


def train(model, tokenizer, task, entry, folder, after_step):
    """`after_step` is told how many rollouts a step took, and returns True to end the run."""
    rollouts = entry.prompts * task.group_size

    class Report(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = after_step(rollouts)

    config = GRPOConfig(
        folder,
        seed=entry.seed,
        learning_rate=entry.rate,
        lr_scheduler_type="constant",
        num_generations=task.group_size,
        per_device_train_batch_size=entry.micro_batch,
        gradient_accumulation_steps=rollouts // entry.micro_batch,
        max_completion_length=task.new_tokens,
        max_steps=10_000,
        # The rest spares TRL all work that the result does not need.
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        beta=0.0,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list(task.train)
    trainer = GRPOTrainer(model, boxed_reward, config, data, processing_class=tokenizer, callbacks=[Report()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
