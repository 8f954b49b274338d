import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rlvr
from rlvr.cli.main import main
from rlvr.cli.report import write_report
from rlvr.errors import UserError
from rlvr.monitor.report.reading import read_study
from tests import tiny
from tests.monitor.comparison.folders import rights, write_run, write_sweep
from tests.monitor.report.pages import AS_TEXT, HOSTILE, Page, report, write_log

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(train, tmp_path):
    return train(f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 5, 50)}", "train.prompts_per_step=3")


@pytest.fixture
def brief(run):
    """A run with one metric, whose page is quick to draw."""
    write_log(run, "metrics", [{"step": step, "reward_mean": 0.5} for step in (1, 2, 3, 4)])
    return run


def test_the_page_says_what_the_logs_hold(run):
    contract = {"reward": {"name": "boxed", "version": 7, "fingerprint": "0123456789abcdef"}}
    (run / "manifest.json").write_text(json.dumps(json.loads((run / "manifest.json").read_text()) | contract))
    (run / "unsealings.jsonl").write_text('{"data": "a"}\n{"data": "b"}\n')
    page, steps, rollouts = report(run), tiny.read_log(run, "metrics"), tiny.read_log(run, "rollouts")
    assert f"{sum(each['mixed_groups'] for each in steps)} of 12 groups carried signal" in page.text("summary")
    assert "sealed data 2 times" in page.text("summary")
    assert "still going" not in page.text("summary")
    for each in tiny.read_log(run, "evals"):
        row = f"{each['step']} {each['accuracy']:.1%} {each['accuracy_low']:.1%} to {each['accuracy_high']:.1%}"
        assert row in page.text("evaluations")
    columns = [attributes["title"] for _, attributes in page.tags if "title" in attributes]
    for column, metrics in zip(columns, steps, strict=True):
        counts = {kind: metrics[f"{kind.replace(' ', '_')}_groups"] for kind in ("all right", "mixed", "all wrong")}
        assert column == f"step {metrics['step']}: " + ", ".join(f"{n} {kind}" for kind, n in counts.items() if n)
    assert {"Step 1", "Step 2", "Step 4"} <= set(page.sections["rollouts"])
    assert {each["problem"] for each in rollouts if each["step"] == 4} & set(page.sections["rollouts"])
    assert "boxed, version 7, fingerprint 0123456789ab" in page.text("setup")
    assert [tag for tag, _ in page.tags].count("svg") >= 11

    ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    assert len(ids) == len(set(ids))
    links = [value for _, each in page.tags for key, value in each.items() if key.endswith(("href", "src"))]
    assert all(link[1:] in ids for link in links)
    assert page.source.count("url(") == page.source.count("url(#")


def test_markup_and_escapes_from_a_model_or_a_user_show_as_text(brief):
    fields = dict.fromkeys(("response", "problem", "reference", "reason"), HOSTILE)
    write_log(brief, "rollouts", [each | fields for each in tiny.read_log(brief, "rollouts") if each["step"] == 1][:1])
    with (brief / "config.yaml").open("a") as file:
        file.write("note: </dd><script>alert(3)</script>\n")
    page = report(brief)
    assert page.sections["rollouts"].count(AS_TEXT) == 4
    assert "</dd><script>alert(3)</script>" in page.sections["setup"]
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert not set(page.source) & set("\x1b\x9b\u202e")


@pytest.mark.filterwarnings("error")
def test_runs_may_have_any_name(brief):
    names = ["$x^{$", "_hidden", "數學 (1)", "a&amp;b" if sys.platform == "win32" else '<b onclick="x">']
    page = report(*(shutil.copytree(brief, brief.parent / name) for name in names))
    assert set(names) <= set(page.sections["learning"])
    assert "the same settings" in page.text("differences")


def test_a_sweeps_folder_stands_for_its_runs_and_their_differences_are_listed(train, tmp_path):
    train("train.steps=1", "seed=3", "optim.lr=0.5", name="sweep/10")
    train("train.steps=1", "seed=4", name="sweep/2")
    (tmp_path / "sweep/notes").mkdir()
    write_report(["sweep"], None)
    table = Page(tmp_path / "sweep/report.html").sections["differences"]
    assert table[1:] == ["Run", "seed", "optim.lr", "sweep/2", "4", "0.001", "sweep/10", "3", "0.5"]


@pytest.mark.filterwarnings("error")
def test_a_run_with_nothing_logged_has_a_page(run):
    for log in run.glob("*.jsonl"):
        log.write_text("")
    page = report(run)
    assert "has not finished a step" in page.text("summary")
    assert "no evaluation" in page.text("summary")
    assert set(page.sections) == {"head", "summary", "setup"}


