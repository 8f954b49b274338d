import random
from itertools import combinations

import pytest

from rlvr.config.schema import build_config
from rlvr.monitor.forecast import describe_forecast, forecast, remedy
from tests.monitor.groups import CHEAP, TIDY, group

CONFIG = build_config({"rollout.group_size": 3})


@pytest.mark.parametrize("seed", range(20))
def test_the_shares_are_those_of_every_group_that_the_samples_could_make(seed):
    sampled = group(1, *random.Random(seed).choices([0, 1, TIDY, CHEAP, None, None], k=6))
    drawn = [[own.verdict for own in three if own.verdict.applies] for three in combinations(sampled.rollouts, 3)]
    tied = [{verdict.right for verdict in own} for own in drawn if len({verdict.reward for verdict in own}) == 1]
    expected = [tied.count({False}), sum(map(bool, drawn)) - len(tied), tied.count({True})]
    found = forecast([sampled], CONFIG)["group_sizes"]["3"]
    assert [found[kind] * len(drawn) for kind in ("all_wrong", "mixed", "all_right")] == pytest.approx(expected)


def test_full_pay_for_format_is_forecast_as_all_wrong():
    found = forecast([group(*[TIDY] * 4)] * 5, CONFIG)
    assert (found["group_sizes"]["3"]["all_wrong"], found["group_sizes"]["3"]["all_right"]) == (1, 0)
    assert "pays for something else" in remedy(found)


def test_a_problem_is_judged_by_the_rollouts_that_were_scored():
    found = forecast([group(1, 1, None), group(None, None, None), group(0, 1, 1), group(0, None, 0)], CONFIG)
    lines = describe_forecast(found | {"step_seconds": 1, "run_seconds": 1, "remedy": ""})
    assert "1 never solved, 1 sometimes, 1 always" in "\n".join(lines)
