"""The device's side of sampling: prefill a prompt, and advance rows by one token."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.kernels.random import uniform
from rlvr.kernels.reference.attention import SlotMap, decode_attention
from rlvr.kernels.reference.layer import REFERENCE_LAYER
from rlvr.kernels.reference.linear import project
from rlvr.kernels.reference.top_p import draw_top_p, rounds_for
from rlvr.models.decoder import Decoder


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_p: float
    logprob_temperature: float  # of the full softmax that log-probabilities and entropies are taken from
    stop_ids: tuple[int, ...]


class ModelRunner:
    """`decode` and `draw` read no value on the host and rebind no tensor, so a graph can capture them."""

    _prefill_kernels = REFERENCE_LAYER

    def __init__(self, model: Decoder, state: DecodeState, sampling: Sampling) -> None:
        self._model, self._state, self._sampling = model, state, sampling
        self._stop_ids = torch.tensor(sampling.stop_ids, dtype=torch.long, device=model.device)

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
        self._append(rows, project(hidden, self._model.head))

    def _append(self, rows: slice, logits: Tensor) -> None:
        state, sampling = self._state, self._sampling
        scores = torch.add(self._model.logit_mask, logits, alpha=1 / sampling.logprob_temperature)
        scores -= scores.amax(dim=1, keepdim=True)
        # By hand: on the CPU, `softmax` adds a large vocabulary up in one long sum, which loses the fifth digit.
        probs = scores.exp()
        mass = probs.sum(dim=1, keepdim=True)
        entropy = mass[:, 0].log() - (probs.div_(mass) * scores).sum(dim=1)

        advance = state.active[rows].clone()
        if sampling.temperature == 0:
            tokens = scores.argmax(dim=1)
        else:
            if sampling.temperature != sampling.logprob_temperature:
                probs = (scores * (sampling.logprob_temperature / sampling.temperature)).softmax(dim=1)
            lanes = torch.arange(2 * rounds_for(sampling.top_p), device=logits.device)
            uniforms = uniform(state.key[rows, None], state.draws[rows, None] * len(lanes) + lanes)
            tokens, accepted = draw_top_p(probs, uniforms.unflatten(1, (-1, 2)), sampling.top_p)
            state.draws[rows] += advance
            advance &= accepted

        limit = state.tokens.shape[1]
        at = state.length[rows, None].clamp(max=limit - 1)
        logprob = (scores.gather(1, tokens[:, None]) - mass.log())[:, 0]
        for record, new in ((state.tokens, tokens), (state.logprobs, logprob), (state.entropies, entropy)):
            record[rows].scatter_(1, at, new[:, None].where(advance[:, None], record[rows].gather(1, at)))
        state.length[rows] += advance
        stopped = (tokens[:, None] == self._stop_ids).any(dim=1) | (state.length[rows] == limit)
        state.active[rows] &= ~(advance & stopped)
