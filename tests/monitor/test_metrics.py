import pytest
import torch

from rlvr.algo.curriculum import PromptSampler
from rlvr.cli.main import main
from rlvr.config.training import TrainConfig
from rlvr.learner.learner import Update
from rlvr.monitor.metrics import batch_metrics, by_problem, eval_metrics, policy_metrics, update_metrics
from rlvr.monitor.summary import against_start, alarms, describe_step, summarise
from rlvr.types import Verdict
from tests import tiny
from tests.monitor.groups import CHEAP, TIDY, group
from tests.monitor.report.pages import write_log

SILENT, MOVED = Update(0.0, 0.0, None, 0), Update(0.1, 2.0, 1e-7, 4)


def metrics(groups, update=SILENT, step=1):
    seconds = {"sample": 3.0, "reward": 0.5, "update": 1.0}
    return {
        **update_metrics(step, update, 1e-3, seconds, tiny.CPU),
        **batch_metrics(groups, [len(set(own.rewards)) > 1 for own in groups], TrainConfig()),
        **policy_metrics(groups, update, seconds["sample"], torch.float32),
    }


def test_truncation_is_told_by_the_stop_token_not_by_length():
    found = metrics([tiny.make_group([3], [[5, 5, 0], [6] * 7 + [0], [7] * 8, [8] * 8], [1, 0, 0, 0])])
    assert (found["truncated_share"], found["length_mean"]) == (0.5, 6.75)
    assert (found["tokens_per_second"], found["step_seconds"]) == (9, 4.5)
    assert found["reasons"] == {"correct": 1, "wrong": 3}


def test_groups_are_counted_by_the_signal_they_carry():
    found = metrics([group(0, 0), group(0, 0), group(1, 1), group(None, None), group(0, 1)])
    keys = ["groups", "zero_advantage_groups", "all_wrong_groups", "all_right_groups", "mixed_groups"]
    assert [found[key] for key in keys] == [5, 4, 2, 1, 1]
    assert "mixed 1/5 (2 all wrong, 1 all right, 1 tied or unscored)" in describe_step(found)


def test_the_summary_of_a_sparse_run():
    mixed = (2, 4, 27, 43, 47)
    steps = [
        metrics([group(0, 1)], MOVED, step) if step in mixed else metrics([group(*[step == 9] * 2)], SILENT, step)
        for step in range(1, 51)
    ]
    headline, advice = summarise(steps, [])
    assert headline == (
        "5 of 50 groups carried signal (44 all wrong, 1 all right); "
        "the gradient was non-zero at steps 2, 4, 27, 43, 47."
    )
    assert "easier problems" in advice


@pytest.mark.parametrize(
    ("silent", "advice"),
    [
        (group(1, 1), "harder"),
        (group(CHEAP, CHEAP), "harder"),
        (group(0, 0, truncated=True), "max_new_tokens"),
        (group(0.5, 0.5), "finer"),
        (group(TIDY, TIDY), "pays for something else"),
        (group(None, None), "No reward applied to 100%"),
    ],
)
def test_the_advice_fits_the_cause(silent, advice):
    assert advice in summarise([metrics([silent])], [])[1]


def test_a_run_with_signal_gets_no_advice():
    assert len(summarise([metrics([group(0, 1)], MOVED)], [])) == 1


@pytest.mark.parametrize("weight", [0.01, 1, 100])
def test_the_share_of_unevaluated_answers_does_not_depend_on_the_rewards_weight(weight):
    echoed, worked = (Verdict(weight, "correct", unevaluated=echo, success=True) for echo in (True, False))
    assert summarise([metrics([group(echoed, worked, 0, 0)], MOVED)], [])[-1].startswith("50% of the right answers")


def test_a_skipped_update_is_announced_and_summarised():
    found = metrics([group(0, 1)], Update(None, None, None, 4))
    assert "grad -" in describe_step(found)
    assert "not finite" in alarms(found)[0]
    assert summarise([found], [])[-1] == "A non-finite gradient was discarded at step 1."


