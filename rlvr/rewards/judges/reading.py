"""How a judge's model is loaded, and how it reads."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rlvr.errors import UserError
from rlvr.models.batch import PackedBatch
from rlvr.models.decoder import Decoder
from rlvr.models.folder import ModelFolder, open_model
from rlvr.types import Completion, TrainSample

Ids = Sequence[int]


def load_judge(key: str, name: str, device: torch.device) -> tuple[ModelFolder, Decoder]:
    """In float32 on any device: in bfloat16 a score has three digits, and close responses would tie."""
    try:
        folder = open_model(name)
        return folder, folder.load(device, torch.float32)
    except UserError as error:
        raise UserError(str(error).replace("model.name=", f"{key}=")) from error


def final_states(model: Decoder, prefix: Ids, endings: Sequence[Ids], recompute: bool = False) -> Tensor:
    """The hidden state [endings, hidden] after each ending. They share one copy of the prefix."""
    # A completion's last token is predicted and never read, so each gets one more.
    samples = [TrainSample.imitating(tuple(prefix), Completion((*ids, 0), (), (), False)) for ids in endings]
    batch = PackedBatch([samples], model.device)
    last = [end - 1 for end in accumulate(sample.length for sample in samples)]
    return model(batch.tokens, batch.positions, batch.attend, recompute)[batch.sources[last]]


def shortened(ids: Ids, room: int) -> list[int]:
    """Without its middle, if it is too long: an answer and a submission come last."""
    return list(ids) if len(ids) <= room else [*ids[: room // 2], *ids[len(ids) - (room + 1) // 2 :]]
