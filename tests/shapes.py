"""The shapes of real models, and small ones with the same awkward features."""

import json
from dataclasses import replace

import torch

from rlvr.doctor.stand_in import sized_like, write_random
from rlvr.models.spec import DecoderSpec


def shape(vocab, hidden, mlp, layers, heads, kv_heads, head_dim, **changes):
    frequencies = tuple(1e6 ** (-index / head_dim) for index in range(0, head_dim, 2))
    flags = dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), False)
    sizes = vocab, hidden, mlp, layers, heads, kv_heads, head_dim
    plain = DecoderSpec(*sizes, 32_768, 1e-6, **flags, tied=True, rope_frequencies=frequencies, rope_scale=1.0)
    return replace(plain, **changes)


SHAPES = {
    "qwen3": shape(151_936, 1024, 3072, 28, 16, 8, 128, qk_norm=True),  # Qwen3-0.6B
    "qwen2": shape(151_936, 896, 4864, 24, 14, 2, 64, qkv_bias=True),  # Qwen2.5-0.5B
    "smollm2": shape(49_152, 576, 1536, 30, 9, 3, 64),  # SmolLM2-135M
    "small": shape(4096 + 128, 64, 96, 2, 4, 2, 32, qk_norm=True),
    # No size is a power of two, and the vocabulary is odd.
    "odd": shape(4099, 72, 1100, 2, 9, 3, 24, qkv_bias=True, out_bias=True, mlp_bias=True, rope_scale=1.2),
}
QWEN3 = SHAPES["qwen3"]


def write_random_model(folder, spec, device="cpu", tokens=None, prompt_length=32):
    """A Qwen3 of this shape with no stop token, and problems.jsonl for it. Output rows from `tokens` on have none."""
    write_random(folder, sized_like(spec), torch.device(device), tokens)
    prompts = torch.randint(tokens or spec.vocab, (64, prompt_length)).tolist()
    problems = [{"problem": " ".join(map(str, ids))} for ids in prompts]
    (folder / "problems.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    return folder
