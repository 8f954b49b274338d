import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from rlvr.models.folder import open_model
from rlvr.models.weights import write_weights
from tests import tiny

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "qwen3": ("qwen3", {}),
    "qwen3-untied-biased": ("qwen3", {"tie_word_embeddings": False, "attention_bias": True}),
    "qwen3-yarn": (
        "qwen3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "qwen2": ("qwen2", {}),
    "qwen2-sharded": ("qwen2", {"shard_size": "10KB", "tie_word_embeddings": False}),
    "llama": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 1e-2}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "llama-bfloat16": ("llama", {"dtype": torch.bfloat16}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
}


def logits_of(model, tokens):
    def causal(layer, *qkv):
        query, key, value = (x.transpose(0, 1)[None] for x in qkv)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)[0].transpose(0, 1)

    return model(tokens, torch.arange(len(tokens)), causal) @ model.head.T + model.logit_mask


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_transformers(tmp_path, family, changes):
    folder = tiny.write_model(tmp_path, family, **changes)
    tokens = torch.randint(len(tiny.WORDS), (200,))
    expected = tiny.load_reference(folder)(tokens[None]).logits[0]
    model = tiny.load(folder)
    torch.testing.assert_close(logits_of(model, tokens), expected, atol=2e-5, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(logits_of(model, tokens), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_export_after_a_step_opens_whole_in_transformers(tmp_path, family, changes):
    """A tied head must stay one matrix."""
    folder = open_model(str(tiny.write_model(tmp_path / "base", family, **changes)))
    model = folder.load(tiny.CPU, torch.float32)
    learner = tiny.make_learner(model)
    tiny.learn(learner, [tiny.make_group([3, 4], [[5, 0], [6, 7, 0]], [1, 0])], [[(1.0,), (-1.0,)]], 1e-2)
    folder.export(tmp_path / "out", learner.optimizer.masters)

    reloaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert (reloaded.lm_head.weight is reloaded.model.embed_tokens.weight) == model.spec.tied
    tokens = torch.arange(20)
    torch.testing.assert_close(reloaded(tokens[None]).logits[0], logits_of(model, tokens), atol=2e-5, rtol=0)
    assert not torch.equal(model.embedding, tiny.load(tmp_path / "base").embedding)


def test_sharded_export_is_read_by_transformers_and_by_us(tmp_path, model_folder, model):
    weights = dict(model.named_parameters())
    open_model(str(model_folder)).export(tmp_path, weights)
    (tmp_path / "model.safetensors").unlink()
    write_weights(tmp_path, model.spec, weights, shard_bytes=10_000)

    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    torch.testing.assert_close(tiny.load(tmp_path).state_dict(), model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(
        tiny.load_reference(tmp_path).state_dict(), tiny.load_reference(model_folder).state_dict(), atol=0, rtol=0
    )
