from rlvr.models.spec import DecoderSpec

# Qwen3-0.6B
QWEN3 = DecoderSpec(
    vocab=151_936,
    hidden=1024,
    mlp=3072,
    layers=28,
    heads=16,
    kv_heads=8,
    head_dim=128,
    context=32_768,
    norm_eps=1e-6,
    qk_norm=True,
    qkv_bias=False,
    out_bias=False,
    mlp_bias=False,
    tied=True,
    rope_frequencies=(1.0,) * 64,
    rope_scale=1.0,
)
