from pathlib import Path
from statistics import fmean

import pytest

import rlvr
from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from tests import tiny
from tests.data.loading import write


@pytest.fixture
def mix(model_folder):
    tiny.write_problems(Path("sums.jsonl"))
    write("words.jsonl", [{"letters": "a" * count, "wanted": "b"} for count in range(1, 13)])
    settings = {"prompt": "plain", "prompt.by_source": {"words": "{letters} ="}, "rollout.max_new_tokens": 6}
    settings |= {"train.steps": 2, "train.prompts_per_step": 6, "wandb.mode": "disabled", "data.dev_size": 3}
    return {"model": model_folder, "data": ["sums.jsonl", "words.jsonl"], "settings": settings}


def has_letter(completions, wanted, **_):
    return [float(letter in text) for text, letter in zip(completions, wanted, strict=True)]


def test_each_source_meets_its_own_reward_and_has_its_own_metrics(mix):
    run = rlvr.train(**mix, rewards={"sums": "boxed", "word*": f"{__name__}.has_letter"})
    rollouts = tiny.read_log(run.path, "rollouts")
    assert {(rollout["source"], rollout["reward"]) for rollout in rollouts} >= {("sums", 1), ("words", 1), ("words", 0)}
    for rollout in rollouts:
        boxed = rollout["source"] == "sums" and BoxedReward().verdict(rollout["response"], rollout["reference"]).reward
        assert rollout["reward"] == (boxed if rollout["source"] == "sums" else "b" in rollout["response"])
    for metrics in run.metrics:
        for source, own in metrics["sources"].items():
            found = [line for line in rollouts if (line["step"], line["source"]) == (metrics["step"], source)]
            assert own["reward_mean"] == pytest.approx(fmean(line["reward"] for line in found))
    last = run.evals[-1]
    assert {source: own["problems"] for source, own in last["sources"].items()} == {"sums": 3, "words": 3}
    assert last["accuracy"] == pytest.approx(fmean(own["accuracy"] for own in last["sources"].values()))
    assert main(["audit", str(run.path)]) == 0
    assert rlvr.evaluate(settings={"eval.run": str(run.path)})["sources"] == last["sources"]


def test_a_column_chooses_the_reward_and_a_name_is_for_the_rest(mix):
    rows = [{"problem": f"{n} a", "answer": 1 if n % 2 else None, "kind": "sum" if n % 2 else "free"} for n in range(6)]
    settings = mix["settings"] | {"data.source_field": "kind", "reward.name": "boxed", "prompt.by_source": {}}
    run = rlvr.train(**mix | {"data": rows, "settings": settings}, rewards={"free": lambda response, task: 0.25})
    assert {(line["source"], line["reward"] == 0.25) for line in tiny.read_log(run.path, "rollouts")} == {
        ("free", True),
        ("sum", False),
    }


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (None, "words.jsonl has no column called answer.*give it in reward.by_source"),
        ({"sums": "boxed"}, "The source 'words' has no reward"),
        ({"sums": "boxed", "wrods": "boxed", "*": has_letter}, "names 'wrods', but the data's sources are"),
    ],
)
def test_a_source_without_its_reward_is_refused(mix, rewards, message):
    with pytest.raises(UserError, match=message):
        rlvr.train(**mix, rewards=rewards)


@pytest.mark.parametrize(
    ("overrides", "asked"),
    [
        (["reward.by_source={a:boxed,b:code_hidden,c:countdown}"], ["boxed", "Python", "{target}"]),
        (["experiment=code", "reward.by_source.a=boxed_ordered"], ["boxed", "Python", "Python"]),
        (
            ["reward.name=code_public", "reward.by_source.a=code_x.f", "prompt.by_source.b=Own {problem}"],
            ["boxed", "Own", "Python"],
        ),
        (["reward.by_source={a:boxed,b:code_hidden,c:countdown}", "prompt=boxed"], ["boxed"] * 3),
    ],
)
def test_each_source_is_asked_for_what_its_reward_reads_unless_a_prompt_is_chosen(overrides, asked):
    (config,) = compose_jobs(overrides)
    assert all(word in config.prompt.of(source).template for source, word in zip("abc", asked, strict=True))
