"""The audit's checks of the logs. Each reads them a step at a time, and yields what it finds wrong."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from statistics import mean, stdev

from rlvr.algo.advantages import AdvantageFunction, Returns, group_returns, is_mixed, step_advantages
from rlvr.algo.curriculum import PromptSampler
from rlvr.config.training import LossConfig
from rlvr.data.prompts import encode_prompt
from rlvr.engine.sampling import StopStrings
from rlvr.errors import excerpt
from rlvr.learner.schedule import learning_rate, learning_rates
from rlvr.models.conversations import encode_conversation
from rlvr.models.folder import ModelFolder
from rlvr.monitor.metrics import batch_metrics
from rlvr.rewards.composite import Composite
from rlvr.runs.folder import METRICS, ROLLOUTS
from rlvr.runs.reading import READING
from rlvr.runs.records import stored_group, stored_problem, stored_rollout
from rlvr.runs.stored import StoredRun
from rlvr.runs.unchanged import nearly_equal, other_scores, place
from rlvr.types import Advantage, Problem, Prompt, Record


class Skipped(str):
    """Among a check's findings: a part of the check that cannot be made, and why. It is no fault."""


def counts(stored: StoredRun, reached: int) -> Iterator[str]:
    """`reached` is the newest checkpoint's step."""
    train = stored.config.train
    rounds = [(record["step"], record.get("rounds", 1)) for record in stored.folder.stream(METRICS)]
    steps = [step for step, _ in rounds]
    last = max([reached, *steps])
    if steps != list(range(1, len(steps) + 1)) or len(steps) != last or last > train.steps:
        yield f"{METRICS} does not hold steps 1 to {min(last, train.steps)}, once each and in order"
    found = Counter((record["step"], record["group"]) for record in stored.folder.stream(ROLLOUTS))
    for step, taken in rounds:
        groups, size = stored.round_at(step)
        for group in range(min(taken, train.max_rounds) * groups):
            if (count := found.pop((step, group), 0)) != size:
                yield f"step {step}, group {group} has {count} rollouts, not {size}"
    for step, group in found:
        if not step == last + 1 <= train.steps:  # a step's rollouts are written before its metrics
            yield f"step {step}, group {group} is not part of this run"


def texts(stored: StoredRun, folder: ModelFolder) -> Iterator[str]:
    config = stored.config
    for records in chain.from_iterable(_steps(stored)):
        problem = stored_problem(records[0])
        if problem.conversation:
            encoded, completion = encode_conversation(folder.tokenizer, problem, config.prompt)
            due = encoded.ids, completion, encoded.prefill + folder.tokenizer.decode(completion.ids)
            if (tuple(records[0]["prompt_ids"]), stored_rollout(records[0]).completion, records[0]["response"]) != due:
                yield f"{place(records[0])}: its ids do not spell its conversation"
            continue
        prompt = encode_prompt(problem, config.prompt, folder, config.rollout.max_new_tokens)
        for record in records:
            if stored_problem(record) != problem:
                yield f"{place(record)}: its rollouts are not of one problem"
            if isinstance(prompt, str) or prompt.ids != tuple(record["prompt_ids"]):
                alike = record["prompt_ids"] == records[0]["prompt_ids"]
                if _read_otherwise(stored, record["step"]) and alike and _states_its_problem(record, folder):
                    yield Skipped("Some prompts were built under earlier rules. Each holds its problem.")
                else:
                    yield f"{place(record)}: prompt_ids do not spell the problem's prompt"
            for fault in _completion_faults(record, stored, folder):
                yield fault if isinstance(fault, Skipped) else f"{place(record)}: {fault}"


def problems(stored: StoredRun, train: Sequence[Prompt]) -> Iterator[str]:
    yield from _on_other_rows(stored)
    for record, due in _with_problems(stored, train):
        if (record["problem"], record["reference"]) != (due.text, due.reference):
            yield f"{place(record)}: the problem or its reference is not that of {due.origin}"


def rewards(stored: StoredRun, reward: Composite, train: Sequence[Prompt] | None) -> Iterator[str]:
    """Without `train`, the problems are taken from the log, which has their references but not their rows."""
    yield from _on_other_rows(stored) if train else ()
    yield from _under_other_code(stored, "scores")
    for step, pairs in groupby(_with_problems(stored, train), lambda pair: pair[0]["step"]):
        # A round at a time, as the run scored them: a reward may compare rollouts. Targets were scored one by one.
        size = 1 if stored.supervised else math.prod(stored.round_at(step))
        while step > stored.steps_under_other_code and (batch := list(islice(pairs, size))):
            yield from other_scores(batch, reward, 0 if stored.supervised else step - 1)


