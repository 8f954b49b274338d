"""How a judge's model is loaded, and how it reads."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rlvr.errors import RewardError, UserError
from rlvr.models.batch import PackedBatch
from rlvr.models.decoder import Decoder
from rlvr.models.folder import ModelFolder, open_model
from rlvr.types import Completion, Problem, TrainSample

Ids = Sequence[int]


def load_judge(key: str, name: str, device: torch.device) -> tuple[ModelFolder, Decoder]:
    """In float32 on any device: in bfloat16 a score has three digits, and close responses would tie."""
    try:
        folder = open_model(name)
        if folder.lora:
            raise UserError(f"model.name={name} is an adapter. Merge it with rlvr export, and give that folder.")
        return folder, folder.load(device, torch.float32)
    except UserError as error:
        raise UserError(str(error).replace("model.name=", f"{key}=")) from error


def final_states(model: Decoder, prefix: Ids, endings: Sequence[Ids], recompute: bool = False) -> Tensor:
    """The hidden state [endings, hidden] after each ending. They share one copy of the prefix."""
    # A completion's last token is predicted and never read, so each gets one more.
    samples = [TrainSample.imitating(tuple(prefix), Completion((*ids, 0), (), (), False)) for ids in endings]
    batch = PackedBatch([samples], model.device)
    last = [end - 1 for end in accumulate(sample.length for sample in samples)]
    return model(batch.tokens, batch.positions, batch.attend, recompute)[batch.sources[batch.places[last]]]


def too_little_room(room: int, cap: int) -> str | None:
    """Why a problem that leaves the judge `room` tokens cannot be used: a response is judged whole or not at all."""
    if room >= cap:
        return None
    return (
        f"it leaves {max(room, 0)} tokens of the judge's context, and a response may have {cap}; "
        "lower rollout.max_new_tokens or env.max_tokens, or choose a judge with a longer context"
    )


def check_whole(length: int, room: int, problem: Problem) -> None:
    """The judge's tokenizer may need more tokens for a response than the policy's did."""
    if length > room:
        raise RewardError(
            f"A response to {problem.origin} has {length} of the judge's tokens, and its context has room for {room}. "
            "Choose a judge with a longer context, or lower rollout.max_new_tokens."
        )
