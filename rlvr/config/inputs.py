"""What a run starts from: the model, the problems and the prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Le
from pydantic import JsonValue

from rlvr.config.values import Count, Flag, Many, Positive, Text
from rlvr.errors import UserError

PLACEHOLDER = "{problem}"
LORA_RATE_FACTOR = 30  # an adapter needs a far higher rate than the weights that it stands in for
# Braces after a command, ^ or _ are LaTeX's, and are matched so as to be passed over.
_BRACES = re.compile(r"(?:\\[A-Za-z]+\*?(?:\[[^][]*\])?|[\\^_])(?:\{(?!problem\})[^{}]*\})+|\{(?P<name>[^{}]+)\}")
_ESCAPE = re.compile(
    r"\\(?:n(?!(?:e|eq|eg|u|i|ot|otin|abla|mid|leq|geq|ewline|orm|onumber|oindent)(?![A-Za-z]))|t(?![a-z]))"
)


@dataclass(frozen=True)
class ModelConfig:
    name: Text = "Qwen/Qwen3-0.6B-Base"
    revision: Text | None = "da87bfb608c14b7cf20ba1ce41287e8de496c0cd"  # dropped when the name is another model's
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    backend: Literal["auto", "native", "transformers"] = "auto"
    quantize: Literal["nf4"] | None = None
    trust_remote_code: Flag = False


@dataclass(frozen=True)
class LoraConfig:
    rank: Annotated[Count, Le(1024)] | None = None
    alpha: Positive = 32.0  # fixed, so that the best rate hardly depends on the rank
    targets: Many[Text] = ()  # by default, every linear layer but the head


@dataclass(frozen=True)
class DataConfig:
    name: Text = "math"  # of a preset
    path: Text | None = None
    hub: Text | None = None
    dev_path: Text | None = None
    sealed: Many[Text] = ()
    tasks: Many[Text] = ()  # of reasoning-gym
    task_kwargs: dict[str, dict[str, JsonValue]] = field(default_factory=dict, hash=False)  # by task
    size: Annotated[Count, Le(1_000_000)] = 1000  # training problems of each generated task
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
        if self.tasks and (self.name != "reasoning_gym" or self.path or self.hub):
            raise UserError(
                "data.tasks names tasks to generate. Add data=reasoning_gym, with no data.path or data.hub."
            )
        if other := [task for task in self.task_kwargs if self.tasks and task not in self.tasks]:
            raise UserError(f"data.task_kwargs has options for {other[0]}, which is not in data.tasks. Add it there.")


@dataclass(frozen=True)
class Example:
    problem: Text
    response: Text


@dataclass(frozen=True)
class PromptConfig:
    template: Text = (
        "Solve the problem step by step, and put the final answer in \\boxed{}.\n\nProblem: {problem}\n\nSolution:"
    )
    chat: Flag | None = None  # by default, an instruct model gets its chat template
    examples: Many[Example] = ()
    file: Text | None = None  # it is read into `template`, so a run stores the text
    thinking: Flag = True
    template_kwargs: dict[str, JsonValue] = field(default_factory=dict, hash=False)  # for the chat template
    special_tokens: Flag = False  # whether a problem that spells one gets the token, and not its text

    def __post_init__(self) -> None:
        if PLACEHOLDER not in self.template:
            raise UserError(f"prompt.template has no {PLACEHOLDER}. Put it where the problem's text goes.")
        if self.examples and self.chat is False:
            raise UserError(
                "prompt.examples are earlier chat turns, but prompt.chat is false. "
                "For a plain prompt, set prompt.examples=[] and write them into prompt.template."
            )

    @property
    def names_in_braces(self) -> list[str]:
        """Those that are columns of the data are filled in."""
        return [match["name"] for match in _BRACES.finditer(self.template) if match["name"] not in (None, "problem")]

    def filled(self, problem: str, fields: Mapping[str, str]) -> str:
        """In one pass, so that braces in the data stay as they are."""
        values = {**fields, "problem": problem}
        return _BRACES.sub(lambda match: values.get(match["name"], match[0]), self.template)


def check_typed_template(template: object) -> None:
    """A shell, and single quotes in YAML, leave a backslash and a letter where a line break was meant."""
    if isinstance(template, str) and "\n" not in template and (escape := _ESCAPE.search(template)):
        raise UserError(
            f"The {escape[0]} in prompt.template is a backslash and a letter, not a line break or a tab. Write the "
            "template in a file and give that as prompt.file, or in bash quote it as $'Q: {problem}\\nA:'."
        )
