"""The model runner on C kernels, for float32 on the CPU. It keeps the reference runner's prefill and drawing."""

from typing import cast

import torch.nn.functional as F
from torch import Tensor

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.kernels.cpu.library import build
from rlvr.kernels.reference.linear import unchanged
from rlvr.models.decoder import Decoder, Layer, Linear

_DRAW_ROWS = 16  # drawing makes a dozen passes over the logits, and this many rows of them stay in the cache


class CRunner(ModelRunner):
    def __init__(self, model: Decoder, state: DecodeState, sampling: Sampling) -> None:
        super().__init__(model, state, sampling)
        self._kernels, self._rotation = build(model.spec.head_dim), model.rotation(state.span)

    def decode(self, shape: CacheShape) -> None:
        model, state, kernels, rows = self._model, self._state, self._kernels, slice(shape.rows)
        x, update, eps = F.embedding(state.newest(rows), model.embedding), None, model.spec.norm_eps

        def linear(layer: Linear, x: Tensor) -> Tensor:
            y = kernels.linear(x, layer.weight, layer.bias)
            return layer.branch(y, x, unchanged) if layer.branch else y

        for index, layer in enumerate(cast(list[Layer], model.layers)):
            qkv = linear(layer.qkv, kernels.add_norm(x, update, layer.attention_norm.weight, eps))
            update = linear(layer.out, kernels.attend(qkv, state, index, self._rotation, layer.norm_weights, eps))
            gate_up = linear(layer.gate_up, kernels.add_norm(x, update, layer.mlp_norm.weight, eps))
            update = linear(layer.down, kernels.swiglu(gate_up))
        self.draw(rows, kernels.add_norm(x, update, model.norm.weight, eps))

    def draw(self, rows: slice, hidden: Tensor) -> None:
        first = rows.start or 0
        for logits in self._kernels.linear(hidden, self._model.head).split(_DRAW_ROWS):
            self._sampler.append(slice(first, first + len(logits)), logits)
            first += len(logits)
