"""Compares the update's kernels, and their gradients, with their torch references at a model's own shapes."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rlvr.kernels.difference import FLOAT32_LIMIT, Difference, relative_error
from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels
from rlvr.kernels.reference.linear import unchanged
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.models.spec import DecoderSpec

Normal = Callable[..., Tensor]  # random numbers of a shape, on the device and in the type that are checked
_ROWS = 12
_LENGTHS = (70, 1, 0, 66), (3, 9)  # of two prompts and their completions: within a tile of attention, and across two


@torch.no_grad()
def update_differences(
    layer: LayerKernels, logprobs: LogprobKernels, spec: DecoderSpec, device: torch.device, dtype: torch.dtype
) -> list[Difference]:
    generator, rounding = torch.Generator(device).manual_seed(0), max(FLOAT32_LIMIT, 8 * torch.finfo(dtype).eps)

    def normal(*shape: int) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype).normal_(generator=generator)

    return [*_logprobs(logprobs, spec.vocab, rounding / 4, normal), *_layer(layer, spec, rounding / 2, normal)]


def _logprobs(fast: LogprobKernels, vocab: int, limit: float, normal: Normal) -> Iterator[Difference]:
    logits, upstream = 3 * normal(_ROWS, vocab), normal(_ROWS).float()
    mask, targets = upstream.new_zeros(vocab), normal(_ROWS, vocab - 1).argmax(dim=1)
    mask[-1] = -1e30
    both, given = (fast, LogprobKernels()), (mask, targets, 0.8)
    forward = relative_error(*(kernels.forward(logits.clone(), *given) for kernels in both))
    backward = relative_error(*(kernels.backward(logits.clone(), *given, upstream) for kernels in both))
    yield Difference("log-probabilities in the update", forward, FLOAT32_LIMIT)
    yield Difference("gradients in the update", backward, limit)


def _layer(fast: LayerKernels, spec: DecoderSpec, limit: float, normal: Normal) -> Iterator[Difference]:
    """Each operation of the update's layers, with its gradients."""
    tokens = sum(map(sum, _LENGTHS))

    def compare(name: str, operation: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> Difference:
        found, upstream = [], None
        for kernels in (fast, REFERENCE_LAYER):
            with torch.enable_grad():
                outputs = operation(kernels, *(x.requires_grad_() for x in inputs))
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
        lambda kernels, x: (kernels.project(x, weight, None, unchanged, kernels.add_product, None),),
        normal(_ROWS + 1, spec.mlp),
    )
    left, right = normal(tokens, spec.mlp).T, normal(tokens, spec.hidden)
    total = normal(spec.mlp, spec.hidden).float() * tokens**0.5
    expected = total + left.float() @ right.float()
    fast.add_product(total, left, right)
    yield Difference("sums of the update's matmul", relative_error(total, expected), limit)
