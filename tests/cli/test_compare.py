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


def test_a_run_that_ended_early_counts_if_its_last_step_was_evaluated():
    write_run("ended", rights(5), steps=1, train__steps=50, manifest={"finished": [1]})
    write_run("going", rights(5), steps=1, train__steps=50)
    write_run("unscored", rights(5), steps=1, done=2, train__steps=50, manifest={"finished": [2]})
    assert [len(rlvr.compare(rlvr.load_run(name))["groups"]) for name in ("ended", "going", "unscored")] == [1, 0, 0]


def test_what_holds_no_readable_run_is_refused(capsys):
    (write_run("broken", rights(1)) / "manifest.json").write_text("")
    write_sweep()
    Path("empty").mkdir()
    for paths in (["broken"], ["empty"], ["sweep", "misspelt"], []):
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
