"""What a checkpoint knows: its bytes, its prompt, and the problems that its runs sealed or trained on."""

import copy
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import rlvr
from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.errors import UserError
from tests import tiny
from tests.runs.test_checkpoints import flip_a_bit

STORED = Path(__file__).parents[1] / "stored/format-1"
QUICK = ["device=cpu", "wandb.mode=disabled", "train.steps=1"]


@pytest.fixture
def parent(train):
    """A copy of the checkpoint of a run that seals test.jsonl, and has trained on the first four problems."""
    tiny.write_problems(Path("test.jsonl"), 3, start=90)
    run = train("data.sealed=test.jsonl", "data.shuffle=false", "prompt.template=a {problem}", name="parent")
    return shutil.copytree(run / "step-000004", Path("copy").absolute())


def outcome(capsys, *arguments):
    capsys.readouterr()
    status, (output, errors) = main([*arguments, *QUICK]), capsys.readouterr()
    return errors if status else json.loads(output.splitlines()[-1]) if arguments[0] == "eval" else None


def test_a_seal_holds_in_a_copy_of_the_checkpoint_and_through_every_later_stage(parent, capsys):
    for command in ("train", "sft", "probe", "eval"):
        assert "is sealed" in outcome(capsys, command, "model.name=copy", "data.path=test.jsonl"), command
    tiny.write_problems(Path("more.jsonl"), 2, start=30)
    later = ["model.name=parent/step-000004", "data.path=more.jsonl", "run.dir=child", "train.prompts_per_step=2"]
    assert outcome(capsys, "train", *later) is None
    shutil.copytree("child/step-000001", "grandchild")
    assert "is sealed" in outcome(capsys, "train", "model.name=grandchild", "data.path=test.jsonl")
    assert "is sealed" in outcome(capsys, "eval", "model.name=child", "data.path=test.jsonl")

    summary = outcome(capsys, "eval", "model.name=child", "data.path=test.jsonl", "eval.unseal=true")
    assert summary["unsealed"] == 3
    assert [len(tiny.read_log(run, "unsealings")) for run in ("child", "parent")] == [1, 1]
    summary = outcome(capsys, "eval", "model.name=grandchild", "data.path=problems.jsonl")
    assert (summary["trained_on"], summary["problems"], summary["split"]) == (4, 8, "all")
    assert "trained on all 2" in outcome(capsys, "eval", "model.name=grandchild", "data.path=more.jsonl")


def test_a_baseline_brings_its_seal_and_its_trained_problems_too(parent, model_folder, capsys):
    common = ["eval", f"model.name={model_folder}", "eval.baseline=copy", "prompt=plain", "rollout.max_new_tokens=2"]
    assert "is sealed" in outcome(capsys, *common, "data.path=test.jsonl")
    assert outcome(capsys, *common, "data.path=problems.jsonl")["baseline"]["problems"] == 8


def test_a_loaded_model_keeps_the_history_of_its_folder_and_of_the_runs_that_train_it(parent):
    model = {"model": tiny.load_reference(parent), "tokenizer": AutoTokenizer.from_pretrained(parent)}
    settings = {"train.steps": 1, "wandb.mode": "disabled", "device": "cpu"}
    tiny.write_problems(Path("other.jsonl"), 2, start=70)
    run = rlvr.train(**model, data="problems.jsonl", settings=settings | {"data.sealed": ["other.jsonl"]})
    assert "template: a {problem}" in (run.path / "config.yaml").read_text()
    for sealed in ("test.jsonl", "other.jsonl"):
        with pytest.raises(UserError, match="is sealed"):
            rlvr.train(**model, data=sealed, settings=settings)
    copy.deepcopy(model["model"]).save_pretrained("saved")
    model["tokenizer"].save_pretrained("saved")
    with pytest.raises(UserError, match="is sealed"):
        rlvr.evaluate(model="saved", data="other.jsonl")


def test_a_checkpoint_gives_its_prompt_and_cap_unless_others_are_given(parent):
    def settled(*overrides, command="eval"):
        (config,) = compose_jobs(["model.name=copy", *overrides], command=command)
        return config.prompt.template, config.rollout.max_new_tokens

    assert settled() == settled(command="train") == settled("prompt.thinking=false") == ("a {problem}", 6)
    assert settled("prompt=plain") == ("{problem}", 6)
    assert settled("prompt.template=b {problem}", "rollout.max_new_tokens=512") == ("b {problem}", 512)


