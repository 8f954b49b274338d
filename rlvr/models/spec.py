"""A model's shape, read from its transformers config, and which back end can run it."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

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


@dataclass(frozen=True)
class TransformersSpec:
    """A model that transformers' own code runs. Its sizes serve to plan memory."""

    config: Any
    vocab: int
    context: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    trust_remote_code: bool
    quantize: str | None

    @cached_property
    def appends(self) -> bool:
        """Whether its cache only grows, as attention's does. A gradient cannot pass state that is overwritten."""
        try:
            layers = DynamicCache(config=self.config).layers
        except (AttributeError, KeyError, ValueError):  # a model's own code may have a cache of its own
            return False
        return bool(layers) and {type(layer) for layer in layers} <= {DynamicLayer, DynamicSlidingWindowLayer}

    @cached_property
    def skeleton(self) -> Any:
        """The model with no weights."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code
            )


def native_objection(config: Any) -> str | None:
    """Why our decoder cannot run this model. It names every feature that would otherwise be ignored in silence."""
    if config.model_type not in FAMILIES or getattr(config, "auto_map", None):
        return f"has the architecture {config.model_type}"
    rope_type = config.rope_parameters["rope_type"]
    objections = {
        f"uses the activation {config.hidden_act}": config.hidden_act != "silu",
        f"uses {rope_type} RoPE scaling": rope_type not in ROPE_TYPES,
        "rotates only part of each head": config.rope_parameters.get("partial_rotary_factor", 1) != 1,
        "uses sliding-window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
    }
    return next((feature for feature, present in objections.items() if present), None)


def check_causal(config: Any, name: str) -> None:
    encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    own_code = getattr(config, "auto_map", ())
    known = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in own_code
    kinds = {"an encoder-decoder": config.is_encoder_decoder, "an encoder": encoder, "no causal model": not known}
    if kind := next((kind for kind, holds in kinds.items() if holds), None):
        raise UserError(
            f"model.name={name} is {kind} ({config.model_type}), and only a model that continues text can be trained. "
            "Choose a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"model.name={name} is stored quantised. Give its original, with model.quantize=nf4 and lora.rank=16."
        )


def transformers_spec(config: Any, trust_remote_code: bool, quantize: str | None) -> TransformersSpec:
    text = config.get_text_config()

    def size(*names: str, default: int) -> int:
        found = next(filter(None, (getattr(text, name, None) for name in names)), default)
        return max(found) if isinstance(found, list) else found

    hidden, heads = text.hidden_size, size("num_attention_heads", default=1)
    mlp = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden) * size("num_experts_per_tok", default=1)
    context = size("max_position_embeddings", "max_seq_len", default=2**20)
    rope, original = getattr(text, "rope_parameters", None) or {}, "original_max_position_embeddings"
    if rope.get("rope_type") == "longrope":  # past this it switches its frequencies, and its cache would be wrong
        context = rope.get(original) or size(original, default=context)
    return TransformersSpec(
        config=config,
        vocab=text.vocab_size,
        context=context,
        hidden=hidden,
        mlp=mlp,
        layers=text.num_hidden_layers,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_dim=size("head_dim", default=hidden // heads),
        trust_remote_code=trust_remote_code,
        quantize=quantize,
    )


def decoder_spec(config: Any) -> DecoderSpec:
    """Of a config that `native_objection` has nothing against."""
    rope_type = config.rope_parameters["rope_type"]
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
