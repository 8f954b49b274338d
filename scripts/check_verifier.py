"""Checks the boxed reward on public data.

    python scripts/check_verifier.py FOLDER [--list]

FOLDER holds math500.json, math500_qwen3_answers.jsonl, gsm8k_train.jsonl, gsm8k_test.jsonl, amc23.jsonl and
college_math.jsonl. The answers file has `response`, `reference` and `accept`; the others have `answer`.
"""

import argparse
import json
import sys
from pathlib import Path

from rlvr import verify
from rlvr.data.answers import answer_text, final_answer

COMPLETE = ("math500.json", "gsm8k_train.jsonl", "gsm8k_test.jsonl", "amc23.jsonl")


def rows(path: Path) -> list[dict]:
    data = path.read_bytes()
    return json.loads(data) if path.suffix == ".json" else [json.loads(line) for line in data.splitlines()]


def check_references(path: Path, listing: bool) -> bool:
    """A thin space after each answer keeps it from matching as mere text."""
    references = [final_answer(answer_text(row["answer"])) or "" for row in rows(path)]
    verdicts = [verify(rf"\boxed{{{text}\,}}", text) for text in references]
    rewards = [verdict.reward for verdict in verdicts]
    read, matched = len(rewards) - rewards.count(None), rewards.count(1)
    print(f"{path.name}: {read:,} of {len(references):,} parse ({read / len(references):.1%}), {matched:,} match")
    for text, verdict in zip(references, verdicts, strict=True):
        if listing and verdict.reward != 1:
            print("   ", getattr(verdict, "objection", f"{text!r} is {verdict.reason}"))
    return matched == len(references)


def check_answers(path: Path) -> bool:
    cases = rows(path)
    errors = [case for case in cases if verify(case["response"], case["reference"]).reward != case["accept"]]
    rejects = sum(case["accept"] for case in errors)
    print(f"{path.name}: {len(cases)} answers, {len(errors) - rejects} false accepts, {rejects} false rejects")
    for case in errors:
        print("   ", case)
    return not errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="name each reference that fails")
    arguments = parser.parse_args()
    results = [check_references(arguments.folder / name, arguments.list) for name in COMPLETE]
    results.append(check_answers(arguments.folder / "math500_qwen3_answers.jsonl"))
    results.append(check_answers(Path(__file__).parents[1] / "tests/rewards/boxed-cases.jsonl"))
    check_references(arguments.folder / "college_math.jsonl", arguments.list)  # much of it is prose
    print("All checks hold." if all(results) else "A check FAILED.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
