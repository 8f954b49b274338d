import random
from dataclasses import replace
from itertools import product

import pytest

from rlvr.algo.advantages import group_advantages, group_returns, is_mixed, step_advantages, turn_returns
from rlvr.cli.compose import compose_jobs
from rlvr.types import Episode, Turn
from tests import tiny

# A repair: the bug must be read before an edit fixes it, and only fixed work earns a reward when submitted.
STATES, CALLS = ("unread", "read", "fixed"), ("read", "edit", "submit")
HORIZON = 60


@pytest.fixture(scope="module")
def base():
    return compose_jobs(["env.name=any.Class"])[0]


def with_env(config, **changes):
    return replace(config, env=replace(config.env, **changes))


def repair(policy, start, potentials, read_bonus=0.0):
    """The episode, and its reward."""
    state, turns = start, []
    while len(turns) < HORIZON:
        call = policy[state]
        turns.append(Turn(call, None, read_bonus * (call == "read"), potentials[state]))
        if call == "submit":
            break
        state = {("unread", "read"): "read", ("read", "edit"): "fixed"}.get((state, call), state)
    return Episode(0, tuple(turns)), sum(each.reward for each in turns) + (call == "submit" and state == "fixed")


def optimal_policies(env, potentials, read_bonus=0.0):
    """By enumeration: those that no other beats from any state."""
    policies = [dict(zip(STATES, calls, strict=True)) for calls in product(CALLS, repeat=3)]
    values = [[turn_returns(*repair(each, at, potentials, read_bonus), env)[0] for at in STATES] for each in policies]
    best = pytest.approx([max(column) for column in zip(*values, strict=True)])
    return [tuple(each.values()) for each, own in zip(policies, values, strict=True) if own == best]


def random_group(rng):
    rewards = [rng.choice([0, 1]) for _ in range(6)]
    group = tiny.make_group([3], [[0]] * 6, rewards)
    episodes = [
        Episode(0, tuple(Turn("", "", 0, rng.random() if turn else 0.3) for turn in range(rng.randint(1, 5))))
        for _ in rewards
    ]
    return replace(group, rollouts=tuple(replace(a, episode=b) for a, b in zip(group.rollouts, episodes, strict=True)))


@pytest.mark.parametrize("seed", range(10))
def test_shaping_keeps_the_optimal_policy_whatever_the_potential(base, seed):
    rng = random.Random(seed)
    potentials = {state: rng.uniform(-5, 5) for state in STATES}
    assert optimal_policies(with_env(base, discount=0.9, shaping=1).env, potentials) == [("read", "edit", "submit")]


def test_a_flat_bonus_for_reading_makes_reading_forever_optimal(base):
    env = with_env(base, discount=0.9).env
    assert optimal_policies(env, dict.fromkeys(STATES, 0), read_bonus=0.2) == [("read", "read", "read")]


@pytest.mark.parametrize("discount", [1, 0.8])
def test_returns_are_the_discounted_sums_of_shaped_rewards_with_a_potential_of_zero_at_the_end(base, discount):
    rng = random.Random(0)
    for count in range(1, 8):
        turns = [Turn("", "", rng.random(), rng.random()) for _ in range(count)]
        potentials, rewards = [0.5 * each.potential for each in turns] + [0], [each.reward for each in turns]
        rewards[-1] += 2
        shaped = [rewards[t] + discount * potentials[t + 1] - potentials[t] for t in range(count)]
        expected = [sum(discount**k * value for k, value in enumerate(shaped[t:])) for t in range(count)]
        env = with_env(base, discount=discount, shaping=0.5).env
        assert turn_returns(Episode(0, tuple(turns)), sum(rewards), env) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_shaping_changes_turn_level_advantages_only(base, seed):
    group = random_group(random.Random(seed))

    def advantages(**changes):
        return step_advantages([group_returns(group, with_env(base, **changes).returns)], group_advantages)[0]

    plain = [first for (first,) in advantages()]
    assert [first for (first,) in advantages(shaping=1)] == pytest.approx(plain)
    assert all(turns == pytest.approx(plain) for turns in zip(*advantages(advantages="turn"), strict=True))
    assert advantages(advantages="turn", shaping=1) != advantages(advantages="turn")


def test_a_truncation_penalty_tells_wrong_rollouts_apart(base):
    group = tiny.make_group([3], [[5, 0], [5, 5]], [0, 0])
    assert not is_mixed(group_returns(group, base.returns))
    assert group_returns(group, replace(base, loss=replace(base.loss, truncation_penalty=0.5)).returns) == [(0, -0.5)]


@pytest.mark.parametrize(("name", "second_turn"), [(None, (0.5, 1)), ("boxed", (1, 1))])
def test_turn_rewards_count_only_as_far_as_the_environments_reward_does(base, name, second_turn):
    group = tiny.make_group([3], [[0]] * 2, [1, 1])
    episodes = [Episode(0, (Turn("", "", paid, 0), Turn("", None, 0, 0))) for paid in (0.5, 0)]
    group = replace(group, rollouts=tuple(replace(a, episode=b) for a, b in zip(group.rollouts, episodes, strict=True)))
    config = replace(with_env(base, advantages="turn"), reward=replace(base.reward, name=name))
    assert group_returns(group, config.returns) == [(1, 1), second_turn]
