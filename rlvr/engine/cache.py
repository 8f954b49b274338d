"""Everything a decode step reads or writes. It is allocated once, so a captured graph stays valid."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from rlvr.errors import UserError
from rlvr.models.spec import DecoderSpec, TransformersSpec
from rlvr.types import Completion

# Beyond these, more rows cost memory and gain no throughput.
MAX_ROWS_CPU, MAX_ROWS_CUDA = 64, 256


@dataclass(frozen=True)
class CacheShape:
    """How much of the state exists, or how much of it a step touches."""

    rows: int
    prompts: int
    prompt_span: int
    suffix_span: int

    @property
    def siblings(self) -> int:
        """How many rows share a prompt, if this holds them all at once."""
        return self.rows // self.prompts

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_span + self.rows * self.suffix_span


def token_bytes(spec: DecoderSpec | TransformersSpec, dtype: torch.dtype) -> int:
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * dtype.itemsize


def plan_capacity(wanted: CacheShape, bytes_per_token: int, budget_gib: float, device: torch.device) -> CacheShape:
    """The most rows of `wanted` that the budget lets decode at once; the others will wait their turn."""
    for rows in range(min(wanted.rows, MAX_ROWS_CPU if device.type == "cpu" else MAX_ROWS_CUDA), 0, -1):
        # Twice the prompts that full groups would need, since a group's last rows keep its prompt cached.
        prompts = min(wanted.prompts, rows, 2 * -(-rows // wanted.siblings))
        capacity = CacheShape(rows, prompts, wanted.prompt_span, wanted.suffix_span)
        if capacity.tokens * bytes_per_token <= budget_gib * 2**30:
            return capacity
    raise UserError(
        f"rollout.cache_gib={budget_gib} cannot hold one rollout of {capacity.tokens} tokens, which needs "
        f"{capacity.tokens * bytes_per_token / 2**30:.3g} GiB. Raise it, or lower rollout.max_new_tokens."
    )


class RowState:
    """What each row has drawn. Live rows are kept at the front, so a step over n rows works on slices."""

    def __init__(self, rows: int, span: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.active = zeros(rows, dtype=torch.bool)
        self.prompt_length = zeros(rows)
        self.length = zeros(rows)  # tokens drawn so far
        self.key = zeros(rows)
        self.draws = zeros(rows)  # the random stream's counter: tokens drawn, plus draws that top-p rejected
        self.tokens = zeros(rows, span)
        self.logprobs = zeros(rows, span, dtype=torch.float32)
        self.entropies = zeros(rows, span, dtype=torch.float32)

    def newest(self, rows: slice) -> Tensor:
        """Each row's last token. An idle row's may be any."""
        return self.tokens[rows].gather(1, (self.length[rows, None] - 1).clamp(min=0))[:, 0]

    def start(self, first_row: int, prompt_length: list[int], keys: list[int]) -> None:
        rows = slice(first_row, first_row + len(keys))
        self.prompt_length[rows] = torch.tensor(prompt_length)
        self.key[rows] = torch.tensor(keys)
        self.length[rows] = 0
        self.draws[rows] = 0
        self.active[rows] = True

    def completion(self, row: int, length: int, stop_ids: Collection[int]) -> Completion:
        ids, logprobs, entropies = (
            tuple(record[row, :length].tolist()) for record in (self.tokens, self.logprobs, self.entropies)
        )
        if not all(map(math.isfinite, logprobs)):
            raise UserError(
                "The model's logits are not finite, so its weights are damaged or have diverged. Check model.name, "
                "or start again with a lower optim.lr, or with a wider model.dtype."
            )
        return Completion(ids, logprobs, entropies, truncated=ids[-1] not in stop_ids)

    def move_row(self, source: int, target: int) -> None:
        """Put a live row in the place of a retired one."""
        for field in (self.active, self.prompt_length, self.length, self.key, self.draws):
            field[target] = field[source]
        for record in (self.tokens, self.logprobs, self.entropies):
            record[target] = record[source]
        self.active[source] = False


class DecodeState(RowState):
    """With the native decoder's KV cache."""

    def __init__(
        self, spec: DecoderSpec, capacity: CacheShape, group_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        rows, span = capacity.rows, capacity.suffix_span
        super().__init__(rows, span, device)

        def cache(owners: int, span: int) -> Tensor:
            """Keys and values. Zeroed, since masked positions are still multiplied by a zero weight."""
            return torch.zeros(spec.layers, 2, owners, spec.kv_heads, span, spec.head_dim, dtype=dtype, device=device)

        self.group_size, self.span = group_size, capacity.prompt_span + span
        self.prompt_cache, self.suffix_cache = cache(capacity.prompts, capacity.prompt_span), cache(rows, span)
        self.prompt_hidden = self.prompt_cache.new_zeros(capacity.prompts, spec.hidden)  # predicts the first token
        self.row_of_slot = self.length.new_zeros(capacity.prompts * group_size)
        self.slot_of_row = self.length.new_zeros(rows)

    def move(self, source: int, target: int, length: int) -> None:
        """With its keys and values, of `length` tokens so far."""
        self.suffix_cache[:, :, target, :, :length] = self.suffix_cache[:, :, source, :, :length]
        self.move_row(source, target)

    def assign_slots(self, slots: list[int]) -> None:
        """Tell the device which slot each live row has."""
        row_of_slot = torch.zeros(len(self.row_of_slot), dtype=torch.long)
        row_of_slot[slots] = torch.arange(len(slots))
        self.row_of_slot.copy_(row_of_slot)
        self.slot_of_row[: len(slots)] = torch.tensor(slots, dtype=torch.long)
