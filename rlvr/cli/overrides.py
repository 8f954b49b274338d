"""Command-line overrides as Hydra's grammar needs them, and the jobs of a sweep."""

import math
import re
from collections.abc import Sequence
from itertools import islice, product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rlvr.config.schema import GROUPS, NAMES_KEYS, TEXT_KEYS
from rlvr.errors import UserError, first_line

MAX_JOBS = 1000
_NOT_OURS = ("hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher", "hydra.mode")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def expand_jobs(overrides: Sequence[str], multirun: bool) -> list[list[str]]:
    """The overrides of each job: one job, or under --multirun every combination."""
    choices = [_choices(override, multirun) for override in overrides]
    if math.prod(map(len, choices)) > MAX_JOBS:
        raise UserError(f"The sweep has more than {MAX_JOBS} runs. Split it up.")
    return [list(job) for job in product(*choices)]


def job_labels(overrides: Sequence[str]) -> list[str]:
    """For each job of a sweep, the overrides that set it apart."""
    jobs = expand_jobs(overrides, multirun=True)
    common = set(jobs[0]).intersection(*jobs)
    return [" ".join(override for override in job if override not in common) for job in jobs]


def _choices(override: str, multirun: bool) -> list[str]:
    key, equals, value = override.partition("=")
    name = key_of(override)  # `key` may start with + or ~
    if name in ("hydra.run.dir", "hydra.sweep.dir"):
        return _choices(f"run.dir={value}", multirun)
    if name.startswith(_NOT_OURS):
        raise UserError(f"{key} has no effect, since rlvr runs a sweep's jobs itself, in turn. Leave it out.")
    if key.startswith("+") and name in GROUPS:  # each is in the defaults list already
        return _choices(override.lstrip("+"), multirun)
    if not equals and not key.startswith("~"):
        raise UserError(f"{override} is not an override. Write KEY=VALUE, with no space around the sign.")
    if name == "loss.name":
        raise UserError(f"{override} would only rename the loss. To choose one, write loss={value}.")
    # Unquoted, the grammar would trip over a path like `~/數學 (1).csv` and read the revision 1e10 as a number.
    if name in NAMES_KEYS and value[:1] + value[-1:] == "[]" and not {"'", '"'} & set(value):
        return [f"{key}={_listed(names)}" for names in (re.split(r"(?<=\]),(?=\[)", value) if multirun else [value])]
    if equals and (entry := re.fullmatch(r"(\w+\.by_source)(?:\.(.+))?", name)) and key[0] != "~":
        source = re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", entry[2] or "")  # its keys are new to Hydra, and may have dots
        text = value if value.startswith(("'", '"')) else quoted(value)
        return [f"++{entry[1]}={{{source}:{text}}}" if source else f"++{entry[1]}={value}"]
    is_text = name in TEXT_KEYS or (name in NAMES_KEYS and value[:1] + value[-1:] != "[]")
    if is_text and equals and value != "null" and not value.startswith(("'", '"')):
        return [f"{key}={quoted(text)}" for text in (value.split(",") if multirun else [value])]
    if name == "data.sealed" and value not in ("", "null") and not {"'", '"'} & set(value):
        return [f"{key}={_listed(value)}"]
    try:
        parsed = OverridesParser.create().parse_override(override)
        values = list(islice(parsed.sweep_string_iterator(), MAX_JOBS + 1)) if parsed.is_sweep_override() else None
    except HydraException as error:
        raise UserError(f"{override} cannot be read: {first_line(error)}. Check it, or quote its value.") from error
    if values is None:
        return [override]
    if not multirun:
        raise UserError(f"{override} gives several values. Give one, or add --multirun to run each.")
    if not values:
        raise UserError(f"{override} gives no value. Give at least one.")
    return [f"{key}={choice}" for choice in values]


def _listed(value: str) -> str:
    names = [name.strip() for name in value.removeprefix("[").removesuffix("]").split(",")]
    return f"[{','.join(quoted(name) for name in names if name)}]"
