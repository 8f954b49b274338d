"""`rlvr export`: a run's model as a plain Hugging Face folder, to hand to other people and other tools."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml

from rlvr.config import Config, flatten
from rlvr.config.schema import as_settings
from rlvr.console import say
from rlvr.errors import UserError
from rlvr.models.lora import Lora
from rlvr.models.policies import load_merged
from rlvr.models.transformers import save_weights
from rlvr.monitor.privacy import own_settings, without_paths
from rlvr.monitor.summary import describe_eval, describe_training
from rlvr.runs.evals import measured_alike
from rlvr.runs.folder import ROLLOUTS
from rlvr.runs.history import History, open_checked
from rlvr.runs.naming import find_run
from rlvr.runs.run import Run
from rlvr.runs.stored import StoredRun
from rlvr.text import user_path


def export(run: str, output: str, step: str | None, dtype: str) -> None:
    """`step` is a number, `best`, or None for the newest checkpoint. `run` may be a checkpoint too."""
    named, target = find_run(run), user_path(output).absolute()
    chosen = named if step is None else named.pick(step)
    if named.step not in (None, chosen.step):
        raise UserError(f"{run} is step {named.step}, and --step {step} is another. Leave one of the two out.")
    stored, checkpoint = StoredRun(named.folder, named.folder.read_manifest()), chosen.checkpoint()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists, and is never overwritten. Name a new folder.")

    model, history = open_checked(str(checkpoint), None, stored.config.model)
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
        partial = Path(scratch, "model")
        save_weights(load_merged(model, getattr(torch, dtype)), partial)
        model.write_small_files(partial, getattr(torch, dtype))
        (partial / "README.md").write_text(_model_card(stored, history, model.lora), encoding="utf-8")
        history.hand_on(partial)
        partial.replace(target)
    say(f"{checkpoint.name} is in {target}, in {dtype}")


def _model_card(stored: StoredRun, history: History, lora: Lora | None) -> str:
    run, step = Run(stored.folder.path), history.stages[-1].step
    config = stored.config_at(step)
    start, first = stored.manifest["model"], next(stored.folder.stream(ROLLOUTS), {})
    base = start["name"] if start["commit"] else stored.manifest.get("loaded_from")
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["rlvr"]}
    header |= {"base_model": base} if base else {}
    usual, settings = flatten(as_settings(Config())), own_settings(as_settings(config))
    changed = {key: value for key, value in settings.items() if value != usual[key] and not key.startswith("prompt.")}
    changed |= stored.changed_midway
    evals = measured_alike([record for record in run.evals if record["step"] <= step])
    results = [describe_eval(record) for record in evals if record["step"] in (0, step)]
    steps = [record for record in run.metrics if record["step"] <= step]
    method = "supervised fine-tuning" if stored.manifest["command"] == "sft" else "reinforcement learning"
    method += f" with a LoRA adapter of rank {lora.rank}, now merged" if lora else ""
    chats = " The problems were chats, so they got the chat template in any case." * ("messages" in first)
    tools = first.get("tools") if config.env.tools else None
    sections = [
        f"---\n{_as_yaml(header)}---",
        f"# A model trained with rlvr\n\nIt took {step} step{'s' * (step != 1)} of {method}, from this model:",
        _fenced(base or str(without_paths(start["name"]))),
        "## Prompt\n\nPrompt it as it was trained. `{problem}` stands for the problem. Where `chat` is null, an "
        f"instruct model got its chat template.{chats}",
        _fenced(_as_yaml(as_settings(config)["prompt"])),
        *(["It was offered these tools:", _fenced(_as_yaml(tools))] if tools else []),
        "## Results",
        _fenced(
            "\n".join([*describe_training(steps, evals), *(results or ["It was not evaluated on held-out problems."])])
        ),
        "## Settings\n\nThese differ from rlvr's defaults. `history.json` has hashes of the problems that the model "
        "was trained on, and of those that were sealed.",
        _fenced(_as_yaml(without_paths(changed))),
    ]
    return "\n\n".join(sections) + "\n"


def _as_yaml(content: Any) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _fenced(text: str) -> str:
    """By more backticks than it holds in a row, so that it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"
