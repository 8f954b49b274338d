"""What the kernels need of the sampler's state."""

from typing import Protocol

from torch import Tensor


class State(Protocol):
    """`rlvr.engine.cache.DecodeState` says what each of these holds."""

    group_size: int
    prompt_cache: Tensor  # [layers, 2, prompts, kv_heads, prompt_span, dim]
    suffix_cache: Tensor  # [layers, 2, rows, kv_heads, suffix_span, dim]
    slot_of_row: Tensor
    active: Tensor
    prompt_length: Tensor
    length: Tensor
    key: Tensor
    draws: Tensor
    tokens: Tensor
    logprobs: Tensor
    entropies: Tensor
