import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

from rlvr.cli.main import main
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"


@pytest.fixture
def evaluate(overrides, capsys):
    """The last line of output, and what went to standard error."""

    def run(*changes, base=overrides, status=0):
        capsys.readouterr()
        assert main(["eval", *base, *changes]) == status
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output.splitlines()[-1]) | {"errors": errors}

    return run


def test_greedy_responses_are_those_of_transformers(evaluate, model_folder):
    summary = evaluate()
    reference, tokenizer = tiny.load_reference(model_folder), AutoTokenizer.from_pretrained(model_folder)
    records = tiny.read_log(summary["folder"], "problems")
    for record in records:
        prompt = torch.tensor([tokenizer.encode(record["problem"])])
        ids = reference.generate(prompt, do_sample=False, max_new_tokens=6)[0, prompt.shape[1] :]
        assert record["samples"][0]["response"] == tokenizer.decode(ids, skip_special_tokens=True)
    assert (summary["problems"], summary["accuracy"]) == (12, fmean(each["right"] for each in records))


def test_sampled_scores_follow_from_the_per_problem_output(evaluate, tmp_path):
    rows = "".join(f"{n} + 1 =;{n % 7};{'odd' if n % 2 else 'even'}\n" for n in range(30))
    (tmp_path / "levels.csv").write_text(f"Problem;Answer;My Kind\n{rows}")
    summary = evaluate("data.path=levels.csv", "eval.samples=8", "eval.by=my kind", "eval.limit=20")
    right = [
        sum(each["extracted"] == record["reference"] for each in record["samples"])
        for record in tiny.read_log(summary["folder"], "problems")
    ]
    assert len(right) == summary["problems"] == 20
    assert summary["accuracy_low"] < summary["accuracy"] == pytest.approx(fmean(right) / 8)
    assert summary["pass_at"]["8"] == fmean(map(bool, right)) > summary["pass_at"]["1"]
    assert summary["by"]["odd"]["accuracy"] == pytest.approx(fmean(right[1::2]) / 8)
    assert sum(summary["reasons"].values()) == 160
    assert json.loads(Path(summary["folder"], "summary.json").read_text())["accuracy"] == summary["accuracy"]


def test_a_run_is_scored_under_its_own_config_as_in_training_and_against_its_start(train, evaluate, model_folder):
    tiny.write_problems(Path("dev.jsonl"), 10, start=50)
    run = train(SIGNAL, "data.dev_path=dev.jsonl", "train.steps=25", "train.prompts_per_step=2", "optim.lr=3e-3")
    summary = evaluate(f"eval.run={run}", f"eval.baseline={model_folder}", base=[])
    first, last = (each["accuracy"] for each in tiny.read_log(run, "evals"))
    assert summary["problems"] == 10
    assert (summary["baseline"]["accuracy"], summary["accuracy"]) == (first, last)
    assert summary["comparison"]["gain"] == pytest.approx(last - first)
    assert (summary["model"], summary["trained_on"]) == (str(run / "step-000025"), 0)
    assert summary["comparison"]["learned_to_box"] is None


def test_a_run_is_scored_on_other_problems_with_its_own_prompt(train, evaluate):
    Path("mine.csv").write_text("text,answer\n1 + 1,2\n")
    run = train("data.path=mine.csv", "data.prompt_field=text", "prompt.template=a {problem}")
    summary = evaluate(f"eval.run={run}", "data.path=problems.jsonl", base=[])
    assert (summary["problems"], summary["errors"]) == (12, "")


def test_a_model_gains_nothing_on_itself(evaluate, model_folder):
    change = evaluate(f"eval.baseline={model_folder}", "eval.samples=4")["comparison"]
    assert [change[key] for key in ("gain", "better", "worse", "learned_to_box", "got_more_right")] == [0] * 5


def test_a_checkpoint_scored_on_its_training_problems_or_another_prompt_says_so(train, evaluate):
    summary = evaluate(f"model.name={train() / 'step-000004'}", "prompt.template=a {problem}")
    assert summary["trained_on"] == 4
    assert "trained on 4 of these 12" in summary["errors"]
    assert "another prompt" in summary["errors"]


