"""A Hugging Face model folder, local or on the hub. Opening one fetches no weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from rlvr.errors import UserError, first_line
from rlvr.models.decoder import Decoder
from rlvr.models.export import (
    ADDED_STOPS,
    CONFIG,
    GENERATION,
    TOKENIZER_CONFIG,
    as_list,
    parsed,
    read_small_files,
    write_small_files,
)
from rlvr.models.spec import FAMILIES, DecoderSpec, decoder_spec, unsupported
from rlvr.models.tokenizer import Tokenizer
from rlvr.models.weights import has_weights, read_weights, write_weights

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_DEFINING_FILES = ["*config.json", "tokenizer*", "vocab.json", "merges.txt", "*.jinja", "model*.safetensors"]


@dataclass(frozen=True)
class ModelFolder:
    name: str
    path: Path
    commit: str | None  # None for a local folder
    files: Mapping[str, bytes]  # all but the weights
    spec: DecoderSpec
    tokenizer: Tokenizer

    def load(self, device: torch.device, dtype: torch.dtype) -> Decoder:
        if self.commit is not None:
            _download(self.name, self.commit, ["model*.safetensors"])
        if not has_weights(self.path):
            raise UserError(
                f"model.name={self.name} has no model.safetensors. "
                "Load it with transformers and write it out with save_pretrained."
            )
        model = Decoder(self.spec, device, dtype, self.tokenizer.unused_ids(self.spec.vocab))
        read_weights(self.path, self.spec, dict(model.named_parameters()))
        return model

    def export(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Write this model with other weights, as a folder that transformers opens."""
        self.write_small_files(folder, next(iter(weights.values())).dtype)
        write_weights(folder, self.spec, weights)

    def write_small_files(self, folder: Path, dtype: torch.dtype) -> None:
        stop_ids, eos_id = self.tokenizer.stop_ids, self.tokenizer.backend.eos_token_id
        write_small_files(folder, self.files, str(dtype).removeprefix("torch."), stop_ids, eos_id)


def open_model(name: str, revision: str | None = None) -> ModelFolder:
    local = Path(name).is_dir()
    if not local and (name.startswith(".") or Path(name).is_absolute() or name.count("/") > 1):
        raise UserError(f"model.name={name} is not a folder. Give a model's folder, or a hub id like owner/name.")
    path = Path(name) if local else _download(name, revision, _SMALL_FILES)
    if not (path / "config.json").is_file():
        raise UserError(
            f"model.name={name} has no config.json. Give a Hugging Face model, or a checkpoint such as RUN/step-000050."
        )
    try:
        files = read_small_files(path)
        family = parsed(files, CONFIG).get("model_type")
        if family not in FAMILIES:
            raise unsupported(name, f"has the architecture {family}")
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        spec = decoder_spec(config, name)
        generation = parsed(files, GENERATION)
        stop_ids = {*as_list(config.eos_token_id), *as_list(generation.get("eos_token_id"))}
        stop_ids -= {*generation.get(ADDED_STOPS, ())}
        # With no files to read, transformers would build an empty tokenizer rather than fail.
        if not any((path / file).is_file() for file in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise ValueError("it has no tokenizer files")
        backend = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        tokenizer = Tokenizer(backend, sorted(stop_ids), bool(parsed(files, TOKENIZER_CONFIG).get("add_bos_token")))
    except UserError:
        raise
    except Exception as error:  # transformers and tokenizers raise many types, bare Exception among them
        raise UserError(
            f"model.name={name} cannot be read: {first_line(error)}. Download or save the model again."
        ) from error
    return ModelFolder(name, path, None if local else path.name, files, spec, tokenizer)


def content_sha256(folder: Path) -> str:
    """Stands in for a commit where a model is a local folder."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _DEFINING_FILES for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise UserError(
            f"model.name={name} is not a local folder, and the Hugging Face hub did not supply it"
            f"{f' at revision {revision}' if revision else ''} ({first_line(error)}). "
            "Check the name and your connection, run `hf auth login` for a gated model, or give a local folder."
        ) from error
