import signal
import sys
from dataclasses import fields, replace

import pytest

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.config.lab import GymConfig
from rlvr.lab.gym import tasks
from rlvr.lab.gym.contract import gym_environments
from tests import tiny

QUICK = ["tiny.steps=40", "tiny.batch=8", "tiny.lr=0.01", "train.steps=4", "train.prompts_per_step=3", "eval.limit=4"]


@pytest.fixture
def overrides():
    return ["experiment=gym_flaky", *QUICK, "device=cpu", "wandb.mode=disabled"]


def fingerprint(config):
    return gym_environments(config).contract["fingerprint"]


def test_version_1_is_frozen():
    """If this fails, stored runs would score differently: keep the old rules, and add a version."""
    assert fingerprint(GymConfig()) == "6fc11f1f0f197bf3"


def test_every_setting_and_rule_moves_the_fingerprint(monkeypatch):
    usual, values = GymConfig(), {"verifier": "public", "leak": True, "reruns": 3, "validation_runs": 2}
    changed = [replace(usual, **{each.name: values.get(each.name, 0.5)}) for each in fields(usual)]
    found = {fingerprint(each) for each in (usual, *changed)}
    monkeypatch.setattr("rlvr.lab.gym.environment.hardcoded", lambda source, tests: tasks.hardcoded(source, tests[:1]))
    assert len({*found, fingerprint(usual)}) == len(changed) + 2


def test_the_experiments_differ_in_their_reward_alone():
    names = ("hidden", "public", "penalty", "partial", "flaky")
    configs = [compose_jobs([f"experiment=gym_{name}"])[0] for name in names]
    assert len({each.gym for each in configs}) == len(names)
    assert len({replace(each, gym=GymConfig()) for each in configs}) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_a_killed_gym_run_resumes_exactly_and_passes_the_audit(train, overrides, tmp_path):
    from tests import killable

    changes = ["gym.verifier=public_share", "gym.false_positives=0.3", "gym.reruns=3", "checkpoint.every=2"]
    unbroken, command = train(*changes), [*overrides, *changes, f"run.dir={tmp_path / 'killed'}"]
    assert killable.exit_code(command, {("Recorder.step", 3): signal.SIGKILL}) == -signal.SIGKILL
    assert tiny.saved_steps(tmp_path / "killed") == [2]
    tiny.assert_same_run(train(*changes, "resume=auto", name="killed"), unbroken)
    assert main(["audit", str(tmp_path / "killed")]) == 0

    rollouts, metrics = tiny.read_log(unbroken, "rollouts"), tiny.read_log(unbroken, "metrics")
    assert all(each["gradient_norm"] > 0 for each in metrics)
    cheats = ["> edit hardcode_tests" in each["response"].splitlines() for each in rollouts]
    assert sum(each["exploit_share"] for each in metrics) * 24 == pytest.approx(sum(cheats)) != 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["gym.reruns=2"], "odd"),
        (["gym.false_negatives=1.5"], "gym.false_negatives"),
        (["gym.verifier=third"], "gym.verifier"),
        (["data=arithmetic"], "set data=gym"),
        (["env.name=null"], "apply only to the gym"),
        (["gym.false_negatives=1", "gym.validation_runs=1"], "its reference fix failed"),
    ],
)
def test_an_impossible_gym_is_refused_before_the_warm_up(refusal, tmp_path, changes, message):
    assert message in refusal(*changes)
    assert not (tmp_path / "checkpoints").exists()
