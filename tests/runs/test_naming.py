import json
import shutil
from pathlib import Path

import pytest
import torch

import rlvr
from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.errors import UserError
from rlvr.runs.naming import find_run, model_path
from rlvr.runs.records import verified_rollouts
from rlvr.runtime import Runtime
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


@pytest.fixture
def run(train, monkeypatch):
    """It has the checkpoints 2, 3 and 4, and the best is 2."""

    def evaluate(self, real=Runtime.evaluate):
        right = int(self.state.step == 2)
        return real(self) | {"accuracy": right / 2, "right_by_problem": [right, 0]}

    tiny.write_problems(Path("dev.jsonl"), 2, start=50)
    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "evaluate", evaluate)
        return train(SIGNAL, "data.dev_path=dev.jsonl", "eval.every=1", "checkpoint.every=1")


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_each_way_to_name_a_checkpoint_and_each_mistake(run):
    Path("link").symlink_to(run / "step-000003")
    names = {"run": 4, "run:best": 2, "run:last": 4, "run:3": 3, "run/:003": 3, "run/step-000002/": 2, "link": 3}
    assert {name: int(find_run(name).checkpoint().name[5:]) for name in names} == names
    assert [model_path(name) for name in ("run:best", "owner/name")] == [str(run / "step-000002"), "owner/name"]

    shutil.copytree(run, "run:3")  # a real folder's own name comes first
    assert find_run("run:3").folder.path.name == "run:3"
    shutil.copytree(run, "sweep/0")
    shutil.copytree(run / "step-000004", "loose")
    Path("sweep/0/evals.jsonl").write_text("")
    (run / "step-000003/checkpoint.json").write_text("{")
    mistakes = {
        "run:1": "no checkpoint of step 1. Choose from 2, 4, best",
        "run:bets": "no checkpoint called 'bets'",
        "run:" + "9" * 30: "no checkpoint called",
        "run/step-000003": "checkpoint.json is missing, damaged",
        "sweep/0:best": "has no best checkpoint",
        "sweep": "is a sweep",
        "sweep:best": "is a sweep",
        "loose": "outside its run's folder",
        "gone:best": "not a run folder",
    }
    for name, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            find_run(name)


def test_every_command_that_takes_a_run_takes_its_checkpoints(run, capsys):
    for number, name in enumerate(["run:best", "run:2", "run/step-000002"]):
        assert main(["eval", f"eval.run={name}", "eval.baseline=run:3"]) == 0
        summary = last_json(capsys)
        assert [Path(own["model"]).name for own in (summary, summary["baseline"])] == ["step-000002", "step-000003"]
        assert main(["rollouts", name, "--json"]) == 0
        assert {json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()} == {2}
        assert main(["export", name, f"out{number}"]) == 0
        exported, saved = (tiny.load(folder).state_dict() for folder in (f"out{number}", run / "step-000002"))
        torch.testing.assert_close(exported, saved, atol=0, rtol=0)
        assert rlvr.load_run(name).path == run
    assert main(["audit", "run:best"]) == main(["compare", "run:best"]) == main(["report", "run:best"]) == 0
    assert (run / "report.html").is_file()
    assert main(["export", "run:best", "other", "--step", "4"]) == 1
    assert main(["train", "resume=run:best", "train.steps=5"]) == 1
    assert "model.name=run:best" in capsys.readouterr().err
    assert main(["train", "resume=run:4", "train.steps=5"]) == 0


def test_a_run_names_a_model_wherever_one_is_taken(run, model_folder):
    from rlvr.trl import GRPOConfig
    from rlvr.trl.inputs import load_model

    best = str(run / "step-000002")
    (config,) = compose_jobs(["model.name=run:best", "judge.model=run:best", "eval.baseline=run"])
    assert (config.model.name, config.judge.model, config.eval.baseline) == (best, best, str(run / "step-000004"))
    assert config.rollout.max_new_tokens == 6  # as the run had it
    assert rlvr.evaluate(model="run:best", data="dev.jsonl")["model"] == best
    assert load_model("run:best", None, GRPOConfig("out", use_cpu=True), None)[0].name_or_path == best

    (config,) = compose_jobs(["sft.target=rollouts", "sft.rollouts=run:best"], command="sft")
    right = [rollout for rollout in tiny.read_log(run, "rollouts") if rollout["success"] and not rollout["truncated"]]
    for name, last in ((config.sft.rollouts, 2), ("run:1", 1), ("run", 4)):
        responses = {response for found in verified_rollouts(name).values() for response in found}
        assert responses == {rollout["response"] for rollout in right if rollout["step"] <= last}


def test_a_run_that_started_from_a_named_checkpoint_resumes_when_that_is_gone(run, train):
    train("model.name=run:best", "train.steps=1", name="next")
    shutil.rmtree(run / "step-000002")
    train("model.name=run:best", "train.steps=2", "resume=auto", name="next")
    assert main(["train", "resume=next", "train.steps=3"]) == 0
    shutil.rmtree(run)
    assert tiny.saved_steps(train("model.name=run:best", "train.steps=4", "resume=auto", name="next"))[-1] == 4
