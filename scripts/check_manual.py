"""Runs the manual's commands and Python examples in this process, each page in a folder of its own.

A tiny random model stands in for every model, and generated rows for every file and hub data set. Long runs are cut
short. What is left out is listed with its reason. The exit status is 1 if an example fails.
"""

import argparse
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
import time
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rlvr.cli.main import main as rlvr_main
from tests import stand_ins

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MAX_STEPS = 50
IMPOSSIBLE = {
    r"gpu_check\.py(?! --small)|-m gpu|--device cuda|--nproc-per-node 4|--multi_gpu": "it needs a GPU",
    r"^(hf upload|python scripts/wandb_dashboard)": "it needs an account, and writes to it",
    r"^(vllm|tensorboard) |llama\.cpp/": "it needs another program, or starts a server",
    r"^pip install": "it changes the environment",
}
# These run in the checkout, on real models.
LONG = r"^(scripts/|mkdocs |python (-m benchmarks|benchmarks/|scripts/gpu_check))"
ITSELF = "python scripts/check_manual.py"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(language, text):
    """Each as a list of words. In a transcript of a terminal, they follow a dollar sign."""
    lines = text.replace("\\\n", " ").splitlines() if language in ("sh", "console") else []
    lines = [line[2:] for line in lines if line.startswith("$ ")] if language == "console" else lines
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_page(page, long=False):
    """In the working directory. Yields each example that is left out, with the reason, and raises if one fails."""
    stand_ins.furnish(page.read_text(encoding="utf-8"))
    names = {"__name__": "example"}
    with patch("rlvr.data.hub._fetch", stand_ins.fetch), patch.object(sys, "path", [*sys.path]), chdir("."):
        for language, text in blocks(page):
            if language == "python":
                if saved_as := re.match(r"# (\w+\.py)\n", text):
                    Path(saved_as[1]).write_text(text, encoding="utf-8")
                exec(compile(text, page.name, "exec"), names)
            for words in commands(language, text):
                line = " ".join(words)
                reason = next((reason for pattern, reason in IMPOSSIBLE.items() if re.search(pattern, line)), None)
                if not (reason or long) and re.search(LONG, line):
                    reason = "it takes minutes or an extra; add --long"
                if reason:
                    yield line, reason
                elif line != ITSELF and (status := _run(_shortened(words))):
                    raise RuntimeError(f"{line} ended with status {status}.")


def _shortened(words):
    """Two steps where the length plays no part. Elsewhere more steps stay more, since a resume may go further."""
    line = " ".join(words)
    if re.match("rlvr (train|sft) ", line) and not re.search(r"train\.steps=|resume=|experiment=quickstart", line):
        return [*words, "train.steps=2"]

    def fewer(steps):
        return str(min(int(steps[0]), MAX_STEPS + int(steps[0]) // 100))

    return [re.sub(r"(?<=^train\.steps=)\d+$", fewer, word) for word in words]


def _run(words):
    match words:
        case ["cd", folder]:
            return os.chdir(folder)
        case ["rlvr", *arguments]:
            return rlvr_main(arguments)
        case ["echo", text, "|", "rlvr", *arguments]:
            with patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{text}\n".encode()))):
                return rlvr_main(arguments)
        case ["python", script, *_] if script.startswith("examples/"):
            with patch.object(sys, "argv", words[1:]):
                runpy.run_path(script, run_name="__main__")
            return 0
    line, env = shlex.join(words), os.environ | {"PYTHONPATH": str(ROOT)}
    folder = ROOT if re.search(LONG, line) else None
    line = line.replace("python scripts/", f"python {shlex.quote(str(ROOT))}/scripts/")
    ended = subprocess.run(line, shell=True, cwd=folder, env=env, capture_output=True, text=True)
    print(ended.stdout, ended.stderr)
    return ended.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES, metavar="PAGE", help="the default is all")
    parser.add_argument("--long", action="store_true", help="also run the benchmarks and the test suites")
    given, left_out, failed = parser.parse_args(), [], []
    os.environ.update(WANDB_MODE="disabled", **{} if given.long else {"HF_HUB_OFFLINE": "1"})
    for page in [page.resolve() for page in given.pages]:
        began, output = time.process_time(), io.StringIO()
        try:
            with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(output), redirect_stderr(output):
                left_out += [(page.name, *skipped) for skipped in run_page(page, given.long)]
        except (Exception, SystemExit):
            failed.append(page.name)
            print(output.getvalue()[-1500:], traceback.format_exc(limit=-2), sep="\n")
        print(
            f"{page.name}: {'FAILED' if page.name in failed else 'ok'}, {time.process_time() - began:.0f} s", flush=True
        )
    for name, line, reason in left_out:
        print(f"Left out of {name}, since {reason}: {line}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
