"""What a small TRL script is made of."""

from datasets import Dataset
from transformers import TrainerCallback

import rlvr.trl

ROWS = [{"prompt": f"{n} + {n % 3} =", "answer": str(n % 7)} for n in range(7)]
CHAT = (
    "{{ opening }}{% for each in messages %}{{ each.role[0] }} {{ each.content }}<bos>\n{% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)
OPTIONS = {
    "output_dir": "out",
    "max_steps": 4,
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 6,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}


def digits(completions, **kwargs):
    return [float(sum(map(str.isdigit, completion))) for completion in completions]


def make_trainer(model, library=rlvr.trl, rewards=digits, rows=ROWS, given=None, **options):
    """`given` has the trainer's other arguments."""
    args = library.GRPOConfig(**OPTIONS | options)
    model = model if hasattr(model, "config") else str(model)
    return library.GRPOTrainer(model, rewards, args, Dataset.from_list(rows), **given or {})


class At(TrainerCallback):
    """Sets flags of `control` at the end of one step."""

    def __init__(self, step, *flags):
        self.step, self.flags = step, flags

    def on_step_end(self, args, state, control, **kwargs):
        for flag in self.flags if state.global_step == self.step else ():
            setattr(control, flag, True)
