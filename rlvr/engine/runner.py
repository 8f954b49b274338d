"""The device's side of sampling: prefill a prompt, and advance rows by one token."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.sampling import Sampler, Sampling
from rlvr.kernels.reference.attention import SlotMap, decode_attention
from rlvr.kernels.reference.layer import REFERENCE_LAYER
from rlvr.kernels.reference.linear import project
from rlvr.models.decoder import Decoder


class ModelRunner:
    """`decode` and `draw` read no value on the host and rebind no tensor, so a graph can capture them."""

    _prefill_kernels = REFERENCE_LAYER

    def __init__(self, model: Decoder, state: DecodeState, sampling: Sampling) -> None:
        self._model, self._state, self._sampling = model, state, sampling
        self._sampler = Sampler(state, model.logit_mask, sampling)

    def prefill(self, prompts: dict[int, Sequence[int]]) -> None:
        """Run prompts once each, in one pass, and keep their keys and values in the given prompt slots."""
        state, device = self._state, self._model.device
        lengths = [len(ids) for ids in prompts.values()]
        prompt_slots = [prompt_slot for prompt_slot, ids in prompts.items() for _ in ids]
        tokens = [token for ids in prompts.values() for token in ids]
        positions = [position for length in lengths for position in range(length)]
        prompt_slot, token, position = torch.tensor([prompt_slots, tokens, positions], device=device)
        attention = self._prefill_kernels.attention([[length] for length in lengths], device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            state.prompt_cache[layer][:, prompt_slot, :, position] = torch.stack([key, value], dim=1)
            return attention(query, key, value)

        last = [end - 1 for end in accumulate(lengths)]
        state.prompt_hidden[list(prompts)] = self._model(token, position, attend, kernels=self._prefill_kernels)[last]

    def decode(self, shape: CacheShape) -> None:
        """Feed each active row its newest token and draw the next. Other rows change nothing."""
        state, rows = self._state, slice(shape.rows)
        active, prompt_length = state.active[rows], state.prompt_length[rows]
        # Clamped for the sake of idle rows, whose stale lengths and slots may lie outside this shape.
        newest = (state.length[rows] - 1).clamp(0, shape.suffix_span - 1)
        slot_map = SlotMap(state.row_of_slot[: shape.prompts * state.group_size], state.slot_of_row[rows] * active)
        row = torch.arange(shape.rows, device=active.device)
        beyond_prompt = torch.arange(shape.prompt_span, device=active.device) >= prompt_length[:, None]
        beyond_suffix = torch.arange(shape.suffix_span, device=active.device) > newest[:, None]
        masked = torch.cat([beyond_prompt, beyond_suffix], dim=1) | ~active[:, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            prompt = state.prompt_cache[layer, :, : shape.prompts, :, : shape.prompt_span]
            suffix = state.suffix_cache[layer, :, rows, :, : shape.suffix_span]
            entry = torch.stack([key, value], dim=1)
            suffix[:, row, :, newest] = entry.where(active[:, None, None, None], suffix[:, row, :, newest])
            return decode_attention(query, (prompt[0], prompt[1]), (suffix[0], suffix[1]), masked, slot_map)

        self.draw(rows, self._model(state.tokens[row, newest], prompt_length + newest, attend))

    def draw(self, rows: slice, hidden: Tensor) -> None:
        """Append a token to each active row. One whose draw top-p rejects stays put and draws again next time."""
        self._sampler.append(rows, project(hidden, self._model.head))
