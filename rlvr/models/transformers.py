"""Any causal language model, run by transformers' own code: loading it, and reading with or without a cache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from rlvr.console import warn
from rlvr.errors import UserError, first_line
from rlvr.hardware import is_out_of_memory
from rlvr.models.decoder import logit_mask
from rlvr.models.spec import TransformersSpec

Past = dict[str, Any]  # a model's cache, under the keyword that the model takes it by


def load_model(
    path: Path, spec: TransformersSpec, device: torch.device, dtype: torch.dtype, quantize: str | None = None
) -> Any:
    """With no dropout. Weights that the files lack are refused, where transformers would draw them at random."""
    options = {"dtype": dtype, "device_map": {"": device}, "trust_remote_code": spec.trust_remote_code}
    if quantize:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quantize, bnb_4bit_compute_dtype=dtype
        )
    try:
        with torch.random.fork_rng(devices=[]):
            loaded: Any = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
        if missing := loaded[1]["missing_keys"]:
            raise ValueError(f"{min(missing)} is missing")
    except Exception as error:  # transformers and safetensors raise many types
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The weights in {path} cannot be used: {first_line(error)}. Download or save the model again."
        ) from error
    for module in loaded[0].modules():  # bitsandbytes would repack for a CPU kernel that has no gradient
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return loaded[0].eval()


def save_weights(model: Any, path: Path, state: dict[str, Tensor] | None = None) -> None:
    """transformers would also draw a progress bar, at every checkpoint."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model.save_pretrained(path, state_dict=state)
    finally:
        if shown:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class Shortcuts:
    """Which ways of saving work give this model's plain result. They are found by trying them, not by its name."""

    caches: bool = False  # its cache can be continued, and its rows selected and repeated
    pads: bool = False  # prompts of different lengths can share a batch, padded on the left
    shares_prompts: bool = False  # a gradient flows through its cache, so the update runs a prompt once for its group


class TransformersDecoder:
    def __init__(self, model: Any, spec: TransformersSpec, unused_ids: Sequence[int]) -> None:
        self.model, self.spec, self.device, self.dtype = model, spec, model.device, model.dtype
        self._head = model.get_output_embeddings()
        self._keywords = inspect.signature(model.forward).parameters
        self.logit_mask = logit_mask(spec.vocab, unused_ids).to(self.device)
        self.shortcuts = self._find_shortcuts()

    def states(self, ids: Tensor, past: Past | None = None, mask: Tensor | None = None) -> tuple[Tensor, Past]:
        """What the head would be given [rows, length, hidden] for ids [rows, length], and the cache after them.

        `past` is None for no cache, and empty for a new one. `mask` [rows, all lengths so far] is 0 for padding.
        """
        taken: list[Tensor] = []

        def take(hidden: Tensor) -> Tensor:
            taken.append(hidden)
            return hidden[:, -1:].detach()

        with _head_input(self._head, take):
            output = self._forward(ids, past, mask)
        return taken[0], _past(output)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab] of hidden [tokens, hidden], with any scaling or capping that follows the model's head.

        That code is reached only through `forward`, so the model reads one token, and its head is given `hidden`.
        """
        with _head_input(self._head, lambda _: hidden[None]):
            return self._forward(hidden.new_zeros(1, 1, dtype=torch.long), None, None).logits[0]

    def next_logits(self, ids: Tensor, past: Past | None, mask: Tensor | None) -> tuple[Tensor, Past]:
        """[rows, vocab] after the last of `ids`, and the cache."""
        with _head_input(self._head, lambda hidden: hidden[:, -1:]):
            output = self._forward(ids, past, mask if self.shortcuts.pads else None)
        return output.logits[:, -1], _past(output)

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """transformers' own switch needs training mode, which would turn dropout on."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def _forward(self, ids: Tensor, past: Past | None, mask: Tensor | None) -> Any:
        options: dict[str, Any] = {"use_cache": past is not None, **(past or {})}
        if mask is not None:
            options["attention_mask"] = mask
            if "position_ids" in self._keywords:
                options["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return self.model(input_ids=ids, **options)

    @torch.no_grad()
    def _find_shortcuts(self) -> Shortcuts:
        draw = torch.Generator().manual_seed(0)
        ids = torch.randint(self.spec.vocab, (2, 9), generator=draw).to(self.device)
        plain = self.states(ids)[0].float()
        if self.dtype == torch.float16 and not plain.isfinite().all():
            raise UserError("This model's activations overflow float16. Set model.dtype=float32.")
        limit = 1e-4 if self.dtype == torch.float32 else 0.06  # some 8 times bfloat16's spacing

        def continued(padding: int, step: int) -> bool:
            """Six tokens are read and their rows rearranged, and the last three follow, `step` at a time."""
            rows, padded = torch.tensor([1, 0, 0], device=self.device), nn.functional.pad(ids, (padding, 0))
            mask = (torch.arange(padded.shape[1], device=self.device) >= padding).long().expand(3, -1)
            try:
                _, past = self.states(padded[:, :-3], {}, mask[:2, :-3] if padding else None)
                select_rows(past, rows)
                found = [
                    self.states(padded[rows, end - step : end], past, mask[:, :end] if padding else None)[0]
                    for end in range(padded.shape[1] - 3 + step, padded.shape[1] + 1, step)
                ]
                expected = plain[rows, -3:]
                return bool((torch.cat(found, dim=1) - expected).norm() <= limit * expected.norm())
            except Exception as error:  # a model that cannot do this may raise anything
                if is_out_of_memory(error):
                    raise
                return False

        if not continued(padding=0, step=1):
            warn("This model's cache does not give its plain result, so each token reads the whole sequence again.")
            return Shortcuts()
        shares_prompts = self.spec.appends and continued(padding=0, step=3)
        return Shortcuts(True, continued(padding=5, step=1), shares_prompts)


def select_rows(past: Past, rows: Tensor) -> None:
    for cache in past.values():
        cache.reorder_cache(rows)


def _past(output: Any) -> Past:
    return {key: value for key, value in output.items() if isinstance(value, Cache)}


@contextmanager
def _head_input(head: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with head.register_forward_pre_hook(lambda _, inputs: (replace(inputs[0]), *inputs[1:])):
        yield
