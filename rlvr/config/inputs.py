"""What a run starts from: the model, the problems and the prompt."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Literal

from annotated_types import Le
from pydantic import JsonValue

from rlvr.config.values import Count, Flag, Many, Names, Natural, Positive, Text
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
    chat_template: Text | None = None  # in place of the model's own. A file is read, so a run stores the text.


@dataclass(frozen=True)
class LoraConfig:
    rank: Annotated[Count, Le(1024)] | None = None
    alpha: Positive = 32.0  # fixed, so that the best rate hardly depends on the rank
    targets: Many[Text] = ()  # by default, every linear layer but the head


@dataclass(frozen=True)
class DataConfig:
    name: Text = "math"  # of a preset
    path: Names = None
    hub: Text | None = None
    dev_path: Names = None
    dev_size: Natural = 0  # problems held out of each file by their hashes
    sealed: Many[Text] = ()
    sealed_size: Natural = 0  # likewise
    tasks: Many[Text] = ()  # of reasoning-gym
    task_kwargs: dict[str, dict[str, JsonValue]] = field(default_factory=dict, hash=False)  # by task
    size: Annotated[Count, Le(1_000_000)] = 1000  # training problems of each generated task
    prompt_field: Names = None  # of several, each file uses the first that it has
    answer_field: Names = None
    source_field: Text | None = None  # by default data_source, and for rows without it their file's name
    shuffle: Flag = True
    on_bad_row: Literal["refuse", "drop"] = "refuse"
    on_overlap: Literal["refuse", "drop"] = "refuse"

    def __post_init__(self) -> None:
        if self.path and self.hub:
            raise UserError("data.path and data.hub each name the problems to use. Set one of them.")
        if self.dev_path and not (self.path or self.hub):
            raise UserError("data.dev_path goes with data.path or data.hub; a preset has its own development set.")
        if self.dev_path and self.dev_size:
            raise UserError("data.dev_path and data.dev_size each give the development set. Set one of them.")
        if self.tasks and (self.name != "reasoning_gym" or self.path or self.hub):
            raise UserError(
                "data.tasks names tasks to generate. Add data=reasoning_gym, with no data.path or data.hub."
            )
        if other := [task for task in self.task_kwargs if self.tasks and task not in self.tasks]:
            raise UserError(f"data.task_kwargs has options for {other[0]}, which is not in data.tasks. Add it there.")

    @property
    def holds_out(self) -> bool:
        return bool(self.dev_size or self.sealed_size)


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
    by_source: dict[Text, Text] = field(default_factory=dict, hash=False)  # templates in place of that one
    system: Text | None = None
    prefill: Text | None = None  # the start of every response
    template_kwargs: dict[str, JsonValue] = field(default_factory=dict, hash=False)  # for the chat template
    special_tokens: Flag = False  # whether a problem that spells one gets the token, and not its text

    def __post_init__(self) -> None:
        for key, template in {"template": self.template, **self.by_source}.items():
            if PLACEHOLDER not in template and not _names(template):
                raise UserError(
                    f"prompt.{'by_source.' * (key != 'template')}{key} has no {PLACEHOLDER}. "
                    "Put it, or the name of a column in braces, where the problem's text goes."
                )
        if self.examples and self.chat is False:
            raise UserError(
                "prompt.examples are earlier chat turns, but prompt.chat is false. "
                "For a plain prompt, set prompt.examples=[] and write them into prompt.template."
            )

    def of(self, source: str) -> "PromptConfig":
        """With the template of this source's problems."""
        return replace(self, template=for_source(self.by_source, source) or self.template, by_source={})

    @property
    def texts(self) -> list[str]:
        """All in which columns are filled in."""
        return [self.template, *self.by_source.values(), *filter(None, (self.system, self.prefill))]

    @cached_property
    def names_in_braces(self) -> list[str]:
        """Those that are columns of the data are filled in."""
        return list(dict.fromkeys(name for text in self.texts for name in _names(text)))

    @cached_property
    def stating_columns(self) -> list[str]:
        """Those that state the problem in a template that has no place for it whole."""
        return [] if PLACEHOLDER in self.template else _names(self.template)

    def filled(self, problem: str, fields: Mapping[str, str]) -> str:
        return fill(self.template, {**fields, "problem": problem})


def fill(text: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in the data stay as they are."""
    return _BRACES.sub(lambda match: values.get(match["name"], match[0]), text)


def _names(text: str) -> list[str]:
    return [match["name"] for match in _BRACES.finditer(text) if match["name"] not in (None, "problem")]


def for_source(choices: Mapping[str, str], source: str) -> str | None:
    """By its own name, or else by the longest pattern, such as `aime*`, that it fits."""
    fitting = (pattern for pattern in choices if fnmatchcase(source, pattern))
    return choices.get(source) or choices.get(max(fitting, key=len, default=""))


def unmatched(choices: Collection[str], sources: Collection[str]) -> list[str]:
    return [name for name in choices if not any(name == source or fnmatchcase(source, name) for source in sources)]


def check_typed_texts(settings: Mapping[str, object]) -> None:
    """A shell, and single quotes in YAML, leave a backslash and a letter where a line break was meant."""
    texts = [(key, settings.get(key)) for key in ("prompt.template", "prompt.system", "prompt.prefill")]
    if isinstance(templates := settings.get("prompt.by_source"), Mapping):
        texts += [("prompt.by_source", template) for template in templates.values()]
    for key, text in texts:
        if isinstance(text, str) and "\n" not in text and (escape := _ESCAPE.search(text)):
            in_file = "Write the template in a file and give that as prompt.file, or in" * (key == "prompt.template")
            raise UserError(
                f"The {escape[0]} in {key} is a backslash and a letter, not a line break or a tab. "
                f"{in_file or 'In'} bash quote it as $'Q: {{problem}}\\nA:'."
            )


def typed_stop_strings(stop: object) -> object:
    """Likewise. A stop string is too short for a file, so there the two are read as what they stand for."""
    if isinstance(stop, list):
        return [typed_stop_strings(string) for string in stop]
    return _ESCAPE.sub(lambda escape: {"\\n": "\n", "\\t": "\t"}[escape[0]], stop) if isinstance(stop, str) else stop