def test_a_stale_copy_of_the_weights_trips_the_gap_alarm(model_folder, model):
    stale, live, learner = (
        tiny.make_engine(tiny.load(model_folder)),
        tiny.make_engine(model),
        tiny.make_learner(model),
    )

    def alarms_after_sampling_with(sampler):
        groups = [tiny.make_group([5], tiny.sample(sampler, [[5]], (0,))[0], [1, 0, 0, 0])]
        return alarms(metrics(groups, tiny.learn(learner, groups, [[(1.0,), *[(-1.0,)] * 3]], rate=0.01)))

    assert alarms_after_sampling_with(live) == alarms_after_sampling_with(live) == []
    assert "sampler and trainer disagree" in alarms_after_sampling_with(stale)[0]


def test_groups_are_all_right_or_all_wrong_by_success_whatever_they_were_paid():
    found = metrics([group(TIDY, TIDY)] * 3 + [group(CHEAP, CHEAP)] * 2 + [group(0, 0), group(TIDY, 1)])
    assert [found[f"{kind}_groups"] for kind in ("all_wrong", "all_right", "rewarded_wrong", "mixed")] == [4, 2, 3, 0]


def test_rollouts_that_no_reward_applied_to_count_in_no_mean():
    found = metrics([group(1, None, 1), group(None, 0, None), group(None, None, None), group(0, 1, None)])
    assert (found["reward_mean"], found["success_rate"]) == (0.6, 0.6)
    assert [found[f"{kind}_groups"] for kind in ("all_wrong", "all_right", "mixed")] == [1, 1, 1]


def test_a_step_that_nothing_was_scored_in_has_no_reward():
    found = metrics([group(None, None)])
    assert (found["reward_mean"], found["success_rate"]) == (None, None)
    assert describe_step(found).startswith("reward - |")


def test_evaluations_are_compared_on_the_rollouts_that_were_scored():
    def evaluation(step, *groups):
        return {"step": step, **eval_metrics(groups), **by_problem(groups)}

    first = evaluation(0, *[group(1, 1), group(1, 1)] * 20)
    last = evaluation(5, *[group(1, None), group(None, None)] * 20)
    assert (last["accuracy"], last["problems"], last["unscored_problems"]) == (1, 40, 20)
    assert "the same as the starting model (+0.0 points" in against_start(first, last)
    assert "on 20 problems" in summarise([metrics([group(0, 1)], MOVED)], [first, last])[1]


def test_a_run_paid_for_format_alone_says_all_wrong_and_passes_its_audit(train, capsys):
    parts = ",".join(f"{{reward: tests.rewards.examples.{name}}}" for name in ("always_wrong", "always_right"))
    run = train(f"reward.components=[{parts}]", "train.curriculum=true", "train.steps=8")
    assert "(8 all wrong, 0 all right)" in capsys.readouterr().out
    assert main(["audit", str(run)]) == 0


def test_a_run_that_told_its_groups_by_their_reward_still_resumes_and_audits(train, monkeypatch):
    parts = ",".join(f"{{reward: tests.rewards.examples.{name}}}" for name in ("always_wrong", "always_right"))
    changes = [f"reward.components=[{parts}]", "train.curriculum=true", "resume=auto"]
    with monkeypatch.context() as earlier:
        after = PromptSampler.after
        earlier.setattr(PromptSampler, "after", lambda self, indices, rewards, _: after(self, indices, rewards))
        run = train(*changes, "train.steps=12")
    steps = [record | {"all_wrong_groups": 0, "all_right_groups": 1} for record in tiny.read_log(run, "metrics")]
    write_log(run, "metrics", ({key: own[key] for key in own if key != "rewarded_wrong_groups"} for own in steps))
    train(*changes, "train.steps=30")
    assert main(["audit", str(run)]) == 0
