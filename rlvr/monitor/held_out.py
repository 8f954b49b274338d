"""The loss of `rlvr sft` on targets that it does not train on."""

import math
from collections.abc import Sequence

import torch

from rlvr.distributed import Ranks
from rlvr.learner.packing import micro_batches
from rlvr.models.policy import Policy
from rlvr.types import Group, Record, TrainSample


@torch.no_grad()
def held_out_loss(policy: Policy, targets: Sequence[Group], micro_batch_tokens: int, ranks: Ranks) -> Record:
    """The mean cross-entropy of the taught tokens, as in training."""
    samples = [[TrainSample.imitating(target.prompt.ids, target.rollouts[0].completion)] for target in targets]

    def own_share() -> list[float]:
        batches = micro_batches([samples[at] for at in ranks.share(len(samples))], micro_batch_tokens, policy.costs)
        return [policy.logprobs(batch, 1.0)[0].cpu().double().sum().item() for batch in batches]

    tokens = sum(sample.length for (sample,) in samples)
    return {"loss": -math.fsum(total for share in ranks.gather(own_share) for total in share) / tokens}
