"""Compares the Triton or C kernels with their torch references at a model's own shapes.

The weights are random and two layers deep. The verdict therefore depends on the kernels and the device, not on how
much a trained model magnifies rounding.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from rlvr.engine.c_runner import CRunner
from rlvr.engine.cache import CacheShape, DecodeState
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.update_parity import update_differences
from rlvr.kernels.cpu.update import update_kernels
from rlvr.kernels.difference import FLOAT32_LIMIT, Difference, relative_error
from rlvr.models.decoder import Decoder
from rlvr.models.spec import DecoderSpec

_GROUP_SIZE, _DRAWS = 4, 12


@torch.no_grad()
def triton_differences(spec: DecoderSpec, device: torch.device, dtype: torch.dtype) -> list[Difference]:
    """Runs every kernel, so one that cannot be built raises here."""
    from rlvr.engine.triton_runner import TritonRunner
    from rlvr.kernels.triton import attention
    from rlvr.kernels.triton.layer import TRITON_LAYER
    from rlvr.kernels.triton.logprobs import TRITON_LOGPROBS

    generator = torch.Generator(device).manual_seed(0)
    model = random_decoder(replace(spec, layers=2, tied=True), dtype, generator)
    model.logit_mask[-1] = -1e30
    rounding = max(FLOAT32_LIMIT, 8 * torch.finfo(dtype).eps)  # two layers' rounding comes to under 2
    unsplit = attention.PROGRAMS // (2 * spec.kv_heads) + 1  # too many rows for attention to split them
    return [
        *_step(TritonRunner, model, 3, rounding, generator),
        *_step(TritonRunner, model, unsplit, rounding, generator),
        *_draw(TritonRunner, model, "top-p", Sampling(0.8, 0.7, 1.0, (0,)), generator),
        *_draw(TritonRunner, model, "greedy", Sampling(0.0, 1.0, 1.0, (0,)), generator),
        *update_differences(TRITON_LAYER, TRITON_LOGPROBS, spec, device, dtype),
    ]


@torch.no_grad()
def c_differences(spec: DecoderSpec) -> list[Difference]:
    """The head runs the layers' matmul, so a few tokens stand in for the vocabulary."""
    generator = torch.Generator().manual_seed(0)
    model = random_decoder(replace(spec, layers=2, tied=True, vocab=64), torch.float32, generator)
    return [
        *_step(CRunner, model, 35, FLOAT32_LIMIT, generator),  # whole panels of rows, and a part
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


def random_state(model: Decoder, capacity: CacheShape, group_size: int, generator: torch.Generator) -> DecodeState:
    """Rows of all lengths in the midst of decoding, the second of them idle. Unused cache holds NaN."""
    state = DecodeState(model.spec, capacity, group_size, model.device, model.dtype)
    prompt_length = state.length.new_empty(capacity.prompts).random_(1, capacity.prompt_span + 1, generator=generator)
    state.assign_slots(list(reversed(range(capacity.rows))))
    state.prompt_length.copy_(prompt_length[state.slot_of_row // group_size])
    for field, low, high in (
        (state.length, 1, capacity.suffix_span),
        (state.tokens, 0, model.spec.vocab),
        (state.draws, 0, 1000),
        (state.key, -(2**63), 2**63 - 1),
    ):
        field.random_(low, high, generator=generator)
    state.active.fill_(True)[1:2] = False
    for cache, used in ((state.prompt_cache, prompt_length), (state.suffix_cache, state.length - 1)):
        unused = torch.arange(cache.shape[4], device=model.device) >= used[:, None]
        cache.normal_(generator=generator).masked_fill_(unused[:, None, :, None], torch.nan)
    return state


def reference_state(state: DecodeState) -> DecodeState:
    """A copy with zeros for NaN, since the reference multiplies unused cache by zero."""
    reference = copy.deepcopy(state)
    for cache in (reference.prompt_cache, reference.suffix_cache):
        cache.nan_to_num_(0.0)
    return reference


def _step(
    fast: type[ModelRunner], model: Decoder, rows: int, limit: float, generator: torch.Generator
) -> Iterator[Difference]:
    capacity, sampling = CacheShape(rows, -(-rows // _GROUP_SIZE), 70, 140), Sampling(0.8, 1.0, 0.8, ())
    state = random_state(model, capacity, _GROUP_SIZE, generator)
    reference, unused = reference_state(state), state.suffix_cache.isnan()
    hidden: list[Tensor] = []
    for runner in (fast(model, state, sampling), ModelRunner(model, reference, sampling)):
        # Stopped short of drawing, since logits that differ by rounding can give different tokens.
        runner.draw = lambda _, states: hidden.append(states[reference.active])  # type: ignore[method-assign,assignment]
        runner.decode(capacity)
    written = state.suffix_cache[unused].nan_to_num(0.0)
    yield Difference(f"keys and values of {rows} rows", relative_error(written, reference.suffix_cache[unused]), limit)
    yield Difference(f"hidden states of {rows} rows", relative_error(*hidden), limit)


def _draw(
    fast: type[ModelRunner], model: Decoder, name: str, sampling: Sampling, generator: torch.Generator
) -> Iterator[Difference]:
    """From the same logits, the same random numbers must give the same tokens."""
    state = random_state(model, CacheShape(_DRAWS, _DRAWS // _GROUP_SIZE, 1, 4), _GROUP_SIZE, generator)
    reference, hidden = reference_state(state), _hidden(model, generator)
    fast(model, state, sampling).draw(slice(0, _DRAWS), hidden)
    ModelRunner(model, reference, sampling).draw(slice(0, _DRAWS), hidden)
    same = (state.tokens == reference.tokens).all(dim=1) & (state.length == reference.length)
    same &= (state.active == reference.active) & (state.draws == reference.draws)
    # One random number may fall within rounding of the boundary between two tokens.
    yield Difference(f"{name} tokens", int((~same).sum()) / _DRAWS, 1 / _DRAWS)
    ours, theirs = (torch.stack([each.logprobs[same], each.entropies[same]]) for each in (state, reference))
    yield Difference(f"{name} log-probabilities and entropies", relative_error(ours, theirs), FLOAT32_LIMIT)


def _hidden(model: Decoder, generator: torch.Generator) -> Tensor:
    return model.embedding.new_empty(_DRAWS, model.spec.hidden).normal_(generator=generator)
