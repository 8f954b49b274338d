import pytest
import torch

from rlvr.config.training import TrainConfig
from rlvr.learner.learner import Update
from rlvr.monitor.metrics import GAP_ALARM, batch_metrics, policy_metrics, update_metrics
from rlvr.monitor.summary import alarms, describe_step, summarise
from tests import tiny

SILENT, MOVED = Update(0.0, 0.0, None, 0), Update(0.1, 2.0, 1e-7, 4)


def metrics(groups, update=SILENT, step=1):
    seconds = {"sample": 3.0, "reward": 0.5, "update": 1.0}
    return {
        "step": step,
        "peak_memory_gib": 1.0,
        **batch_metrics(groups, [len(set(each.rewards)) > 1 for each in groups], TrainConfig(1, 1, None, None)),
        **policy_metrics(groups, update, seconds["sample"], GAP_ALARM[torch.float32]),
        **update_metrics(update, 1e-3, seconds),
    }


def group(*rewards, completion=(5, 0)):
    return tiny.make_group([3], [completion] * len(rewards), rewards)


def test_truncation_is_told_by_the_stop_token_not_by_length():
    """Trap 11."""
    found = metrics([tiny.make_group([3], [[5, 5, 0], [6] * 7 + [0], [7] * 8, [8] * 8], [1, 0, 0, 0])])
    assert (found["truncated_share"], found["length_mean"]) == (0.5, 6.75)
    assert (found["tokens_per_second"], found["step_seconds"]) == (9, 4.5)
    assert found["reasons"] == {"correct": 1, "wrong": 3}


def test_groups_are_counted_by_the_signal_they_carry():
    found = metrics([group(0, 0), group(0, 0), group(1, 1), group(0.35, 0.35), group(0, 1)])
    keys = ["groups", "zero_advantage_groups", "all_wrong_groups", "all_right_groups", "mixed_groups"]
    assert [found[key] for key in keys] == [5, 4, 2, 1, 1]
    assert "mixed 1/5 (2 all wrong, 1 all right, 1 tied in between)" in describe_step(found)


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
    [(group(1, 1), "harder"), (group(0, 0, completion=[5]), "max_new_tokens"), (group(0.5, 0.5), "finer")],
)
def test_the_advice_fits_the_cause(silent, advice):
    assert advice in summarise([metrics([silent])], [])[1]


def test_a_run_with_signal_gets_no_advice():
    assert len(summarise([metrics([group(0, 1)], MOVED)], [])) == 1


def test_a_skipped_update_is_announced_and_summarised():
    found = metrics([group(0, 1)], Update(None, None, None, 4))
    assert "grad -" in describe_step(found)
    assert "not finite" in alarms(found)[0]
    assert summarise([found], [])[-1] == "A non-finite gradient was discarded at step 1."


def test_a_stale_copy_of_the_weights_trips_the_gap_alarm(model_folder, model):
    """Trap 15."""
    stale, live, learner = (
        tiny.make_engine(tiny.load(model_folder)),
        tiny.make_engine(model),
        tiny.make_learner(model, lr=0.01),
    )

    def alarms_after_sampling_with(sampler):
        groups = [tiny.make_group([5], sampler.sample([[5]], (0,))[0], [1, 0, 0, 0])]
        return alarms(metrics(groups, learner.step(groups, [[(1.0,), *[(-1.0,)] * 3]])))

    assert alarms_after_sampling_with(live) == alarms_after_sampling_with(live) == []
    assert "sampler and trainer disagree" in alarms_after_sampling_with(stale)[0]


def test_full_reward_without_success_is_not_called_too_easy():
    assert "pays for something else" in summarise([metrics([group(1, 1)]) | {"success_rate": 0.0}], [])[1]
