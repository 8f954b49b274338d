"""A saved model reads as its source does. `scripts/check_checkpoints.py` opens some under transformers 4 as well."""

import json

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from rlvr.models.folder import open_model
from tests import tiny
from tests.chats import write_chat_model

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}


def exported(source, target):
    folder = open_model(str(source))
    folder.export(target, dict(folder.load(tiny.CPU, torch.float32).named_parameters()))
    return target


def edit(path, *removed, **added):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(content | added))
    return content | added


def test_the_sources_config_keys_and_tokenizer_files_are_kept(tmp_path):
    source = write_chat_model(tmp_path / "source", dtype=torch.bfloat16)
    older = {"rope_theta": 1e6, "rope_scaling": YARN, "torch_dtype": "bfloat16", "mine": [1]}
    config = edit(source / "config.json", "rope_parameters", "dtype", **older, _name_or_path=str(source))
    edit(source / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    (source / "special_tokens_map.json").write_text("{}")
    saved = exported(source, tmp_path / "saved")
    del config["_name_or_path"]
    assert json.loads((saved / "config.json").read_text()) == config | {"torch_dtype": "float32"}
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
        assert (saved / name).read_bytes() == (source / name).read_bytes()
    assert open_model(str(saved)).spec == open_model(str(source)).spec


def test_what_only_transformers_5_reads_is_also_given_in_the_older_spelling(tmp_path):
    source = write_chat_model(tmp_path / "source", rope_parameters={**YARN, "rope_theta": 1e6})
    edit(source / "tokenizer_config.json", extra_special_tokens=["<answer>"])
    saved = exported(source, tmp_path / "saved")
    config, tokenizer = (json.loads((saved / f"{name}config.json").read_text()) for name in ("", "tokenizer_"))
    assert (config["rope_theta"], config["rope_scaling"]) == (1e6, YARN)
    assert (tokenizer["tokenizer_class"], "extra_special_tokens" in tokenizer) == ("PreTrainedTokenizerFast", False)
    assert open_model(str(saved)).spec == open_model(str(source)).spec
    assert "<answer>" in AutoTokenizer.from_pretrained(saved).all_special_tokens


@pytest.mark.parametrize("eos", ["<|im_end|>", "<|endoftext|>"], ids=["instruct", "base"])
@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generate_stops_wherever_a_rollout_did(tmp_path, eos, has_generation_config):
    source = write_chat_model(tmp_path / "source", eos=eos)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    twice = exported(exported(source, tmp_path / "once"), tmp_path / "twice")
    assert sorted(GenerationConfig.from_pretrained(twice).eos_token_id) == [0, 2]
    assert sorted(tiny.load_reference(twice).generation_config.eos_token_id) == [0, 2]
    assert open_model(str(twice)).tokenizer.is_instruct == (eos == "<|im_end|>")
