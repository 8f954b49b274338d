"""The model, the tokenizer and the data sets of a TRL script, read as TRL reads them."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlvr.data.in_memory import object_rows
from rlvr.errors import UserError, first_line
from rlvr.models.folder import named_stops
from rlvr.models.loaded import LoadedModel
from rlvr.models.tokenizer import Tokenizer
from rlvr.runs.naming import model_path
from rlvr.trl.config import GRPOConfig

Row = dict[str, Any]  # the prompt, and under `columns` the row as the data set has it

IGNORED_MODEL_KWARGS = ("attn_implementation", "device_map", "use_cache", "use_kernels")


def load_model(model: Any, tokenizer: Any, args: GRPOConfig, peft_config: Any) -> tuple[Any, Any]:
    """A name is loaded too, since callbacks and `trainer.model` need an object. It shares the run's weights."""
    options: dict[str, Any] = {}
    if isinstance(model, str | os.PathLike):
        options = {"trust_remote_code": args.trust_remote_code, **dict(args.model_init_kwargs or {})}  # type: ignore[arg-type]
        if options.get("quantization_config"):
            raise UserError("rlvr.trl does not support the quantization_config of model_init_kwargs. Leave it out.")
        options = {name: value for name, value in options.items() if name not in IGNORED_MODEL_KWARGS}
        options.setdefault("dtype", options.pop("torch_dtype", "float32"))
        model = _pretrained(AutoModelForCausalLM, "model", model_path(os.fspath(model)), options)
    if tokenizer is None and (name := getattr(model, "name_or_path", None)):
        source = {key: value for key, value in options.items() if key in ("revision", "token", "cache_dir")}
        source |= {"trust_remote_code": args.trust_remote_code, "padding_side": "left", "truncation_side": "left"}
        tokenizer = _pretrained(AutoTokenizer, "processing_class", name, source)
    if tokenizer is None:
        raise UserError("A loaded model needs its tokenizer. Add processing_class=AutoTokenizer.from_pretrained(...).")
    LoadedModel(model, tokenizer, trained=True)
    if peft_config is not None:
        model = _with_adapter(model, peft_config)
    dropouts = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    if any([getattr(model.config, "attention_dropout", 0), *dropouts]) and not args.disable_dropout:
        raise UserError(
            "The model has dropout, such as attention_dropout or lora_dropout, and rlvr.trl trains without. "
            "Set GRPOConfig(disable_dropout=True)."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return model.to(args.device), tokenizer


def read_rows(name: str, dataset: Any, tokenizer: Any, args: GRPOConfig, tools: bool) -> list[Row]:
    """The other columns are kept apart, so that none of them is taken for the problem or its answer."""
    if type(dataset).__name__.startswith("Iterable"):
        raise UserError(f"{name} is an IterableDataset, which rlvr.trl does not support. Use list(dataset.take(N)).")
    rows = []
    for row in object_rows(name, dataset):
        if fault := row.fault or _fault(row.cells, tokenizer, tools):
            raise UserError(f"{row.origin}: {fault}.")
        prompt = {"prompt": row.cells["prompt"]}
        rows.append({**prompt, "columns": prompt if args.remove_unused_columns else dict(row.cells)})
    if not rows:
        raise UserError(f"{name} has no rows. Add prompts to it.")
    return rows


def stop_ids(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """Those at which the run ends a completion. The token that closes a turn of the chat template is one."""
    return Tokenizer(tokenizer, sorted(named_stops(model.config, model.generation_config.eos_token_id))).stop_ids


def _with_adapter(model: Any, peft_config: Any) -> Any:
    from peft import LoraConfig, PeftModel, get_peft_model  # a script that has a peft_config has PEFT

    if not isinstance(peft_config, LoraConfig):
        raise UserError(f"peft_config is a {type(peft_config).__name__}, and rlvr.trl supports LoraConfig alone.")
    if isinstance(model, PeftModel):
        raise UserError("model has an adapter already. Leave peft_config out, or merge it with merge_and_unload.")
    try:
        return get_peft_model(model, peft_config)
    except ValueError as error:
        raise UserError(f"peft_config cannot be used: {first_line(error)}.") from error


def _fault(cells: Mapping[str, Any], tokenizer: Any, tools: bool) -> str | None:
    prompt = cells.get("prompt")
    if prompt is None:
        return "it has no prompt. Give each row a column called prompt, of text or of chat messages"
    if images := [name for name in ("image", "images") if cells.get(name) not in (None, [])]:
        return f"TRL would show its {images[0]} to the model, and rlvr.trl trains on text. Remove or rename the column"
    if not (isinstance(prompt, list) and prompt and all(isinstance(message, Mapping) for message in prompt)):
        return "with tools, each prompt must be a chat. Give a list of messages" if tools else None
    if not tokenizer.chat_template:
        return "the prompt is a chat, and the tokenizer has no chat template. Set one, or give prompts as text"
    templates = [name for name in ("response_template", "response_schema") if getattr(tokenizer, name, None)]
    if templates and not tools:
        return f"TRL would parse replies by the tokenizer's {templates[0]}, and rlvr.trl does not. Set that to None"
    if prompt[-1].get("role") != "user":
        return "rlvr.trl needs a chat to end with the user's turn. Apply the chat template yourself, and give its text"
    if extra := sorted({key for message in prompt for key, value in message.items() if value} - {"role", "content"}):
        return f"rlvr.trl does not support {extra[0]} in a message. Apply the chat template yourself, and give its text"
    return None


def _pretrained(kind: Any, argument: str, name: str, options: Mapping[str, Any]) -> Any:
    try:
        return kind.from_pretrained(name, **options)
    except Exception as error:  # transformers, the hub and tokenizers each raise their own
        raise UserError(
            f"The {argument} cannot be loaded from {name}: {first_line(error)}. Check the name and model_init_kwargs, "
            f"or load it yourself and give it as {argument}."
        ) from error
