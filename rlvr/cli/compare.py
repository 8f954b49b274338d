"""`rlvr compare`: which settings won."""

import json
from collections.abc import Sequence
from typing import Literal

from rlvr.console import say, warn
from rlvr.monitor.comparison.output import as_csv, as_data, as_lines, note_lines, read_comparison


def print_comparison(paths: Sequence[str], form: Literal["table", "json", "csv"] = "table") -> None:
    """A folder that cannot be read is named and passed over. It is a `UserError` if none can."""
    comparison = read_comparison(paths)
    if form == "table":
        say("\n".join(as_lines(comparison)).rstrip())
        return
    for line in note_lines(comparison):
        warn(line)
    say(json.dumps(as_data(comparison)) if form == "json" else as_csv(comparison).removesuffix("\n"))
