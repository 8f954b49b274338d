"""Each command's arguments and help."""

from argparse import REMAINDER, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence

_COMMANDS = {
    "train": "sample, score and update a model",
    "eval": "score a model, or compare two, with intervals",
    "probe": "forecast how many groups will carry signal, and the run's time",
    "doctor": "check and time this machine, and say what fits in its memory",
    "sft": "warm a model up on worked solutions",
    "reward-model": "train a reward model on a run's passes and failures",
    "export": "write a run's model as a plain Hugging Face folder",
    "verify": "score responses against references, with no model",
    "audit": "check a run folder against itself",
    "clean": "free the optimiser's state of finished runs",
    "compare": "group runs by their settings, and say which won",
    "report": "write one HTML page for one run or several",
    "rollouts": "browse what the model wrote",
}

_EXAMPLES = {
    "train": """\
With no overrides this is the reference run: Qwen3-0.6B-Base on MATH.

examples:
  rlvr train experiment=quickstart
  rlvr train model.name=OWNER/NAME data.path=problems.jsonl train.steps=100
  rlvr train resume=checkpoints/RUN
  rlvr train --multirun experiment=quickstart seed=0,1,2
  rlvr train --cfg job          (lists every key)
""",
    "eval": """\
The last line of standard output is one JSON object.

examples:
  rlvr eval model.name=OWNER/NAME data.path=problems.jsonl eval.samples=8 eval.by=level
  rlvr eval eval.run=checkpoints/RUN:best eval.baseline=OWNER/NAME
  rlvr eval model.name=checkpoints/RUN/step-000050 data=math500 eval.unseal=true
""",
    "probe": """\
Give it the overrides of the run that you have in mind. The last line of standard output is one JSON object.

examples:
  rlvr probe experiment=quickstart
  rlvr probe model.name=OWNER/NAME data.path=problems.jsonl probe.problems=64
""",
    "doctor": """\
Give it the overrides of the run that you have in mind. It downloads no weights, and its report names no person,
machine or file. The exit status is 1 if a check fails.

examples:
  rlvr doctor
  rlvr doctor model.name=OWNER/NAME lora.rank=16
  rlvr doctor experiment=math
""",
    "sft": """\
examples:
  rlvr sft model.name=OWNER/NAME data=gsm8k sft.target=steps run.dir=warm
  rlvr sft model.name=OWNER/NAME data=gsm8k sft.target=rollouts sft.rollouts=checkpoints/RUN
""",
}


def parse(argv: Sequence[str] | None) -> tuple[str, Namespace]:
    """In two stages, because argparse's subcommands do not allow a flag between two overrides."""
    outer = ArgumentParser(
        prog="rlvr",
        description="Train small language models on verifiable rewards.",
        epilog="commands:\n" + "\n".join(f"  {name:14}{job}" for name, job in _COMMANDS.items()),
        formatter_class=RawDescriptionHelpFormatter,
    )
    outer.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below")
    outer.add_argument("arguments", nargs=REMAINDER, help="see rlvr COMMAND --help").required = False
    given = outer.parse_args(argv)
    return given.command, _parser(given.command).parse_intermixed_args(given.arguments)


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"rlvr {command}",
        description=_COMMANDS[command],
        epilog=_EXAMPLES.get(command),
        formatter_class=RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    match command:
        case "train" | "eval" | "probe" | "sft" | "doctor":
            add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
            add("--multirun", "-m", action="store_true", help="take every combination of KEY=A,B in turn")
            add("--config-dir", "-cd", metavar="DIR", help="a folder of your own configs")
            add("--config-name", "-cn", metavar="NAME", help="the config in DIR to start from")
            if command != "doctor":
                add("--cfg", "-c", choices=["job"], help="print the resolved config and exit")
        case "reward-model":
            add("run", metavar="RUN", help="a run folder with mixed groups")
            add("--output", "-o", metavar="DIR", help="a new folder (default: RUN/reward-model)")
            add("--model", metavar="NAME", help="the model to start from (default: the run's newest checkpoint)")
            add("--epochs", type=int, default=2, metavar="N", help="passes over the groups (default: 2)")
            add("--lr", type=float, metavar="RATE", help="the decoder's rate (default: the run's; 1/30 of LoRA's)")
            add("--seed", type=int, default=0, metavar="N", help="decides the order of groups (default: 0)")
            add("--device", default="auto", help="cpu, cuda or cuda:N (default: auto)")
        case "export":
            add("run", metavar="RUN", help="a run folder, or one of its checkpoints, such as RUN:best")
            add("output", metavar="OUT", help="a new folder")
            add("--step", metavar="N|best", help="which checkpoint (default: the newest)")
            dtypes = ["float32", "bfloat16", "float16"]
            add(
                "--dtype", choices=dtypes, default="float32", help="16 bits round small updates away (default: float32)"
            )
        case "verify":
            add("file", metavar="FILE", help="JSON Lines with response and reference; - for standard input")
            add("--version", dest="contract", type=int, default=2, metavar="N", help="of the boxed contract (2)")
            add("--ordered", action="store_true", help="the order of a list counts")
            add("--in-reasoning", action="store_true", help="the prompts end inside an open <think>")
        case "audit":
            add("runs", nargs="+", metavar="RUN", help="a run folder, RUN:best, RUN:N, or the folder of a sweep")
        case "clean":
            add("runs", nargs="+", metavar="RUN", help="a run folder, one of its checkpoints, or the folder of a sweep")
            add("--dry-run", "-n", action="store_true", help="only show what would be deleted")
            add("--yes", "-y", action="store_true", help="do not ask first, as it does at a terminal")
        case "compare":
            add("paths", nargs="+", metavar="PATH", help="a run, an evaluation, or any folder above them")
            add_form = parser.add_mutually_exclusive_group().add_argument
            add_form("--json", dest="form", action="store_const", const="json", help="print one JSON object")
            add_form("--csv", dest="form", action="store_const", const="csv", help="print a row for each group")
            parser.set_defaults(form="table")
        case "report":
            add("runs", nargs="+", metavar="RUN", help="a run folder, or the folder of a sweep")
            add("--output", "-o", metavar="FILE", help="where to write the page")
        case "rollouts":
            add("run", metavar="RUN", help="a run folder; RUN:N and RUN:best show that step")
            add("--step", metavar="N|A-B", help="only this step, or these")
            add("--reward", type=float, help="only rollouts with this reward")
            add("--reason", help="only verdicts with this reason, such as no_answer")
            add("--limit", type=int, metavar="N", help="stop after N rollouts")
            add("--json", action="store_true", help="print the stored lines")
    return parser