def advantages(stored: StoredRun, own: AdvantageFunction | None = None) -> Iterator[str]:
    """By the user's `own` function, or else by the plain formula and not by the trainer's code."""
    config = stored.config
    yield from _under_other_code(stored, "advantages") if own else ()
    for groups in _steps(stored):
        if own and groups[0][0]["step"] <= stored.steps_under_other_code:
            continue
        returns = [group_returns(stored_group(records), config.returns) for records in groups]
        kept = [index for index, rows in enumerate(returns) if is_mixed(rows) or config.train.max_rounds == 1]
        batch = [returns[index] for index in kept]
        due = dict(zip(kept, step_advantages(batch, own) if own else _by_formula(batch, config.loss), strict=True))
        for index, records in enumerate(groups):
            for member, record in enumerate(records):
                turns = (1.0,) if stored.supervised else due[index][member] if index in due else (0.0,)
                logged = [(0, record["advantage"]), *enumerate(turn["advantage"] for turn in record.get("turns", ()))]
                for turn, found in logged:
                    expected = turns[min(turn, len(turns) - 1)]
                    if not math.isclose(found, expected, abs_tol=1e-9 * is_mixed(returns[index])):
                        yield f"{place(record)}: an advantage is {found:.6g}, not {expected:.6g}"


def metrics(stored: StoredRun) -> Iterator[str]:
    logged = {record["step"]: record for record in stored.folder.stream(METRICS)}
    for of_step in _steps(stored):
        step, groups = of_step[0][0]["step"], list(map(stored_group, of_step))
        config = stored.config_at(step)
        record, mixed = logged[step], [is_mixed(group_returns(group, config.returns)) for group in groups]
        if stored.supervised:
            expected = {"trained_tokens": sum(group.rollouts[0].completion.sampled for group in groups)}
        else:
            expected = batch_metrics(groups, mixed, config.train)
            if not _by_success(record):
                kinds = ("all_wrong_groups", "all_right_groups", "rewarded_wrong_groups")
                expected = {key: value for key, value in expected.items() if key not in kinds}
            has_signal = any(mixed) or config.loss.kl or config.loss.advantages or config.loss.function
            if not has_signal and (record["gradient_norm"], record["policy_loss"]) != (0, 0):
                yield f"step {step} has a loss or a gradient, but no mixed group"
        for key, value in expected.items():
            if not nearly_equal({key: record[key]}, {key: value}):
                yield f"step {step}: {key} is {record[key]}, and the rollouts give {value}"


def rates(stored: StoredRun) -> Iterator[str]:
    for record in stored.folder.stream(METRICS):
        step, config = record["step"], stored.config_at(record["step"])
        if stored.supervised:
            due = learning_rate(step, config.train.steps, config.optim)
        else:
            due = learning_rates(step, config.train, config.optim)[0]
        if not math.isclose(record["learning_rate"], due):
            yield f"step {step} had the rate {record['learning_rate']:g}, and its settings give {due:g}"


def _steps(stored: StoredRun) -> Iterator[list[list[Record]]]:
    """Each step's groups, if it has its metrics; a kill may have left part of one more."""
    logged = {record["step"] for record in stored.folder.stream(METRICS)}
    for step, records in groupby(stored.folder.stream(ROLLOUTS), lambda record: record["step"]):
        if step in logged:
            yield [list(group) for _, group in groupby(records, lambda record: record["group"])]


def _read_otherwise(stored: StoredRun, step: int) -> bool:
    """Whether the step was taken under earlier rules of reading, or with prompts that have since changed."""
    reread = stored.steps_before(lambda _, entry: "prompts" in entry.get("reread", ()))
    return stored.at(step, "reading", 1) < READING or step <= reread


def _by_success(metrics: Record) -> bool:
    """Whether the step called its groups all right or all wrong by success. Earlier releases went by the reward."""
    return "rewarded_wrong_groups" in metrics


def _on_other_rows(stored: StoredRun) -> Iterator[str]:
    if steps := stored.steps_on_other_rows:
        yield Skipped(f"Steps 1 to {steps} read the data's rows under earlier rules. Later steps are checked.")


def _under_other_code(stored: StoredRun, what: str) -> Iterator[str]:
    if steps := stored.steps_under_other_code:
        yield Skipped(
            f"The {what} of steps 1 to {steps} are from before a resume with reward.allow_change. "
            "Later steps are checked."
        )


def _states_its_problem(record: Record, folder: ModelFolder) -> bool:
    spelt = (
        folder.tokenizer.backend.decode(ids)
        for ids in (record["prompt_ids"], folder.tokenizer.encode_text(record["problem"]))
    )
    prompt, problem = ("".join(text.split()) for text in spelt)
    return problem in prompt


def _by_formula(batch: Sequence[Returns], config: LossConfig) -> list[list[Advantage]]:
    every = [value for rows in batch for row in rows for value in row if not math.isnan(value)]
    batch_spread = stdev(every) if config.advantage_scale == "batch" and len(every) > 1 else 0.0

    def of_row(row: Sequence[float]) -> list[float]:
        scored = [value for value in row if not math.isnan(value)]
        if len(set(scored)) < 2:
            return [0.0] * len(row)
        divisor = {"group": stdev(scored) + 1e-4, "batch": batch_spread + 1e-4, "none": 1}[config.advantage_scale]
        centre, total = mean(scored), math.fsum(scored)
        baselines = [centre if config.baseline == "mean" else (total - value) / (len(scored) - 1) for value in row]
        return [
            0.0 if math.isnan(value) else (value - baseline) / divisor
            for value, baseline in zip(row, baselines, strict=True)
        ]

    return [list(zip(*map(of_row, rows), strict=True)) for rows in batch]


