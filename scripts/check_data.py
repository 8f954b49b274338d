"""Checks the data reader on a folder of real problem files.

    python scripts/check_data.py FOLDER

Every file must load with no field options, and give the same problems when saved in each other format.
"""

import argparse
import csv
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import openpyxl
import pyarrow.parquet

from rlvr.config.inputs import DataConfig
from rlvr.data.dataset import load_dataset
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward

CONFIG = DataConfig(on_bad_row="drop", on_overlap="drop")
FORMATS = ("jsonl", "json", "csv", "semicolons.csv", "tsv", "utf-16.txt", "xlsx", "parquet", "chat.jsonl")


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
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for record in [["Problem"], [], ["Question", "ANSWER"], *pairs]:
            book.active.append(record)
        book.save(path)
    elif path.suffix in (".csv", ".tsv", ".txt"):
        delimiter = "\t" if path.suffix != ".csv" else ";" if "semicolons" in path.name else ","
        with path.open("w", encoding="utf-16" if "utf-16" in path.name else "utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([["Problem"], [], ["Question", "ANSWER"], *pairs])
    else:
        text = json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_text(text, encoding="utf-8")
    return str(path)


def load(path, **changes):
    return load_dataset(replace(CONFIG, path=str(path), **changes), BoxedReward(), {})


def pairs_of(data):
    return [(problem.text, problem.reference) for problem in data.train]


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    loaded = dict(problem_files(parser.parse_args().folder))
    with tempfile.TemporaryDirectory() as scratch:
        results = [bool(loaded), *(check_formats(file, data, Path(scratch)) for file, data in loaded.items())]
    print("All checks hold." if all(results) else "A check FAILED.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
