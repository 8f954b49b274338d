"""Moves weights between the decoder's fused parameters and Hugging Face's safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlvr.errors import UserError, first_line
from rlvr.models.spec import DecoderSpec

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTER = {"embedding": _EMBEDDING, "untied_head": _HEAD, "norm.weight": "model.norm.weight"}
_IN_LAYER = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def unfused(spec: DecoderSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of tensors that are named like the decoder's parameters, under transformers' names."""
    views = {}
    for name, tensor in tensors.items():
        if name in _OUTER:
            views[_OUTER[name]] = tensor.detach()
            continue
        _, layer, module, kind = name.split(".")
        names = _IN_LAYER[module]
        parts = tensor.detach().split(spec.qkv_widths) if module == "qkv" else tensor.detach().chunk(len(names))
        for theirs, part in zip(names, parts, strict=True):
            views[f"model.layers.{layer}.{theirs}.{kind}"] = part
    return views


def read_weights(folder: Path, spec: DecoderSpec, into: Mapping[str, Tensor]) -> None:
    """Fill `into` in place, one tensor at a time, converting to its device and dtype."""
    targets = unfused(spec, into)
    try:
        files = _files_by_tensor(folder)
        if missing := sorted(targets.keys() - files.keys()):
            raise ValueError(f"{missing[0]} is missing")
        for name, target in targets.items():
            stored = _read(files[name], name)
            if stored.shape != target.shape:
                raise ValueError(f"{name} is {list(stored.shape)}, but config.json says {list(target.shape)}")
            target.copy_(stored)
        extra = files.keys() - targets.keys()
        if _HEAD in extra and not torch.equal(_read(files[_HEAD], _HEAD), _read(files[_EMBEDDING], _EMBEDDING)):
            raise ValueError(f"config.json ties {_HEAD} to the embedding, but they differ")
        if extra := {name for name in extra if name != _HEAD and "rotary_emb" not in name}:
            raise ValueError(f"config.json has no place for {min(extra)}")
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(
            f"The weights in {folder} cannot be used: {first_line(error)}. Download or save the model again."
        ) from error


def write_weights(folder: Path, spec: DecoderSpec, tensors: Mapping[str, Tensor], shard_bytes: int = 5 * 10**9) -> None:
    views = unfused(spec, tensors)
    # Sized on the meta device: views of one fused tensor would otherwise count as a single weight.
    sizes = {name: torch.empty_like(view, device="meta") for name, view in views.items()}
    shards = split_torch_state_dict_into_shards(sizes, max_shard_size=shard_bytes)
    for file, names in shards.filename_to_tensors.items():
        save_file({name: views[name].cpu() for name in names}, folder / file, metadata={"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def has_weights(folder: Path) -> bool:
    return (folder / _SINGLE).is_file() or (folder / _INDEX).is_file()


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    if (folder / _SINGLE).is_file():
        with safe_open(folder / _SINGLE, "pt") as file:
            return dict.fromkeys(file.keys(), folder / _SINGLE)
    index = json.loads((folder / _INDEX).read_bytes())
    return {name: folder / file for name, file in index["weight_map"].items()}


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
