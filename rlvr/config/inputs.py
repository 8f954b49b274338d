"""What a run starts from: the model, the problems and the prompt."""

from dataclasses import dataclass
from typing import Literal

from rlvr.config.values import Flag, Many, Text
from rlvr.errors import UserError

PLACEHOLDER = "{problem}"


@dataclass(frozen=True)
class ModelConfig:
    name: Text = "Qwen/Qwen3-0.6B-Base"
    revision: Text | None = "da87bfb608c14b7cf20ba1ce41287e8de496c0cd"  # dropped when the name is another model's
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"


@dataclass(frozen=True)
class DataConfig:
    name: Text = "math"  # of a preset
    path: Text | None = None
    hub: Text | None = None
    dev_path: Text | None = None
    sealed: Many[Text] = ()
    prompt_field: Text | None = None
    answer_field: Text | None = None
    shuffle: Flag = True
    on_bad_row: Literal["refuse", "drop"] = "refuse"
    on_overlap: Literal["refuse", "drop"] = "refuse"

    def __post_init__(self) -> None:
        if self.path and self.hub:
            raise UserError("data.path and data.hub each name the problems to use. Set one of them.")
        if self.dev_path and not (self.path or self.hub):
            raise UserError("data.dev_path goes with data.path or data.hub; a preset has its own development set.")


@dataclass(frozen=True)
class Example:
    problem: Text
    response: Text


@dataclass(frozen=True)
class PromptConfig:
    template: Text = (
        "Solve the problem step by step, and put the final answer in \\boxed{}.\n\nProblem: {problem}\n\nSolution:"
    )
    chat: Flag = False
    examples: Many[Example] = ()
    file: Text | None = None  # it is read into `template`, so a run stores the text
    thinking: Flag = True

    def __post_init__(self) -> None:
        if PLACEHOLDER not in self.template:
            raise UserError(f"prompt.template has no {PLACEHOLDER}. Put it where the problem's text goes.")
        if self.examples and not self.chat:
            raise UserError(
                "prompt.examples are earlier chat turns, but prompt.chat is false. "
                "For a plain prompt, set prompt.examples=[] and write them into prompt.template."
            )
