"""What a run starts from: the model, the problems and the prompt."""

from dataclasses import dataclass
from typing import Literal

from rlvr.errors import UserError

PLACEHOLDER = "{problem}"


@dataclass(frozen=True)
class ModelConfig:
    name: str
    revision: str | None
    dtype: Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class DataConfig:
    name: Literal["math", "math500", "gsm8k", "arithmetic", "json", "gym"]
    path: str | None
    hub: str | None
    dev_path: str | None
    sealed: tuple[str, ...]
    prompt_field: str | None
    answer_field: str | None
    shuffle: bool
    on_bad_row: Literal["refuse", "drop"]
    on_overlap: Literal["refuse", "drop"]

    def __post_init__(self) -> None:
        if self.path and self.hub:
            raise UserError("data.path and data.hub each name the problems to use. Set one of them.")
        if self.dev_path and not (self.path or self.hub):
            raise UserError("data.dev_path goes with data.path or data.hub; a preset has its own development set.")


@dataclass(frozen=True)
class Example:
    problem: str
    response: str


@dataclass(frozen=True)
class PromptConfig:
    template: str
    chat: bool
    examples: tuple[Example, ...]
    file: str | None = None  # the command line reads it into `template`, so a run stores the text
    thinking: bool = True

    def __post_init__(self) -> None:
        if PLACEHOLDER not in self.template:
            raise UserError(f"prompt.template has no {PLACEHOLDER}. Put it where the problem's text goes.")
        if self.examples and not self.chat:
            raise UserError(
                "prompt.examples are earlier chat turns, but prompt.chat is false. "
                "For a plain prompt, set prompt.examples=[] and write them into prompt.template."
            )
