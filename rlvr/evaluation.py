"""`rlvr eval`: score a model, and perhaps a baseline, on the same problems."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import reduce
from operator import or_
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rlvr.config import Config
from rlvr.config.inputs import ModelConfig
from rlvr.config.schema import as_settings
from rlvr.console import RolloutProgress, say, warn
from rlvr.data.dataset import Dataset, Past, content_hash, evaluated_split, load_evaluation
from rlvr.data.overlap import ProblemSet
from rlvr.data.problems import BadRow
from rlvr.data.prompts import encode_dataset
from rlvr.data.rows import look_up
from rlvr.data.targets import unscorable
from rlvr.engine.backend import Backend
from rlvr.engine.footprint import footprint_of
from rlvr.engine.memory import evaluation_capacity
from rlvr.errors import UserError, excerpt
from rlvr.hardware import computing_on, pick_device, pick_dtype
from rlvr.models.folder import ModelFolder, open_model
from rlvr.models.loaded import LoadedModel
from rlvr.models.policies import load_policy
from rlvr.monitor.metrics import eval_metrics
from rlvr.monitor.scores import breakdown, comparison, describe_scores, majority_vote, pass_rates
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.composite import Composite
from rlvr.rewards.loading import open_reward
from rlvr.rollout import RolloutWorker, cache_shape, sampling_rule
from rlvr.runs.claim import claim
from rlvr.runs.folder import CONFIG, EVALS, PROBLEMS, SUMMARY, UNSEALINGS, RunFolder, open_run
from rlvr.runs.history import History, loaded_history, open_checked, runs_at_hand
from rlvr.runs.manifest import describe_machine
from rlvr.runs.naming import model_path
from rlvr.runs.reading import past_of, sft_of
from rlvr.runs.records import verdict_record
from rlvr.runs.settings import as_yaml
from rlvr.runs.stored import StoredRun
from rlvr.runs.unchanged import check_unchanged, has_own_data
from rlvr.types import Group, Objects, Problem, Prompt, Rollout

_SPLITS = {"all": "all the data", "train": "the training set", "dev": "the development set", "sealed": "the sealed set"}


@dataclass(frozen=True)
class _Subject:
    folder: ModelFolder
    history: History
    prompts: Sequence[Prompt] = ()


def evaluate(config: Config, objects: Objects) -> dict[str, Any]:
    device = pick_device(config.device)
    dtype = pick_dtype(config.model.dtype, device)
    with ExitStack() as stack:
        output = stack.enter_context(claim(config.run.dir, resume=False))
        stack.enter_context(computing_on(device))
        reward = open_reward(config, objects.code)
        if isinstance(loaded := objects.models.get(config.model.name), LoadedModel):
            subjects = [_Subject(stack.enter_context(_written_out(loaded, config.model)), loaded_history(loaded))]
        else:
            subjects = [_open(config.model.name, config.model.revision, config.model)]
        if config.eval.baseline:
            subjects.append(_open(config.eval.baseline, None, config.model))
        split, data = evaluated_split(config.data, config.eval.split), _load(config, objects, reward, subjects)
        data, trained_on = _without_trained(config, data, subjects)
        subjects, dropped = _with_prompts(config, data, subjects, reward)
        labels = _labels(subjects[0].prompts, config.eval.by) if config.eval.by else None
        unsealed = _unseal(config, subjects, data.seal, output)
        for subject in subjects:
            _warn_of_other_settings(config, reward, subject)

        samples = data.samples(config.eval.samples)
        copies = f", each {data.copies} times in the data" if data.copies > 1 else ""
        say(f"Problems: {len(subjects[0].prompts)} of {_SPLITS[split]}{copies}")
        results = [_roll_out(config, subject, samples, reward, device, dtype) for subject in subjects]
        scores = [_scores(config, *pair, reward, labels) for pair in zip(subjects, results, strict=True)]
        summary = {**scores[0], "split": split, "unsealed": unsealed, "trained_on": trained_on, "dropped": len(dropped)}
        if config.eval.baseline:
            boxed = isinstance(reward.sole, BoxedReward)
            summary |= {"baseline": scores[1], "comparison": comparison(results[1], results[0], boxed)}
        summary |= {"reward": reward.contract, "folder": str(output.path)}
        details: dict[str, Any] = {"data_sources": data.sources, "dropped_rows": [asdict(row) for row in dropped]}
        details["problem_hashes"] = _hashes(config, subjects[0].prompts)
        output.replace(CONFIG, as_yaml(config))
        output.append(PROBLEMS, _problem_records(results))
        stored = {**summary, **describe_machine(device, dtype), **details}
        output.replace(SUMMARY, json.dumps(stored, indent=2) + "\n")
    for line in describe_scores(summary, config.eval.by):
        say(line)
    say(f"Each problem's responses are in {output.path / PROBLEMS}")
    return json.loads(json.dumps(summary))


@contextmanager
def _written_out(model: LoadedModel, options: ModelConfig) -> Iterator[ModelFolder]:
    with TemporaryDirectory() as scratch, model.lent():
        model(Path(scratch))
        yield replace(open_model(scratch, None, options), name=model.name)


def _open(name: str, revision: str | None, options: ModelConfig) -> _Subject:
    return _Subject(*open_checked(name, revision, options))


def _load(config: Config, objects: Objects, reward: Composite, subjects: Sequence[_Subject]) -> Dataset[Problem]:
    run = open_run(config.eval.run) if config.eval.run else None
    stored = StoredRun(run, run.read_manifest(), "evaluated") if run else None
    past, sft = Past(), None
    if stored and has_own_data(stored, config):
        past, sft = past_of(History(), stored), sft_of(stored)
    past = replace(past, sealed=reduce(or_, (subject.history.sealed for subject in subjects)))
    data = load_evaluation(
        config.data, reward, config.eval.split, config.eval.unseal, objects.data, past, config.prompt, sft
    )
    for problem in data.dev:
        if problem.conversation and (cause := unscorable(problem, reward)):
            raise UserError(
                f"{problem.origin}: {cause}, so the run's own data has no accuracy. Its held-out loss is in "
                f"{EVALS}. To score the model on other problems, add data.path=FILE."
            )
    if stored:
        own = subjects[0]
        if not (Path(config.model.name).parent == stored.folder.path and own.history.stages):
            own = _open(model_path(str(stored.folder.path)), None, config.model)
        check_unchanged(stored, config, reward, objects.data, data, own.folder, own.history)
    return replace(data, dev=data.dev[: config.eval.limit])


def _without_trained(
    config: Config, data: Dataset[Problem], subjects: Sequence[_Subject]
) -> tuple[Dataset[Problem], int | None]:
    """With the count of problems that either model was trained on, or None if rlvr has trained neither."""
    if not any(subject.history.stages for subject in subjects):
        return data, None
    trained = reduce(or_, (subject.history.trained for subject in subjects))
    unseen = [problem for problem in data.dev if not trained.find(problem)]
    count, kept = len(data.dev) - len(unseen), config.eval.split == "train"
    if not (unseen or kept):
        raise UserError(
            f"The model was trained on all {count} of these problems, so its score would say nothing about new ones. "
            "Give others with data.path or data.dev_path, or add eval.split=train to score these."
        )
    if count:
        fate = "They are scored too." if kept else "They are left out; eval.split=train would score them."
        warn(f"The model was trained on {count} of these {len(data.dev)} problems. {fate}")
    return data if kept else replace(data, dev=unseen), count


def _with_prompts(
    config: Config, data: Dataset[Problem], subjects: Sequence[_Subject], reward: Composite
) -> tuple[list[_Subject], list[BadRow]]:
    """A problem that is too long for one model is left out for both, or the comparison would not be paired."""
    cap = config.rollout.max_new_tokens
    encoded = [encode_dataset(data, config.prompt, subject.folder, cap, reward.schemas) for subject in subjects]
    common = set.intersection(*({_row(prompt) for prompt in dataset.dev} for dataset in encoded))
    dropped = list(dict.fromkeys(row for dataset in encoded for row in dataset.dropped))
    if dropped:
        warn(f"Rows left out: {len(dropped)}, listed in {SUMMARY}. The first is {dropped[0]}.")
    return [
        replace(subject, prompts=[prompt for prompt in dataset.dev if _row(prompt) in common])
        for subject, dataset in zip(subjects, encoded, strict=True)
    ], dropped


def _row(prompt: Prompt) -> tuple[str, str]:
    return prompt.problem.origin, prompt.problem.text


def _hashes(config: Config, prompts: Sequence[Prompt]) -> dict[str, str]:
    """As a run's manifest has them, so that a comparison can tell whether both were scored on the same problems."""
    problems = [prompt.problem for prompt in prompts]
    return {"plain": content_hash(problems), **({"rows": content_hash(problems, True)} if config.reads_rows else {})}


