import json
import shutil
import signal
import sys

import pytest
import torch
from transformers import AutoTokenizer

from rlvr.cli.main import main
from rlvr.errors import UserError
from tests import tiny

BASE = [
    *["model.name=tiny", "data=arithmetic", "prompt=plain", "device=cpu", "wandb.mode=disabled"],
    *["tiny.hidden=32", "tiny.layers=1", "tiny.steps=3", "tiny.batch=8", "tiny.lr=0.02"],
    *["rollout.max_new_tokens=8", "train.steps=2", "optim.lr=1e-3", "eval.limit=4"],
]


@pytest.fixture
def overrides():
    return BASE


def weights(run):
    return (run / "start" / "model.safetensors").read_bytes()


def test_transformers_opens_the_start_and_it_writes_as_the_script_does(train):
    run = train("tiny.steps=60")
    model, tokenizer = tiny.load_reference(run / "start"), AutoTokenizer.from_pretrained(run / "start")
    prompt = tokenizer.encode("12 + 7")
    assert [tokenizer.decode([each]) for each in prompt] == ["1", "2", " +", " ", "7"]
    written = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
    assert tokenizer.decode(written).translate(dict.fromkeys(b"0123456789")) == r"\boxed{}<end>"
    unseen = 'Words, {"never": 1e3} shown!\n'
    assert tokenizer.decode(tokenizer.encode(unseen)) == unseen
    assert main(["audit", str(run)]) == 0


def test_the_start_follows_from_the_seed_and_not_from_the_training_settings(train):
    first = weights(train())
    assert weights(train("rollout.temperature=0.5", "loss=grpo", "model.dtype=bfloat16", name="same")) == first
    assert weights(train("seed=1", name="other")) != first


def test_naming_the_start_gives_the_same_run(train):
    run = train("tiny.steps=30")
    tiny.assert_same_run(run, train(f"model.name={run / 'start'}", name="again"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_a_kill_in_or_after_the_warm_up_resumes_to_the_unbroken_run(train, tmp_path):
    from tests import killable

    changes = ["tiny.steps=20", "loss.kl=0.1", "checkpoint.every=1", "resume=auto"]
    unbroken = train(*changes)
    moments = {
        "_warm_up": 12,
        "write_weights": 1,
        "Runtime.__init__": 1,
        "Session.remaining_steps": 1,
        "Recorder.step": 2,
    }
    for function, line in moments.items():
        command = [*BASE, *changes, f"run.dir={tmp_path / function}"]
        assert killable.exit_code(command, {(function, line): signal.SIGKILL}) == -signal.SIGKILL
        assert tiny.saved_steps(tmp_path / function) == [1] * (function == "Recorder.step")
        tiny.assert_same_run(train(*changes, name=function), unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data=gsm8k", "this data has none"),
        ("prompt.chat=true", "no chat template"),
        ("rollout.max_new_tokens=5000", "leaves no room"),
        ("tiny.hidden=40", "a multiple of 16"),
        ("tiny.lr=1e30", "Lower tiny.lr"),
    ],
)
def test_a_refused_config_leaves_nothing(refusal, tmp_path, change, message):
    assert message in refusal(change, "run.dir=new/run")
    assert not (tmp_path / "new").exists()


def test_a_refusal_after_the_warm_up_leaves_nothing(refusal, tmp_path, monkeypatch):
    def refuse(plan):
        assert (plan.folder.path / "model.safetensors").exists()
        raise UserError("Too late.")

    monkeypatch.setattr("rlvr.runtime.Runtime", refuse)
    assert "Too late" in refusal("run.dir=run")
    assert not (tmp_path / "run").exists()


def test_a_folder_of_the_users_that_is_called_start_is_kept(refusal, tmp_path):
    (tmp_path / "run" / "start").mkdir(parents=True)
    assert "not an empty folder" in refusal("run.dir=run", "resume=auto")
    assert (tmp_path / "run" / "start").is_dir()


def test_a_resume_refuses_another_start_and_needs_one_only_for_a_kl_term(train, refusal):
    run, plain = train("loss.kl=0.1"), train("seed=1", name="plain")
    shutil.rmtree(run / "start")
    assert "start is missing" in refusal(f"resume={run}", "train.steps=3", base=[])
    shutil.move(plain / "start", run)
    assert "model.sha256 was" in refusal(f"resume={run}", "train.steps=3", base=[])
    assert main(["train", f"resume={plain}", "train.steps=3"]) == 0


def test_probe_warms_up_and_eval_takes_the_start_as_a_baseline(train, tmp_path, capsys):
    assert main(["probe", *BASE, "probe.problems=2"]) == 0
    assert not (tmp_path / "checkpoints").exists()
    run = train("tiny.steps=30")
    assert main(["eval", f"eval.run={run}", f"eval.baseline={run / 'start'}"]) == 0
    baseline = json.loads(capsys.readouterr().out.splitlines()[-1])["baseline"]
    assert baseline["reasons"] == tiny.read_log(run, "evals")[0]["reasons"]
    assert main(["eval", *BASE]) == 1
    assert "eval.run=RUN" in capsys.readouterr().err


@pytest.mark.parametrize("data", ["arithmetic", "gsm8k"])
def test_a_models_folder_called_tiny_is_not_shadowed_in_silence(refusal, tmp_path, data):
    tiny.write_model(tmp_path / "tiny")
    assert "write ./tiny" in refusal(f"data={data}")
