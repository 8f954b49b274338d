import pytest

from rlvr.monitor.trackers.charts import eval_row, is_sampled, sample_rows, step_row


def test_metrics_are_grouped_and_only_numbers_are_sent():
    metrics = {"step": 3, "reward_mean": 0.5, "update_skipped": False, "logprob_gap": None, "reasons": {"wrong": 2}}
    assert step_row(metrics | {"sample_seconds": 1.5, "novel": 1, "note": "text"}) == {
        "step": 3,
        "reward/reward_mean": 0.5,
        "update/update_skipped": 0,
        "reasons/wrong": 2,
        "speed/sample_seconds": 1.5,
        "other/novel": 1,
        "train/step": 3,
    }
    assert eval_row({"step": 0, "accuracy": 0.25, "reasons": {"wrong": 3}}) == {
        "step": 0,
        "eval/accuracy": 0.25,
        "eval/reasons/wrong": 3,
        "eval/step": 0,
    }


@pytest.mark.parametrize("steps", [1, 7, 20, 21, 399, 10_000])
def test_the_table_stays_small_and_spans_the_run(steps):
    sampled = [step for step in range(1, steps + 1) if is_sampled(step, steps)]
    assert (sampled[0], sampled[-1]) == (1, steps)
    assert min(steps, 10) <= len(sampled) <= 22


def test_a_mixed_group_is_sampled_and_each_column_has_one_type():
    def rollouts(*groups):
        return [
            {"step": 1, "group": index, "reward": reward, "problem": str(index), "extracted": None, "reference": "7"}
            for index, rewards in enumerate(groups)
            for reward in rewards
        ]

    assert sample_rows(rollouts([0, 0], [1, 0], [0, 1])) == [
        [1, 1.0, "", "1", "", "", "7"],
        [1, 0.0, "", "1", "", "", "7"],
    ]
    assert [row[3] for row in sample_rows(rollouts([0] * 64, [1, 1]))] == ["0"] * 8
    assert sample_rows([]) == []


def test_a_reason_that_may_quote_the_data_is_sent_only_with_text():
    reasons = {"no_answer": 1, "f1:wrong": 2, "expected Paris": 3, "Paris": 4, "42": 5, "wanted:42": 6}
    metrics = {"step": 1, "reasons": reasons, "monitor_reasons": {"top5": reasons}}
    kept = {
        f"{group}/{reason}" for group in ("reasons", "monitor_reasons/top5") for reason in ("no_answer", "f1:wrong")
    }
    assert step_row(metrics).keys() - {"step", "train/step"} == kept
    assert len(eval_row(metrics)) == 2 + 4
    assert len(step_row(metrics, with_text=True)) == 2 + 12


def test_a_rollout_that_no_reward_applied_to_has_none_and_mixes_no_group():
    outcomes = [
        (0, 1, "correct"),
        (0, 0, "not_applicable"),
        (1, 1, "correct"),
        (1, 0, "wrong"),
        (1, 0, "not_applicable"),
    ]
    rollouts = [{"step": 1, "group": group, "reward": reward, "reason": reason} for group, reward, reason in outcomes]
    assert [row[1] for row in sample_rows(rollouts)] == [1, 0, None]
