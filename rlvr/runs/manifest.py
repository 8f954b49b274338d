"""What a run records about itself. The first record never changes; each resume adds one."""

import uuid
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rlvr.config import Config, flatten
from rlvr.console import warn
from rlvr.models.folder import content_sha256
from rlvr.plan import Plan
from rlvr.runs.settings import differences, recorded_settings, settings
from rlvr.workflows.identity import data_record, targets_record


def build_manifest(plan: Plan, config: Config, backend: Mapping[str, object]) -> dict[str, Any]:
    """`config` is the plan's as it will be stored."""
    setup = {**plan.setup(), **backend}
    if resume := plan.resume:
        if resume.step and (changes := differences({key: resume.latest.get(key) for key in setup}, setup)):
            warn(f"The set-up has changed, so rounding may differ from an unbroken run's: {'; '.join(changes)}.")
        before = recorded_settings(resume.manifest)
        changed = {key: value for key, value in flatten(settings(config)).items() if before.get(key, ...) != value}
        entry = {"step": resume.step, **setup, "reward": plan.reward.contract, "changed": changed}
        return {**resume.manifest, "resumes": [*resume.manifest["resumes"], entry]}
    folder = plan.folder
    return {
        "run_id": uuid.uuid4().hex[:12],
        "command": plan.command,
        **setup,
        "model": {
            "name": folder.name,
            "commit": folder.commit,
            "sha256": None if folder.commit else content_sha256(folder.path),
        },
        "stop_ids": list(folder.tokenizer.stop_ids),
        "reward": plan.reward.contract,
        **data_record(config, plan.data),
        **targets_record(plan.targets),
        "data_sources": plan.data.sources,
        "dropped_rows": [asdict(row) for row in plan.data.dropped],
        "config": settings(config),
        "resumes": [],
    }
