import json
import os
import random
import shutil
from pathlib import Path

import pytest

import rlvr
from rlvr.cli.main import main
from rlvr.errors import UserError
from rlvr.runs.evals import best_step
from rlvr.runs.folder import EVALS, METRICS, ROLLOUTS, RunFolder
from rlvr.runs.shapes import RolloutLine
from tests import tiny


@pytest.mark.parametrize("seed", range(0, 20, 3))
def test_bisection_finds_the_steps_that_a_full_scan_finds(tmp_path, seed):
    draw, run = random.Random(seed), RunFolder(tmp_path)
    records = [{"step": step, "text": "x" * draw.randint(0, 40)} for step in sorted(draw.choices(range(9), k=seed))]
    lines = [json.dumps(record) + "\n" * draw.randint(1, 2) for record in records]
    for log in (METRICS, ROLLOUTS, EVALS):
        (tmp_path / log).write_text("".join(lines) + draw.choice(["", '{"step": 1']))
    for first in range(10):
        assert list(run.between(EVALS, first, first + 2)) == [r for r in records if first <= r["step"] <= first + 2]
    run.rewind(4)
    assert run.records(METRICS) == [record for record in records if record["step"] <= 4]
    assert (tmp_path / METRICS).read_text()[-1:] in ("", "\n")


@pytest.mark.parametrize(
    ("line", "cause"), [("{", "it is not JSON"), ('{"step": "2"}', "step is"), ("[]", "its content")]
)
def test_a_damaged_line_is_named(tmp_path, line, cause):
    (tmp_path / METRICS).write_text(f'{{"step": 1}}\n{line}\n{{"step": 3}}\n')
    with pytest.raises(UserError, match=f"line 2 is damaged: {cause}"):
        list(RunFolder(tmp_path).between(METRICS, 2, 3))


def test_a_misshapen_manifest_or_rollout_is_named_by_its_key(train, refusal):
    run = train()
    (run / ROLLOUTS).write_text((run / ROLLOUTS).read_text().replace('"prompt_ids": [', '"prompt_ids": [null, ', 1))
    with pytest.raises(UserError, match=r"line 1 is damaged: prompt_ids\.0"):
        next(RunFolder(run).stream(ROLLOUTS, RolloutLine))
    (run / "manifest.json").write_text((run / "manifest.json").read_text().replace('"commit": null', '"commit": 3'))
    assert "manifest.json is damaged: model.commit" in refusal(f"resume={run}", base=[])


@pytest.mark.parametrize(
    ("scores", "best"), [([(0, 0.2), (0, 0.6), (0, 0.4)], 2), ([(0.5, 0.1), (0.4, 0.9)], 1), ([(1, 1), (1, 1)], 2)]
)
def test_the_best_step_goes_by_accuracy_and_then_by_mean_reward(scores, best):
    evals = [{"step": step, "accuracy": a, "reward_mean": r} for step, (a, r) in enumerate([(1, 9), *scores])]
    assert best_step(evals) == best


@pytest.mark.parametrize("remove", [lambda: Path("live").rename("old"), lambda: shutil.rmtree("live")])
def test_a_run_whose_folder_is_taken_away_stops_and_leaves_the_new_one_alone(model_folder, train, remove):
    def swap(metrics):
        remove()
        train("seed=1", name="live")

    settings = {"prompt": "plain", "rollout.max_new_tokens": 2, "run.dir": "live", "wandb.mode": "disabled"}
    with pytest.raises(UserError, match="was moved, replaced or deleted"):
        rlvr.train(model=model_folder, data="problems.jsonl", callbacks=[swap], settings=settings)
    tiny.assert_same_run(Path("live"), train("seed=1", name="alone"))


@pytest.mark.parametrize(("link", "rewinds"), [(os.link, True), (os.link, False), (os.symlink, True)])
def test_resuming_a_copy_of_links_leaves_the_original_as_it_was(train, link, rewinds):
    run = train("checkpoint.every=2")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    shutil.copytree(run, "copy", copy_function=link)
    if Path("copy/.lock").is_symlink():  # the lock is never taken through a link
        Path("copy/.lock").unlink()
    if rewinds:
        shutil.rmtree("copy/step-000004")
    assert main(["train", "resume=copy", "train.steps=5"]) == 0
    assert {path: path.read_bytes() for path in before} == before