def _completion_faults(record: Record, stored: StoredRun, folder: ModelFolder) -> Iterator[str]:
    rollout, tokenizer = stored_rollout(record), folder.tokenizer
    completion, episode = rollout.completion, rollout.episode
    stop_ids = stored.at(record["step"], "stop_ids", tokenizer.stop_ids)
    actions = [completion.ids[start:end] for start, end in completion.actions]
    said = [turn.action for turn in episode.turns] if episode else [rollout.response]
    said[0] = said[0].removeprefix(record.get("prefill", ""))
    rebuilt = list(actions[0])
    if episode:
        problem = stored_problem(record)
        for turn, before, action in zip(episode.turns, actions, actions[1:], strict=False):
            rebuilt += [*tokenizer.encode_turn(turn, before, problem, stored.config.prompt), *action]
        for turn in episode.turns:
            logged = [(call.name, call.arguments) for call in turn.calls]
            if logged and logged != [
                (call.name, call.arguments) for call in tokenizer.tool_calls(turn.action, problem, turn.in_reasoning)
            ]:
                yield f"{excerpt(turn.action)} does not make the tool calls that are logged"
    whole = tuple(rebuilt) == completion.ids and (not episode or episode.transcript == rollout.response)
    if not whole or list(map(tokenizer.decode, actions)) != said:
        plainly = [[token for token in ids if token not in stop_ids] for ids in actions]
        spelt = tokenizer.backend.batch_decode(plainly, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if _read_otherwise(stored, record["step"]) and (spelt == said or list(map(tokenizer.decode, actions)) == said):
            yield Skipped(
                "Some responses were read under earlier rules. Apart from special tokens, they are as sampled."
            )
        else:
            yield f"completion_ids do not spell {excerpt(rollout.response)}"
    stops = [[token in stop_ids for token in ids] for ids in actions]
    if strings := stored.config.rollout.stop:
        for flags, ids in zip(stops, actions, strict=True):
            if end := StopStrings(strings, tokenizer.decode).end(ids, 0):
                flags[end - 1] = True
    room = folder.spec.context - len(record["prompt_ids"])
    caps = [stored.config.action_cap(start, room) for start, _ in completion.actions]
    ended = all(
        not any(flags[:-1]) and (len(flags) <= cap if flags[-1] else len(flags) == cap)
        for flags, cap in zip(stops, caps, strict=True)
    )
    cut = not all(flags[-1] for flags in stops)
    # An episode is truncated too if it runs out of tokens, and a target may be longer than a rollout.
    if not ((ended or stored.supervised) and (cut == completion.truncated or (episode and not cut))):
        yield "a completion does not end at its first stop token or at the cap"


def _with_problems(stored: StoredRun, train: Sequence[Prompt] | None) -> Iterator[tuple[Record, Problem]]:
    """Draws the run's problems again. A supervised run draws targets, so there each is looked up by its text."""
    config, by_text = stored.config, {}
    sampler = PromptSampler(len(train or ()), config.train, config.rollout.group_size, config.seed, config.data.shuffle)
    by_reward = {record["step"] for record in stored.folder.stream(METRICS) if not _by_success(record)}
    if train and stored.supervised:
        by_text = {(prompt.problem.text, prompt.problem.reference): prompt.problem for prompt in train}
    unlike = stored.steps_on_other_rows if train else 0
    for groups in _steps(stored):
        step_config = stored.config_at(groups[0][0]["step"])
        if (step_config.train, step_config.rollout.group_size) != (
            sampler.config,
            sampler.group_size,
        ):  # as the resume did
            sampler = replace(sampler, config=step_config.train, group_size=step_config.rollout.group_size).restored(
                sampler.state()
            )
        if groups[0][0]["step"] <= unlike:  # the resume kept its place in the data, and forgot the tallies
            sampler = sampler.past(len(groups))
            continue
        due = [stored_problem(records[0]) for records in groups]
        if by_text:
            unknown = Problem("", None, {}, "any training problem")
            due = [by_text.get((problem.text, problem.reference), unknown) for problem in due]
        elif train:
            indices = list(islice(chain.from_iterable(sampler.rounds()), len(groups)))
            due = [train[index].problem for index in indices]
            logged = list(map(stored_group, groups))
            successes = None if groups[0][0]["step"] in by_reward else [group.right for group in logged]
            sampler = sampler.after(indices, [group_returns(group, config.returns)[0] for group in logged], successes)
        yield from ((record, problem) for records, problem in zip(groups, due, strict=True) for record in records)
