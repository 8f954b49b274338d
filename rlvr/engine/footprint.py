"""Upper estimates of the bytes that each part of a run holds. They hold for torch's kernels, which need the most."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from rlvr.config.training import OptimConfig
from rlvr.engine.cache import CacheShape, plan_capacity, token_bytes
from rlvr.engine.scheduler import PREFILL_TOKENS
from rlvr.engine.waves import WAVE_TOKENS
from rlvr.kernels.head import chunk_tokens
from rlvr.kernels.reference.logprobs import block_rows
from rlvr.kernels.reference.ragged import TILE_SCORES
from rlvr.models.decoder import Decoder
from rlvr.models.folder import ModelFolder
from rlvr.models.lora import linear_modules
from rlvr.models.policies import prompt_copy_cost
from rlvr.models.spec import DecoderSpec, TransformersSpec

FLOAT = 4
NF4 = 0.5 + FLOAT / 64  # bytes a weight: four bits, and a scale for each block of 64


@dataclass(frozen=True)
class Footprint(ABC):
    spec: Any
    device: torch.device
    dtype: torch.dtype
    optim: OptimConfig = field(default_factory=OptimConfig)
    has_reference: bool = False  # a second copy of the weights, for a KL term
    adapter: int | None = None  # how many parameters it has, if only an adapter is trained
    ranks: int = 1  # that share the masters and moments

    @property
    def weights(self) -> int:
        return (self.parameters + (self.adapter or 0)) * self.dtype.itemsize

    @property
    def state(self) -> int:
        """The weights, and for each that is trained a gradient, AdamW's two moments and perhaps a float32 master."""
        width = FLOAT if self.optim.master_weights else self.dtype.itemsize
        shared = (2 if self.optim.state == "8bit" else 2 * width) + (FLOAT if width > self.dtype.itemsize else 0)
        return self.weights + int((self.adapter or self.parameters) * (width + shared / self.ranks))

    def capacity(self, wanted: CacheShape, cache_gib: float) -> CacheShape:
        """As much of `wanted` as a cache of that size holds."""
        return plan_capacity(wanted, token_bytes(self.spec, self.dtype), cache_gib, self.device)

    @property
    @abstractmethod
    def parameters(self) -> int: ...

    @abstractmethod
    def engine(self, capacity: CacheShape) -> int:
        """What is held for as long as an engine lasts."""

    @abstractmethod
    def sampling(self, capacity: CacheShape) -> int:
        """What is held only while an engine runs."""

    @abstractmethod
    def update(self, step: CacheShape, micro_batch_tokens: int, recompute: bool) -> int:
        """The fullest micro-batch of a step with these rollouts. One rollout is never split."""


@dataclass(frozen=True)
class NativeFootprint(Footprint):
    spec: DecoderSpec

    @cached_property
    def parameters(self) -> int:
        return sum(each.numel() for each in Decoder(self.spec, torch.device("meta"), self.dtype).parameters())

    def engine(self, capacity: CacheShape) -> int:
        """The cache, and a decode step's temporaries, which a CUDA graph never gives back."""
        spec = self.spec
        draw = 5 * spec.vocab * FLOAT + self._layer_forward
        scores = 3 * spec.heads * (capacity.prompt_span + capacity.suffix_span) * FLOAT
        one_layer_in_float32 = capacity.tokens * 2 * spec.qkv_widths[1] * FLOAT
        return capacity.tokens * token_bytes(spec, self.dtype) + capacity.rows * (draw + scores) + one_layer_in_float32

    def sampling(self, capacity: CacheShape) -> int:
        """A prefill's activations."""
        tokens = max(min(PREFILL_TOKENS, capacity.prompts * capacity.prompt_span), capacity.prompt_span)
        return tokens * self._layer_forward + self._scores(capacity.prompt_span, capacity.prompt_span)

    def update(self, step: CacheShape, micro_batch_tokens: int, recompute: bool) -> int:
        spec, size = self.spec, self.dtype.itemsize
        tokens = max(min(micro_batch_tokens, batch_tokens(step, step.rows)), batch_tokens(step, 1))
        inputs = spec.hidden * size
        kept = tokens * (spec.layers * (inputs if recompute else self._layer_kept) + 4 * spec.hidden * FLOAT)
        # Backward goes through these three in turn.
        chunk = chunk_tokens(self.device, tokens)
        head = spec.vocab * (chunk * size + 3 * min(chunk, block_rows(self.device)) * FLOAT)
        scores = self._scores(max(step.prompt_span, step.suffix_span), step.prompt_span + step.suffix_span)
        attention = tokens * (3 * sum(spec.qkv_widths) + spec.qkv_widths[0]) * FLOAT + scores
        layer = tokens * self._layer_kept + max(attention, tokens * (self._layer_kept + 4 * spec.mlp * size))
        embedding = 0 if size == FLOAT else spec.vocab * spec.hidden * size  # if there are no masters
        if self.adapter:  # no gradient of the head's size is formed
            return kept + max(head, layer)
        return max(kept + head + (0 if size == FLOAT else self._head_product), kept + layer, embedding)

    def _scores(self, queries: int, keys: int) -> int:
        """What the reference attention holds for a tile of a sequence."""
        return 5 * self.spec.heads * min(queries * keys, max(TILE_SCORES, keys)) * FLOAT

    @property
    def _head_product(self) -> int:
        """torch's kernels add a bfloat16 product to a float32 gradient in two steps, and the CPU widens it between."""
        return self.spec.vocab * self.spec.hidden * (self.dtype.itemsize + (FLOAT if self.device.type == "cpu" else 0))

    @property
    def _layer_forward(self) -> int:
        """The most that a layer holds for a token when nothing is kept."""
        spec = self.spec
        return (4 * spec.hidden + 4 * sum(spec.qkv_widths) + 4 * spec.mlp) * self.dtype.itemsize

    @property
    def _layer_kept(self) -> int:
        """What backward needs of a layer, for each token of a micro-batch."""
        spec, size = self.spec, self.dtype.itemsize
        query, key, _ = spec.qkv_widths
        fed = 2 * (spec.hidden + spec.mlp + query + key) * size + spec.heads * FLOAT
        if spec.qk_norm:
            fed += (query + key) * 2 * FLOAT + key * size + (spec.heads + spec.kv_heads) * FLOAT
        return fed