def test_the_same_command_resumes_a_run_whose_starting_checkpoint_is_gone(parent, capsys):
    command = ["train", "model.name=copy", "data.path=problems.jsonl", "run.dir=child", "resume=auto"]
    assert outcome(capsys, *command) is None
    shutil.rmtree(parent)
    assert main([*command, *QUICK[:2], "train.steps=2"]) == 0
    stages = json.loads(Path("child/step-000002/history.json").read_text())["stages"]
    assert [(stage["step"], len(stage["sealed"])) for stage in stages] == [(4, 3), (2, 0)]


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "history.json"])
def test_an_altered_checkpoint_is_refused_by_every_command(parent, model_folder, capsys, file):
    for folder in (parent, Path("parent/step-000004")):
        flip_a_bit(folder / file)
    data, other = "data.path=problems.jsonl", f"model.name={model_folder}"
    for arguments in (
        *([command, "model.name=copy", data] for command in ("train", "sft", "probe", "eval")),
        ["eval", "eval.run=parent"],
        ["eval", other, "eval.baseline=copy", data],
        ["train", other, "judge.model=copy", "reward.name=rubric_model", data],
    ):
        assert f"{file} is cut or altered" in outcome(capsys, *arguments), arguments


def test_a_checkpoint_needs_no_optimiser_state_and_holds_no_local_path_or_problem(parent, tmp_path, capsys):
    for file in parent.iterdir():
        assert not any(text.encode() in file.read_bytes() for text in (str(tmp_path.parent), "90 + 0")), file
    (parent / "optimizer.pt").unlink()
    assert outcome(capsys, "eval", "model.name=copy", "data.path=problems.jsonl")["problems"] == 8


@pytest.mark.skipif(sys.platform == "win32", reason="has no umask")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_of_a_run_follows_the_umask(model_folder, umask, mode):
    model = {"model": tiny.load_reference(model_folder), "tokenizer": AutoTokenizer.from_pretrained(model_folder)}
    settings = {"train.steps": 1, "wandb.mode": "disabled", "prompt": "plain", "rollout.max_new_tokens": 2}
    before = os.umask(umask)
    try:
        run = rlvr.train(**model, data=[{"problem": "1 + 1", "answer": 2}], settings=settings)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.path.rglob("[!.]*") if path.is_file()} == {mode}


def test_a_checkpoint_from_before_histories_gets_its_own_from_its_run(tmp_path, capsys):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    assert "is sealed" in outcome(capsys, "train", "model.name=run/step-000002", "data.path=sealed.jsonl")
    trained = {rollout["problem"] for rollout in tiny.read_log("run", "rollouts")}
    summary = outcome(capsys, "eval", "model.name=run/step-000002", "data.path=train.jsonl", "eval.split=train")
    assert summary["trained_on"] == len(trained)
    assert outcome(capsys, "train", "model.name=run/step-000002", "data.path=train.jsonl", "run.dir=child") is None
    shutil.rmtree("run")
    assert "is sealed" in outcome(capsys, "eval", "model.name=child", "data.path=sealed.jsonl")


def test_a_checkpoint_on_the_hub_brings_its_prompt_and_its_seal(parent, monkeypatch):
    monkeypatch.setattr("rlvr.models.folder.snapshot_download", lambda *_, **__: str(parent))
    (config,) = compose_jobs(["model.name=me/trained"], command="eval")
    assert (config.prompt.template, config.rollout.max_new_tokens) == ("a {problem}", 6)
    model = tiny.load_reference(parent)
    model.name_or_path = "me/trained"
    with pytest.raises(UserError, match="is sealed"):
        rlvr.train(model=model, tokenizer=AutoTokenizer.from_pretrained(parent), data="test.jsonl")


def test_an_export_keeps_the_seal_and_has_its_weights_checked(parent, capsys):
    assert main(["export", "parent", "out"]) == 0
    Path("out/README.md").write_text("Edited")
    assert "is sealed" in outcome(capsys, "train", "model.name=out", "data.path=test.jsonl")
    flip_a_bit(Path("out/model.safetensors"))
    assert "cut or altered" in outcome(capsys, "eval", "model.name=out", "data.path=problems.jsonl")


def test_a_worked_example_may_not_show_what_an_earlier_run_sealed(parent):
    example = {"problem": json.loads(Path("test.jsonl").read_text().splitlines()[0])["problem"], "response": "1"}
    with pytest.raises(UserError, match=r"of prompt\.examples is sealed"):
        rlvr.train(model=parent, data="problems.jsonl", settings={"prompt.examples": [example], "prompt.chat": True})
