"""`rlvr eval`: score a model, and perhaps a baseline, on the same problems."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch

from rlvr.config import Config
from rlvr.config.schema import as_settings
from rlvr.console import RolloutProgress, say, warn
from rlvr.data.dataset import load_evaluation
from rlvr.data.problems import identity
from rlvr.data.prompts import encode_dataset
from rlvr.data.rows import look_up
from rlvr.engine.backend import Backend
from rlvr.engine.memory import capacity, evaluation_cache_gib
from rlvr.errors import UserError, excerpt
from rlvr.hardware import computing_on, pick_device, pick_dtype
from rlvr.models.folder import ModelFolder, open_model
from rlvr.models.loaded import LoadedModel
from rlvr.models.policy import NativePolicy
from rlvr.monitor.metrics import eval_metrics
from rlvr.monitor.scorecard import describe_scores
from rlvr.monitor.scores import breakdown, comparison, majority_vote, pass_rates
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.composite import Composite
from rlvr.rewards.loading import open_reward
from rlvr.rollout import RolloutWorker, cache_shape, sampling_rule
from rlvr.runs.checkpoints import Checkpoints
from rlvr.runs.claim import claim
from rlvr.runs.folder import CONFIG, ROLLOUTS, UNSEALINGS, RunFolder
from rlvr.runs.manifest import describe_machine
from rlvr.runs.records import verdict_record
from rlvr.runs.settings import as_yaml
from rlvr.types import Group, Objects, Prompt

_PROBLEMS, _SUMMARY = "problems.jsonl", "summary.json"


@dataclass(frozen=True)
class _Subject:
    folder: ModelFolder
    run: RunFolder | None  # the run that it is a checkpoint of
    prompts: Sequence[Prompt]


def evaluate(config: Config, objects: Objects) -> dict[str, Any]:
    device = pick_device(config.device)
    dtype = pick_dtype(config.model.dtype, device)
    with ExitStack() as stack:
        output = stack.enter_context(claim(config.run.dir, resume=False))
        stack.enter_context(computing_on(device))
        reward = open_reward(config, objects.code)
        data = load_evaluation(config.data, reward, config.eval.split, config.eval.unseal, objects.data)
        data = replace(data, dev=data.dev[: config.eval.limit])
        if isinstance(loaded := objects.models.get(config.model.name), LoadedModel):
            models = [(stack.enter_context(_written_out(loaded)), cast(RunFolder | None, None))]
        else:
            models = [_open(config.model.name, config.model.revision)]
        if config.eval.baseline:
            models.append(_open(config.eval.baseline, None))
        encoded = [encode_dataset(data, config.prompt, folder, config.rollout.max_new_tokens) for folder, _ in models]
        # A problem that is too long for one model is left out for both, or the comparison would not be paired.
        common = set.intersection(*({id(each.problem) for each in own.dev} for own in encoded))
        subjects = [
            _Subject(folder, run, [each for each in own.dev if id(each.problem) in common])
            for (folder, run), own in zip(models, encoded, strict=True)
        ]
        dropped = list(dict.fromkeys(row for own in encoded for row in own.dropped))
        if dropped:
            warn(f"Rows left out: {len(dropped)}, listed in {_SUMMARY}. The first is {dropped[0]}.")
        labels = _labels(subjects[0].prompts, config.eval.by) if config.eval.by else None
        unsealed = _unseal(config, subjects, data.sealed, output)
        trained_on, *_ = [_trained_on(config, subject) for subject in subjects]

        results = [_roll_out(config, subject, reward, device, dtype) for subject in subjects]
        scores = [_scores(config, *each, reward, labels) for each in zip(subjects, results, strict=True)]
        summary = {**scores[0], "unsealed": unsealed, "trained_on": trained_on, "dropped": len(dropped)}
        if config.eval.baseline:
            boxed = isinstance(reward.sole, BoxedReward)
            summary |= {"baseline": scores[1], "comparison": comparison(results[1], results[0], boxed)}
        summary |= {"reward": reward.contract, "folder": str(output.path)}
        details = {"data_sources": data.sources, "dropped_rows": [asdict(row) for row in dropped]}
        output.replace(CONFIG, as_yaml(config))
        output.append(_PROBLEMS, _problem_records(results))
        stored = {**summary, **describe_machine(device, dtype), **details}
        output.replace(_SUMMARY, json.dumps(stored, indent=2) + "\n")
    for line in describe_scores(summary, config.eval.by):
        say(line)
    say(f"Each problem's responses are in {output.path / _PROBLEMS}")
    return json.loads(json.dumps(summary))


@contextmanager
def _written_out(model: LoadedModel) -> Iterator[ModelFolder]:
    with TemporaryDirectory() as scratch, model.lent():
        model(Path(scratch))
        yield replace(open_model(scratch), name=model.name)


def _open(name: str, revision: str | None) -> tuple[ModelFolder, RunFolder | None]:
    """A run folder stands for its newest checkpoint."""
    if (run := RunFolder(Path(name))).started:
        checkpoints = Checkpoints(run, run.read_manifest()["run_id"])
        if not (steps := checkpoints.steps()):
            raise UserError(f"{name} has no checkpoint yet. Train it further, or name another model.")
        name = str(checkpoints.path(steps[-1]))
    folder = open_model(name, revision)
    homes = (RunFolder(path.parent) for path in (folder.path, folder.path.resolve()))
    return folder, next((home for home in homes if home.started), None)


def _labels(prompts: Sequence[Prompt], column: str) -> list[str]:
    values = [look_up(prompt.problem.row, column) for prompt in prompts]
    if all(value is None for value in values):
        names = excerpt(", ".join(prompts[0].problem.row), 200)
        raise UserError(f"eval.by={column} is not a column, or is empty in every row. The data has {names}.")
    return ["" if value is None else str(value).strip() for value in values]


def _unseal(config: Config, subjects: Sequence[_Subject], sealed: frozenset[str], output: RunFolder) -> int:
    """How many of the problems are sealed, here or in a checkpoint's run. It is recorded before any is sampled."""
    runs = list(dict.fromkeys(subject.run for subject in subjects if subject.run))
    sealed = sealed.union(*(run.read_sealed() for run in runs))
    hits = [each.problem for each in subjects[0].prompts if identity(each.problem.text) in sealed]
    if hits and not config.eval.unseal:
        raise UserError(
            f"{hits[0].origin} was sealed when this model was trained, as were {len(hits) - 1} more of these "
            "problems. If this is the final test, add eval.unseal=true; it will be recorded."
        )
    if hits:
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


