"""Configs without Hydra, and models without a download."""

import json
from itertools import count
from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from rlvr.config import Config, flatten, nest
from rlvr.config.schema import build_config
from scripts.gpu.form import Form
from tests.kernels.triton.shapes import SHAPES

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
_CALLS = count()


def configure(form: Form, model: Path, changes: dict[str, Any]) -> Config:
    """The reference run's settings, on a local model and the problems in its folder."""
    settings = yaml.safe_load((CONFIGS / "train.yaml").read_text())
    for entry in settings.pop("defaults"):
        for group, choice in entry.items() if isinstance(entry, dict) else ():
            if choice:
                settings[group] |= yaml.safe_load((CONFIGS / group / f"{choice}.yaml").read_text())
    local = {
        "device": form.device,
        "model.name": str(model),
        "model.revision": None,
        "data.path": str(model / "problems.jsonl"),
        "prompt.template": "{problem}",
        "reward.function": f"{__name__}.alternating",
        "wandb.mode": "disabled",
    }
    return build_config(nest(flatten(settings) | local | changes))


def alternating(response: str, task: dict[str, str]) -> int:
    """Makes every group mixed, so that the update drops no rollout."""
    return next(_CALLS) % 2


def random_model(form: Form, scratch: Path) -> Path:
    """Random weights with no stop token, so that every rollout runs to its cap. Written once for all parts."""
    folder, spec = scratch / form.shape, SHAPES[form.shape]
    if (folder / "problems.jsonl").exists():
        return folder
    config = Qwen3Config(
        vocab_size=spec.vocab,
        hidden_size=spec.hidden,
        intermediate_size=spec.mlp,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(form.device):
        Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({str(index): index for index in range(spec.vocab)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    problems = [{"problem": " ".join(map(str, ids))} for ids in torch.randint(spec.vocab, (64, form.prompt)).tolist()]
    (folder / "problems.jsonl").write_text("".join(json.dumps(each) + "\n" for each in problems))
    return folder