@dataclass(frozen=True)
class TransformersFootprint(Footprint):
    """It takes every layer for one of attention and an MLP, written as transformers writes Llama's."""

    spec: TransformersSpec

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.spec.skeleton.parameters())

    @cached_property
    def weights(self) -> int:
        quantised = sum(map(math.prod, linear_modules(self.spec.skeleton).values())) if self.spec.quantize else 0
        return int((self.parameters - quantised + (self.adapter or 0)) * self.dtype.itemsize + quantised * NF4)

    def capacity(self, wanted: CacheShape, cache_gib: float) -> CacheShape:
        """Every row has a copy of its prompt."""
        return super().capacity(replace(wanted, prompts=wanted.rows), cache_gib)

    def engine(self, capacity: CacheShape) -> int:
        return 0  # a wave's cache ends with it

    def sampling(self, capacity: CacheShape) -> int:
        spec, size = self.spec, self.dtype.itemsize
        cache = capacity.tokens * token_bytes(spec, self.dtype)
        prefill = min(capacity.rows * capacity.prompt_span, max(WAVE_TOKENS, capacity.prompt_span)) * self._layer_kept
        # A layer's cache is copied when it grows, and again for each query head.
        decode = capacity.tokens * 3 * spec.heads * spec.head_dim * size + capacity.rows * 6 * spec.vocab * FLOAT
        return cache + max(prefill, decode) + self._matrix

    def update(self, step: CacheShape, micro_batch_tokens: int, recompute: bool) -> int:
        spec, size, row = self.spec, self.dtype.itemsize, step.prompt_span + step.suffix_span
        shared = batch_tokens(step, step.rows) + step.rows * prompt_copy_cost(step.prompt_span)
        whole = shared if spec.appends and not recompute else step.rows * row
        tokens = max(min(micro_batch_tokens, whole), row)
        kept = tokens * (
            spec.layers * (spec.hidden * size if recompute else self._layer_kept) + 4 * spec.hidden * FLOAT
        )
        chunk = chunk_tokens(self.device, tokens)
        head = spec.vocab * (3 * chunk * size + 3 * min(chunk, block_rows(self.device)) * FLOAT)
        gradient = 0 if self.adapter else spec.vocab * spec.hidden * (size + FLOAT * (size < FLOAT))
        return kept + max(head + gradient, 2 * tokens * self._layer_kept + self._matrix)

    @property
    def _layer_kept(self) -> int:
        """What backward needs of a layer, for each token."""
        spec = self.spec
        return (
            4 * spec.hidden + 4 * spec.heads * spec.head_dim + 4 * spec.mlp
        ) * self.dtype.itemsize + 2 * spec.hidden * FLOAT

    @property
    def _matrix(self) -> int:
        """A quantised matrix is unpacked for each product."""
        return self.spec.hidden * self.spec.mlp * FLOAT if self.spec.quantize else 0


def footprint_of(folder: ModelFolder, device: torch.device, dtype: torch.dtype, **training: Any) -> Footprint:
    kind: type[Footprint] = NativeFootprint if isinstance(folder.spec, DecoderSpec) else TransformersFootprint
    return kind(folder.spec, device, dtype, adapter=folder.lora.size if folder.lora else None, **training)


def batch_tokens(step: CacheShape, rollouts: int) -> int:
    """What that many of the step's rollouts count for in a micro-batch, at their longest."""
    prompts = -(-rollouts * step.prompts // step.rows)
    return prompts * step.prompt_span + rollouts * step.suffix_span
