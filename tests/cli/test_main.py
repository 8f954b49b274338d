import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml

from rlvr.cli.main import main

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2]), "TERM": "xterm", "OMP_NUM_THREADS": "1"}


def rlvr(*arguments, **options):
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | ENVIRONMENT, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("train.stesp=1", "no setting called train.stesp. Did you mean train.steps?"),
        ("+stesp=1", "Did you mean train.steps?"),
        ("+trian.steps=1", "Did you mean train.steps?"),
        ("lr=1e-5", "Did you mean optim.lr?"),
        ("experiment=quikstart", "Choose from book, "),
        ("loss=ppo", "Choose from cispo, dapo"),
        ("quickstart", "Write KEY=VALUE"),
        ("seed=1,2", "--multirun"),
        ("seed=(", "seed=( cannot be read"),
        ("seed=${nothing}", "nothing"),
        ("~seed", "seed is not set"),
        ("train=3", "train is a section"),
        ("train.steps=0", "train.steps=0 is not possible: it must be 1 or more"),
        ("train.steps=2.5", "a whole number"),
        ("train.steps=true", "a whole number"),
        ("rollout.group_size=1", "rollout.group_size=1 is not possible"),
        ("rollout.temperature=0", "identical rollouts"),
        ("rollout.top_p=1.5", "at most 1"),
        ("rollout.max_new_tokens=256", "context of 256"),
        ("rollout.cache_gib=1e-9", "cannot hold one rollout"),
        ("optim.lr=-1", "0 or more"),
        ("optim.lr=nan", "a finite number"),
        ("optim.lr=fast", "a finite number"),
        ("data.shuffle=maybe", "true or false"),
        ("wandb.mode=off", "one of auto, online, offline, disabled"),
        ("device=tpu", "auto, cpu, cuda"),
        (f"device=cuda:{torch.cuda.device_count()}", "CUDA devices"),
        ("prompt.template=Solve it", "no {problem}"),
        ("prompt.chat=true", "no chat template"),
        ("data.path=gone.jsonl", "gone.jsonl cannot be read"),
        ("data.path=\x1b[2J.jsonl", r"\x1b[2J.jsonl"),
        ("model.name=./gone", "is not a folder"),
        ("model.name=.", "no config.json"),
        ("model.name=nobody/nothing", "the Hugging Face hub did not supply it"),
        ("data=mine.csv", "use data.path=FILE"),
        ("prompt.template=Solve ${problem}", "write {problem} with no $"),
        ("prompt.file=gone.txt", "gone.txt cannot be read"),
        ("prompt.file=problems.jsonl", "has no {problem}, and its"),
        ("eval.k=[1,2]", "no unbiased estimate"),
        ("eval.unseal=true", "development set only"),
        ("eval.run=.", "is for rlvr eval"),
        ("resume=gone", "not a run folder"),
        ("resume=auto", "Add run.dir"),
        ("run.dir=problems.jsonl/run", "problems.jsonl/run"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing_behind(refusal, mistake, message):
    printed = refusal(mistake)
    assert message in printed
    assert printed.startswith("error: ")
    assert len(printed) < 600
    assert not Path("checkpoints").exists()


def test_cfg_job_prints_the_resolved_config_wherever_the_flag_stands(capsys):
    assert main(["train", "seed=3", "--cfg", "job", "experiment=book"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["seed"], printed["optim"]["lr"]) == (3, 1e-5)


def test_each_run_of_a_sweep_gets_a_new_folder_under_checkpoints(overrides):
    assert main(["train", "--multirun", *overrides, "seed=1,2", "train.steps=1"]) == 0
    seeds = [yaml.safe_load(file.read_text())["seed"] for file in Path().glob("checkpoints/*/config.yaml")]
    assert sorted(seeds) == [1, 2]
    assert {each.name for each in Path().iterdir()} == {"checkpoints", "problems.jsonl"}


@pytest.mark.parametrize("arguments", [["train", "--help"], ["train", "--cfg", "job"]])
def test_help_and_cfg_answer_without_importing_torch(arguments):
    process = rlvr("-X", "importtime", "-m", "rlvr", *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output, imports = process.communicate()
    assert process.returncode == 0
    assert b"train" in output
    assert b"rlvr.cli.main" in imports
    assert b"torch" not in imports


def test_piped_output_is_one_plain_line_a_step(overrides):
    process = rlvr("-m", "rlvr", "train", *overrides, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = process.communicate()[0]
    assert process.returncode == 0
    steps = [line for line in output.splitlines() if line.startswith(b"step ")]
    assert [line.split()[1] for line in steps] == [b"1/4", b"2/4", b"3/4", b"4/4"]
    assert all(line.endswith(b" left") for line in steps)
    assert b"\x1b" not in output
    assert b"\r" not in output


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.slow
def test_a_terminal_shows_a_bar_and_ctrl_c_says_how_to_go_on(overrides):
    reader, writer = os.openpty()
    process = rlvr("-m", "rlvr", "train", *overrides, "train.steps=100000", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    shown = b""
    while b"step 2/100000" not in shown:
        shown += os.read(reader, 4096)
    process.send_signal(signal.SIGINT)
    with suppress(OSError):
        while os.read(reader, 4096):
            pass
    errors = process.communicate()[1]
    os.close(reader)
    assert b"/100000 [" in shown
    assert process.returncode == 130
    assert b"rlvr train resume=" in errors
    assert list(Path().glob("checkpoints/*/step-*/model.safetensors"))
    assert b"Traceback" not in errors
