"""The `rlvr` command. Heavy imports wait until a command needs them."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from rlvr.cli.parsers import parse
from rlvr.errors import Stopped, UserError


def main(argv: Sequence[str] | None = None) -> int:
    command, options = parse(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        status = _run(command, options)
        sys.stdout.flush()
    except UserError as error:
        return _fail(str(error))
    except BrokenPipeError:  # as after `| head`; the last flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. "
            "Check the path, its permissions and the free disk space."
        )
    except KeyboardInterrupt as error:
        return 128 + error.signal if isinstance(error, Stopped) else 130
    return status


def _run(command: str, options: Namespace) -> int:
    match command:
        case "train" | "eval":
            _run_jobs(command, options)
        case "audit":
            from rlvr.cli.compose import recorded_config
            from rlvr.runs.folder import open_run

            run = open_run(options.run)
            config = recorded_config(run)
            from rlvr.workflows.audit import audit

            return audit(run, config)
    return 0


def _run_jobs(command: str, options: Namespace) -> None:
    from rlvr.cli.compose import compose_jobs
    from rlvr.runs.settings import as_yaml

    jobs = compose_jobs(options.overrides, options.multirun, options.config_dir, options.config_name, command)
    if options.cfg:
        print("---\n".join(map(as_yaml, jobs)), end="")
        return
    from rlvr.workflows.evaluate import evaluate
    from rlvr.workflows.train import train

    for config in jobs:
        (train if command == "train" else evaluate)(config)


def _fail(message: str) -> int:
    from rlvr.runs.terminal import printable

    print(f"error: {printable(message)}", file=sys.stderr)
    return 1