def _trained_on(config: Config, subject: _Subject) -> int | None:
    """Warns of what would make a checkpoint's score mislead. Returns how many of the problems its run sampled."""
    if subject.run is None:
        return None
    if subject.run.read_settings().get("prompt") != as_settings(config)["prompt"]:
        warn(f"{subject.folder.name} was trained with another prompt. To use it, add eval.run={subject.run.path}.")
    seen = {identity(str(record.get("problem"))) for record in subject.run.stream(ROLLOUTS)}
    if count := sum(identity(each.problem.text) in seen for each in subject.prompts):
        warn(f"The run of {subject.folder.name} trained on {count} of these {len(subject.prompts)} problems.")
    return count


def _roll_out(
    config: Config, subject: _Subject, reward: Composite, device: torch.device, dtype: torch.dtype
) -> list[Group]:
    folder, samples = subject.folder, config.eval.samples
    wanted = cache_shape(config, subject.prompts, len(subject.prompts), samples)
    cache_gib = evaluation_cache_gib(config.rollout, folder.spec, device, dtype, wanted)
    room = capacity(wanted, folder.spec, device, dtype, cache_gib)
    say(f"Scoring {folder.name} on {len(subject.prompts)} problems")
    backend, policy = (
        Backend(folder.spec, device, dtype, config.rollout),
        NativePolicy(folder, folder.load(device, dtype)),
    )
    sampling = sampling_rule(config, folder, config.eval_temperature)
    worker = RolloutWorker(
        backend.engine("eval", policy, sampling, wanted.siblings, room), samples, folder, reward, config
    )
    return worker.roll_out(subject.prompts, (config.seed, "eval"), progress=RolloutProgress(wanted.rows).show)[0]


def _scores(
    config: Config, subject: _Subject, groups: Sequence[Group], reward: Composite, labels: Sequence[str] | None
) -> dict[str, Any]:
    sole = reward.sole
    votes = [majority_vote(group, sole.same_answer) for group in groups] if isinstance(sole, BoxedReward) else []
    return {
        "model": subject.folder.name,
        "commit": subject.folder.commit,
        **eval_metrics(groups),
        "temperature": config.eval_temperature,
        "pass_at": pass_rates(groups, config.eval.k),
        "majority_vote": sum(votes) / len(votes) if votes else None,
        "by": breakdown(groups, labels) if labels else None,
    }


def _problem_records(results: Sequence[Sequence[Group]]) -> Iterator[dict[str, Any]]:
    def answers(group: Group) -> dict[str, Any]:
        samples = [
            {"response": each.response, **verdict_record(each.verdict), "truncated": each.completion.truncated}
            for each in group.rollouts
        ]
        return {"right": group.right, "samples": samples}

    for group, *baseline in zip(*results, strict=True):
        problem = group.prompt.problem
        record = {"origin": problem.origin, "problem": problem.text, "reference": problem.reference, **answers(group)}
        yield record | ({"baseline": answers(baseline[0])} if baseline else {})
