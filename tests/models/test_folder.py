import json
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from rlvr.errors import UserError
from rlvr.models.folder import open_model
from tests import tiny


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "architecture gpt2"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "is stored quantised"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
        ({"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, "sliding-window"),
        ({"intermediate_size": 64}, "but config.json says"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 1, "layer_types": ["full_attention"]}, "no place for model.layers.1"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        tiny.load(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("cut", [False, True])
def test_a_missing_or_cut_file_is_a_message(folder, file, cut):
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if cut:
        (folder / file).write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match=folder.name):
        tiny.load(folder)


def test_a_stored_copy_of_a_tied_head_must_equal_the_embedding(folder, model):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    embedding = weights["model.embed_tokens.weight"]
    save_file(weights | {"lm_head.weight": embedding.clone()}, folder / "model.safetensors")
    assert tiny.load(folder).head.equal(model.head)
    save_file(weights | {"lm_head.weight": embedding + 1}, folder / "model.safetensors")
    with pytest.raises(UserError, match="they differ"):
        tiny.load(folder)


def test_a_hub_model_comes_with_every_tokenizer_file_that_a_folder_keeps(folder, tmp_path, monkeypatch):
    for name in ("spiece.model", "qwen.tiktoken", "vocab.txt"):
        (folder / name).write_text("tokens")

    def download(name, revision, **patterns):
        (snapshot := tmp_path / "snapshot").mkdir(exist_ok=True)
        for file in filter_repo_objects([path.name for path in folder.iterdir()], **patterns):
            shutil.copy(folder / file, snapshot)
        return snapshot

    monkeypatch.setattr("rlvr.models.folder.snapshot_download", download)
    assert open_model("owner/name").files == open_model(str(folder)).files
