"""Compares the Triton or C kernels, and the update's gradients, with their torch references at a model's own shapes.

The weights are random and two layers deep. The verdict therefore depends on the kernels and the device, not on how
much a trained model magnifies rounding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from rlvr.engine.cache import BLOCK_SIZE, Capacity
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.state import DecodeState
from rlvr.kernels.cpu.decoding import c_decoding
from rlvr.kernels.cpu.update import update_kernels
from rlvr.kernels.reference.attention import Tiles
from rlvr.kernels.reference.decoding import REFERENCE_DECODING, DecodeKernels
from rlvr.kernels.reference.draw import Rule, draw
from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels
from rlvr.kernels.reference.linear import AddProduct, unchanged
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.models.decoder import Decoder
from rlvr.models.spec import DecoderSpec

TRITON_NEEDS, C_NEEDS = "Linux, a C compiler and Python's headers", "a C compiler with OpenMP, such as gcc"
_FLOAT32_LIMIT = 1e-4
_ROWS, _SPAN = 12, 200
_LENGTHS = (70, 1, 0, 66), (3, 9)  # of two prompts and their completions: within a tile of attention, and across two
_RULES = {"top-p": Rule(0.8, 0.7, 1.0), "top-k": Rule(0.8, 1.0, 0.8, top_k=5), "greedy": Rule(0.0, 1.0, 1.0)}

Normal = Callable[..., Tensor]  # random numbers of a shape, on the device and in the type that are checked


@dataclass(frozen=True)
class Difference:
    name: str
    size: float  # relative to the reference's result
    limit: float

    @property
    def acceptable(self) -> bool:
        return self.size <= self.limit  # never for NaN


@torch.no_grad()
def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected.double()).norm() / expected.double().norm())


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
    # Attention is compiled anew for rows that are too many to be split, and for tiles as wide as a prompt's.
    shapes = product((3, attention.PROGRAMS // (2 * spec.kv_heads) + 1), (1, TRITON_DECODING.prefill_width))
    return [
        *(found for rows, width in shapes for found in _pass(TRITON_DECODING, model, rows, width, generator)),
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
        *_pass(fast, model, 9, 4, generator),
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


def _rounding(dtype: torch.dtype) -> float:
    return max(_FLOAT32_LIMIT, 8 * torch.finfo(dtype).eps)  # two layers' rounding comes to under 2


def _pass(
    fast: DecodeKernels, model: Decoder, rows: int, width: int, generator: torch.Generator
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
        yield Difference(f"{name} of {rows} rows of {width}", relative_error(ours, theirs), _rounding(model.dtype))


def _draws(fast: DecodeKernels, model: Decoder, generator: torch.Generator) -> Iterator[Difference]:
    """From the same logits, the same random numbers must give the same tokens."""
    logits = model.head.new_empty(_ROWS, model.spec.vocab).normal_(0.0, 3.0, generator=generator)
    keys, counters = (torch.randint(most, (_ROWS,), generator=generator, device=model.device) for most in (2**62, 1000))
    for name, rule in _RULES.items():
        both = [kernel(logits, model.logit_mask, rule, keys, counters) for kernel in (fast.draw, draw)]
        same = (both[0].tokens == both[1].tokens) & (both[0].accepted == both[1].accepted)
        # One random number may fall within rounding of the boundary between two tokens.
        yield Difference(f"{name} tokens", int((~same).sum()) / _ROWS, 1 / _ROWS)
        ours, theirs = (torch.stack([drawn.logprobs[same], drawn.entropies[same]]) for drawn in both)
        yield Difference(f"{name} log-probabilities and entropies", relative_error(ours, theirs), _FLOAT32_LIMIT)


@torch.no_grad()
def update_differences(
    layer: LayerKernels, logprobs: LogprobKernels, spec: DecoderSpec, device: torch.device, dtype: torch.dtype
) -> list[Difference]:
    generator, rounding = torch.Generator(device).manual_seed(0), _rounding(dtype)

    def normal(*shape: int) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype).normal_(generator=generator)

    return [
        *_logprobs(logprobs, spec.vocab, rounding / 4, normal),
        *_layer(layer, spec, rounding / 2, normal),
        _sums(logprobs.add_product, spec, rounding / 2, normal),
    ]


def _logprobs(fast: LogprobKernels, vocab: int, limit: float, normal: Normal) -> Iterator[Difference]:
    logits, upstream = 3 * normal(_ROWS, vocab), normal(_ROWS).float()
    mask, targets = upstream.new_zeros(vocab), normal(_ROWS, vocab - 1).argmax(dim=1)
    mask[-1] = -1e30
    both, given = (fast, LogprobKernels()), (mask, targets, 0.8)
    forward = relative_error(*(kernels.forward(logits.clone(), *given) for kernels in both))
    backward = relative_error(*(kernels.backward(logits.clone(), *given, upstream) for kernels in both))
    yield Difference("log-probabilities in the update", forward, _FLOAT32_LIMIT)
    yield Difference("gradients in the update", backward, limit)


def _layer(fast: LayerKernels, spec: DecoderSpec, limit: float, normal: Normal) -> Iterator[Difference]:
    """Each operation of the update's layers, with its gradients."""
    tokens = sum(map(sum, _LENGTHS))

    def compare(name: str, operation: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> Difference:
        found, upstream = [], None
        for kernels in (fast, REFERENCE_LAYER):
            with torch.enable_grad():
                outputs = operation(kernels, *(tensor.requires_grad_() for tensor in inputs))
            upstream = upstream or [normal(*output.shape) for output in outputs]
            found.append([*outputs, *torch.autograd.grad(outputs, inputs, upstream)])
        worst = torch.tensor([relative_error(*pair) for pair in zip(*found, strict=True)]).max()  # NaN, if any is
        return Difference(f"results and gradients of the update's {name}", float(worst), limit)

    cos, sin = normal(2, tokens, 1, spec.head_dim // 2)
    angles = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
    yield compare(
        "RoPE",
        lambda kernels, qkv, *norms: kernels.split_heads(qkv, spec.kv_heads, *angles, norms or None, spec.norm_eps),
        normal(tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim),
        *(normal(spec.head_dim) for _ in range(2 * spec.qk_norm)),
    )
    yield compare(
        "attention",
        lambda kernels, *heads: (kernels.attention(_LENGTHS, cos.device)(*heads),),
        *(normal(tokens, heads, spec.head_dim) for heads in (spec.heads, spec.kv_heads, spec.kv_heads)),
    )
    yield compare("SwiGLU", lambda kernels, gate_up: (kernels.swiglu(gate_up),), normal(_ROWS, 2 * spec.mlp))
    yield compare(
        "RMSNorm",
        lambda kernels, x, weight: (kernels.rms_norm(x, weight, spec.norm_eps),),
        *(normal(_ROWS, spec.hidden), normal(spec.hidden)),
    )

    weight = normal(spec.hidden, spec.mlp) * spec.mlp**-0.5
    yield compare(
        "matmul",
        lambda kernels, x: (kernels.project(x, weight, None, unchanged, None),),
        normal(_ROWS + 1, spec.mlp),
    )


def _sums(add_product: AddProduct, spec: DecoderSpec, limit: float, normal: Normal) -> Difference:
    """The one kernel that adds to the gradients of the layers' weights and of the head."""
    tokens = sum(map(sum, _LENGTHS))
    left, right = normal(tokens, spec.mlp).T, normal(tokens, spec.hidden)
    total = normal(spec.mlp, spec.hidden).float() * tokens**0.5
    expected = total + left.float() @ right.float()
    add_product(total, left, right)
    return Difference("sums of the update's matmul", relative_error(total, expected), limit)
