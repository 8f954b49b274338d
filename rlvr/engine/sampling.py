"""From logits to tokens: the sampling rule, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlvr.engine.cache import RowState
from rlvr.kernels.random import uniform
from rlvr.kernels.reference.top_p import draw_top_p, rounds_for


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_p: float
    logprob_temperature: float  # of the full softmax that log-probabilities and entropies are taken from
    stop_ids: tuple[int, ...]


class Sampler:
    def __init__(self, state: RowState, logit_mask: Tensor, sampling: Sampling) -> None:
        self._state, self._logit_mask, self._sampling = state, logit_mask, sampling
        self._stop_ids = torch.tensor(sampling.stop_ids, dtype=torch.long, device=logit_mask.device)

    def append_to_all(self, rows: slice, logits: Tensor) -> None:
        """A token for every active row: where top-p rejects a draw, the row draws again from the same logits."""
        state = self._state
        before, going = state.length[rows].clone(), torch.zeros_like(state.active[rows])
        while state.active[rows].any():
            self.append(rows, logits)
            drawn = state.length[rows] > before
            going |= state.active[rows] & drawn
            state.active[rows] &= ~drawn
        state.active[rows] = going

    def append(self, rows: slice, logits: Tensor) -> None:
        """It reads no value on the host. A row whose draw top-p rejects stays put, and draws again next time."""
        state, sampling = self._state, self._sampling
        scores = torch.add(self._logit_mask, logits, alpha=1 / sampling.logprob_temperature)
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