def _labels(prompts: Sequence[Prompt], column: str) -> list[str]:
    values = [look_up(prompt.problem.row, column) for prompt in prompts]
    if all(value is None for value in values):
        names = excerpt(", ".join(prompts[0].problem.row), 200)
        raise UserError(f"eval.by={column} is not a column, or is empty in every row. The data has {names}.")
    return ["" if value is None else str(value).strip() for value in values]


def _unseal(config: Config, subjects: Sequence[_Subject], seal: ProblemSet, output: RunFolder) -> int:
    """How many of the problems are sealed. It is recorded before any is sampled, in every run that is at hand."""
    hits = list(filter(None, seal.find_each([prompt.problem for prompt in subjects[0].prompts])))
    if hits:
        named = [open_run(config.eval.run)] if config.eval.run else []
        homes = [run.folder for subject in subjects for run, _ in runs_at_hand(subject.folder.path)]
        runs = list({run.path.resolve(): run for run in (*homes, *named)}.values())
        record = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "models": [subject.folder.name for subject in subjects],
            "problems": len(hits),
            "data": as_settings(config)["data"],
            "folder": str(output.path),
        }
        for folder in (*runs, output):
            folder.append(UNSEALINGS, [record])
        warn(f"Unsealing {len(hits)} problems. This is recorded in {(runs or [output])[0].path / UNSEALINGS}.")
    return len(hits)


