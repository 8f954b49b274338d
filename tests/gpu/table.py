"""The figures that tests record, and the table that shows them."""

import os

import pytest
import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text


@pytest.fixture
def figure(record_property):
    """Adds a row to the table. `met` is for a speed target on an H100, which fails no test."""
    return lambda name, result, limit="", met=None: record_property("figure", (name, result, limit, met))


@pytest.fixture(autouse=True)
def survive_cuda_faults():
    """After a fault every CUDA call of the process fails. If this worker ends, pytest-xdist starts another."""
    yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def print_table(reporter):
    reports = [report for kind in ("passed", "failed", "error") for report in reporter.stats.get(kind, ())]
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, at toy sizes"
    table, shown = Table("Check", "Result", "Limit or H100 target", "Verdict"), set()
    table.title = f"rlvr on {card}, torch {torch.__version__}"
    for report in reports:
        figures = [value for key, value in getattr(report, "user_properties", ()) if key == "figure"]
        if report.nodeid in shown or not (figures or (report.failed and report.nodeid.startswith("tests/gpu"))):
            continue
        if report.failed:  # a worker's end is a second report of the same test
            shown.add(report.nodeid)
        for name, result, limit, met in figures or [(report.nodeid.partition("::")[2], "see above", "", None)]:
            table.add_row(Text(name), Text(result), Text(limit), _verdict(report.failed, limit, met, "H100" in card))
    if table.rows:
        console = Console(width=160, force_terminal=reporter.hasmarkup)
        with console.capture() as text:
            console.print(table)
        reporter.write(text.get())


def _verdict(failed, limit, met, on_h100):
    if failed:
        return Text("FAILED", "bold red")
    if met is not None:
        return Text(("met" if met else "MISSED") if on_h100 else "not an H100")
    return Text("passed" if limit else "", "green")
