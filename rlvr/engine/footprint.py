"""Upper estimates of the bytes that each part of a run holds. They hold for torch's kernels, which need the most."""

from dataclasses import dataclass
from functools import cached_property

import torch

from rlvr.engine.cache import CacheShape, token_bytes
from rlvr.engine.scheduler import PREFILL_TOKENS
from rlvr.kernels.head import chunk_tokens
from rlvr.kernels.reference.logprobs import block_rows
from rlvr.models.batch import COPIES_PER_TOKEN, completion_cost
from rlvr.models.decoder import Decoder
from rlvr.models.spec import DecoderSpec

FLOAT = 4


@dataclass(frozen=True)
class Footprint:
    spec: DecoderSpec
    device: torch.device
    dtype: torch.dtype
    master_weights: bool = True
    has_reference: bool = False  # a second copy of the weights, for a KL term

    @cached_property
    def weights(self) -> int:
        return sum(each.nbytes for each in Decoder(self.spec, torch.device("meta"), self.dtype).parameters())

    @property
    def state(self) -> int:
        """Weights, gradient and AdamW's two moments; with masters, those four in float32 beside the weights."""
        if self.master_weights and self.dtype != torch.float32:
            return self.weights + 4 * FLOAT * self.weights // self.dtype.itemsize
        return 4 * self.weights

    def engine(self, capacity: CacheShape) -> int:
        """The cache, and a decode step's temporaries, which a CUDA graph never gives back."""
        spec = self.spec
        draw = 5 * spec.vocab * FLOAT + self._layer_forward
        scores = 3 * spec.heads * (capacity.prompt_span + capacity.suffix_span) * FLOAT
        one_layer_in_float32 = capacity.tokens * 2 * spec.qkv_widths[1] * FLOAT
        return capacity.tokens * token_bytes(spec, self.dtype) + capacity.rows * (draw + scores) + one_layer_in_float32

    def sampling(self, capacity: CacheShape) -> int:
        """What is held only while an engine runs: a prefill's activations."""
        tokens = max(min(PREFILL_TOKENS, capacity.prompts * capacity.prompt_span), capacity.prompt_span)
        return tokens * self._layer_forward

    def update(self, step: CacheShape, micro_batch_tokens: int, recompute: bool) -> int:
        """The fullest micro-batch of a step with these rollouts. One rollout is never split."""
        spec, size = self.spec, self.dtype.itemsize
        tokens = max(min(micro_batch_tokens, batch_tokens(step, step.rows)), batch_tokens(step, 1))
        inputs = spec.hidden * size
        kept = tokens * (spec.layers * (inputs if recompute else self._layer_kept) + 4 * spec.hidden * FLOAT)
        mask = step.suffix_span * (step.prompt_span + step.suffix_span) * FLOAT if self.device.type == "cpu" else 0
        # Backward goes through these three in turn.
        chunk = chunk_tokens(self.device, tokens)
        head = spec.vocab * (chunk * size + 3 * min(chunk, block_rows(self.device)) * FLOAT)
        layer = tokens * (2 * self._layer_kept + 4 * spec.mlp * size)
        embedding = 0 if size == FLOAT else spec.vocab * spec.hidden * size  # if there are no masters
        return mask + max(kept + head + (0 if size == FLOAT else self._head_product), kept + layer, embedding)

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
        # On CUDA, torch's attention is given keys and values for each query head.
        keys_and_values = 2 * (query if self.device.type == "cuda" else key) * size
        fed = (2 * spec.hidden + 2 * spec.mlp + 3 * query) * size + keys_and_values + spec.heads * FLOAT
        if spec.qk_norm:
            fed += (query + key) * 2 * FLOAT + key * size + (spec.heads + spec.kv_heads) * FLOAT
        return max(fed, COPIES_PER_TOKEN * keys_and_values)


def batch_tokens(step: CacheShape, rollouts: int) -> int:
    """What that many of the step's rollouts count for in a micro-batch, at their longest."""
    prompts = -(-rollouts * step.prompts // step.rows)
    return prompts * step.prompt_span + rollouts * completion_cost(step.prompt_span, step.suffix_span)
