import hashlib
import importlib
import json
import shutil
import sys
import types

import pytest
import torch

import rlvr
from rlvr.cli.main import main
from rlvr.errors import UserError
from rlvr.runs.folder import ROLLOUTS, RunFolder
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


@pytest.mark.parametrize(
    "precision", [[], ["model.dtype=bfloat16"], ["model.dtype=bfloat16", "optim.master_weights=false"]]
)
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, monkeypatch, precision):
    """The masters come back whole, and the sampler runs on them."""
    tiny.write_problems(tmp_path / "dev.jsonl", 3, start=50)
    changes = [SIGNAL, "data.dev_path=dev.jsonl", "eval.every=2", "train.prompts_per_step=5", *precision]
    unbroken, broken = train(*changes, name="unbroken"), train(*changes, "train.steps=2")
    monkeypatch.chdir(unbroken)
    assert main(["train", f"resume={broken}", "train.steps=4"]) == 0
    tiny.assert_same_run(broken, unbroken)
    assert not any(each["logprob_gap_alarm"] for each in tiny.read_log(broken, "metrics"))


@pytest.mark.parametrize("lost", [["step-000004"], ["step-000004", "step-000002"]])
def test_steps_after_the_last_checkpoint_are_taken_again_and_logged_once(train, tmp_path, lost):
    unbroken = train(SIGNAL, "checkpoint.every=2", name="unbroken")
    broken = shutil.copytree(unbroken, tmp_path / "run")
    (broken / lost[0]).rename(broken / ".saving")
    for name in lost[1:]:
        shutil.rmtree(broken / name)
    with (broken / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 5, "gro')
    train(SIGNAL, "checkpoint.every=2", "resume=auto")
    tiny.assert_same_run(broken, unbroken)
    assert (unbroken / "metrics.jsonl").read_text().endswith((broken / "rewound/metrics.jsonl").read_text()[:-1])


@pytest.mark.parametrize("stop", [2, 3])
def test_a_resume_at_an_epochs_edge_deals_the_same_problems(train, tmp_path, stop):
    tiny.write_problems(tmp_path / "problems.jsonl", 6)
    unbroken = train(SIGNAL, "train.prompts_per_step=2", "train.steps=7", name="unbroken")
    broken = train(SIGNAL, "train.prompts_per_step=2", f"train.steps={stop}")
    assert main(["train", f"resume={broken}", "train.steps=7"]) == 0
    tiny.assert_same_run(broken, unbroken)


def test_deterministic_algorithms_give_the_same_run_on_the_cpu_and_are_switched_off_again(train):
    tiny.assert_same_run(train(SIGNAL, "deterministic=false"), train(SIGNAL, name="plain"))
    assert not torch.are_deterministic_algorithms_enabled()


def test_resume_auto_starts_a_run_and_leaves_a_finished_one_as_it_is(train):
    metrics = (train("resume=auto") / "metrics.jsonl").read_text()
    assert (train("resume=auto") / "metrics.jsonl").read_text() == metrics


def test_a_resume_needs_neither_the_first_model_nor_the_first_location(train, model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "base")
    moved = train("model.name=base").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "base")
    assert main(["train", "resume=moved", "train.steps=5"]) == 0
    assert (moved / "step-000005").is_dir()


def test_an_existing_run_is_never_overwritten(train, refusal):
    run = train()
    before = (run / "metrics.jsonl").read_text()
    assert "already holds a run" in refusal(f"run.dir={run}")
    assert "not an empty folder" in refusal(f"run.dir={run / 'step-000004'}", "resume=auto")
    assert (run / "metrics.jsonl").read_text() == before


def test_a_resume_refuses_what_would_make_it_another_run(train, refusal, tmp_path):
    resume = f"resume={train()}"
    assert "optim.weight_decay was 0.0, and is now 0.1" in refusal(resume, "optim.weight_decay=0.1", base=[])
    assert "Raise train.steps" in refusal(resume, "train.steps=2", base=[])
    tiny.write_problems(tmp_path / "problems.jsonl", start=1)
    assert "data.train.sha256 was" in refusal(resume, base=[])


def test_a_resume_refuses_an_edited_config_another_model_and_other_sealed_problems(train, refusal, tmp_path):
    tiny.write_model(tmp_path / "base")
    sealed = tiny.write_problems(tmp_path / "sealed.jsonl", 2, start=90)
    run = train("model.name=base", "data.sealed=[sealed.jsonl]")
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("top_p: 0.9", "top_p: 0.5"))
    assert "rollout.top_p was 0.9, and is now 0.5" in refusal(f"resume={run}", base=[])
    (run / "config.yaml").write_text(config)
    tiny.write_problems(sealed, 1, start=90)
    assert "sealed.problems was 2, and is now 1" in refusal(f"resume={run}", base=[])
    tiny.write_model(tmp_path / "base", rms_norm_eps=1e-3)
    assert "model.sha256 was" in refusal(f"resume={run}", base=[])


