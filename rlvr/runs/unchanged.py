"""Whether a stored run's reward still scores as it did, and the same checks for an evaluation as for a resume.

No hash covers a reward's helper modules, data files or closure, but its scores do.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import Any

from rlvr.config import Config, flatten
from rlvr.config.values import each_of
from rlvr.console import warn
from rlvr.data.dataset import Dataset
from rlvr.errors import UserError, excerpt
from rlvr.models.folder import ModelFolder
from rlvr.rewards.composite import Composite
from rlvr.runs.folder import ROLLOUTS
from rlvr.runs.history import History
from rlvr.runs.reading import check_inputs, load_stored, row_of, same_sources
from rlvr.runs.records import stored_rollout, verdict_record
from rlvr.runs.settings import differences, dotted, frozen, recorded_settings
from rlvr.runs.shapes import RolloutLine
from rlvr.runs.stored import REPAIRED, StoredRun, has_user_code
from rlvr.types import OBJECT, Case, Problem, Prompt, Record

_ROLLOUTS_RESCORED, _STEPS_RESCORED = 256, 8  # at most, but always one whole round
_SCORING = ("reward.", "env.name", "env.tools", "code.", "gym.")


def has_own_data(stored: StoredRun, config: Config) -> bool:
    """Data that a script passes in has the same name, whichever it is."""
    names = *each_of(config.data.path), *each_of(config.data.dev_path)
    sources = attrgetter("name", "path", "hub", "dev_path", "dev_size", "sealed_size")
    return sources(config.data) == sources(stored.config.data) and not any(name.startswith(OBJECT) for name in names)


def check_unchanged(
    stored: StoredRun,
    config: Config,
    reward: Composite,
    given: Mapping[str, Any],
    scored: Dataset[Any],
    folder: ModelFolder,
    history: History,
) -> None:
    """Whatever `config` takes from the run must be what the run had. `scored` is the data that is to be scored."""
    recorded = stored.config
    if changes := differences(frozen(recorded_settings(stored.manifest)), flatten(stored.folder.read_settings())):
        raise stored.refusal([f"in config.yaml, {change}" for change in changes])
    stored.sealed()
    own_reward = _scoring(config) == _scoring(recorded)
    if own_reward:
        stored.check_code({"reward": reward.contract}, config.reward.allow_change)
    rescored = own_reward and has_user_code(reward.contract)

    def own_data() -> Dataset[Prompt]:
        data = load_stored(stored, reward, given, folder, history)
        check_inputs(stored, data, folder)
        return data

    data = None
    if has_own_data(stored, config):
        same_files = same_sources(stored.latest("data_sources", ()), scored.sources)
        if own_reward and (rescored or not same_files):
            data = own_data()
        elif same_files is False:  # another reward keeps other rows, so only the bytes can be compared
            raise stored.refusal(["its data files have changed"])
    elif rescored and has_own_data(stored, recorded):
        try:
            data = own_data()
        except UserError:  # the problems that are to be scored do not depend on it
            warn("The run's own data has gone or changed, so its reward is compared by its source alone.")
    if data and history.stages:
        as_run = replace(recorded, reward=config.reward)
        check_scores(stored, history.stages[-1].step, as_run, replace(reward, steps=recorded.train.steps), data.train)


def check_scores(stored: StoredRun, last: int, config: Config, reward: Composite, train: Sequence[Prompt]) -> None:
    """Refuses a reward that scores the first round of some steps, spread from `last` back, otherwise than it did."""
    if config.reward.allow_change or not config.reward.repeatable or not has_user_code(reward.contract):
        return
    steps = range(last, stored.steps_under_other_code, -1)
    count = min(len(steps), _STEPS_RESCORED, max(1, _ROLLOUTS_RESCORED // math.prod(stored.round_at(last))))
    rounds = {
        step: list(islice(stored.folder.between(ROLLOUTS, step, step, RolloutLine), math.prod(stored.round_at(step))))
        for step in (steps[index * (len(steps) - 1) // max(1, count - 1)] for index in range(count))
    }
    problems = _problems([rollout for rollouts in rounds.values() for rollout in rollouts], train)
    for step, rollouts in rounds.items():
        if all(_key(rollout) in problems for rollout in rollouts):  # else a row is read differently now
            pairs = [(rollout, problems[_key(rollout)]) for rollout in rollouts]
            for batch in ([pair] for pair in pairs) if stored.supervised else [pairs]:
                if fault := next(other_scores(batch, reward, 0 if stored.supervised else step - 1), None):
                    hint = " If the reward is random, add reward.repeatable=false."
                    raise stored.refusal([f"its reward has changed. At {fault}"], REPAIRED + hint)


def other_scores(batch: Sequence[tuple[Record, Problem]], reward: Composite, steps_taken: int) -> Iterator[str]:
    """Where scores differ from those logged. `batch` was scored in one call, as a reward may compare rollouts."""
    found = [(record, _case(record, problem, reward)) for record, problem in batch if "conversation" not in record]
    yield from (f"{place(record)}: {case}" for record, case in found if isinstance(case, str))
    cases = [(record, case) for record, case in found if isinstance(case, Case)]
    for (record, _), verdict in zip(cases, reward.score_all([case for _, case in cases], steps_taken), strict=True):
        if not nearly_equal(verdict_record(verdict), verdict_record(stored_rollout(record).verdict)):
            was, now = f"{record['reward']} ({record['reason']})", f"{verdict.reward:g} ({verdict.reason})"
            yield f"{place(record)}: {excerpt(record['response'])} has {was}; it scores {now}"


def place(record: Record) -> str:
    return f"step {record['step']}, group {record['group']}"


def nearly_equal(found: Record, expected: Record) -> bool:
    """Numbers to 1e-4, as a judge model's arithmetic may round another way on another machine."""
    found, expected = flatten(found), flatten(expected)
    return found.keys() == expected.keys() and all(
        math.isclose(found[key], value, abs_tol=1e-4) if isinstance(value, float) else found[key] == value
        for key, value in expected.items()
    )


def _case(record: Record, problem: Problem, reward: Composite) -> Case | str:
    """What the reward was shown, or why it cannot be shown again."""
    rollout, episode, outcome = stored_rollout(record), None, None
    if reward.episodes and rollout.episode:
        episode, outcome = reward.episodes.replay(problem, record["seed"], rollout.episode.turns)
    if episode != rollout.episode or (reward.episodes and not episode):
        return "played again, the episode goes another way"
    return reward.fault(problem) or Case(rollout.response, problem, rollout.completion.ids, episode, outcome)


def _key(rollout: Record) -> tuple[str, str | None, str]:
    return rollout["problem"], rollout["reference"], rollout["origin"]


def _problems(rollouts: Sequence[Record], train: Sequence[Prompt]) -> Mapping[tuple[str, str | None, str], Problem]:
    """The rollouts' problems with their data rows. A row may have moved, but then its text must single it out."""
    candidates: dict[tuple[str, str | None], list[Problem]] = {_key(rollout)[:2]: [] for rollout in rollouts}
    for problem in (prompt.problem for prompt in train):
        candidates.get((problem.text, problem.reference), []).append(problem)
    found = {}
    for key in set(map(_key, rollouts)):
        alike = candidates[key[:2]]
        in_place = [problem for problem in alike if row_of(problem.origin) == row_of(key[2])]
        if len(chosen := in_place or alike) == 1:
            found[key] = chosen[0]
    return found


def _scoring(config: Config) -> dict[str, Any]:
    settings = frozen(dotted(config))
    return {"judge": config.judge} | {key: value for key, value in settings.items() if key.startswith(_SCORING)}
