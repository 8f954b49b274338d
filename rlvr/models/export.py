"""The small files of a saved model. They are its source's own, so that any tool reads the two alike."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

CONFIG, GENERATION, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
# Stop tokens that the source did not name. They do not make a base model an instruct model.
ADDED_STOPS = "added_eos_token_id"
KEPT_FILES = (
    *(CONFIG, GENERATION, "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*processor_config.json", "spiece.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_LOCAL_PATHS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")


def read_small_files(folder: Path) -> dict[str, bytes]:
    """They are held in memory, since a checkpoint that a run resumed from is pruned later."""
    own_code = any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json"))
    patterns = (*KEPT_FILES, "*.py") if own_code else KEPT_FILES  # any other script there is none of the model's
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def parsed(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    return json.loads(files[name]) if name in files else {}


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids


def write_small_files(
    folder: Path, files: Mapping[str, bytes], dtype: str, stop_ids: Sequence[int], eos_id: int | None
) -> None:
    """`eos_id` is the tokenizer's."""
    config = _config(parsed(files, CONFIG), dtype)
    changed = {CONFIG: config, GENERATION: _generation(parsed(files, GENERATION), config, stop_ids, eos_id)}
    if (source := parsed(files, TOKENIZER_CONFIG)) != (tokenizer := _tokenizer(source)):
        changed[TOKENIZER_CONFIG] = tokenizer
    written = {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in changed.items()}
    for name, content in {**files, **written}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _config(source: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    config = {key: value for key, value in source.items() if key not in _LOCAL_PATHS}
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in source} or {"dtype": dtype}
    # transformers 4, and the tools that follow it, know RoPE by other keys. Without them they take theta as 10,000.
    if "rope_theta" in (rope := config.get("rope_parameters") or {}):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config.setdefault("rope_theta", rope["rope_theta"])
        if rope.get("rope_type", "default") != "default":
            config.setdefault("rope_scaling", scaling)
    return config


def _generation(
    source: Mapping[str, Any], config: Mapping[str, Any], stop_ids: Sequence[int], eos_id: int | None
) -> dict[str, Any]:
    """`generate` stops wherever a rollout did."""
    generation = dict(source) or {key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config}
    named = [*as_list(source.get("eos_token_id")), *as_list(config.get("eos_token_id")), *as_list(eos_id)]
    generation.pop("_from_model_config", None)  # with it, transformers may go back to config.json's one token
    if stop_ids:
        generation["eos_token_id"] = list(dict.fromkeys([*named, *stop_ids]))
    if added := [token for token in stop_ids if token not in named]:
        generation[ADDED_STOPS] = added
    return generation


def _tokenizer(source: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 writes two things that transformers 4 cannot open, and reads their older spelling too."""
    config = {key: value for key, value in source.items() if key not in _LOCAL_PATHS}
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