def _warn_of_other_settings(config: Config, reward: Composite, subject: _Subject) -> None:
    for stage in subject.history.stages[-1:]:
        if stage.had_another_prompt(config):
            warn(f"{subject.folder.name} was trained with another prompt than the one that it is given here.")
        if (had := list(stage.reward.get("tools", ()))) and {*had} != {*reward.contract.get("tools", ())}:
            warn(f"{subject.folder.name} was trained with the tools {excerpt(', '.join(had))}. Set env.tools to them.")
        if stage.reward["name"] != reward.contract["name"]:
            trained, scored = (
                excerpt(str(contract.get("path", contract["name"]))) for contract in (stage.reward, reward.contract)
            )
            warn(f"{subject.folder.name} was trained under the reward {trained}, and is scored under {scored}.")


def _roll_out(
    config: Config, subject: _Subject, samples: int, reward: Composite, device: torch.device, dtype: torch.dtype
) -> list[Group]:
    folder = subject.folder
    wanted = cache_shape(config, subject.prompts, len(subject.prompts), samples)
    room = evaluation_capacity(config.rollout, footprint_of(folder, device, dtype, rollout=config.rollout), wanted)
    say(f"Scoring {folder.name} on {len(subject.prompts)} problems")
    backend = Backend(folder.spec, device, dtype, config.rollout)
    policy = load_policy(folder, device, dtype, backend.logprob_kernels, frozen=True)
    sampling = sampling_rule(config, folder, config.eval_temperature)
    worker = RolloutWorker(backend.engine(policy, sampling, room), samples, folder, reward, config)
    return worker.roll_out(subject.prompts, (config.seed, "eval"), progress=RolloutProgress(wanted.rows).show)[0]


def _scores(
    config: Config, subject: _Subject, groups: Sequence[Group], reward: Composite, labels: Sequence[str] | None
) -> dict[str, Any]:
    sole = reward.sole
    votes = [majority_vote(group, sole.same_answer) for group in groups] if isinstance(sole, BoxedReward) else []
    return {
        "model": subject.folder.name,
        "commit": subject.folder.commit,
        **{key: getattr(stage, key) for stage in subject.history.stages[-1:] for key in ("run_id", "step")},
        **eval_metrics(groups),
        "temperature": config.eval_temperature,
        "pass_at": pass_rates(groups, config.eval.k),
        "majority_vote": sum(votes) / len(votes) if votes else None,
        "by": breakdown(groups, labels) if labels else None,
    }


def _problem_records(results: Sequence[Sequence[Group]]) -> Iterator[dict[str, Any]]:
    def sample(rollout: Rollout) -> dict[str, Any]:
        verdict = verdict_record(rollout.verdict)
        return {"response": rollout.response, **verdict, "truncated": rollout.completion.truncated}

    def answers(group: Group) -> dict[str, Any]:
        return {"right": group.right, "samples": list(map(sample, group.rollouts))}

    for group, *baseline in zip(*results, strict=True):
        problem = group.prompt.problem
        record = {"origin": problem.origin, **({"source": problem.source} if problem.source else {})}
        record |= {"problem": problem.text, "reference": problem.reference, **answers(group)}
        yield record | ({"baseline": answers(baseline[0])} if baseline else {})
