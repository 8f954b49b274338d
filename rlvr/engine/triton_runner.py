"""The model runner on Triton kernels. Matmuls stay with cuBLAS."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.kernels.reference.linear import project
from rlvr.kernels.triton.append import append
from rlvr.kernels.triton.attention import attend
from rlvr.kernels.triton.layer import TRITON_LAYER
from rlvr.kernels.triton.pointwise import add_norm, swiglu
from rlvr.kernels.triton.rope import rotate_and_cache
from rlvr.kernels.triton.softmax import summarise
from rlvr.kernels.triton.top_p import draw_top_p, likeliest
from rlvr.models.decoder import Decoder, Layer


class TritonRunner(ModelRunner):
    _prefill_kernels = TRITON_LAYER

    def __init__(self, model: Decoder, state: DecodeState, sampling: Sampling) -> None:
        super().__init__(model, state, sampling)
        self._rotation = model.rotation(state.span)
        self._stops = torch.isin(torch.arange(model.spec.vocab), torch.tensor(sampling.stop_ids)).to(model.device)

    def decode(self, shape: CacheShape) -> None:
        """Only `shape.rows` matters: the kernels read each row's own lengths on the device."""
        model, state, rows, eps = self._model, self._state, slice(shape.rows), self._model.spec.norm_eps
        x, update = F.embedding(state.newest(rows), model.embedding), None
        for index, layer in enumerate(cast(list[Layer], model.layers)):
            x, normed = add_norm(x, update, layer.attention_norm.weight, eps)
            query = rotate_and_cache(layer.qkv(normed), state, index, self._rotation, layer.norm_weights, eps)
            x, normed = add_norm(x, layer.out(attend(query, state, index).flatten(1)), layer.mlp_norm.weight, eps)
            update = layer.down(swiglu(layer.gate_up(normed)))
        self.draw(rows, add_norm(x, update, model.norm.weight, eps)[1])

    def draw(self, rows: slice, hidden: Tensor) -> None:
        model, sampling, first_row = self._model, self._sampling, rows.start or 0
        logits, mask, temperature = project(hidden, model.head), model.logit_mask, sampling.logprob_temperature
        sharpness = temperature / sampling.temperature if sampling.temperature else 1.0
        scores = logits, mask, summarise(logits, mask, temperature, sharpness), temperature
        if sampling.temperature:
            tokens, rejected = draw_top_p(*scores, sharpness, sampling.top_p, self._state, first_row)
        else:
            tokens, rejected = likeliest(*scores), None
        append(*scores, tokens, rejected, self._stops, self._state, first_row)