def test_a_run_that_is_still_writing_is_reported_as_far_as_it_has_come(run):
    write_log(run, "metrics", tiny.read_log(run, "metrics")[:1])
    write_log(run, "evals", tiny.read_log(run, "evals")[:1])
    for log in ("metrics", "rollouts"):
        with (run / f"{log}.jsonl").open("a") as file:
            file.write('{"step": 5, "rew')
    assert "at step 1 of 4: it is still going" in report(run).text("summary")


@pytest.mark.filterwarnings("error")
def test_null_and_missing_metrics_are_left_out(run):
    steps, evals = tiny.read_log(run, "metrics"), tiny.read_log(run, "evals")
    nulls = [dict.fromkeys(each) | {"step": each["step"]} for each in steps]
    write_log(run, "metrics", [nulls[0], {"step": 2}, nulls[2] | {"entropy": 1.5}, nulls[3]])
    write_log(run, "evals", [{"step": 0, "accuracy": 0.25}, dict.fromkeys(evals[1]) | {"step": 4}])
    page = report(run)
    assert "Held-out accuracy was 25.0% at step 0." in page.sections["summary"]
    assert "Entropy" in page.sections["training"]
    assert "Gradient norm" not in page.sections["training"]
    assert not {"None", "nan", "nan%"} & set(" ".join(map(page.text, page.sections)).split())


def test_a_long_run_with_long_responses_makes_a_small_page(run):
    first, rollout = tiny.read_log(run, "metrics")[0], tiny.read_log(run, "rollouts")[0]
    write_log(run, "metrics", (first | {"step": step, "entropy": step % 7} for step in range(1, 10_001)))
    write_log(run, "rollouts", [rollout | {"step": 10_000, "response": "Start " + "so " * 500_000 + "end."}])
    page = report(run)
    assert len(page.source) < 500_000
    assert "mean of 67 steps" in page.text("learning")
    assert "steps 9,901 to 10,000" in page.text("signal")
    assert page.sections["rollouts"][-1].startswith("Start")
    assert page.sections["rollouts"][-1].endswith("end.")


def test_only_a_report_is_overwritten(brief, tmp_path):
    write_report([str(brief)], None)
    page = (brief / "report.html").read_bytes()
    write_report([str(brief)], None)
    assert (brief / "report.html").read_bytes() == page
    write_report([str(brief)], "new/folder/")
    assert (tmp_path / "new/folder/report.html").read_bytes() == page

    for theirs in (b"<!doctype html>\n<title>rlvr report</title>", b"\xff\x00", b""):
        (brief / "report.html").write_bytes(theirs)
        for output in (None, str(brief), str(brief / "report.html")):
            with pytest.raises(UserError, match=r"report\.html exists and is not an rlvr report"):
                write_report([str(brief)], output)
        assert (brief / "report.html").read_bytes() == theirs


