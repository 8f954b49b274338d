"""Runs the manual's commands and Python examples in this process, each page in a folder of its own.

A tiny random model stands in for every model, and generated rows for every file and hub data set. Long runs are cut
short. With --long it runs the commands of a checkout instead: the scripts and benchmarks behind the manual's figures,
on real models. What is left out is listed with its reason. The exit status is 1 if an example fails.
"""

import argparse
import io
import os
import re
import runpy
import shlex
import shutil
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
    r"^(pip install|scripts/gpu_wheels)": "it changes the environment",
}
IN_A_CHECKOUT = r"(scripts/\w+\.sh|mkdocs build|pytest -m|python (-m benchmarks|benchmarks/|scripts/(?!plot_runs)))"
BY_CI = r"^(scripts/test\.sh$|mkdocs |python scripts/check_manual)"
SHORTER = {"fuzz_verifier": ["20"], "mutate_verifier": ["*.x_last_box__mutmut_*"]}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(language, text):
    """Each as a list of words. In a transcript of a terminal, they follow a dollar sign."""
    lines = text.replace("\\\n", " ").splitlines() if language in ("sh", "console") else []
    lines = [line[2:] for line in lines if line.startswith("$ ")] if language == "console" else lines
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def in_sentences(page):
    """The commands, names and settings that a page gives between backticks."""
    prose = re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    return re.findall(r"`([^`]+)`", prose)


def obstacle(line):
    return next((reason for pattern, reason in IMPOSSIBLE.items() if re.search(pattern, line)), None)


def run_page(page):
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
                if reason := obstacle(line) or (re.match(IN_A_CHECKOUT, line) and "it is for --long or CI"):
                    yield line, reason
                elif status := _run(_shortened(words)):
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
    line = line.replace("python scripts/", f"python {shlex.quote(str(ROOT))}/scripts/")
    ended = subprocess.run(line, shell=True, env=env, capture_output=True, text=True)
    print(ended.stdout, ended.stderr)
    return ended.returncode


def check_pages(pages):
    """Yields each page that fails."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    for page in pages:
        began, output = time.process_time(), io.StringIO()
        try:
            with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(output), redirect_stderr(output):
                left_out = list(run_page(page))
        except (Exception, SystemExit):
            print(output.getvalue()[-1500:], traceback.format_exc(limit=-2), sep="\n")
            yield page.name
            continue
        print(f"{page.name}: ok, {time.process_time() - began:.0f} s", flush=True)
        for line, reason in left_out:
            print(f"  left out, since {reason}: {line}")


def checkout_commands(pages):
    """From code blocks and from sentences, each once."""
    lines = []
    for page in pages:
        lines += [shlex.join(words) for block in blocks(page) for words in commands(*block)] + in_sentences(page)
    lines = [line.replace("seed=N", "seed=1") for line in lines if re.match(IN_A_CHECKOUT, line)]
    return [line for line in dict.fromkeys(lines) if not re.match(BY_CI, line)]


def check_checkout(lines, data):
    """Yields each command that fails. They run in a copy, since some write the manual's pictures."""
    with TemporaryDirectory() as scratch:
        subprocess.run(["git", "clone", "--quiet", ROOT, scratch], check=True)
        shutil.copytree(data, Path(scratch, "DATA"))
        shutil.copy(data / "gsm8k_train.jsonl", scratch)
        for line in lines:
            if reason := obstacle(line):
                print(f"Left out, since {reason}: {line}")
                continue
            words = shlex.split(line) + next((more for name, more in SHORTER.items() if name in line), [])
            print(f"$ {shlex.join(words)}", flush=True)
            began, env = time.perf_counter(), os.environ | {"PYTHONPATH": scratch}
            ended = subprocess.run(words, cwd=scratch, env=env, stderr=subprocess.PIPE, text=True)
            print(f"Status {ended.returncode} after {time.perf_counter() - began:.0f} s", flush=True)
            missed_a_target = "benchmarks" in line and ended.returncode == 1 and "Traceback" not in ended.stderr
            if ended.returncode and not missed_a_target:
                print(ended.stderr[-3000:])
                yield line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES, metavar="PAGE", help="the default is all")
    parser.add_argument("--long", type=Path, metavar="DATA", help="the folder that scripts/check_verifier.py takes")
    parser.add_argument("--only", default="", metavar="PATTERN", help="with --long, the commands that match this")
    given = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    pages = [page.resolve() for page in given.pages]
    if given.long:
        lines = [line for line in checkout_commands(pages) if re.search(given.only, line)]
        failed = list(check_checkout(lines, given.long))
    else:
        failed = list(check_pages(pages))
    sys.exit("\n".join(f"FAILED: {example}" for example in failed) or 0)


if __name__ == "__main__":
    main()
