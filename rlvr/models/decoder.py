"""The decoder. It works on a flat list of tokens; the caller's attention says which of them see which."""

from collections.abc import Callable, Collection
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels, Norm, NormWeights
from rlvr.kernels.reference.linear import Prepare, embed, unchanged
from rlvr.models.spec import DecoderSpec

# (layer, query [tokens, heads, dim], key and value [tokens, kv_heads, dim]) -> [tokens, heads, dim]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# With QK-norm and RoPE: (layer, qkv [tokens, (heads + 2 * kv_heads) * dim]) -> [tokens, heads * dim]
Mix = Callable[["Layer", Tensor], Tensor]


def logit_mask(vocab: int, unused_ids: Collection[int]) -> Tensor:
    """Added to the logits. It is finite, so that probability times log-probability is 0 for a masked id, not NaN."""
    return torch.zeros(vocab).index_fill(0, torch.tensor(list(unused_ids), dtype=torch.long), -1e30)


class Linear(nn.Linear):
    branch: Callable[[Tensor, Tensor, Prepare], Tensor] | None = None  # an adapter's, which adds to the product

    def forward(
        self,
        x: Tensor,
        kernels: LayerKernels = REFERENCE_LAYER,
        prepare: Prepare = unchanged,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = kernels.project(x, self.weight, self.bias, prepare, residual)
        return self.branch(y, x, prepare) if self.branch else y


class Layer(nn.Module):
    def __init__(self, spec: DecoderSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        self.attention_norm = nn.RMSNorm(spec.hidden, spec.norm_eps)
        self.qkv = Linear(spec.hidden, sum(spec.qkv_widths), bias=spec.qkv_bias)
        self.query_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else nn.Identity()
        self.key_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else nn.Identity()
        self.out = Linear(spec.qkv_widths[0], spec.hidden, bias=spec.out_bias)
        self.mlp_norm = nn.RMSNorm(spec.hidden, spec.norm_eps)
        self.gate_up = Linear(spec.hidden, 2 * spec.mlp, bias=spec.mlp_bias)
        self.down = Linear(spec.mlp, spec.hidden, bias=spec.mlp_bias)

    @property
    def norm_weights(self) -> NormWeights:
        if not self.spec.qk_norm:
            return None
        return cast(tuple[Tensor, Tensor], (self.query_norm.weight, self.key_norm.weight))

    def forward(self, x: Tensor, mix: Mix, kernels: LayerKernels) -> Tensor:
        """The one statement of the layer, for every set of kernels, in sampling and in the update."""
        norm, eps = kernels.rms_norm, self.spec.norm_eps
        qkv = self.qkv(x, kernels, Norm(norm, self.attention_norm.weight, eps))
        x = self.out(mix(self, qkv), kernels, residual=x)
        gate_up = self.gate_up(x, kernels, Norm(norm, self.mlp_norm.weight, eps))
        return self.down(gate_up, kernels, kernels.swiglu, residual=x)


class Decoder(nn.Module):
    rope_frequencies: Tensor
    logit_mask: Tensor

    def __init__(
        self, spec: DecoderSpec, device: torch.device, dtype: torch.dtype, unused_ids: Collection[int] = ()
    ) -> None:
        """The weights are left uninitialised. `unused_ids` are output rows that have no token."""
        super().__init__()
        self.spec = spec
        with torch.device("meta"):
            self.embedding = nn.Parameter(torch.empty(spec.vocab, spec.hidden))
            self.layers = nn.ModuleList(Layer(spec, index) for index in range(spec.layers))
            self.norm = nn.RMSNorm(spec.hidden, spec.norm_eps)
            self.untied_head = None if spec.tied else nn.Parameter(torch.empty(spec.vocab, spec.hidden))
        self.to(dtype).to_empty(device=device)

        self.register_buffer("logit_mask", logit_mask(spec.vocab, unused_ids).to(device), persistent=False)
        frequencies = torch.tensor(spec.rope_frequencies, device=device)
        self.register_buffer("rope_frequencies", frequencies, persistent=False)

    @property
    def head(self) -> Tensor:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    def rotation(self, positions: int) -> Tensor:
        """RoPE as a table [positions, head_dim], of each position's cosines and then its sines."""
        angles = torch.arange(positions, device=self.device)[:, None] * self.rope_frequencies
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self.spec.rope_scale).to(self.dtype)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        recompute: bool = False,
        kernels: LayerKernels = REFERENCE_LAYER,
    ) -> Tensor:
        """Final hidden states [tokens, hidden] of tokens and positions [tokens].

        With `recompute`, only each layer's input is kept, and backward runs the layer again.
        """
        angles = positions[:, None, None] * self.rope_frequencies
        cos, sin = angles.cos() * self.spec.rope_scale, angles.sin() * self.spec.rope_scale
        cos, sin = torch.cat([cos, cos], dim=-1).to(self.dtype), torch.cat([-sin, sin], dim=-1).to(self.dtype)
        x = embed(tokens, self.embedding)
        if self.spec.pad_id is not None:  # as in transformers, this token is read, but being read does not train it
            x = torch.where((tokens == self.spec.pad_id)[:, None], x.detach(), x)

        def mix(layer: Layer, qkv: Tensor) -> Tensor:
            spec = self.spec
            qkv = qkv.unflatten(1, (-1, spec.head_dim))
            heads = kernels.split_heads(qkv, spec.kv_heads, cos, sin, layer.norm_weights, spec.norm_eps)
            return attend(layer.index, *heads).flatten(1)

        for layer in self.layers:
            if recompute:
                x = checkpoint(layer, x, mix, kernels, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x, mix, kernels)
        return kernels.rms_norm(x, self.norm.weight, self.spec.norm_eps)
