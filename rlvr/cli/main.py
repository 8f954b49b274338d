"""The `rlvr` command. Heavy imports wait until a command needs them."""

import codecs
import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from rlvr.cli.parsers import parse
from rlvr.errors import Stopped, UserError, file_errors_explained


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # also for what a reward or a library prints
        sys.stdout.reconfigure(errors="backslashreplace")
    command, options = parse(argv)
    if command == "doctor" or not sys.stderr.isatty():  # a bar would be pasted with its report
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        with file_errors_explained():
            status = _run(command, options)
            sys.stdout.flush()
    except UserError as error:
        return _fail(str(error))
    except BrokenPipeError:  # as after `| head`
        from rlvr.console import discard

        discard(sys.stdout)
        return 141
    except KeyboardInterrupt as error:
        return 128 + error.signal if isinstance(error, Stopped) else 130
    return status


def _run(command: str, options: Namespace) -> int:
    match command:
        case "train" | "eval" | "probe" | "sft":
            return _run_jobs(command, options)
        case "doctor":
            from rlvr.cli.compose import compose_jobs

            jobs = compose_jobs(options.overrides, options.multirun, options.config_dir, options.config_name)
            from rlvr.doctor.report import doctor

            return max(map(doctor, jobs))
        case "export":
            from rlvr.exporting import export

            export(options.run, options.output, options.step, options.dtype)
        case "verify":
            from rlvr.cli.verify import verify_file

            return verify_file(options.file, options.contract, options.ordered, options.in_reasoning)
        case "compare":
            from rlvr.cli.compare import print_comparison

            print_comparison(options.paths, options.form)
        case "report":
            from rlvr.cli.report import write_report

            write_report(options.runs, options.output)
        case "rollouts":
            from rlvr.cli.rollouts import show_rollouts

            filters = {key: getattr(options, key) for key in ("step", "reward", "reason", "limit")}
            show_rollouts(options.run, **filters, as_json=options.json)
        case "reward-model":
            from rlvr.runs.naming import find_run

            run = find_run(vars(options).pop("run"))
            from rlvr.reward_training import Recipe, train_reward_model

            train_reward_model(run, Recipe(**vars(options)))
        case "audit":
            from rlvr.cli.audit import audit_runs

            return audit_runs(options.runs)
        case "clean":
            from rlvr.cli.clean import clean

            return clean(options.runs, options.dry_run, options.yes)
    return 0


def _run_jobs(command: str, options: Namespace) -> int:
    from rlvr.cli.compose import compose_jobs
    from rlvr.runs.settings import as_yaml

    jobs = compose_jobs(options.overrides, options.multirun, options.config_dir, options.config_name, command)
    if options.cfg:
        _print_yaml("---\n".join(map(as_yaml, jobs)))
        return 0
    from rlvr.cli.overrides import job_labels
    from rlvr.cli.sweeps import run_job, run_sweep
    from rlvr.distributed import leave_ranks

    failures = []
    if options.multirun:
        failures = run_sweep(command, jobs, job_labels(options.overrides))
    else:
        run_job(command, jobs[0])
    leave_ranks()
    return _fail(f"{len(failures)} of {len(jobs)} jobs failed.", *failures) if failures else 0


def _print_yaml(text: str) -> None:
    """YAML is read as UTF-8. In any other encoding it is written in ASCII, with YAML's own escapes."""
    import yaml

    if codecs.lookup(sys.stdout.encoding or "utf-8").name != "utf-8":
        text = yaml.safe_dump_all(yaml.safe_load_all(text), sort_keys=False)
    print(text, end="")


def _fail(*lines: str) -> int:
    from rlvr.console import printable

    print("error: " + "\n  ".join(map(printable, lines)), file=sys.stderr)
    return 1
