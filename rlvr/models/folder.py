"""A Hugging Face model folder, local or on the hub. Opening one fetches no weights."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from rlvr.config.inputs import LoraConfig, ModelConfig
from rlvr.errors import UserError, first_line, require_extra
from rlvr.models.decoder import Decoder
from rlvr.models.export import (
    ADDED_STOPS,
    CONFIG,
    GENERATION,
    KEPT_FILES,
    TOKENIZER_CONFIG,
    as_list,
    parsed,
    read_small_files,
    write_small_files,
)
from rlvr.models.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Lora, new_lora, stored_lora
from rlvr.models.spec import (
    DecoderSpec,
    TransformersSpec,
    check_causal,
    decoder_spec,
    native_objection,
    transformers_spec,
)
from rlvr.models.tokenizer import Tokenizer
from rlvr.models.weights import has_weights, read_weights, write_weights

_SMALL_FILES = ["*.json", "*.jinja", *KEPT_FILES]
_DEFINING_FILES = ["*config.json", "tokenizer*", "vocab.json", "merges.txt", "*.jinja", "model*.safetensors"]
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")
_BASE, BASE_FOLDER = "base.json", "base"


@dataclass(frozen=True)
class Base:
    """Where a model's full weights are. For an adapter, that is another folder."""

    name: str
    path: Path
    commit: str | None  # None for a local folder

    def fetch(self) -> Path:
        if self.commit is not None:
            _download(self.name, self.commit, ["model*.safetensors"])
        if not has_weights(self.path):
            raise UserError(
                f"model.name={self.name} has no model.safetensors. "
                "Load it with transformers and write it out with save_pretrained."
            )
        return self.path

    @cached_property
    def sha256(self) -> str | None:
        return None if self.commit else content_sha256(self.path)


