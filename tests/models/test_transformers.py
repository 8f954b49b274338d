"""The transformers back end, against a plain loop over whole sequences."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rlvr
from rlvr.cli.main import main
from rlvr.models.transformers import Shortcuts, TransformersDecoder
from tests import tiny

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"
WINDOW = {"sliding_window": 4}
SSM = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
FAMILIES = {
    "gemma3_text": {**WINDOW, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": {**WINDOW, "head_dim": 8, "final_logit_softcapping": 1.5},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
    "phi3": {},
    "mistral": WINDOW,
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"logits_scaling": 0.5},
    "cohere": {"logit_scale": 2.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "bamba": {**SSM, "attn_layer_indices": [1]},
    "gpt_neox": {},
    "phi": {"tie_word_embeddings": False},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
}


@pytest.fixture
def problems(tmp_path):
    """Of several lengths, so that a wave is padded."""
    rows = [{"problem": "1 + " * (n % 4) + f"{n} =", "answer": n} for n in range(8)]
    Path("mixed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data.path=mixed.jsonl", "train.prompts_per_step=4"


def plain_gradient(model, records):
    for record in records:
        logprobs = tiny.reference_logprobs(model, record["prompt_ids"], record["completion_ids"], 0.8)
        (-record["advantage"] * logprobs.sum() / len(records)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def first_gradient(run):
    """AdamW's first moment after one step is a tenth of it."""
    state = torch.load(run / "step-000001/optimizer.pt")
    return {name: moments["exp_avg"] * 10 for name, moments in state.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_with_the_gradient_of_a_plain_loop(train, problems, tmp_path, family):
    folder = tiny.write_model(tmp_path / "model", family, **FAMILIES[family])
    run = train(f"model.name={folder}", *problems, SIGNAL, "train.steps=1", "optim.max_grad_norm=1e9")
    (metrics,), manifest = tiny.read_log(run, "metrics"), json.loads((run / "manifest.json").read_text())
    assert (manifest["backend"], metrics["mixed_groups"] > 0) == ("transformers", True)
    assert metrics["logprob_gap"] < 1e-4
    expected = plain_gradient(tiny.load_reference(folder), tiny.read_log(run, "rollouts"))
    torch.testing.assert_close(first_gradient(run), expected, atol=1e-4, rtol=1e-3)
    assert (
        not tiny.load_reference(run / "step-000001")
        .get_input_embeddings()
        .weight.equal(tiny.load_reference(folder).get_input_embeddings().weight)
    )


@pytest.mark.parametrize("shortcuts", [None, Shortcuts(), Shortcuts(caches=True)], ids=["all", "none", "no-padding"])
@pytest.mark.parametrize("changes", [[], ["train.recompute=true", "loss.nucleus=true", "rollout.cache_gib=0.0001"]])
def test_both_back_ends_draw_the_same_tokens_and_take_the_same_step(train, problems, monkeypatch, shortcuts, changes):
    if shortcuts:
        monkeypatch.setattr(TransformersDecoder, "_find_shortcuts", lambda _: shortcuts)
    native, general = (
        train(*problems, *changes, SIGNAL, "train.steps=1", "rollout.top_p=0.6", f"model.backend={name}", name=name)
        for name in ("native", "transformers")
    )
    assert tiny.read_log(native, "rollouts") == tiny.read_log(general, "rollouts")
    norms = [tiny.read_log(run, "metrics")[0]["gradient_norm"] for run in (native, general)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) != 0


class Echo:
    def __init__(self, task, seed):
        self.digits = 0

    def step(self, action):
        self.digits += action[:1].isdigit()
        return "+" * (1 + self.digits)

    def score(self):
        return self.digits


@pytest.mark.parametrize(("family", "dtype"), [("lfm2", "float32"), ("mixtral", "bfloat16")])
def test_episodes_resume_exactly_and_are_audited_and_evaluated(train, tmp_path, family, dtype, capsys):
    folder = tiny.write_model(tmp_path / "model", family, **FAMILIES[family])
    dev = tiny.write_problems(tmp_path / "dev.jsonl", 3, start=50)
    changes = f"model.name={folder}", f"model.dtype={dtype}", f"data.dev_path={dev}", "eval.every=2"
    changes += f"env.name={__name__}.Echo", "env.max_turns=3", "env.max_tokens=40", "loss=grpo", "loss.kl=0.1"
    train(*changes, "train.steps=2")
    run = train(*changes, "resume=auto")
    assert f"Back end: transformers, since the model has the architecture {family}" in capsys.readouterr().out
    tiny.assert_same_run(run, train(*changes, name="unbroken"))
    assert not any(metrics["logprob_gap_alarm"] for metrics in tiny.read_log(run, "metrics"))
    assert main(["audit", str(run)]) == main(["eval", f"eval.run={run}"]) == 0


def test_a_loaded_model_is_fine_tuned_on_cross_entropy_and_keeps_the_weights(tmp_path):
    from transformers import AutoTokenizer

    folder = tiny.write_model(tmp_path / "model", "gpt2", words=[*tiny.WORDS, *"\\{}ox"])
    model, rows = tiny.load_reference(folder), [{"problem": "1 + 1 =", "answer": 2}]
    settings = {"prompt": "plain", "sft.target": "answer", "rollout.max_new_tokens": 12, "wandb.mode": "disabled"}
    settings |= {"train.steps": 1, "train.prompts_per_step": 1}
    run = rlvr.sft(model=model, tokenizer=AutoTokenizer.from_pretrained(folder), data=rows, settings=settings)
    (target,) = tiny.read_log(run.path, "rollouts")
    expected = tiny.reference_logprobs(tiny.load_reference(folder), target["prompt_ids"], target["completion_ids"], 1.0)
    assert run.metrics[0]["policy_loss"] == pytest.approx(-expected.mean().item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), tiny.load_reference(run.last).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("family", "message"), [("bert", "is an encoder (bert)"), ("t5", "is an encoder-decoder")])
def test_a_model_that_continues_no_text_is_refused(refusal, tmp_path, family, message):
    AutoConfig.for_model(family).save_pretrained(tmp_path / "other")
    assert message in refusal("model.name=other")


def test_the_native_back_end_says_why_it_cannot_run_a_model(refusal, tmp_path):
    tiny.write_model(tmp_path / "other", hidden_act="gelu")
    assert "uses the activation gelu. Set model.backend=auto" in refusal("model.name=other", "model.backend=native")


def test_a_models_own_code_runs_only_if_it_is_trusted(train, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny.write_model(tmp_path / "custom", "llama")
    (folder / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class MineConfig(LlamaConfig):\n    model_type = 'mine'\n"
        "class Mine(LlamaForCausalLM):\n    config_class = MineConfig\n"
    )
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.MineConfig", "AutoModelForCausalLM": "mine.Mine"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    assert "model.trust_remote_code=true" in refusal("model.name=custom")
    assert not (tmp_path / "ran").exists()
    run = train("model.name=custom", "model.trust_remote_code=true", "train.steps=1")
    assert type(AutoModelForCausalLM.from_pretrained(run / "step-000001", trust_remote_code=True)).__name__ == "Mine"
