"""The `rlvr` command. Heavy imports wait until a command needs them."""

import argparse
import os
import sys
from collections.abc import Sequence

from rlvr.errors import UserError

_TRAIN_EXAMPLES = """\
With no overrides this is the reference run: Qwen3-0.6B-Base on MATH.

examples:
  rlvr train experiment=quickstart
  rlvr train model.name=OWNER/NAME data.path=problems.jsonl train.steps=100
  rlvr train resume=checkpoints/RUN
  rlvr train --multirun experiment=quickstart seed=0,1,2
  rlvr train --cfg job          (lists every key)
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rlvr", description="Train small language models on verifiable rewards.")
    parser.add_argument("command", choices=["train"], help="train: sample, score and update a model")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see rlvr COMMAND --help")
    arguments = parser.parse_args(argv).arguments
    try:
        _train(_train_parser().parse_intermixed_args(arguments))
    except UserError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. "
            "Check the path, its permissions and the free disk space."
        )
    except KeyboardInterrupt:
        return 130
    return 0


def _train_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlvr train", epilog=_TRAIN_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument("--multirun", "-m", action="store_true", help="run every combination of KEY=A,B in turn")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder of your own configs")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="the config in DIR to start from")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the resolved config and exit")
    return parser


def _train(options: argparse.Namespace) -> None:
    from rlvr.cli.compose import compose_jobs
    from rlvr.runs.folder import as_yaml

    jobs = compose_jobs(options.overrides, options.multirun, options.config_dir, options.config_name)
    if options.cfg:
        print("---\n".join(map(as_yaml, jobs)), end="")
        return
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    from rlvr.workflows.train import train

    for config in jobs:
        train(config)


def _fail(message: str) -> int:
    from rlvr.runs.terminal import printable

    print(f"error: {printable(message)}", file=sys.stderr)
    return 1
