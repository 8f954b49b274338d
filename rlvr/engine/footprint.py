"""Upper estimates of the bytes that each part of a run holds. They hold for torch's kernels, which need the most."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from rlvr.config.training import OptimConfig, RolloutConfig
from rlvr.engine.cache import BLOCK_SIZE, CacheShape, Capacity, plan_capacity, rollouts_held, token_bytes
from rlvr.engine.drafts import SOURCES, PassCost, largest_pass
from rlvr.engine.runner import PREFILL_TOKENS
from rlvr.engine.state import slot_count
from rlvr.engine.waves import WAVE_TOKENS
from rlvr.kernels.head import chunk_tokens
from rlvr.kernels.reference.attention import TILES_AT_ONCE
from rlvr.kernels.reference.decoding import REFERENCE_DECODING
from rlvr.kernels.reference.draw import ROWS_AT_ONCE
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
    rollout: RolloutConfig = field(default_factory=RolloutConfig)

    @property
    def weights(self) -> int:
        return (self.parameters + (self.adapter or 0)) * self.dtype.itemsize

    @property
    def state(self) -> int:
        """The weights, and for each that is trained a gradient, AdamW's two moments and perhaps a float32 master."""
        width = FLOAT if self.optim.master_weights else self.dtype.itemsize
        shared = (2 if self.optim.state == "8bit" else 2 * width) + (FLOAT if width > self.dtype.itemsize else 0)
        return self.weights + int((self.adapter or self.parameters) * (width + shared / self.ranks))

    @property
    def gradients(self) -> int:
        """Their part of `state`."""
        return (self.adapter or self.parameters) * (FLOAT if self.optim.master_weights else self.dtype.itemsize)

    def capacity(self, wanted: CacheShape, cache_gib: float) -> Capacity:
        """As much of `wanted` as a cache of that size holds."""
        return plan_capacity(wanted, token_bytes(self.spec, self.dtype), cache_gib, self.device)

    @property
    @abstractmethod
    def parameters(self) -> int: ...

    @abstractmethod
    def engine(self, capacity: Capacity) -> int:
        """What is held for as long as an engine lasts."""

    @abstractmethod
    def sampling(self, wanted: CacheShape, capacity: Capacity) -> int:
        """What is held only while an engine runs."""

    @abstractmethod
    def update(self, step: CacheShape, micro_batch_tokens: int, recompute: bool) -> int:
        """The fullest micro-batch of a step with these rollouts. One rollout is never split."""

    @property
    @abstractmethod
    def _layer_kept(self) -> int:
        """What backward needs of a layer, for each token of a micro-batch."""

    def _kept(self, tokens: int, recompute: bool) -> int:
        """From a micro-batch's forward pass until its backward pass."""
        layer = self.spec.hidden * self.dtype.itemsize if recompute else self._layer_kept
        return tokens * (self.spec.layers * layer + 4 * self.spec.hidden * FLOAT)

    def _head(self, tokens: int, copies: int) -> int:
        """That many copies of a chunk's logits, and the rows of them that are held in float32."""
        chunk = chunk_tokens(self.device, tokens)
        wide = 3 * min(chunk, block_rows(self.device)) * FLOAT
        return self.spec.vocab * (copies * chunk * self.dtype.itemsize + wide)


