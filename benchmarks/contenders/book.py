"""The method of Raschka's "Build a Reasoning Model (From Scratch)", chapter 6, on transformers' model.

Rollouts are sampled one at a time with a key-value cache, and each is then run whole for its full logits.
"""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel, TopPLogitsWarper

from benchmarks.workload import (
    GROUP_SIZE,
    LEARNING_RATE,
    TEMPERATURE,
    TOP_P,
    Batch,
    Prompt,
    Timing,
    Work,
    reward,
    timed,
)


def sample(work: Work, batches: Sequence[Batch]) -> list[Timing]:
    model = _load(work)

    def run(work: Work, batch: Batch) -> int:
        return sum(len(_rollout(model, each, work)) - len(each.ids) for each in batch for _ in range(GROUP_SIZE))

    return timed(work, batches, run)


def train(work: Work, batches: Sequence[Batch]) -> list[Timing]:
    model = _load(work)
    adamw = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def run(work: Work, batch: Batch) -> int:
        tokens = 0
        for prompt in batch:
            logprobs = []
            for _ in range(GROUP_SIZE):
                ids, start = _rollout(model, prompt, work), len(prompt.ids)
                logits = model(ids[None], use_cache=False).logits[0, start - 1 : -1].float()
                logprobs.append(logits.log_softmax(dim=1).gather(1, ids[start:, None]).sum())
                tokens += len(logits)
            rewards = torch.tensor([reward(prompt.mixed, index) for index in range(GROUP_SIZE)], device=work.device)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            (-(advantages * torch.stack(logprobs)).mean() / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        return tokens

    return timed(work, batches, run)


def _load(work: Work) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype).to(work.device)


@torch.no_grad()
def _rollout(model: PreTrainedModel, prompt: Prompt, work: Work) -> Tensor:
    """The prompt's ids and the sampled ones."""
    pieces, nucleus = [torch.tensor([prompt.ids], device=work.device)], TopPLogitsWarper(TOP_P)
    cache = {_cache_argument(model): DynamicCache(config=model.config)}
    for _ in range(work.new_tokens):
        logits = model(pieces[-1], **cache, use_cache=True, logits_to_keep=1).logits[:, -1].float()
        pieces.append(nucleus(pieces[-1], logits / TEMPERATURE).softmax(dim=1).multinomial(1))
    return torch.cat(pieces, dim=1)[0]


def _cache_argument(model: PreTrainedModel) -> str:
    """transformers 5.27 renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
