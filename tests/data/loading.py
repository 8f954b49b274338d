"""Loads data as a run would, from files and hub stand-ins in the working directory."""

import json
from dataclasses import replace
from pathlib import Path

from rlvr.config.inputs import DataConfig
from rlvr.data.dataset import load_dataset, load_evaluation
from rlvr.rewards.boxed import BoxedReward

DEFAULT = DataConfig()


def load(name, content=None, reward=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(replace(DEFAULT, path=name, **options), reward or BoxedReward(), {})


def preset(name, **options):
    return load_dataset(replace(DEFAULT, name=name, **options), BoxedReward(), {})


def evaluation(split="auto", unseal=False, **options):
    return load_evaluation(replace(DEFAULT, **options), BoxedReward(), split, unseal, {})


def write(name, rows):
    """JSON Lines. A plain text becomes a problem whose answer is 1."""
    rows = [{"problem": row, "answer": 1} if isinstance(row, str) else row for row in rows]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(name)


def stand_in(name, subset="default", **splits):
    """A folder called like a hub data set, which datasets loads in its place."""
    folder = Path(name)
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for split, rows in splits.items():
        file = f"{len(list(folder.iterdir()))}.jsonl"  # a new name each time, or datasets would use its cache
        write(folder / file, rows)
        files.append({"split": split, "path": file})
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': subset, 'data_files': files}])}\n---\n"
    )


def pairs(dataset):
    return [(each.text, each.reference) for each in dataset.train]


def texts(problems):
    return {each.text for each in problems}
