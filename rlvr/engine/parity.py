"""Compares the Triton or C kernels with their torch references at a model's own shapes.

The weights are random and two layers deep. The verdict therefore depends on the kernels and the device, not on how
much a trained model magnifies rounding.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from rlvr.engine.cache import BLOCK_SIZE, Capacity
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.state import DecodeState
from rlvr.engine.update_parity import update_differences
from rlvr.kernels.cpu.decoding import c_decoding
from rlvr.kernels.cpu.update import update_kernels
from rlvr.kernels.difference import FLOAT32_LIMIT, Difference, relative_error
from rlvr.kernels.reference.attention import Tiles
from rlvr.kernels.reference.decoding import REFERENCE_DECODING, DecodeKernels
from rlvr.kernels.reference.draw import Rule, draw
from rlvr.models.decoder import Decoder
from rlvr.models.spec import DecoderSpec

_DRAWS, _SPAN = 12, 200
_RULES = {"top-p": Rule(0.8, 0.7, 1.0), "top-k": Rule(0.8, 1.0, 0.8, top_k=5), "greedy": Rule(0.0, 1.0, 1.0)}


@torch.no_grad()
def triton_differences(spec: DecoderSpec, device: torch.device, dtype: torch.dtype) -> list[Difference]:
    """Runs every kernel, so one that cannot be built raises here."""
    from rlvr.kernels.triton import attention
    from rlvr.kernels.triton.decoding import TRITON_DECODING
    from rlvr.kernels.triton.layer import TRITON_LAYER
    from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS

    generator = torch.Generator(device).manual_seed(0)
    model = random_decoder(replace(spec, layers=2, tied=True), dtype, generator)
    model.logit_mask[-1] = -1e30
    rounding = max(FLOAT32_LIMIT, 8 * torch.finfo(dtype).eps)  # two layers' rounding comes to under 2
    unsplit = attention.PROGRAMS // (2 * spec.kv_heads) + 1  # too many rows for attention to split them
    return [
        *_pass(TRITON_DECODING, model, 3, 4, rounding, generator),
        *_pass(TRITON_DECODING, model, unsplit, 1, rounding, generator),
        *_pass(TRITON_DECODING, model, 3, TRITON_DECODING.prefill_width, rounding, generator),
        *_draws(TRITON_DECODING, model, generator),
        *update_differences(TRITON_LAYER, TRITON_LOGPROBS, spec, device, dtype),
    ]


@torch.no_grad()
def c_differences(spec: DecoderSpec) -> list[Difference]:
    """The head runs the layers' matmul, so a few tokens stand in for the vocabulary."""
    generator = torch.Generator().manual_seed(0)
    model = random_decoder(replace(spec, layers=2, tied=True, vocab=768), torch.float32, generator)
    fast = c_decoding(spec.head_dim)
    return [
        *_pass(fast, model, 9, 4, FLOAT32_LIMIT, generator),
        *_draws(fast, model, generator),
        *update_differences(*update_kernels(spec.head_dim), spec, model.device, model.dtype),
    ]


@torch.no_grad()
def random_decoder(spec: DecoderSpec, dtype: torch.dtype, generator: torch.Generator) -> Decoder:
    """Scaled so that every part matters to the result, and logits spread as a trained model's do."""
    model = Decoder(spec, generator.device, dtype)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(float("norm" in name), 0.2, generator=generator)
        else:
            weight.normal_(0.0, (1 if "layers" in name else 3) * weight.shape[1] ** -0.5, generator=generator)
    return model


def random_pass(model: Decoder, rows: int, width: int, generator: torch.Generator) -> tuple[DecodeState, Tiles]:
    """Rows of any length in scattered blocks, of up to `width` new tokens. The second is idle. Unused cache is NaN."""
    device, blocks = model.device, -(-_SPAN // BLOCK_SIZE)
    state = DecodeState(model.spec, Capacity(rows, _SPAN, rows * blocks), width, device, model.dtype)
    slots = torch.arange(rows, 0, -1, device=device)
    state.table[slots] = 1 + torch.randperm(rows * blocks, generator=generator, device=device).view(rows, blocks)
    starts, counts = (
        torch.randint(most, (rows,), generator=generator, device=device) for most in (_SPAN - width, width)
    )
    counts += 1
    counts[0], counts[1:2], starts[2:3] = width, 0, 0
    tiles = Tiles(state.table, BLOCK_SIZE, slots, starts, counts, width, _SPAN)
    cached = tiles.read[torch.arange(_SPAN, device=device) < (starts * (counts > 0))[:, None]]
    state.cache.fill_(torch.nan)
    state.cache[:, :, cached] = state.cache[:, :, cached].normal_(generator=generator)
    return state, tiles


def _pass(
    fast: DecodeKernels, model: Decoder, rows: int, width: int, limit: float, generator: torch.Generator
) -> Iterator[Difference]:
    state, tiles = random_pass(model, rows, width, generator)
    tokens = torch.randint(model.spec.vocab, (rows, width), generator=generator, device=model.device)
    before, real, found = state.cache.clone(), tiles.written > 0, []
    unused = before[0, 0, BLOCK_SIZE:, 0, 0].isnan()
    for kernels in (fast, REFERENCE_DECODING):
        state.cache.copy_(before)
        hidden = ModelRunner(model, state, Sampling(0.0, 1.0, 1.0, (), 1), kernels).read(tokens, tiles)
        found.append((state.cache[:, :, BLOCK_SIZE:][:, :, unused].nan_to_num(0.0), hidden[real]))
    for name, ours, theirs in zip(("keys and values", "hidden states"), *found, strict=True):
        yield Difference(f"{name} of {rows} rows of {width}", relative_error(ours, theirs), limit)


def _draws(fast: DecodeKernels, model: Decoder, generator: torch.Generator) -> Iterator[Difference]:
    """From the same logits, the same random numbers must give the same tokens."""
    logits = model.head.new_empty(_DRAWS, model.spec.vocab).normal_(0.0, 3.0, generator=generator)
    keys, counters = (
        torch.randint(most, (_DRAWS,), generator=generator, device=model.device) for most in (2**62, 1000)
    )
    for name, rule in _RULES.items():
        both = [kernel(logits, model.logit_mask, rule, keys, counters) for kernel in (fast.draw, draw)]
        same = (both[0].tokens == both[1].tokens) & (both[0].accepted == both[1].accepted)
        # One random number may fall within rounding of the boundary between two tokens.
        yield Difference(f"{name} tokens", int((~same).sum()) / _DRAWS, 1 / _DRAWS)
        ours, theirs = (torch.stack([each.logprobs[same], each.entropies[same]]) for each in both)
        yield Difference(f"{name} log-probabilities and entropies", relative_error(ours, theirs), FLOAT32_LIMIT)