def test_a_resume_refuses_another_fingerprint_of_the_boxed_contract(train, refusal):
    run = train()
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["reward"]["fingerprint"] = "other"
    (run / "manifest.json").write_text(json.dumps(manifest))
    assert "reward.fingerprint was 'other'" in refusal(f"resume={run}", "reward.allow_change=true", base=[])


def test_a_changed_reward_function_or_a_column_that_it_may_read_is_refused(train, refusal, tmp_path):
    def write(source, hint):
        sys.modules.pop("repaired", None)
        (tmp_path / "repaired.py").write_text(f"def reward(response, task):\n    return {source}\n")
        (tmp_path / "hints.csv").write_text(f"problem,hint\n1 + 1 =,{hint}\n")
        importlib.invalidate_caches()

    write("len(response) % 2", "a")
    run = train("reward.function=repaired.reward", "data.path=hints.csv")
    write("len(response) % 2", "b")
    assert "data.train.sha256 was" in refusal(f"resume={run}", base=[])
    write("float(len(response) % 2)", "a")
    assert "add reward.allow_change=true" in refusal(f"resume={run}", base=[])
    assert main(["train", f"resume={run}", "train.steps=5", "reward.allow_change=true"]) == 0
    assert main(["audit", str(run)]) == 0
    write("0", "a")
    assert "add reward.allow_change=true" in refusal(f"resume={run}", base=[])


def test_a_sweep_cannot_resume_one_run_twice(train, refusal):
    assert "several times" in refusal("--multirun", f"resume={train()}", "train.steps=5,6", base=[])


def test_a_resume_refuses_logs_that_lack_a_saved_step(train, refusal):
    run = train()
    (run / "metrics.jsonl").write_text("".join((run / "metrics.jsonl").read_text().splitlines(keepends=True)[:2]))
    assert "lacks step 3" in refusal(f"resume={run}", base=[])


def test_a_failing_reward_stops_the_run_with_its_progress_saved(refusal, tmp_path):
    message = refusal(
        "reward.function=tests.rewards.examples.fails_on_the_third_problem", "data.shuffle=false", "run.dir=run"
    )
    assert "ZeroDivisionError" in message
    assert "problems.jsonl, row 3" in message
    assert len(tiny.read_log(tmp_path / "run", "metrics")) == 2
    assert (tmp_path / "run/step-000002").is_dir()


@pytest.mark.parametrize("log", ["evals", "rollouts"])
def test_a_resume_refuses_a_log_that_is_missing_or_cut(train, refusal, tmp_path, log):
    run = train(f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 2, start=50)}", "eval.every=1")
    file, saved = run / f"{log}.jsonl", tiny.saved_steps(run)
    lines = file.read_text().splitlines(keepends=True)
    # A kill can leave the last evaluation unwritten, so that one is taken again.
    near_the_end = ["".join(lines)[:-10], "".join(lines[:-1])] if log == "rollouts" else []
    for kept in (*near_the_end, lines[0], None):
        file.unlink()
        if kept:
            file.write_text(kept)
        assert f"{log}.jsonl lacks" in refusal(f"resume={run}", "train.steps=9", base=[])
    assert tiny.saved_steps(run) == saved


def test_a_reward_whose_helper_was_edited_is_known_by_its_scores(train, refusal, tmp_path, capsys, monkeypatch):
    (tmp_path / "with_helper.py").write_text("import helper\ndef reward(response, task): return helper.worth(response)")
    monkeypatch.setitem(sys.modules, "helper", helper := types.ModuleType("helper"))
    helper.worth = lambda response: len(response) % 2
    run = train("reward.function=with_helper.reward")
    helper.worth = lambda response: len(response) % 3
    assert "its reward has changed" in refusal(f"resume={run}", "train.steps=6", base=[])
    assert main(["eval", f"eval.run={run}"]) == 1
    assert main(["eval", f"eval.run={run}", f"data.path={tiny.write_problems(tmp_path / 'new.jsonl', 2, 50)}"]) == 1
    assert capsys.readouterr().err.count("its reward has changed") == 2
    assert main(["train", f"resume={run}", "train.steps=6", "reward.allow_change=true"]) == 0
    assert main(["train", f"resume={run}", "train.steps=7"]) == 0
    capsys.readouterr()
    assert main(["audit", str(run)]) == 0
    assert "scores of steps 1 to 4 are from before a resume with reward.allow_change" in capsys.readouterr().out
    helper.worth = len
    assert main(["audit", str(run)]) == 1
    assert main(["train", f"resume={run}", "train.steps=8", "reward.repeatable=false"]) == 0


