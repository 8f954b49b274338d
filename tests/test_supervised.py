import json
from pathlib import Path

import pytest
import torch

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.data.solutions import numbered_steps, worked_solution
from rlvr.monitor.summary import against_start
from rlvr.types import Problem
from tests import tiny

WORDS = [*tiny.WORDS, *"\\{}.:STijklmnoprstuwx"]


@pytest.fixture
def sft(overrides, tmp_path):
    folder = tiny.write_model(tmp_path / "model", words=WORDS)
    rows = [{"question": f"{n} + 1 =", "answer": f"add <<{n}+1={n + 1}>>1\nso\n#### {n + 1}"} for n in range(6)]
    (tmp_path / "worked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(*changes, name="sft", status=0):
        own = [f"model.name={folder}", "data.path=worked.jsonl", "train.prompts_per_step=3", "data.shuffle=false"]
        assert main(["sft", *overrides, *own, f"run.dir={name}", *changes]) == status
        return tmp_path / name

    return run


def test_the_loss_is_transformers_cross_entropy_on_the_targets_alone(sft, tmp_path):
    run = sft()
    reference = tiny.load_reference(tmp_path / "model")
    adamw, targets = torch.optim.AdamW(reference.parameters(), 1e-3, weight_decay=0), tiny.read_log(run, "rollouts")
    assert (targets[0]["response"], targets[0]["completion_ids"][-1]) == (" add 1\nso\nThe answer is \\boxed{1}.", 0)
    for metrics in tiny.read_log(run, "metrics"):
        batch = [each for each in targets if each["step"] == metrics["step"]]
        ids = torch.tensor([each["prompt_ids"] + each["completion_ids"] for each in batch])
        labels = torch.tensor([[-100] * len(each["prompt_ids"]) + each["completion_ids"] for each in batch])
        loss = reference(ids, labels=labels).loss
        adamw.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
        adamw.step()
        assert (metrics["policy_loss"], metrics["gradient_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_it_resumes_passes_the_audit_and_starts_a_training_run(sft, train, refusal, capsys):
    sft("sft.target=steps", "train.steps=3")
    run = sft("sft.target=steps", "resume=auto")
    assert "may have got worse unseen" in capsys.readouterr().out
    assert tiny.read_log(run, "rollouts")[0]["response"].startswith(" Step 1: add 1\nStep 2: so\nStep 3: The answer")
    tiny.assert_same_run(run, sft("sft.target=steps", name="unbroken"))
    assert main(["audit", str(run)]) == main(["report", str(run)]) == main(["rollouts", str(run)]) == 0
    Path("worked.jsonl").write_text(Path("worked.jsonl").read_text().replace("add", "sum"))
    sft("sft.target=steps", "resume=auto", status=1)
    assert "targets.sha256 was" in capsys.readouterr().err
    assert "only that resumes it" in refusal(f"resume={run}", base=[])
    assert tiny.saved_steps(train(f"model.name={run / 'step-000004'}")) == [4]


def test_it_learns_answers_and_compares_itself_with_the_starting_model(sft, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("problem,answer\n" + "".join(f"{n} a,3\n" for n in range(9)))
    (tmp_path / "b.csv").write_text("problem,answer\n" + "".join(f"{n}0 a,3\n" for n in range(1, 9)))
    data = ["data.path=a.csv", "data.dev_path=b.csv", "rollout.max_new_tokens=12"]
    sft(*data, "sft.target=answer", "train.steps=40", "optim.lr=1e-2")
    assert "The model got better than the starting model (+100.0 points" in capsys.readouterr().out


def test_a_target_continues_a_prefill_that_opens_its_box(sft, capsys):
    changes = ["prompt.prefill=So \\boxed{", "train.steps=1"]
    assert tiny.read_log(sft(*changes, "sft.target=answer"), "rollouts")[0]["response"] == "So \\boxed{1}"
    sft(*changes, name="worked", status=1)
    assert "row 1: the prefill opens a box" in capsys.readouterr().err


def test_an_experiment_goes_over_its_defaults():
    (config,) = compose_jobs(["experiment=quickstart"], command="sft")
    assert (config.train.steps, config.optim.lr) == (16, 1e-5)


def test_a_worse_model_is_called_worse():
    def evaluation(step, solved):
        return {"step": step, "samples": 1, "right_by_problem": [1] * solved + [0] * (640 - solved)}

    assert "got WORSE than the starting model (-5.8 points" in against_start(evaluation(0, 103), evaluation(9, 66))
    assert "scored worse than the starting model" in against_start(evaluation(0, 103), evaluation(9, 102))


def test_a_runs_right_and_finished_rollouts_are_targets(train, overrides, tmp_path):
    source = train("rollout.group_size=256", "rollout.max_new_tokens=12", "rollout.top_p=1")
    right = [each for each in tiny.read_log(source, "rollouts") if each["reward"] and not each["truncated"]]
    assert main(["sft", *overrides, "sft.target=rollouts", f"sft.rollouts={source}", "run.dir=sft"]) == 0
    taught, verified = (
        {(each["problem"], each["response"]) for each in log} for log in (tiny.read_log("sft", "rollouts"), right)
    )
    assert taught == verified


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": 1}, "row 1: it has no worked solution"),
        ({"answer": 1, "solution": r"so \boxed{2}"}, "row 1: the reward does not pay for its target (wrong)"),
        ({"answer": 1, "solution": "a " * 200}, "row 1: prompt and target exceed"),
    ],
)
def test_a_row_with_no_sound_target_is_named(sft, tmp_path, capsys, row, message):
    (tmp_path / "bad.jsonl").write_text(json.dumps({"problem": "a", **row}))
    assert not sft("data.path=bad.jsonl", status=1).exists()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("solution", "steps"),
    [
        ("Let $x = 1. Y$. Then \\[a\nb\\] holds.", ["Let $x = 1. Y$.", "Then \\[a\nb\\] holds."]),
        ("It costs $5 each.\nMr. Lee pays $10.", ["It costs $5 each.", "Mr. Lee pays $10."]),
        ("1. Add.\n\n2) Halve 3.5.", ["Add.", "Halve 3.5."]),
    ],
)
def test_steps_are_lines_and_sentences_outside_mathematics(solution, steps):
    assert numbered_steps(solution) == "\n".join(f"Step {n}: {step}" for n, step in enumerate(steps, 1))


def test_a_named_column_of_solutions_is_found_in_any_letter_case():
    problem = Problem("p", "4", {"My Work": r"So \boxed{4}", "solution": "other"}, "")
    assert worked_solution(problem, "my_work") == r"So \boxed{4}"
