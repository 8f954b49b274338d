import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rlvr
from rlvr.cli.main import main
from tests import tiny
from tests.monitor.comparison.folders import STORED, rights, write_run, write_sweep
from tests.monitor.report.pages import report, write_log

pytestmark = pytest.mark.filterwarnings("error")
ROOT = Path(__file__).parents[2]
WINNER = {"optim.lr": 1e-4}


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["compare", *arguments]) == 0
        return capsys.readouterr().out

    return run


def notes(result):
    return {Path(note["folder"]).name: note["note"] for note in result["notes"]}


def test_seeds_are_repeats_and_the_better_rate_wins(printed, tmp_path):
    write_sweep("deep/down")
    result = rlvr.compare(tmp_path)
    assert result == json.loads(printed("deep", "--json", "deep/down/0.0001/1"))
    leader, other = result["groups"]
    assert result["winner"] == leader["settings"] == WINNER
    assert leader["runs"] == [str(tmp_path / f"deep/down/0.0001/{seed}") for seed in range(3)]
    assert [leader[key] for key in ("accuracy", "spread", "rollouts", "seconds")] == pytest.approx([0.82, 0.02, 32, 2])
    assert other["difference"]["low"] < other["difference"]["mean"] == pytest.approx(-0.4)
    assert other["difference"]["mean"] < other["difference"]["high"] < 0
    assert not result["notes"]
    lines = [line.split() for line in printed("deep").splitlines()]
    assert lines[2] == ["optim.lr=0.0001", "3", "82.0%", "2.0", "82.0%", "leader", "32", "2", "0.0001/{0,1,2}"]
    assert lines[4][:4] == ["The", "winner", "is", "optim.lr=0.0001:"]


def test_noisy_seeds_make_it_too_close_to_call(printed):
    write_sweep(good=(30, 70, 95))
    assert rlvr.compare("sweep")["winner"] is None
    assert "Too close to call" in printed("sweep")


def test_the_last_step_ranks_and_the_best_is_only_shown():
    for seed in range(3):
        write_run(f"peaked/{seed}", rights(99), rights(90), rights(20), seed=seed, optim__lr=1.0)
        write_run(f"steady/{seed}", rights(99), rights(50), rights(60), seed=seed, optim__lr=0.1)
    result = rlvr.compare(".")
    assert result["winner"] == {"optim.lr": 0.1}
    assert [group["best"] for group in result["groups"]] == pytest.approx([0.6, 0.9])


def test_a_copy_of_a_run_is_not_another_seed():
    write_sweep(good=[80], poor=[40])
    shutil.copytree("sweep", "copy")
    result = rlvr.compare("sweep", "copy")
    assert result["winner"] is None
    assert [group["seeds"] for group in result["groups"]] == [1, 1]