@pytest.mark.parametrize("route", ["by split", "by file"])
def test_sealed_problems_are_sampled_only_when_unsealed_and_that_is_recorded(train, evaluate, route):
    tiny.write_problems(Path("test.jsonl"), 3, start=90)
    run = train("data.sealed=test.jsonl")
    by_file = {"base": [f"model.name={run}/step-000004", "prompt=plain", "rollout.max_new_tokens=6"]}
    change, options = (
        ("data.path=test.jsonl", by_file)
        if route == "by file"
        else ("eval.split=sealed", {"base": [f"eval.run={run}"]})
    )
    assert "eval.unseal=true" in evaluate(change, **options, status=1)
    assert not (run / "unsealings.jsonl").exists()
    assert not Path("checkpoints").exists()
    for _ in range(2):
        summary = evaluate(change, "eval.unseal=true", **options)
    assert summary["unsealed"] == summary["problems"] == 3
    assert [each["problems"] for each in tiny.read_log(run, "unsealings")] == [3, 3]
    assert len(tiny.read_log(summary["folder"], "unsealings")) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("eval.by=level", "eval.by=level is not a column"),
        ("eval.baseline=./gone", "./gone is not a folder"),
        ("eval.run=gone", "not a run folder"),
        ("resume=auto", "eval.run=RUN"),
        ("eval.limit=0", "1 or more"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(evaluate, mistake, message):
    assert message in evaluate(mistake, status=1)
    assert not Path("checkpoints").exists()


def test_copies_of_a_problem_are_more_samples_of_it_and_narrow_no_interval(evaluate, train):
    once = tiny.write_problems(Path("once.jsonl"), 3, start=50)
    Path("often.jsonl").write_text(once.read_text() * 32)
    single, repeated = evaluate("data.path=once.jsonl"), evaluate("data.path=often.jsonl")
    assert (repeated["problems"], repeated["samples"]) == (3, 32)
    assert all(repeated[key] == pytest.approx(single[key]) for key in ("accuracy", "accuracy_low", "accuracy_high"))
    during = tiny.read_log(train("data.dev_path=often.jsonl", "train.steps=1"), "evals")[0]
    assert (during["problems"], during["samples"]) == (3, 32)


def test_the_development_set_is_scored_if_there_is_one_and_the_split_is_named(evaluate):
    tiny.write_problems(Path("dev.jsonl"), 3, start=50)
    for changes, expected in ((["data.dev_path=dev.jsonl"], ("dev", 3)), ([], ("all", 12))):
        summary = evaluate(*changes)
        assert (summary["split"], summary["problems"]) == expected


def test_a_run_is_not_scored_once_its_files_have_changed(train, evaluate, tmp_path):
    tiny.write_problems(Path("dev.jsonl"), 3, start=50)
    tiny.write_problems(Path("test.jsonl"), 3, start=90)
    run, other = train("data.dev_path=dev.jsonl", "data.sealed=test.jsonl"), train("seed=1", name="other")

    def refused(file, text):
        before = file.read_text()
        file.write_text(text)
        message = evaluate(f"eval.run={run}", base=[], status=1)
        file.write_text(before)
        return message

    dev = Path("dev.jsonl").read_text()
    assert "data.dev.sha256 was" in refused(Path("dev.jsonl"), dev.replace('"answer": 1', '"answer": 5'))
    assert "sealed.txt is not the list" in refused(run / "sealed.txt", "")
    assert "top_p was 0.9" in refused(run / "config.yaml", (run / "config.yaml").read_text().replace("p: 0.9", "p: 1"))
    Path("dev.jsonl").write_text(dev.replace(": ", ":"))  # other bytes, and the same problems
    assert evaluate(f"eval.run={run}", base=[])["problems"] == 3
    shutil.copytree(other / "step-000004", run / "step-000004", dirs_exist_ok=True)
    assert "another run's" in evaluate(f"eval.run={run}", base=[], status=1)


@pytest.mark.parametrize("by", ["a.b.c", "A.kind"])
def test_dots_in_eval_by_reach_nested_values(evaluate, by):
    rows = [{"problem": f"{n} + 1", "answer": n, "a": {"b": {"c": n % 2}, "kind": n % 2}} for n in range(4)]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert set(evaluate("data.path=a.jsonl", f"eval.by={by}")["by"]) == {"0", "1"}


@pytest.mark.parametrize("change", ["data.on_bad_row=drop", "data.shuffle=false"])
def test_an_edited_file_is_refused_whatever_else_is_set_for_the_data(train, evaluate, tmp_path, change):
    run = train(f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 3, start=50)}", "train.steps=1")
    tiny.write_problems(tmp_path / "dev.jsonl", 3, start=60)
    assert "dev" in evaluate(f"eval.run={run}", change, base=[], status=1)
