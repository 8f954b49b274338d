"""Compare plain sampling, dynamic sampling and the curriculum where about one group in ten is mixed.

The task is made for the purpose. A tiny random model writes one token, which may be a boxed digit. A few problems
ask for the last digit of a number; the others ask for the whole number, which no single token spells.
"""

import argparse
import contextlib
import io
import json
import math
import random
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from rlvr import commands
from rlvr.cli.compose import compose_jobs
from rlvr.runs.run import Run
from rlvr.types import Objects

METHODS = {
    "plain": [],
    "dynamic": ["train.max_rounds=8"],
    "curriculum": ["train.curriculum=true"],
    "both": ["train.max_rounds=8", "train.curriculum=true"],
}
PROBLEMS, HELD_OUT = 240, 60
REACHABLE = {"middling": 28, "faint": 40}  # by the starting pass rate on them, 25% or 6%
TARGET, MOST_ROLLOUTS = 0.8, 40_000
COSTS = [(lambda _: 1, ".0f"), (lambda step: 8 * step["groups"], ",.0f"), (lambda step: step["seconds"], ".1f")]
SETTINGS = [
    *["model.name=model", "data.path=train.jsonl", "data.dev_path=dev.jsonl", "prompt=plain", "device=cpu"],
    *["rollout.max_new_tokens=1", "rollout.temperature=1", "rollout.top_p=1", "train.prompts_per_step=8"],
    *["eval.samples=4", "eval.every=5", "train.steps=10000"],
]


def write_task(start: str) -> None:
    words = ["<eos>", *"0123456789?=", *(rf"\boxed{{{digit}}}" for digit in range(4))]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained("model")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=len(words), num_hidden_layers=2, head_dim=16, eos_token_id=0, **shape)
    model = Qwen3ForCausalLM(config)
    adam = torch.optim.Adam(model.lm_head.parameters(), 1e-2)
    for _ in range(100 if start == "middling" else 0):  # it learns to box some digit, whatever it is asked
        adam.zero_grad()
        model(torch.randint(1, 13, (64, 4))).logits.log_softmax(-1)[:, -1, -4:].mean().neg().backward()
        adam.step()
    model.save_pretrained("model")

    numbers = [str(number) for number in random.Random(0).sample(range(100, 1000), 900)]
    last = [{"problem": f"?{number}", "answer": number[-1]} for number in numbers if number[-1] in "0123"]
    whole = [{"problem": f"={number}", "answer": number} for number in numbers]
    count = REACHABLE[start]
    splits = {"train": last[:count] + whole[: PROBLEMS - count], "dev": last[count : count + HELD_OUT]}
    for name, rows in splits.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def steps_to_target(overrides: list[str]) -> tuple[list[dict[str, float]], bool]:
    """The metrics of the steps up to the first evaluation that reaches the target, and whether one did."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        own = [f"run.dir={folder}", f"train.steps={MOST_ROLLOUTS}", "checkpoint.every=0", "wandb.mode=disabled"]
        (config,) = compose_jobs([*SETTINGS, *overrides, *own])
        steps: list[dict[str, float]] = []

        def reached() -> bool:
            return any(record["accuracy"] >= TARGET for record in Run(Path(folder)).evals if record["step"])

        def enough(metrics: dict[str, float]) -> bool:
            steps.append(metrics | {"seconds": metrics["step_seconds"]})
            return reached() or 8 * sum(step["groups"] for step in steps) >= MOST_ROLLOUTS

        commands.train("train", config, Objects(callbacks=[enough]))
        return steps, reached()


def spread(values: list[float], form: str) -> str:
    middle, least, most = (
        "never" if math.isinf(pick(values)) else f"{pick(values):{form}}" for pick in (median, min, max)
    )
    return f"{middle} ({least} to {most})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-3, 1e-3])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--start", choices=REACHABLE, default="middling")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Rate | Method | Mixed groups | Reached | Steps | Rollouts | Seconds |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_task(options.start)
        for rate, method in product(options.rates, options.methods):
            common = [*METHODS[method], f"optim.lr={rate}"]
            runs = [steps_to_target([*common, f"seed={n}"]) for n in range(options.seeds)]
            mixed = median(
                sum(step["mixed_groups"] for step in own) / sum(step["groups"] for step in own) for own, _ in runs
            )
            costs = [
                spread([sum(map(cost, steps)) if reached else math.inf for steps, reached in runs], form)
                for cost, form in COSTS
            ]
            cells = [f"{rate:g}", method, f"{mixed:.0%}", f"{sum(reached for _, reached in runs)} of {len(runs)}"]
            print(f"| {' | '.join([*cells, *costs])} |", flush=True)


if __name__ == "__main__":
    main()