def test_where_a_run_lies_or_logs_parts_no_group_unless_that_is_swept():
    write_run("a/0", rights(5), seed=0, data__path="/here/sums.jsonl", wandb__project="first", checkpoint__keep=5)
    write_run("a/1", rights(6), seed=1, data__path="/there/sums.jsonl", wandb__project="second", device="cuda")
    assert [group["settings"] for group in rlvr.compare("a")["groups"]] == [{}]
    for seed in range(2):
        for size in (64, 128):
            write_run(f"b/{size}-{seed}", rights(size // 2), seed=seed, train__micro_batch_tokens=size)
    assert [group["settings"] for group in rlvr.compare("b")["groups"]] == [
        {"train.micro_batch_tokens": size} for size in (128, 64)
    ]


@pytest.mark.parametrize(
    ("key", "manifest"),
    [
        ("command", {"command": "sft"}),
        ("data.hash", {"data.train.sha256": "edited"}),
        ("model.hash", {"model.sha256": "retrained"}),
        ("reward.code", {"reward.source_hash": "edited"}),
        ("loss.code", {"functions": {"function_source_hash": "edited"}}),
    ],
)
def test_the_same_settings_over_other_code_or_data_are_another_group(key, manifest):
    functions = {"functions": {"function_source_hash": "first"}}
    write_run("first", rights(50), seed=0, manifest=functions)
    write_run("second", rights(40), seed=1, manifest=functions | manifest)
    assert [list(group["settings"]) for group in rlvr.compare(".")["groups"]] == [[key], [key]]


def test_a_lenient_reward_does_not_win_but_another_weight_may():
    def reward(weight, source):
        return {"reward": {"name": "a", "components": {"a": {"weight": weight, "source_hash": source}}, "optional": []}}

    for seed in range(3):
        write_run(f"plain/{seed}", rights(20), seed=seed, manifest=reward(1, "strict"))
        write_run(f"weighted/{seed}", rights(60), seed=seed, manifest=reward(2, "strict"))
        write_run(f"lenient/{seed}", rights(100), seed=seed, manifest=reward(1, "lenient"))
    assert rlvr.compare("plain", "weighted")["winner"]
    assert rlvr.compare("plain", "lenient")["winner"] is None


def test_each_run_that_cannot_be_ranked_is_named_and_the_rest_is_compared(printed):
    write_sweep()
    write_run("odd/no-dev", optim__lr=2.0)
    write_run("odd/other-dev", rights(100), optim__lr=3.0, manifest={"data.dev.sha256": "other"})
    write_run("odd/unfinished", rights(0), seed=7, steps=9, done=4, optim__lr=1e-4)
    write_run("odd/single", rights(10), optim__lr=4.0)
    damage = {
        "manifest.json": "{",
        "config.yaml": "seed: [",
        "metrics.jsonl": "\0\0\n",
        "evals.jsonl": '{"step": 1, "accuracy": 0.5, "samples": 1, "right_by_problem": ["x"]}\n',
    }
    for name, text in damage.items():
        (write_run(f"odd/{name}", rights(0), seed=8, optim__lr=1e-4) / name).write_text(text)
    (write_run("odd/no-manifest", rights(0)) / "manifest.json").unlink()
    write_run("odd/no-steps", rights(0), train__steps="many")
    result = rlvr.compare("odd", "sweep")
    assert result["winner"] == WINNER
    assert [group["seeds"] for group in result["groups"]] == [3, 3, 1]
    causes = {"no-dev": "no accuracy", "other-dev": "other development problems", "unfinished": "at step 4 of 9"}
    causes |= {
        "single": "single seed",
        "no-manifest": "manifest.json",
        "no-steps": "left out",
        **{name: name for name in damage},
    }
    text = printed("odd", "sweep")
    for name, cause in causes.items():
        assert any(f"odd/{name}" in line.replace(",", "").split() and cause in line for line in text.splitlines()), name
    assert notes(result).keys() == causes.keys()

    rows = {row["optim.lr"]: row for row in csv.DictReader(io.StringIO(printed("odd", "sweep", "--csv")))}
    assert (rows["0.0001"]["accuracy"], rows["0.0001"]["winner"], rows["0.0001"]["accuracy_dev_2"]) == (
        "0.82",
        "true",
        "",
    )
    assert (rows["3.0"]["accuracy"], rows["3.0"]["accuracy_dev_2"]) == ("", "1.0")


def test_supervised_runs_with_no_accuracy_are_listed_by_their_held_out_loss():
    for rate, loss, problems in ((1.0, 2.5, "same"), (2.0, 1.5, "same"), (3.0, 0.5, "other")):
        run = write_run(f"sft/{rate}", optim__lr=rate, manifest={"command": "sft", "data.dev.sha256": problems})
        write_log(run, "evals", [{"step": 0, "loss": 3.0, "problems": 3}, {"step": 1, "loss": loss, "problems": 3}])
    result = rlvr.compare("sft")
    assert [[group["loss"] for group in table["groups"]] for table in (result, *result["others"])] == [
        [1.5, 2.5],
        [0.5],
    ]
    assert result["winner"] is None
    assert "Held-out loss" in report(run).sections["learning"]


def test_a_config_that_was_cut_short_does_not_turn_into_the_defaults():
    write_sweep()
    Path("sweep/0.0001/1/config.yaml").write_text("seed: 1\n")
    assert [group["seeds"] for group in rlvr.compare("sweep")["groups"]] == [3, 3]


def test_a_run_that_ended_early_counts_by_its_last_evaluation():
    write_run("ended", rights(5), steps=1, train__steps=50, manifest={"finished": [1]})
    write_run("going", rights(5), steps=1, train__steps=50)
    write_run("between", rights(5), steps=1, done=2, train__steps=50, manifest={"finished": [2]})
    results = [rlvr.compare(rlvr.load_run(name)) for name in ("ended", "going", "between")]
    assert [[group["steps"] for group in result["groups"]] for result in results] == [[[1]], [], [[1]]]
    assert "last evaluated at step 1" in results[2]["notes"][0]["note"]


def test_runs_that_ran_out_of_time_are_ranked_together_and_never_averaged_with_whole_ones(printed):
    for seed, step in enumerate((2, 3)):
        ended = {"finished": [step], "ended_by": "train.max_minutes"}
        write_run(f"cut/{seed}", rights(10), seed=seed, steps=step, train__steps=9, manifest=ended)
    write_run("whole", rights(90), seed=2, steps=9)
    (row,) = csv.DictReader(io.StringIO(printed("cut", "--csv")))
    assert (row["steps"], row["accuracy"]) == ("[2, 3]", "0.1")
    assert "stopped it at step 3 of 9" in notes(rlvr.compare("cut"))["1"]
    assert [(group["steps"], group["accuracy"]) for group in rlvr.compare(".")["groups"]] == [([9], 0.9)]


def test_a_named_step_is_the_one_that_is_ranked_and_a_best_one_cannot_win():
    for seed in range(3):
        write_run(f"peaked/{seed}", *map(rights, (0, 70, 90, 20)), seed=seed, optim__lr=1.0)
        write_run(f"steady/{seed}", *map(rights, (0, 30, 40, 60)), seed=seed, optim__lr=0.1)
    result = rlvr.compare("peaked:best", "steady:best")
    assert [(group["accuracy"], group["steps"]) for group in result["groups"]] == [(0.9, [2] * 3), (0.6, [3] * 3)]
    assert (result["winner"], "picked" in result["verdict"]) == (None, True)
    run = Path("peaked/0").absolute()
    result = rlvr.compare(run, f"{run}:1", run / "step-000002", f"{run}:9")
    assert [(group["settings"], group["accuracy"], group["seconds"]) for group in result["groups"]] == [
        ({"checkpoint": 2}, 0.9, 4),
        ({"checkpoint": 1}, 0.7, 2),
        ({"checkpoint": "last"}, 0.2, 6),
    ]
    assert "step 9 was not evaluated" in result["notes"][0]["note"]
    assert "70.0%" in report(Path(f"{run}:1")).sections["comparison"]


@pytest.mark.parametrize(
    ("change", "wins"),
    [
        ({"rollout__temperature": 0.1}, True),
        ({"rollout__temperature": 0.1, "eval__samples": 4}, False),
        ({"eval__temperature": 0.5}, False),
    ],
)
def test_groups_that_were_evaluated_at_other_temperatures_have_no_winner(change, wins):
    for seed in range(3):
        shared = {"eval__samples": change.get("eval__samples", 1), "seed": seed}
        write_run(f"changed/{seed}", rights(90), **shared | change)
        write_run(f"plain/{seed}", rights(20), **shared)
    result = rlvr.compare(".")
    assert (bool(result["winner"]), "sampled at another" in result["verdict"]) == (wins, not wins)


def test_a_cap_may_win_and_the_verdict_says_that_it_is_among_the_settings():
    write_sweep()
    assert "max_new_tokens" not in rlvr.compare("sweep")["verdict"]
    for seed in range(3):
        write_run(f"roomy/{seed}", rights(100), seed=seed, optim__lr=1e-4, rollout__max_new_tokens=99)
    result = rlvr.compare("sweep/0.0001", "roomy")
    assert result["winner"] == {"rollout.max_new_tokens": 99}
    assert "scored with its own rollout.max_new_tokens" in result["verdict"]


def test_a_rerun_under_an_incidental_setting_parts_no_other_group():
    for rate in (1.0, 2.0):
        for seed in range(3):
            own = {"wandb__project": f"p{seed}", "train__micro_batch_tokens": 64 + seed * (rate == 1)}
            write_run(f"{rate}/{seed}", rights(int(10 * rate)), seed=seed, optim__lr=rate, **own)
    write_run("kept", rights(10), optim__lr=1.0, checkpoint__keep=9, train__micro_batch_tokens=64)
    write_run("smaller", rights(5), optim__lr=2.0, train__micro_batch_tokens=32)
    assert [group["seeds"] for group in rlvr.compare(".")["groups"]] == [3, 3, 1]


@pytest.mark.parametrize(
    "damage",
    [
        {"right_by_problem": [2] * 40 + [0] * 60},
        {"accuracy": 0.4},
        {"accuracy": "x"},
        {"problems": "x"},
        {"problems": 7},
        {"scored_by_problem": [1]},
        {"scored_by_problem": [0] * 100},
    ],
)
@pytest.mark.parametrize("line", [0, -1])
def test_an_evaluation_that_contradicts_itself_is_named_as_damage(damage, line):
    write_run("good", rights(50), seed=1)
    records = tiny.read_log(run := write_run("bad", rights(80)), "evals")
    records[line] |= damage
    write_log(run, "evals", records)
    result = rlvr.compare(".")
    assert [group["accuracy"] for group in result["groups"]] == [0.5]
    assert "evals.jsonl is damaged" in notes(result)["bad"]


def test_a_report_goes_on_past_figures_of_the_wrong_kind_and_paths_that_hold_no_run():
    runs = [write_run(Path(name).absolute(), rights(50)) for name in ("evals", "metrics", "unchecked")]
    write_log(runs[0], "evals", [record | {"problems": "x"} for record in tiny.read_log(runs[0], "evals")])
    write_log(runs[1], "metrics", [{"step": 1, "monitors": 5}])
    for log, kept in {
        "metrics": ["step"],
        "evals": "step accuracy problems samples reward_mean right_by_problem",
    }.items():
        records = tiny.read_log(runs[2], log)
        write_log(runs[2], log, [{key: own[key] if key in kept else "x" for key in own} for own in records])
    Path("empty").mkdir()
    text = report(*runs, Path("empty"), Path("misspelt")).text("comparison")
    assert all(part in text for part in ("evals is left out", "metrics is not shown", "empty, misspelt is left out"))


@pytest.mark.filterwarnings("default")
def test_one_development_set_has_one_table_whatever_the_reward_reads(train, tmp_path):
    common = [f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 2, 50)}", "train.steps=1"]
    monitor = "reward.monitors=[tests.rewards.examples.starts_with_a_digit]"
    runs = train(*common, name="a"), train(*common, monitor, "prompt.template=Q: {problem}", name="b")
    result = rlvr.compare(*runs)
    assert (len(result["groups"]), result["others"]) == (2, [])
    assert "another reward" not in result["verdict"]


def test_what_holds_no_readable_run_is_refused(capsys):
    (write_run("broken", rights(1)) / "manifest.json").write_text("")
    write_sweep()
    Path("empty").mkdir()
    for paths in (["broken"], ["empty"], ["misspelt"], []):
        with pytest.raises(rlvr.UserError, match=paths[-1] if paths else "No folder"):
            rlvr.compare(*paths)
    with pytest.raises(rlvr.UserError, match="not a list"):
        rlvr.compare(["sweep"])
    assert main(["compare", "broken"]) == 1


def test_users_text_stays_text_in_a_spreadsheet_and_a_terminal(printed):
    templates = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "\n=1", "1/2", "\uff1d1", '\x1b[2J",=1\u202e']
    for index, template in enumerate(templates):
        write_run(f"runs/{index}", rights(index), prompt__template=template)
    text = printed("runs", "--csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["prompt.template"][0] for row in rows] == ["'"] * len(templates)
    assert float(rows[1]["difference"]) == pytest.approx(-0.01)
    assert not set(text + printed("runs")) & set("\x1b\r\t\u202e")
    assert [group["settings"]["prompt.template"] for group in rlvr.compare("runs")["groups"]] == templates[::-1]


def test_a_run_of_the_first_release_is_compared_without_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = "import sys; from rlvr.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    text = subprocess.check_output([sys.executable, "-c", code, "compare", STORED, "--json"])
    (group,) = json.loads(text)["groups"]
    assert (group["runs"], group["accuracy"]) == ([str(STORED)], 0)
    assert group["rollouts"] == len(tiny.read_log(STORED, "rollouts"))


@pytest.mark.filterwarnings("default")
def test_evaluations_join_their_runs_and_sealed_scores_pick_no_winner(train, overrides, model_folder, tmp_path):
    dev, sealed = (tiny.write_problems(tmp_path / f"{start}.jsonl", 5, start) for start in (50, 70))
    data = [f"data.dev_path={dev}", f"data.sealed=[{sealed}]"]
    for name, change in {"a0": "seed=0", "a1": "seed=1", "b": "optim.lr=0.5"}.items():
        train(*data, change, "train.steps=1", name=f"study/sweep/{name}")
        look = [f"eval.run=study/sweep/{name}", "eval.split=sealed", "eval.unseal=true", f"run.dir=study/test/{name}"]
        assert main(["eval", *look, f"eval.baseline={model_folder}"]) == 0
    assert main(["eval", *overrides, *data, "run.dir=study/base"]) == 0
    home = Path("study").rename("moved").absolute()

    result = rlvr.compare(home)
    base = next(group for group in result["groups"] if group["settings"]["command"] == "eval")
    assert base["accuracy"] == tiny.read_log(home / "sweep/b", "evals")[0]["accuracy"]
    assert (result["split"], len(result["groups"])) == ("dev", 3)
    for table in (*result["others"], *rlvr.compare(home / "sweep")["others"], rlvr.compare(home / "test")):
        assert (table["split"], table["winner"]) == ("sealed", None)
        assert "sealed problems" in table["verdict"]
        by_rate = {group["settings"].get("optim.lr"): group for group in table["groups"]}
        assert {rate: group["seeds"] for rate, group in by_rate.items()} == {None: None, 1e-3: 2, 0.5: 1}
        assert by_rate[0.5]["accuracy"] == json.loads((home / "test/b/summary.json").read_text())["accuracy"]
    assert {*rlvr.compare(home / "sweep")["groups"][0]["settings"]} == {"optim.lr"}

    for path in home.rglob("summary.json"):  # as the first release wrote them
        newer = ("run_id", "step", "split", "problem_hashes")
        path.write_text(
            json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in newer})
        )
    assert rlvr.compare(home) == result

    (home / "test/b/problems.jsonl").write_text("")
    assert "0 of 5 problems" in notes(rlvr.compare(home / "test"))["b"]
