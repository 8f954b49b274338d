"""The shape of a decoder, read from a transformers config."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlvr.errors import UserError

FAMILIES = ("qwen3", "qwen2", "llama")
# The other kinds change their frequencies with the sequence's length, which would invalidate the cache.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class DecoderSpec:
    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    pad_id: int | None = None

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim


def unsupported(name: str, feature: str) -> UserError:
    return UserError(
        f"model.name={name} is not supported: it {feature}. "
        "Choose an unquantised Qwen3, Qwen2 or Llama model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def decoder_spec(config: Any, name: str) -> DecoderSpec:
    """Refuses every feature of `config` that the decoder would otherwise silently ignore."""
    rope_type = config.rope_parameters["rope_type"]
    refusals = {
        "is quantised": getattr(config, "quantization_config", None),
        f"uses the activation {config.hidden_act}": config.hidden_act != "silu",
        f"uses {rope_type} RoPE scaling": rope_type not in ROPE_TYPES,
        "rotates only part of each head": config.rope_parameters.get("partial_rotary_factor", 1) != 1,
        "uses sliding-window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
    }
    for feature, present in refusals.items():
        if present:
            raise unsupported(name, feature)

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope_type == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)
    qwen2 = config.model_type == "qwen2"
    return DecoderSpec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        mlp=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        qk_norm=config.model_type == "qwen3",
        qkv_bias=qwen2 or config.attention_bias,
        out_bias=not qwen2 and config.attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        tied=config.tie_word_embeddings,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
        pad_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
    )
