"""`rlvr audit`: one run, or each run of a sweep."""

from collections.abc import Sequence

from rlvr.console import say, warn
from rlvr.errors import UserError, file_errors_explained
from rlvr.runs.finding import find_runs
from rlvr.runs.naming import NamedRun
from rlvr.runs.stored import StoredRun
from rlvr.types import Objects


def audit_runs(names: Sequence[str]) -> int:
    """Returns the exit status. Among several, a run that cannot be opened fails, and the others are still checked."""
    (runs, faults), failed = find_runs(names), []
    for fault in faults:
        warn(str(fault))
    if len(runs) == 1:
        return _audit(runs[0]) or int(bool(faults))
    for number, run in enumerate(runs, 1):
        say(f"Run {number} of {len(runs)}: {run.folder.path}")
        try:
            with file_errors_explained():
                status = _audit(run)
        except UserError as error:
            say(f"[FAIL] The run cannot be opened: {error}")
            status = 1
        failed += [str(run.folder.path)] * status
        say("")
    say(f"{len(failed)} of {len(runs)} runs failed: {', '.join(failed)}" if failed else f"All {len(runs)} runs hold.")
    return int(bool(failed or faults))


def _audit(run: NamedRun) -> int:
    stored = StoredRun(run.folder, run.folder.read_manifest(), "checked")
    from rlvr.audit.checks import audit  # which imports torch
    from rlvr.lab.objects import with_lab

    return audit(stored, with_lab("audit", stored.config, Objects()), run.step)
