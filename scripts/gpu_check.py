"""Checks and times the CUDA path, and prints one table. It needs no download and no installed rlvr.

The exit status is 1 if a check fails. A missed speed target is shown, and is no failure.
"""

import argparse
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlvr.errors import first_line
from scripts.gpu.form import FULL, SMALL, Form, Row

PARTS = {
    "kernels": "correctness:kernels",
    "graphs": "correctness:graphs",
    "gradient": "correctness:gradient",
    "learning": "correctness:learning",
    "resume": "correctness:resume",
    "decode-few": "speed:decode_few",
    "decode-many": "speed:decode_many",
    "update": "speed:update",
    "deterministic": "speed:deterministic",
    "reference": "speed:reference",
}


def run_part(name: str, form: Form, scratch: Path, context: BaseContext, limit: float) -> Iterator[Row]:
    """In a process of its own, since a CUDA fault poisons its process and a bad kernel may never return."""
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_rows, args=(name, form, scratch, sender))
    process.start()
    sender.close()
    deadline = time.monotonic() + limit
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            if (row := receiver.recv()) is None:
                return
            yield row
        yield Row(name, f"stopped after {limit:g} s", passed=False)
    except EOFError:
        process.join()
        yield Row(name, f"its process ended with status {process.exitcode}", passed=False)
    finally:
        process.kill()
        process.join()


def _send_rows(name: str, form: Form, scratch: Path, sender: Connection) -> None:
    try:
        with (scratch / f"{name}.log").open("w") as log, redirect_stdout(log):
            for row in pkgutil.resolve_name(f"scripts.gpu.{PARTS[name]}")(form, scratch):
                sender.send(row)
    except Exception as error:
        traceback.print_exc()
        sender.send(Row(name, f"{type(error).__name__}: {first_line(error)}", passed=False))
    sender.send(None)


def table(title: str, rows: list[Row], on_h100: bool) -> Table:
    shown = Table("Check", "Result", "Limit or H100 target", "Verdict", title=title)
    for row in rows:
        if row.passed is not None:
            verdict = Text("passed", "green") if row.passed else Text("FAILED", "bold red")
        elif row.met is not None:
            verdict = Text("met" if row.met else "MISSED") if on_h100 else Text("not an H100")
        else:
            verdict = Text("")
        shown.add_row(Text(row.name), Text(row.result), Text(row.limit), verdict)
    return shown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--small", action="store_true", help="toy sizes on the CPU, with Triton's interpreter")
    parser.add_argument("--limit", type=float, default=180, metavar="SECONDS", help="for each part (default: 180)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part called {unknown[0]}. Choose from {', '.join(PARTS)}.")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRITON_INTERPRET=str(int(arguments.small)))
    if arguments.small:
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    import torch

    if not (arguments.small or torch.cuda.is_available()):
        parser.error("torch sees no GPU. Check the driver and torch's build, or run the CPU form with --small.")
    form = SMALL if arguments.small else FULL
    card = "the CPU, at toy sizes" if arguments.small else torch.cuda.get_device_name()
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or PARTS:
            print(f"Running {name}", file=sys.stderr, flush=True)
            rows += run_part(name, form, Path(scratch), form.processes(), arguments.limit)
    console = Console(width=None if sys.stdout.isatty() else 160)
    console.print(table(f"rlvr on {card}, torch {torch.__version__}", rows, "H100" in card))
    return int(any(row.passed is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