@pytest.mark.parametrize("path", ["gone", ".", "~nobody-at-all/run"])
def test_what_is_not_a_run_is_refused(path, tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        write_report([path], None)
    assert not (tmp_path / "report.html").exists()


def test_neither_the_report_nor_its_picture_needs_torch(brief, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = (
        "import runpy, sys; from rlvr.cli.report import write_report; write_report(['run'], None);"
        f"runpy.run_path({str(ROOT / 'scripts/plot_runs.py')!r}, run_name='__main__'); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "run", "--output", "plot.png"], check=True)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_reward_independent_measures_and_exploit_share_are_plotted_together(brief):
    parts = {"monitors": {"exploit": 0.9, "hidden": 0.1}, "components": {HOSTILE: 1}}
    write_log(brief, "metrics", [{"step": step, "reward_mean": 0.5, **parts} for step in (1, 2, 3, 4)])
    text = report(brief).text("reward")
    assert "training reward held-out accuracy exploit share hidden" in text
    assert f"training reward complete success {AS_TEXT}" in text


def test_a_folder_stands_for_every_run_below_it(brief, tmp_path):
    names = ["sft", "sft/rl", *(f"sweep/{job}" for job in (0, 1, 2, 10)), "z/very/deep"]
    for name in (*names, ".trash/old"):
        shutil.copytree(brief, tmp_path / "runs" / name)
    (tmp_path / "runs/site").mkdir()
    (tmp_path / "runs/site/manifest.json").write_text("{}")
    if sys.platform != "win32":
        (tmp_path / "runs/sweep/loop").symlink_to(tmp_path / "runs")
    assert [run.name for run in read_study(["runs"]).runs.values()] == ["sft", "rl", *names[2:6], "deep"]
    write_report(["runs"], None)
    assert "7 runs compared" in Page(tmp_path / "runs/report.html").sections["head"]


def test_no_local_path_is_in_the_page_and_files_of_one_name_still_differ(train, model_folder, tmp_path):
    runs = []
    for owner in ("ann", "bob"):
        model = shutil.copytree(model_folder, tmp_path / f"{owner}-home/model")
        sealed = tiny.write_problems(model.parent / "sealed.jsonl", 3, 50)
        runs.append(train("train.steps=1", f"model.name={model}", f"data.sealed=[{sealed}]", name=owner))
    for page in (report(runs[0]), report(*runs)):
        assert not any(part in page.source for part in (str(tmp_path), tmp_path.name, "-home"))
        assert "sealed.jsonl" in page.text("setup")
    assert {"model (1)", "model (2)"} <= set(page.sections["differences"])


def test_a_run_of_python_objects_whose_reward_seldom_applies_is_reported(model_folder):
    def only_ones(completions, answer, **_):
        return [1.0 if own == "1" else None for own in map(str, answer)]

    rows = [{"problem": f"{n} + 0", "answer": n % 2} for n in range(8)]
    settings = {"prompt": "plain", "rollout.max_new_tokens": 4, "train.steps": 2, "data.shuffle": False}
    settings |= {"wandb.mode": "disabled", "device": "cpu", "run.dir": "run"}
    run = rlvr.train(model=model_folder, data=rows[:4], dev_data=rows[4:], rewards=only_ones, settings=settings)
    assert [metrics["reward_mean"] for metrics in run.metrics] == [None, 1]
    page = report(run.path)
    assert f"{model_folder.name}, trained on data from Python" in page.sections["head"]
    assert "on 2 development problems" in page.text("summary")
    assert "lacks" not in page.text("summary")
    assert "no reward" in page.text("rollouts")
    assert not any(text.startswith("reward 0") for text in page.sections["rollouts"])


def test_the_page_has_the_comparison_and_names_what_it_leaves_out(tmp_path):
    write_sweep()
    write_run("sweep/other", rights(0), rights(97), rights(93), manifest={"data.dev.sha256": "other", "command": "sft"})
    write_run("sweep/edited", rights(1), seed=9, manifest={"reward.source_hash": "edited"}, steps=5, done=1)
    (write_run("sweep/broken", rights(1)) / "metrics.jsonl").write_text("{\n")
    (tmp_path / "sweep/1e-05/0/rollouts.jsonl").write_text("{\n")
    page, compared = report(tmp_path / "sweep"), rlvr.compare("sweep")
    text, difference = page.text("comparison"), compared["groups"][1]["difference"]
    assert compared["verdict"] in text
    assert f"3 42.0% 2.6 42.0% -40.0 ({100 * difference['low']:+.1f} to {100 * difference['high']:+.1f})" in text
    assert "broken is left out: metrics.jsonl, line 1" in text
    assert "1e-05/0 is not shown in detail: rollouts.jsonl, line 1" in text
    assert str(tmp_path) not in page.source
    assert {"command", "reward's code"} <= set(page.sections["differences"])
    assert "best 1 97.0%" in page.text("evaluations")

    cells = re.findall(r'<td data-label="(Held-out accuracy[^"]*)"><b>([^<]+)', page.source)
    assert {title for title, value in cells if value == "93.0%"}.isdisjoint(
        title for title, value in cells if value != "93.0%"
    )
    assert {"Held-out accuracy, set 1", "Held-out accuracy, set 2"} <= set(page.sections["learning"])


def test_a_runs_page_gives_its_sealed_score_and_evaluations_have_a_page(train, tmp_path):
    run = train(f"data.sealed=[{tiny.write_problems(tmp_path / 'sealed.jsonl', 5, 50)}]", "train.steps=1")
    assert main(["eval", f"eval.run={run}", "eval.split=sealed", "eval.unseal=true", "run.dir=final"]) == 0
    write_log(run, "metrics", [{"step": 1}])
    summary = tmp_path / "final/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"accuracy": 0.6}))
    problems = tiny.read_log(summary.parent, "problems")
    write_log(summary.parent, "problems", [own | {"right": int(index < 3)} for index, own in enumerate(problems)])
    assert "At step 1 it scored 60.0% on 5 sealed problems." in report(run).sections["summary"]
    page = report(tmp_path / "final")
    assert {"On 5 sealed problems", "60.0%"} <= set(page.sections["comparison"])
    assert str(tmp_path) not in page.source