@dataclass(frozen=True)
class NativeFootprint(Footprint):
    spec: DecoderSpec

    @cached_property
    def parameters(self) -> int:
        return sum(map(torch.numel, Decoder(self.spec, torch.device("meta"), self.dtype).parameters()))

    def engine(self, capacity: Capacity) -> int:
        """The pool, the slots, and a pass's temporaries, which a CUDA graph never gives back."""
        slots = capacity.span * (slot_count(capacity.rows) * 17 + self.spec.head_dim * self.dtype.itemsize)
        return (capacity.tokens + BLOCK_SIZE) * token_bytes(self.spec, self.dtype) + slots + self._pass(capacity)

    def sampling(self, wanted: CacheShape, capacity: Capacity) -> int:
        """A prefill's activations, or those of the plain pass that precedes a capture."""
        width = REFERENCE_DECODING.prefill_width
        tiles = min(PREFILL_TOKENS // width, capacity.rows * -(-capacity.span // width))
        prefill = tiles * width * self._layer_forward + self._attention(tiles, width, capacity.span)
        return max(prefill, self._pass(capacity) if self.device.type == "cuda" else 0)

    def _pass(self, capacity: Capacity) -> int:
        """The largest of its stages."""
        spec, cost = self.spec, PassCost.on(self.device, self.dtype)
        width, tokens, looking = largest_pass(self.rollout.speculate, cost, capacity.rows)
        lookup = looking * SOURCES * capacity.span * 24
        layers = tokens * self._layer_forward + self._attention(capacity.rows, width, capacity.span)
        logits = tokens * spec.vocab * (self.dtype.itemsize + (2 * FLOAT if self.rollout.top_k else 0))
        return max(lookup, layers, logits + min(tokens, ROWS_AT_ONCE) * 5 * spec.vocab * FLOAT)

    def _attention(self, tiles: int, width: int, span: int) -> int:
        """torch's gathers the keys and values of some tiles, and masks their scores."""
        spec, size = self.spec, self.dtype.itemsize
        gathered = 2 * spec.qkv_widths[1] * size + width * spec.heads // spec.kv_heads * (1 + size)
        return span * (min(tiles, TILES_AT_ONCE) * gathered + tiles * 32)

    def update(self, step: CacheShape, micro_batch_tokens: int, recompute: bool) -> int:
        spec, size = self.spec, self.dtype.itemsize
        tokens = max(min(micro_batch_tokens, batch_tokens(step, step.rows)), batch_tokens(step, 1))
        kept = self._kept(tokens, recompute)
        # Backward goes through these three in turn.
        head = self._head(tokens, copies=1)
        scores = self._scores(step.span)
        attention = tokens * (3 * sum(spec.qkv_widths) + spec.qkv_widths[0]) * FLOAT + scores
        layer = tokens * self._layer_kept + max(attention, tokens * (self._layer_kept + 4 * spec.mlp * size))
        embedding = 0 if size == FLOAT else spec.vocab * spec.hidden * size  # if there are no masters
        if self.adapter:  # no gradient of the head's size is formed
            return kept + max(head, layer)
        return max(kept + head + (0 if size == FLOAT else self._head_product), kept + layer, embedding)

    def _scores(self, length: int) -> int:
        """What the reference attention holds for a tile of a sequence."""
        return 5 * self.spec.heads * min(length**2, max(TILE_SCORES, length)) * FLOAT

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

    def capacity(self, wanted: CacheShape, cache_gib: float) -> Capacity:
        """Every row has a whole cache of its own."""
        alone = replace(wanted, prompts=wanted.rows, episodes=False)
        capacity = super().capacity(alone, cache_gib)
        return replace(capacity, rows=rollouts_held(alone, capacity))

    def engine(self, capacity: Capacity) -> int:
        return 0  # a wave's cache ends with it

    def sampling(self, wanted: CacheShape, capacity: Capacity) -> int:
        spec, size = self.spec, self.dtype.itemsize
        tokens, read = capacity.rows * capacity.span, capacity.span if wanted.episodes else wanted.prompt_span
        cache = tokens * token_bytes(spec, self.dtype)
        prefill = min(capacity.rows * read, max(WAVE_TOKENS, read)) * self._layer_kept
        # A layer's cache is copied when it grows, and again for each query head.
        decode = tokens * 3 * spec.heads * spec.head_dim * size + capacity.rows * 6 * spec.vocab * FLOAT
        return cache + max(prefill, decode) + self._matrix

    def update(self, step: CacheShape, micro_batch_tokens: int, recompute: bool) -> int:
        spec, size, row = self.spec, self.dtype.itemsize, step.span
        shared = batch_tokens(step, step.rows) + step.rows * prompt_copy_cost(step.prompt_span)
        whole = shared if spec.appends and not recompute else step.rows * row
        tokens = max(min(micro_batch_tokens, whole), row)
        kept, head = self._kept(tokens, recompute), self._head(tokens, copies=3)
        gradient = 0 if self.adapter else spec.vocab * spec.hidden * (size + FLOAT * (size < FLOAT))
        return kept + max(head + gradient, 2 * tokens * self._layer_kept + self._matrix)

    @property
    def _layer_kept(self) -> int:
        spec = self.spec
        return 4 * (spec.hidden + spec.heads * spec.head_dim + spec.mlp) * self.dtype.itemsize + 2 * spec.hidden * FLOAT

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
