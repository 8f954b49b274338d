"""Attention of one new token a row over its group's prompt and its own suffix."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SlotMap:
    """Which rows share which prompt. Each prompt has one slot for every member of its group."""

    row_of_slot: Tensor  # [prompts * group_size]; an empty slot names any row, and its result is ignored
    slot_of_row: Tensor  # [rows]


def decode_attention(
    query: Tensor,
    prompt: tuple[Tensor, Tensor],
    suffix: tuple[Tensor, Tensor],
    masked: Tensor,
    slot_map: SlotMap,
) -> Tensor:
    """Attend from query [rows, heads, dim], in float32.

    `prompt` holds keys and values [prompts, kv_heads, prompt_span, dim], `suffix` holds
    [rows, kv_heads, suffix_span, dim], and `masked` [rows, prompt_span + suffix_span] marks the positions a
    row must not see. Query heads and sibling rows become the rows of a matmul, so no key or value is
    repeated for them.
    """
    rows, heads, dim = query.shape
    _, kv_heads, prompt_span, _ = prompt[0].shape
    folded = query.reshape(rows, kv_heads, heads // kv_heads, dim).float() * dim**-0.5
    scores = torch.cat([_per_prompt(folded, prompt[0].mT, slot_map), folded @ suffix[0].mT.float()], dim=-1)
    weights = scores.masked_fill(masked[:, None, None], torch.finfo(scores.dtype).min).softmax(dim=-1)
    mixed = _per_prompt(weights[..., :prompt_span], prompt[1], slot_map)
    mixed += weights[..., prompt_span:] @ suffix[1].float()
    return mixed.reshape(rows, heads, dim).to(query.dtype)


def _per_prompt(left: Tensor, right: Tensor, slot_map: SlotMap) -> Tensor:
    """Multiply each row's left [rows, kv_heads, fold, a] by its prompt's right [prompts, kv_heads, a, b]."""
    _, kv_heads, fold, inner = left.shape
    prompts = right.shape[0]
    gathered = left.index_select(0, slot_map.row_of_slot).view(prompts, -1, kv_heads, fold, inner)
    product = gathered.transpose(1, 2).flatten(2, 3) @ right.float()
    by_slot = product.unflatten(2, (-1, fold)).transpose(1, 2).flatten(0, 1)
    return by_slot.index_select(0, slot_map.slot_of_row)