@dataclass(frozen=True)
class ModelFolder:
    name: str
    path: Path
    commit: str | None  # None for a local folder
    base: Base
    files: Mapping[str, bytes]  # all but the weights
    general: TransformersSpec
    objection: str | None  # why the native decoder does not run it
    tokenizer: Tokenizer
    lora: Lora | None = None

    @cached_property
    def spec(self) -> DecoderSpec | TransformersSpec:
        """Of the back end that runs it."""
        return self.general if self.objection else decoder_spec(self.general.config)

    @property
    def backend(self) -> str:
        return "transformers" if self.objection else "native"

    def load(self, device: torch.device, dtype: torch.dtype) -> Decoder:
        """On the native decoder, with no adapter."""
        if not isinstance(self.spec, DecoderSpec):
            raise UserError(f"model.name={self.name} {self.objection}. Choose a Qwen3, Qwen2 or Llama model.")
        path = self.base.fetch()
        model = Decoder(self.spec, device, dtype, self.tokenizer.unused_ids(self.spec.vocab))
        read_weights(path, self.spec, dict(model.named_parameters()))
        return model

    def export(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Write this model with other weights of the native decoder, as a folder that transformers opens."""
        self.write_small_files(folder, next(iter(weights.values())).dtype)
        write_weights(folder, cast(DecoderSpec, self.spec), weights)

    def write_small_files(self, folder: Path, dtype: torch.dtype) -> None:
        stop_ids, eos_id = self.tokenizer.stop_ids, self.tokenizer.backend.eos_token_id
        write_small_files(folder, self.files, str(dtype).removeprefix("torch."), stop_ids, eos_id)

    def write_adapter(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """As PEFT does, with the tokenizer beside it, and with what tells whether its base has changed."""
        self.write_small_files(folder, torch.float32)
        (folder / CONFIG).unlink()  # with it, other tools would look for full weights here
        base = self.base.name if self.base.commit else str(self.base.path.absolute())  # PEFT opens it from anywhere
        cast(Lora, self.lora).write(folder, weights, base, self.base.commit)
        record = {"sha256": self.base.sha256, "quantize": self.general.quantize}
        (folder / _BASE).write_text(json.dumps(record) + "\n", encoding="utf-8")


def open_model(name: str, revision: str | None = None, options: ModelConfig | None = None) -> ModelFolder:
    """Of `options`, the back end, the quantisation, the chat template and the trust in remote code count."""
    options, local = options or ModelConfig(), Path(name).is_dir()
    if not local and (name.startswith(".") or Path(name).is_absolute() or name.count("/") > 1 or ":" in name):
        raise UserError(f"model.name={name} is not a folder. Give a model's folder, or a hub id like owner/name.")
    path = Path(name) if local else _download(name, revision, [*_SMALL_FILES, *["*.py"] * options.trust_remote_code])
    is_adapter = (path / ADAPTER_CONFIG).is_file() and not has_weights(path)
    if not (is_adapter or (path / CONFIG).is_file()):
        raise UserError(
            f"model.name={name} has no config.json. Give a Hugging Face model, or a checkpoint such as RUN/step-000050."
        )
    try:
        return (_open_adapter if is_adapter else _open_full)(Base(name, path, None if local else path.name), options)
    except UserError:
        raise
    except Exception as error:  # transformers and tokenizers raise many types, bare Exception among them
        if "trust_remote_code" in str(error):
            raise UserError(
                f"model.name={name} runs Python code of its own. If you trust it, set model.trust_remote_code=true."
            ) from error
        raise UserError(
            f"model.name={name} cannot be read: {first_line(error)}. Download or save the model again."
        ) from error


def with_lora(folder: ModelFolder, config: LoraConfig, seed: int) -> ModelFolder:
    """A folder that holds an adapter goes on with that one."""
    wanted = new_lora(config, folder.general.skeleton, seed) if config.rank else None
    stored = folder.lora
    if wanted and stored and (wanted.rank != stored.rank or (config.targets and wanted.modules != stored.modules)):
        raise UserError(
            f"{folder.name} is an adapter of rank {stored.rank}, and training goes on with it as it is. "
            "Leave lora.rank and lora.targets out, or merge it first with rlvr export."
        )
    if folder.general.quantize and not (wanted or stored):
        raise UserError("model.quantize=nf4 freezes the weights, so only an adapter can be trained. Add lora.rank=16.")
    return replace(folder, lora=stored or wanted)


def name_base(adapter: Path, base: Path) -> None:
    """Of an adapter that PEFT has saved."""
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    config |= {"base_model_name_or_path": str(base), "revision": None}
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    (adapter / _BASE).write_text(json.dumps({"sha256": content_sha256(base)}), encoding="utf-8")


def _open_full(base: Base, options: ModelConfig) -> ModelFolder:
    trusted, files = options.trust_remote_code, _with_template(read_small_files(base.path), options)
    config = AutoConfig.from_pretrained(base.path, trust_remote_code=trusted)
    check_causal(config, base.name)
    objection = "is to be quantised" if options.quantize else native_objection(config)
    if objection and options.backend == "native":
        raise UserError(f"model.backend=native cannot run {base.name}, which {objection}. Set model.backend=auto.")
    if options.quantize:
        require_extra("model.quantize=nf4", "bitsandbytes", "quantize")
    objection = objection or ("is given model.backend=transformers" if options.backend == "transformers" else None)
    general = transformers_spec(config, trusted, options.quantize)
    tokenizer = _tokenizer(base.path, files, config, options)
    return ModelFolder(base.name, base.path, base.commit, base, files, general, objection, tokenizer)


def _open_adapter(adapter: Base, options: ModelConfig) -> ModelFolder:
    if adapter.commit:
        _download(adapter.name, adapter.commit, [ADAPTER_WEIGHTS])
    config = json.loads((adapter.path / ADAPTER_CONFIG).read_bytes())
    record = json.loads((adapter.path / _BASE).read_bytes()) if (adapter.path / _BASE).is_file() else {}
    named = config["base_model_name_or_path"]
    if expected := record.get("sha256"):  # it may have moved, with the run or by itself
        start = adapter.path.parent / "start"
        places = [Path(named), start, start / BASE_FOLDER, adapter.path / BASE_FOLDER, Path(options.name)]
        found = next((place for place in places if has_weights(place) and content_sha256(place) == expected), None)
        if not found:
            fate = "has changed since" if has_weights(Path(named)) else "is missing"
            raise UserError(
                f"The adapter {adapter.name} was trained on the model in {named}, which {fate}. Restore it."
            )
        named = str(found)
    quantize = options.quantize or record.get("quantize")  # it has learned to make up for the rounding of its base
    base = open_model(named, config.get("revision"), replace(options, quantize=quantize))
    if base.lora:
        raise UserError(
            f"The adapter {adapter.name} was trained on {named}, which is an adapter too. "
            "Merge both into their base with PEFT's merge_and_unload, and give that folder."
        )
    files = _with_template({**base.files, **read_small_files(adapter.path), CONFIG: base.files[CONFIG]}, options)
    tokenizer = base.tokenizer
    if (adapter.path / TOKENIZER_CONFIG).is_file():
        tokenizer = _tokenizer(adapter.path, files, base.general.config, options)
    lora = stored_lora(adapter.path, config, base.general.skeleton, base_checked=bool(record))
    return replace(
        base, name=adapter.name, path=adapter.path, commit=adapter.commit, files=files, tokenizer=tokenizer, lora=lora
    )


def _with_template(files: dict[str, bytes], options: ModelConfig) -> dict[str, bytes]:
    """Checkpoints then have the chat template that the model was trained with."""
    if not options.chat_template:
        return files
    others = {name: content for name, content in files.items() if "chat_template" not in name}
    return others | {"chat_template.jinja": options.chat_template.encode()}


def named_stops(config: Any, generation_stops: int | list[int] | None) -> set[int]:
    """The end tokens of a model's config, with those of its generation config."""
    return {*as_list(getattr(config.get_text_config(), "eos_token_id", None)), *as_list(generation_stops)}


def _tokenizer(path: Path, files: Mapping[str, bytes], config: Any, options: ModelConfig) -> Tokenizer:
    generation, trusted = parsed(files, GENERATION), options.trust_remote_code
    stop_ids = named_stops(config, generation.get("eos_token_id"))
    # With no files to read, transformers would build an empty tokenizer rather than fail.
    if not (trusted or any((path / file).is_file() for file in _VOCABULARIES)):
        raise ValueError("it has no tokenizer files")
    backend = AutoTokenizer.from_pretrained(path, config=config, trust_remote_code=trusted)
    add_bos = bool(parsed(files, TOKENIZER_CONFIG).get("add_bos_token"))
    backend.chat_template = options.chat_template or backend.chat_template
    tokenizer = Tokenizer(backend, sorted(stop_ids - {*generation.get(ADDED_STOPS, ())}), add_bos)
    closing = options.chat_template and tokenizer.template.end_of_turn()
    if closing is not None and not {*tokenizer.stop_ids} & {*backend.encode(closing, add_special_tokens=False)}:
        raise UserError(
            f"model.chat_template ends the assistant's turn with no special token of the model in {path}, which would "
            "never stop. Give a template that is written for this model's tokens."
        )
    return tokenizer


def content_sha256(folder: Path) -> str:
    """Stands in for a commit where a model is a local folder."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in (*_DEFINING_FILES, ADAPTER_WEIGHTS) for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def hub_records(name: str, revision: str | None) -> Path | None:
    """A folder with what a model on the hub says of its making, if the hub supplies it."""
    try:
        # With a file that nearly every model has, since the hub's client warns when nothing matches.
        return _download(name, revision, ["history.json", ADAPTER_CONFIG, "config.json"])
    except UserError:  # opening the model will say what is wrong
        return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise UserError(
            f"model.name={name} is not a local folder, and the Hugging Face hub did not supply it"
            f"{f' at revision {revision}' if revision else ''} ({first_line(error)}). "
            "Check the name and your connection, run `hf auth login` for a gated model, or give a local folder."
        ) from error
