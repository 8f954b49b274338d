"""Compare plain sampling, dynamic sampling and the curriculum where about one group in ten is mixed.

The task is made for the purpose. A tiny random model writes one token, which may be a boxed digit. One problem in six
asks for the last digit of a number; the others ask for the whole number, which no single token spells.
"""

import argparse
import contextlib
import io
import json
import math
import random
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from rlvr.cli.main import main as rlvr

METHODS = {
    "plain": [],
    "dynamic": ["train.max_rounds=8"],
    "curriculum": ["train.curriculum=true"],
    "both": ["train.max_rounds=8", "train.curriculum=true"],
}
REACHABLE, UNREACHABLE, HELD_OUT = 40, 200, 60
TARGET, MOST_ROLLOUTS, STEPS_AT_A_TIME = 0.8, 40_000, 40
COSTS = [(lambda _: 1, ".0f"), (lambda step: 8 * step["groups"], ",.0f"), (lambda step: step["step_seconds"], ".1f")]
SETTINGS = [
    *["model.name=model", "data.path=train.jsonl", "data.dev_path=dev.jsonl", "prompt=plain", "device=cpu"],
    *["rollout.max_new_tokens=1", "rollout.temperature=1", "rollout.top_p=1", "train.prompts_per_step=8"],
    *["eval.samples=8", "eval.every=5", "checkpoint.every=0", "wandb.mode=disabled", "resume=auto"],
]


def write_task() -> None:
    words = ["<eos>", *"0123456789?=", *(rf"\boxed{{{digit}}}" for digit in range(4))]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained("model")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=len(words), num_hidden_layers=2, head_dim=16, eos_token_id=0, **shape)
    Qwen3ForCausalLM(config).save_pretrained("model")

    numbers = [str(number) for number in random.Random(0).sample(range(100, 1000), 900)]
    last = [{"problem": f"?{each}", "answer": each[-1]} for each in numbers if each[-1] in "0123"]
    whole = [{"problem": f"={each}", "answer": each} for each in numbers]
    splits = {"train": last[:REACHABLE] + whole[:UNREACHABLE], "dev": last[REACHABLE : REACHABLE + HELD_OUT]}
    for name, rows in splits.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def steps_to_target(run: Path, overrides: list[str]) -> tuple[list[dict[str, float]], bool]:
    """The metrics of the steps up to the first evaluation that reaches the target, and whether one did."""

    def log(name: str) -> list[dict[str, float]]:
        return [json.loads(line) for line in (run / name).read_text().splitlines()]

    steps: list[dict[str, float]] = []
    while 8 * sum(each["groups"] for each in steps) < MOST_ROLLOUTS:
        with contextlib.redirect_stdout(io.StringIO()):
            if rlvr(["train", *SETTINGS, *overrides, f"run.dir={run}", f"train.steps={len(steps) + STEPS_AT_A_TIME}"]):
                sys.exit(1)
        steps = log("metrics.jsonl")
        if reached := [each["step"] for each in log("evals.jsonl") if each["accuracy"] >= TARGET]:
            return steps[: int(reached[0])], True
    return steps, False


def spread(values: list[float], form: str) -> str:
    middle, least, most = (
        "never" if math.isinf(each(values)) else f"{each(values):{form}}" for each in (median, min, max)
    )
    return f"{middle} ({least} to {most})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Rate | Method | Mixed groups | Reached | Steps | Rollouts | Seconds |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_task()
        for rate, method in product(options.rates, options.methods):
            common = [*METHODS[method], f"optim.lr={rate}"]
            runs = [steps_to_target(Path(f"{rate}-{method}-{n}"), [*common, f"seed={n}"]) for n in range(options.seeds)]
            mixed, groups = (
                sum(each[key] for steps, _ in runs for each in steps) for key in ("mixed_groups", "groups")
            )
            costs = [
                spread([sum(map(cost, steps)) if reached else math.inf for steps, reached in runs], form)
                for cost, form in COSTS
            ]
            cells = [f"{rate:g}", method, f"{mixed / groups:.0%}", f"{sum(each for _, each in runs)} of {len(runs)}"]
            print(f"| {' | '.join([*cells, *costs])} |", flush=True)


if __name__ == "__main__":
    main()