def test_a_reward_given_as_an_object_is_known_by_its_scores_and_its_audit_says_what_it_skipped(
    overrides, model_folder, capsys
):
    def resume(scale, steps):
        settings = {"prompt": "plain", "rollout.max_new_tokens": 4, "wandb.mode": "disabled", "train.steps": steps}
        settings |= {"run.dir": "run", "resume": "auto"}
        rewards = [lambda completions, **_: [scale * len(text) for text in completions]]
        return rlvr.train(model=model_folder, data="problems.jsonl", rewards=rewards, settings=settings)

    resume(1, steps=1)
    assert len(resume(1, steps=2).metrics) == 2
    with pytest.raises(UserError, match="its reward has changed"):
        resume(2, steps=3)
    capsys.readouterr()
    assert main(["audit", "run"]) == 0
    assert "[skip] Every rollout scores as recorded\n       reward.name is lambda" in capsys.readouterr().out


def test_a_sweep_records_the_code_that_it_ran_though_the_file_is_edited(overrides, tmp_path):
    source = "import pathlib\ndef reward(response, task):\n    return pathlib.Path(__file__).write_text('x = 0')\n"
    (tmp_path / "edited_meanwhile.py").write_text(source)
    sweep = ["--multirun", "reward.function=edited_meanwhile.reward", "seed=0,1", "train.steps=1", "run.dir=sweep"]
    assert main(["train", *overrides, *sweep]) == 0
    hashes = {json.loads(file.read_text())["reward"]["source_hash"] for file in tmp_path.glob("sweep/*/manifest.json")}
    assert hashes == {hashlib.sha256(source.encode()).hexdigest()[:16]}


def test_a_run_with_a_kl_term_knows_its_moved_starting_model_by_its_hash(train, refusal, model_folder, tmp_path):
    unbroken = train(SIGNAL, "loss.kl=0.1", name="unbroken")
    shutil.copytree(model_folder, "project/base")
    shutil.copy("problems.jsonl", "project")
    train(
        SIGNAL,
        "loss.kl=0.1",
        "model.name=project/base",
        "data.path=project/problems.jsonl",
        "train.steps=2",
        name="project/run",
    )
    (tmp_path / "project").rename("moved")
    assert main(["train", "resume=moved/run", "train.steps=3"]) == 0
    (tmp_path / "moved/base").rename("elsewhere")
    assert "model.name=FOLDER" in refusal("resume=moved/run", base=[])
    tiny.write_model("other", rms_norm_eps=1e-3)
    assert "model.sha256 was" in refusal("resume=moved/run", "model.name=other", base=[])
    assert main(["train", "resume=moved/run", "model.name=elsewhere", "train.steps=4"]) == 0
    tiny.assert_same_run(tmp_path / "moved/run", unbroken)
    assert main(["audit", "moved/run"]) == 0


@pytest.mark.parametrize("reward", [[], [SIGNAL]])
def test_a_resume_does_not_read_every_rollout(train, monkeypatch, reward):
    run, read, stream = train(*reward), [], RunFolder.stream
    monkeypatch.setattr(RunFolder, "stream", lambda self, log, *rest: read.append(log) or stream(self, log, *rest))
    assert main(["train", f"resume={run}", "train.steps=5"]) == 0
    assert read and ROLLOUTS not in read


@pytest.mark.parametrize(
    ("rewards", "kept"), [([0, 0.5, 0.1, 0.2, 0.3, 0.1], [1, 3, 5]), ([0, 0.5, 0.1, 0.2, 0.7, 0.1], [1, 3, 4, 5])]
)
def test_the_best_of_a_graded_reward_is_kept_also_when_a_finished_run_goes_on(train, tmp_path, rewards, kept):
    (tmp_path / f"graded{len(kept)}.py").write_text(
        "def reward(completions, trainer_state):\n"
        f"    return [{rewards}[trainer_state.global_step]] * len(completions)\n"
    )
    changes = (
        f"reward.function=graded{len(kept)}.reward",
        "eval.every=1",
        "checkpoint.keep=1",
        "reward.repeatable=false",
    )
    changes += (f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 3, start=50)}",)
    assert tiny.saved_steps(train(*changes, "train.steps=3")) == [1, 3]
    assert tiny.saved_steps(train(*changes, "train.steps=5", "resume=auto")) == kept
