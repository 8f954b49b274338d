"""Everything a decode step reads or writes. It is allocated once, so a captured graph stays valid."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlvr.errors import UserError
from rlvr.models.spec import DecoderSpec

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


def token_bytes(spec: DecoderSpec, dtype: torch.dtype) -> int:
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


class DecodeState:
    """Live rows are kept at the front, so a step over n rows works on slices and gathers no cache."""

    def __init__(
        self, spec: DecoderSpec, capacity: CacheShape, group_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        def cache(owners: int, span: int) -> Tensor:
            """Keys and values. Zeroed, since masked positions are still multiplied by a zero weight."""
            return zeros(spec.layers, 2, owners, spec.kv_heads, span, spec.head_dim, dtype=dtype)

        rows, span = capacity.rows, capacity.suffix_span
        self.group_size, self.span = group_size, capacity.prompt_span + span
        self.prompt_cache = cache(capacity.prompts, capacity.prompt_span)
        self.prompt_hidden = zeros(capacity.prompts, spec.hidden, dtype=dtype)  # predicts the first token
        self.suffix_cache = cache(rows, span)
        self.row_of_slot = zeros(capacity.prompts * group_size)
        self.slot_of_row = zeros(rows)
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

    def move(self, source: int, target: int, length: int) -> None:
        """Put a live row, of `length` tokens so far, in the place of a retired one."""
        self.suffix_cache[:, :, target, :, :length] = self.suffix_cache[:, :, source, :, :length]
        for field in (self.active, self.prompt_length, self.length, self.key, self.draws):
            field[target] = field[source]
        for record in (self.tokens, self.logprobs, self.entropies):
            record[target] = record[source]
        self.active[source] = False

    def assign_slots(self, slots: list[int]) -> None:
        """Tell the device which slot each live row has."""
        row_of_slot = torch.zeros(len(self.row_of_slot), dtype=torch.long)
        row_of_slot[slots] = torch.arange(len(slots))
        self.row_of_slot.copy_(row_of_slot)
        self.slot_of_row[: len(slots)] = torch.tensor(slots, dtype=torch.long)
