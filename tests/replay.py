"""Replays a run's rollouts through transformers and plain AdamW, sharing no code with the trainer.

To check a real run: python -m tests.replay RUN
"""

import json
import statistics
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM


@dataclass
class Replay:
    losses: list
    norms: list
    weight_error: float  # distance to the run's last checkpoint, as a share of how far training moved


def replay(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    model = AutoModelForCausalLM.from_pretrained(config["model"]["name"], dtype=torch.float32)
    start = {name: each.detach().clone() for name, each in model.named_parameters()}
    optim = config["optim"]
    adamw = torch.optim.AdamW(model.parameters(), optim["lr"], weight_decay=optim["weight_decay"])
    temperature = config["rollout"]["temperature"] if config["loss"]["tempered"] else 1.0
    rollouts = [json.loads(line) for line in (run / "rollouts.jsonl").read_text().splitlines()]
    losses, norms = [], []
    for _, of_step in groupby(rollouts, lambda each: each["step"]):
        batch = list(of_step)
        adamw.zero_grad()
        losses.append(0.0)
        for rollout in batch:
            rewards = [each["reward"] for each in batch if each["group"] == rollout["group"]]
            advantage = (rollout["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            prompt, completion = rollout["prompt_ids"], rollout["completion_ids"]
            logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            logprobs = (logits / temperature).log_softmax(-1)[range(len(completion)), completion]
            loss = -advantage * logprobs.sum() / len(batch)
            loss.backward()
            losses[-1] += loss.item()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), optim["max_grad_norm"]).item())
        adamw.step()

    trained = dict(AutoModelForCausalLM.from_pretrained(max(run.glob("step-*"))).named_parameters())

    def distance(other):
        return (
            sum((each - other[name]).double().square().sum().item() for name, each in model.named_parameters()) ** 0.5
        )

    return Replay(losses, norms, distance(trained) / distance(start))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    result = replay(folder)
    for line, norm in zip((folder / "metrics.jsonl").read_text().splitlines(), result.norms, strict=True):
        metrics = json.loads(line)
        print(f"step {metrics['step']}: gradient norm {metrics['gradient_norm']:.6f}, replayed {norm:.6f}")
    print(f"The weights differ by {result.weight_error:.1e} of the distance that training moved them.")
