"""The device's side of sampling: read given tokens into the cache, and advance rows by a token and their drafts."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rlvr.engine.drafts import propose
from rlvr.engine.sampling import Sampling
from rlvr.engine.state import DecodeState
from rlvr.kernels.reference.attention import Tiles
from rlvr.kernels.reference.decoding import DecodeKernels
from rlvr.kernels.reference.layer import Norm
from rlvr.models.decoder import Decoder, Layer

PREFILL_TOKENS = 2048  # in one pass, which bounds its activations

Stretch = tuple[int, int, int]  # a slot, and the positions from and up to which it is read


class ModelRunner:
    def __init__(self, model: Decoder, state: DecodeState, sampling: Sampling, kernels: DecodeKernels) -> None:
        self._model, self._state, self._sampling, self._kernels = model, state, sampling, kernels
        self._rotation, self._caches = model.rotation(state.text.shape[1]), state.cache.unbind()
        self._stops = torch.isin(torch.arange(model.spec.vocab), torch.tensor(sampling.stop_ids)).to(model.device)

    def prefill(self, stretches: Sequence[Stretch]) -> None:
        """Cache the keys and values of given tokens: a prompt, an observation, or what was dropped for lack of room."""
        state = self._state
        width = min(self._kernels.prefill_width, max(end - start for _, start, end in stretches))
        every = [(slot, at, min(width, end - at)) for slot, start, end in stretches for at in range(start, end, width)]
        at_once = max(1, PREFILL_TOKENS // width)
        for first in range(0, len(every), at_once):
            chunk = every[first : first + at_once]
            slots, starts, counts = (
                torch.tensor(column, device=state.text.device) for column in zip(*chunk, strict=True)
            )
            span = max(start + count for _, start, count in chunk)
            tiles = Tiles(state.table, state.block_size, slots, starts, counts, width, span)
            self.read(state.text[slots[:, None], tiles.positions], tiles)

    def decode(self, rows: int, width: int, looks: bool, span: int) -> None:
        """Feed each active row its newest token and `width - 1` guessed ones, and keep the draws that follow from them.

        It reads no value on the host and rebinds no tensor, so a graph can capture it. No position reaches `span`.
        """
        model, state, kernels, live = self._model, self._state, self._kernels, self._state.live[:rows]
        length, limit, draws = state.length[live], state.limit[live], state.draws[live]
        offsets = torch.arange(width, device=live.device)
        fed = state.text[live, length - 1][:, None]
        if looks:
            guesses = propose(state.text[:, :span], state.length, state.sources[:rows], width)
            fed = torch.cat([fed, guesses[:, :-1]], dim=1)
        counts = (limit - length).clamp(0, width)

        x = self.read(fed, Tiles(state.table, state.block_size, live, length - 1, counts, width, span))
        norm = Norm(kernels.layer.rms_norm, model.norm.weight, model.spec.norm_eps)
        logits = kernels.layer.project(x, model.head, None, norm, None)
        keys, counters = state.key[live[:, None].expand(-1, width)], draws[:, None] + offsets
        drawn = kernels.draw(logits, model.logit_mask, self._sampling, keys.flatten(), counters.flatten())
        tokens, accepted, logprobs, entropies = (column.view(rows, width) for column in drawn)

        # A draw counts if the model was fed what had really been drawn before it. One that top-p rejected uses up its
        # counter and yields no token, so the row draws again in the next pass, as it would without drafts.
        reached, stops = offsets < counts[:, None], self._stops[tokens]
        if looks:
            right = accepted & (tokens == guesses)
            wrong = ~right | stops
            reached &= wrong.cumsum(dim=1) == wrong
            state.guesses += torch.stack([reached, reached & right]).sum(dim=(1, 2))
        kept, at = reached & accepted, length[:, None] + offsets
        state.text[live[:, None], at] = tokens
        state.scores[:, live[:, None], at] = torch.stack([logprobs, entropies])
        state.length[live], state.draws[live] = length + kept.sum(dim=1), draws + reached.sum(dim=1)
        state.limit[live] = limit * ~(kept & stops).any(dim=1)

    def read(self, tokens: Tensor, tiles: Tiles) -> Tensor:
        """The last layer's output [tiles * width, hidden] for tokens [tiles, width], which are cached on the way."""
        model, kernels, eps = self._model, self._kernels, self._model.spec.norm_eps

        def mix(layer: Layer, qkv: Tensor) -> Tensor:
            return kernels.attend(qkv, self._caches[layer.index], tiles, self._rotation, layer.norm_weights, eps)

        x = F.embedding(tokens.flatten(), model.embedding)
        for layer in cast(list[Layer], model.layers):
            x = layer(x, mix, kernels.layer)
        return x
