"""Compare plain sampling, dynamic sampling and the curriculum where about one group in ten is mixed.

The task is made for the purpose. A tiny random model writes one token, which may be a boxed digit. One problem in six
asks for the last digit of a number; the others ask for the whole number, which no single token spells.
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from rlvr.cli.main import main as rlvr

METHODS = {
    "Plain": [],
    "Dynamic sampling": ["train.max_rounds=8"],
    "Curriculum": ["train.curriculum=true"],
    "Both": ["train.max_rounds=8", "train.curriculum=true"],
}
REACHABLE, UNREACHABLE, HELD_OUT = 40, 200, 60
TARGET, MOST_STEPS, STEPS_AT_A_TIME = 0.8, 3000, 50
SETTINGS = [
    *["model.name=model", "data.path=train.jsonl", "data.dev_path=dev.jsonl", "prompt=plain", "device=cpu"],
    *["rollout.max_new_tokens=1", "rollout.temperature=1", "rollout.top_p=1", "train.prompts_per_step=8"],
    *["eval.samples=8", "checkpoint.every=0", "wandb.mode=disabled", "resume=auto"],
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


def steps_to_target(run: Path, overrides: list[str]) -> list[dict[str, float]]:
    """The metrics of the steps up to the first evaluation that reaches the target."""

    def log(name: str) -> list[dict[str, float]]:
        return [json.loads(line) for line in (run / name).read_text().splitlines()]

    for steps in range(STEPS_AT_A_TIME, MOST_STEPS + 1, STEPS_AT_A_TIME):
        with contextlib.redirect_stdout(io.StringIO()):
            if rlvr(["train", *SETTINGS, *overrides, f"run.dir={run}", f"train.steps={steps}"]):
                sys.exit(1)
        if reached := [each["step"] for each in log("evals.jsonl") if each["accuracy"] >= TARGET]:
            return log("metrics.jsonl")[: int(reached[0])]
    sys.exit(f"error: {' '.join(overrides)} did not reach {TARGET:.0%} in {MOST_STEPS} steps.")


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--lr", type=float, default=2e-3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Method | Mixed groups | Steps | Rollouts | Against plain | Seconds |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_task()
        plain = None
        for index, (method, overrides) in enumerate(METHODS.items()):
            common = [*overrides, f"optim.lr={options.lr}", "eval.every=5"]
            runs = [steps_to_target(Path(f"{index}-{n}"), [*common, f"seed={n}"]) for n in range(options.seeds)]
            groups, mixed, seconds = (
                [sum(step[key] for step in run) for run in runs] for key in ("groups", "mixed_groups", "step_seconds")
            )
            plain = plain or median(groups)
            cells = [
                f"{fmean(mixed) / fmean(groups):.0%}",
                spread([len(run) for run in runs], ".0f"),
                spread([8 * count for count in groups], ",.0f"),
                f"{median(groups) / plain:.2f}",
                spread(seconds, ".1f"),
            ]
            print(f"| {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
