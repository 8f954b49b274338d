"""Checks the data reader on a folder of real problem files, and times a load of 120,000 rows.

    python scripts/check_data.py FOLDER [--model NAME] [--only files|scale]

Every file must load with no field options, and give the same problems when saved in each other format.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import pyarrow.parquet

from rlvr.config.inputs import DataConfig, PromptConfig
from rlvr.data.dataset import content_hash, load_dataset
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward

CONFIG = DataConfig("math", None, None, None, (), None, None, True, "drop", "drop")
FORMATS = ("jsonl", "json", "csv", "semicolons.csv", "tsv", "parquet", "chat.jsonl")
SIZES = (15_000, 120_000)
MOST_GROWTH = 1.5  # of the time a row, from the smaller size to the larger; a quadratic step would give up to 8


def save(path: Path, pairs: list[tuple[str, str]]) -> str:
    """The tables are saved as a spreadsheet would: a BOM, a title, a blank row and capitals."""
    rows = [{"problem": text, "answer": answer} for text, answer in pairs]
    if path.name.endswith("chat.jsonl"):
        system = {"role": "system", "content": "Be brief."}
        rows = [
            {"prompt": [system, {"role": "user", "content": text}], "reward_model": {"ground_truth": answer}}
            for text, answer in pairs
        ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        delimiter = "\t" if path.suffix == ".tsv" else ";" if "semicolons" in path.name else ","
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([["Problem"], [], ["Question", "ANSWER"], *pairs])
    else:
        text = json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_text(text, encoding="utf-8")
    return str(path)


def load(path, **changes):
    return load_dataset(replace(CONFIG, path=str(path), **changes), BoxedReward(), {})


def pairs_of(data):
    return [(each.text, each.reference) for each in data.train]


def problem_files(folder: Path):
    for file in sorted(folder.iterdir()):
        try:
            yield file, load(file)
        except UserError as error:
            print(f"{file.name}: not loaded: {str(error).splitlines()[0]}")


def check_formats(file: Path, data, scratch: Path) -> bool:
    pairs, holds = pairs_of(data), True
    print(f"{file.name}: {len(pairs):,} problems, {len(data.dropped):,} bad rows")
    for row in data.dropped[:2]:
        print(f"    {row}")
    for name in FORMATS:
        again = load(save(scratch / f"數學 (1).{name}", pairs))
        found = pairs_of(again)
        if found != pairs:
            named = set(found) <= set(pairs) and len(found) + len(again.dropped) == len(pairs)
            print(f"    as {name}: " + (f"{len(again.dropped)} named, as {again.dropped[0]}" if named else "MISREAD"))
            holds &= named
    return holds


def check_scale(pairs: list[tuple[str, str]], model: str, scratch: Path) -> bool:
    """The whole load: reading, references, both overlap checks, tokenising and the content hash."""
    from rlvr.data.prompts import encode_dataset
    from rlvr.models.folder import open_model

    folder, prompt, holds = open_model(model), PromptConfig("Problem: {problem}\nSolution:", False, ()), True

    def numbered(label: str, count: int) -> list[tuple[str, str]]:
        return [(f"{label} {n}. {text}", answer) for n, (text, answer) in enumerate(islice(cycle(pairs), count))]

    for name in ("jsonl", "csv", "parquet", "chat.jsonl"):
        seconds = []
        for size in SIZES:
            train = save(scratch / f"train.{name}", numbered("Train", size))
            dev, sealed = (save(scratch / f"{part}.{name}", numbered(part, size // 20)) for part in ("dev", "sealed"))
            start = time.process_time()
            data = encode_dataset(load(train, dev_path=dev, sealed=(sealed,)), prompt, folder, 512)
            content_hash([each.problem for each in data.train], whole_rows=True)
            seconds.append(time.process_time() - start)
            holds &= len(data.train) == size
            del data
        growth = seconds[1] / seconds[0] * SIZES[0] / SIZES[1]
        timings = ", ".join(f"{size:,} rows in {each:.1f} s" for size, each in zip(SIZES, seconds, strict=True))
        print(f"{name}: {timings} of CPU time; time a row x{growth:.2f}", flush=True)
        holds &= growth < MOST_GROWTH
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    parser.add_argument("--only", choices=("files", "scale"))
    arguments = parser.parse_args()
    loaded = dict(problem_files(arguments.folder))
    results = [bool(loaded)]
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "scale":
            results += [check_formats(file, data, Path(scratch)) for file, data in loaded.items()]
        if arguments.only != "files" and loaded:
            pairs = [pair for data in loaded.values() for pair in pairs_of(data)]
            results.append(check_scale(pairs, arguments.model, Path(scratch)))
    print("All checks hold." if all(results) else "A check FAILED.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
