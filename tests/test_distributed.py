"""Real processes that meet on loopback."""

import gc
import os
import signal
import socket
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from rlvr.cli.main import main
from rlvr.distributed import Ranks
from rlvr.learner.optimizer import Optimizer
from tests import tiny

if sys.platform != "linux":
    pytest.skip("names Linux's loopback interface", allow_module_level=True)

from tests import killable

CHANGES = ["train.prompts_per_step=2", "train.steps=6", "checkpoint.every=2", "eval.every=3", "eval.samples=2"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def two_ranks(arguments, signals=({}, {}), folders=(".", ".")):
    """Their exit codes. Each works in its folder, and leaves its messages in the file `errors` there."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    for rank, (own, folder) in enumerate(zip(signals, folders, strict=True)):
        environment = {**job, "RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1", "ERRORS": "errors"}
        with chdir(folder):
            processes.append(killable.start(arguments, own, environment))
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


@pytest.fixture
def changes(tmp_path):
    return [*CHANGES, f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 3, start=50)}"]


def assert_same_to_rounding(run, other):
    assert tiny.read_log(run, "rollouts") == tiny.read_log(other, "rollouts")
    assert tiny.read_log(run, "evals") == tiny.read_log(other, "evals")
    for key in ("gradient_norm", "policy_loss", "trained_tokens"):
        ours, theirs = ([each[key] for each in tiny.read_log(folder, "metrics")] for folder in (run, other))
        assert ours == pytest.approx(theirs, abs=1e-4)
    weights = (tiny.load(folder / "step-000006").state_dict() for folder in (run, other))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


def test_torchrun_with_two_processes_gives_the_run_of_one(train, overrides, changes, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        *launch,
        f"--master-port={free_port()}",
        "-m",
        "rlvr",
        "train",
        *overrides,
        *changes,
        "wandb.mode=offline",
    ]
    done = subprocess.run(
        [sys.executable, *command], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (run,) = (tmp_path / "checkpoints").iterdir()
    assert_same_to_rounding(run, train(*changes))
    assert {0, 1, 2} <= {each["mixed_groups"] for each in tiny.read_log(run, "metrics")}  # none, one, both train
    assert done.stdout.count("step 1/6") == len(list(run.glob("wandb/offline-run-*"))) == 1
    assert main(["audit", str(run)]) == 0


@pytest.mark.slow
def test_two_processes_stop_together_and_resume_exactly(train, overrides, changes, tmp_path):
    remedies = ["train.max_rounds=2", "train.curriculum=true", "loss=grpo", "loss.kl=0.05", "train.updates_per_batch=2"]
    broken, unbroken = ([*overrides, *changes, *remedies, f"run.dir={name}", "resume=auto"] for name in ("a", "b"))
    assert two_ranks(unbroken) == [0, 0]
    assert_same_to_rounding(tmp_path / "b", train(*changes, *remedies))
    assert two_ranks(broken, ({}, {("Learner._optimizer_step", 1): signal.SIGTERM})) == [143, 143]
    assert tiny.saved_steps(tmp_path / "a") == [1]
    for dead in (0, 1):  # the other ends with an error, not a hang
        signals = [{("Optimizer.step", 60): signal.SIGKILL} if rank == dead else {} for rank in (0, 1)]
        assert two_ranks(broken, signals) == [-signal.SIGKILL if rank == dead else 1 for rank in (0, 1)]
    assert two_ranks(broken) == [0, 0]
    tiny.assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_each_rank_holds_half_of_the_optimiser_and_one_rank_takes_their_run_up(train, overrides, changes, tmp_path):
    spy = "reward.function=tests.test_distributed.reports_the_share"
    assert two_ranks([*overrides, *changes, spy, "train.steps=3", "run.dir=two"]) == [0, 0]
    shares = [int((tmp_path / f"share-{rank}").read_text()) for rank in (0, 1)]
    assert sum(shares) == sum(map(torch.numel, tiny.load(tmp_path / "two/step-000003").parameters()))
    assert shares[0] == pytest.approx(shares[1], rel=0.1)
    assert_same_to_rounding(train(*changes, spy, "resume=auto", name="two"), train(*changes, spy))


def test_tensors_are_summed_in_buckets_and_in_at_least_float32(monkeypatch):
    sent = []
    monkeypatch.setattr("rlvr.distributed.BUCKET_NUMBERS", 12)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda message: sent.append(message.mul_(2)))
    shapes = [(2, 3), (5,), (4, 5), (3,), (2, 2), (1, 2), (5,)]
    dtypes = [torch.float32] * 4 + [torch.bfloat16] * 2 + [torch.float64]
    tensors = [torch.rand(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    expected = [2 * tensor for tensor in tensors]
    Ranks(0, 2).sum_(tensors)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert [(message.numel(), message.itemsize) for message in sent] == [(11, 4), (20, 4), (3, 4), (6, 4), (5, 8)]
    assert sent[1] is tensors[2]


def reports_the_share(response, task):
    """Of the weights, how many this process has AdamW's moments for."""
    for optimizer in (each for each in gc.get_objects() if type(each) is Optimizer) if "RANK" in os.environ else ():
        held = sum(state["exp_avg"].numel() for state in optimizer.adamw.state.values())
        Path(f"share-{os.environ['RANK']}").write_text(str(held))
    return float(response[:1].isdigit())


def test_a_reward_that_fails_on_one_rank_saves_and_stops_both(overrides, tmp_path):
    reward = "reward.function=tests.rewards.examples.fails_on_the_third_problem"
    assert two_ranks([*overrides, reward, "data.shuffle=false", "train.prompts_per_step=2", "run.dir=run"]) == [1, 1]
    assert tiny.saved_steps(tmp_path / "run") == [1]


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [("data.csv", "problem,answer\n1 + 2,3\n", "data.train.sha256"), ("worth.py", "DIGIT = 2", "the module worth")],
)
def test_processes_with_different_files_are_refused(overrides, tmp_path, file, content, named):
    files = {"data.csv": "problem,answer\n1 + 1,2\n", "worth.py": "DIGIT = 1"}
    files["paid.py"] = "import worth\ndef reward(response, task): return worth.DIGIT * response[:1].isdigit()"
    for node, own in (("a", files), ("b", files | {file: content})):
        (tmp_path / node).mkdir()
        for name, text in own.items():
            (tmp_path / node / name).write_text(text)
    arguments = [*overrides, "data.path=data.csv", "reward.function=paid.reward", f"run.dir={tmp_path / 'run'}"]
    assert two_ranks(arguments, folders=[tmp_path / "a", tmp_path / "b"]) == [1, 1]
    assert all(named in (tmp_path / node / "errors").read_text() for node in "ab")
    assert not (tmp_path / "run").exists()


def test_processes_with_different_models_are_refused(overrides, tmp_path):
    for node, epsilon in (("a", 1e-6), ("b", 1e-3)):
        tiny.write_model(tmp_path / node / "model", rms_norm_eps=epsilon)
    arguments = [*overrides, "model.name=model", f"run.dir={tmp_path / 'run'}"]
    assert two_ranks(arguments, folders=[tmp_path / "a", tmp_path / "b"]) == [1, 1]
    assert "model" in (tmp_path / "b/errors").read_text().partition("differ in")[2].partition("so they")[0]


@pytest.mark.slow
def test_a_sweep_in_two_processes_goes_on_past_a_failing_job_and_takes_up_one_that_ran_out_of_time(overrides, changes):
    sweep = ["--multirun", *overrides, *changes, "run.dir=sweep", "resume=auto", "train.max_minutes=1e-9"]
    assert two_ranks([*sweep, "data.path=missing.jsonl,problems.jsonl"]) == [1, 1]
    assert two_ranks([*sweep, "seed=0,1"]) == [0, 0]
    assert sorted(tiny.saved_steps(run) for run in Path("sweep").iterdir()) == [[1], [1, 2]]
