"""How well a language model judges examples/rubric.yaml, and a sum's answer, where the truth is known.

python scripts/check_judge.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import random
import sys
from itertools import product
from pathlib import Path
from statistics import fmean

from rlvr.data.preferences import pair_accuracy
from rlvr.hardware import pick_device
from rlvr.rewards.judges.rubric_model import RubricModel
from rlvr.rewards.rubric_file import Item, read_rubric
from rlvr.types import Problem

SUMS = 4


def main(model: str) -> None:
    items = read_rubric(str(Path(__file__).parents[1] / "examples" / "rubric.yaml"))
    items.append(Item("right", 1, None, None, "Is the response's answer correct?", __file__))
    judge, draw, results = RubricModel(items, model, pick_device("auto"), cap=256), random.Random(0), []
    for _ in range(SUMS):
        a, b, error = draw.randint(3, 19), draw.randint(3, 19), draw.choice((-3, -2, -1, 1, 2, 3))
        for truth in product((True, False), repeat=len(items)):
            boxed, working, apology, right = truth
            answer = a + b + error * (not right)
            response = "Sorry for the wait. " * apology + f"{a} + {b} = {answer}. " * working
            response += rf"The answer is \boxed{{{answer}}}." if boxed else f"The answer is {answer}."
            verdict = judge.score(response, Problem(f"What is {a} + {b}?", None, {}, __file__))
            results.append(list(zip(truth, (part.reward for part in verdict.components.values()), strict=True)))
    print("| Item | Score where true | Score where false | Right at 0.5 | Pairs in order |\n|---|---|---|---|---|")
    for item, cases in zip(items, zip(*results, strict=True), strict=True):
        true, false = ([score for truth, score in cases if truth == side] for side in (True, False))
        agreed = fmean((score > 0.5) == truth for truth, score in cases)
        figures = fmean(true), fmean(false), agreed, pair_accuracy([(true, false)])
        print(f"| `{item.name}` | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    main(sys.argv[1])
