"""The two back ends of a `Policy`, and LoRA on either."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from rlvr.kernels.head import head_logprobs, token_logprobs
from rlvr.kernels.reference.layer import REFERENCE_LAYER, LayerKernels
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.kernels.reference.nucleus import over_nucleus
from rlvr.models.batch import PackedBatch
from rlvr.models.decoder import Decoder, Linear
from rlvr.models.folder import ModelFolder
from rlvr.models.lora import Adapter, Lora, linear_modules
from rlvr.models.policy import Groups, Weights
from rlvr.models.spec import DecoderSpec
from rlvr.models.transformers import TransformersDecoder, load_model, save_weights, select_rows
from rlvr.models.weights import read_weights, unfused
from rlvr.types import TrainSample

COPIES_PER_TOKEN = 8  # so many copies of a token's keys and values take no more memory than its activations


def prompt_copy_cost(prompt_length: int) -> int:
    """In tokens of a micro-batch. transformers' cache holds the prompt's keys and values again for each completion."""
    return math.ceil(prompt_length / COPIES_PER_TOKEN)


@dataclass(frozen=True)
class NativePolicy:
    """On our own decoder."""

    folder: ModelFolder
    decoder: Decoder
    kernels: LogprobKernels = field(default_factory=LogprobKernels)
    recompute: bool = False
    layer_kernels: LayerKernels = REFERENCE_LAYER

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.decoder.named_parameters())

    def logprobs(self, groups: Groups, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
        decoder, batch = self.decoder, PackedBatch(groups, self.decoder.device, self.layer_kernels)
        hidden = decoder(batch.tokens, batch.positions, batch.attend, self.recompute, self.layer_kernels)
        hidden = hidden.index_select(0, batch.sources)
        logprobs = partial(token_logprobs, hidden, decoder.head, decoder.logit_mask, batch.targets, temperature)
        return _both(lambda kernels: logprobs(kernels).index_select(0, batch.places), self.kernels, top_p)

    def costs(self, group: Sequence[TrainSample]) -> list[int]:
        return [len(sample.ids) for sample in group]

    def attach(self, adapter: Adapter) -> None:
        for name, linear in self.decoder.named_modules():
            if isinstance(linear, Linear):
                parts = self.in_transformers({f"{name}.weight": linear.weight})
                linear.branch = adapter.branch({key.removesuffix(".weight"): len(part) for key, part in parts.items()})

    def read(self, weights: Weights) -> None:
        read_weights(self.folder.base.path, self.decoder.spec, weights)

    def save(self, path: Path, weights: Weights) -> None:
        self.folder.export(path, weights)

    def in_transformers(self, weights: Weights) -> dict[str, Tensor]:
        return unfused(self.decoder.spec, weights)


@dataclass(frozen=True)
class TransformersPolicy:
    """On transformers' own code, for every other causal model and for quantised weights."""

    folder: ModelFolder
    decoder: TransformersDecoder
    kernels: LogprobKernels = field(default_factory=LogprobKernels)
    recompute: bool = False

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.decoder.model.named_parameters())

    def logprobs(self, groups: Groups, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
        decoder = self.decoder
        with decoder.recomputing() if self.recompute and torch.is_grad_enabled() else nullcontext():
            hidden = torch.cat([self._states(group) for group in groups])
        trained = [token for group in groups for sample in group for token in compress(sample.ids, sample.loss_mask)]
        targets = torch.tensor(trained, device=decoder.device)
        logprobs = partial(head_logprobs, hidden, decoder.logits, decoder.logit_mask, targets, temperature)
        return _both(logprobs, self.kernels, top_p)

    def costs(self, group: Sequence[TrainSample]) -> list[int]:
        prompt, longest = len(group[0].prompt_ids), max(len(sample.ids) for sample in group)
        return [longest + (prompt_copy_cost(prompt) if self._shares_prompt(group) else prompt)] * len(group)

    def attach(self, adapter: Adapter) -> None:
        for name, (outputs, _) in adapter.lora.modules.items():
            if branch := adapter.branch({name: outputs}):
                self.decoder.model.get_submodule(name).register_forward_hook(branch.hook)

    def read(self, weights: Weights) -> None:
        if self.folder.general.config.dtype != self.decoder.dtype:
            stored = load_model(self.folder.base.path, self.folder.general, torch.device("cpu"), torch.float32)
            for name, parameter in stored.named_parameters():
                weights[name].detach().copy_(parameter.detach())

    def save(self, path: Path, weights: Weights) -> None:
        model = self.decoder.model
        trained = {id(parameter): weights[name] for name, parameter in model.named_parameters()}
        state = {
            name: trained.get(id(tensor), tensor).detach() for name, tensor in model.state_dict(keep_vars=True).items()
        }
        save_weights(model, path, state)
        self.folder.write_small_files(path, next(iter(weights.values())).dtype)

    def in_transformers(self, weights: Weights) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in weights.items()}

    def _shares_prompt(self, group: Sequence[TrainSample]) -> bool:
        """Not under recomputation, since a layer that runs twice would be cached twice."""
        return len(group) > 1 and self.decoder.shortcuts.shares_prompts and not self.recompute

    def _states(self, group: Sequence[TrainSample]) -> Tensor:
        """[trained tokens, hidden]. Padding is on the right, where no causal model can see it."""
        decoder, prompt = self.decoder, torch.tensor([group[0].prompt_ids], device=self.decoder.device)
        ids, trained = (
            pad_sequence([torch.tensor(getattr(sample, name)) for sample in group], batch_first=True).to(decoder.device)
            for name in ("ids", "loss_mask")
        )
        if not self._shares_prompt(group):
            hidden, _ = decoder.states(torch.cat([prompt.expand(len(group), -1), ids[:, :-1]], dim=1))
            return hidden[:, prompt.shape[1] - 1 :][trained]
        hidden, past = decoder.states(prompt, {})
        parts = [hidden[:, -1:].expand(len(group), -1, -1)]
        if ids.shape[1] > 1:
            select_rows(past, prompt.new_zeros(len(group)))
            parts.append(decoder.states(ids[:, :-1], past)[0])
        return torch.cat(parts, dim=1)[trained]


@dataclass(frozen=True)
class LoraPolicy:
    """Only the adapter is trained and saved. The frozen weights get no gradient, master copy or optimiser state."""

    base: NativePolicy | TransformersPolicy
    adapter: Adapter
    instead: Weights | None = None  # of the adapter's own, if this is a KL term's reference

    @property
    def decoder(self) -> Decoder | TransformersDecoder:
        return self.base.decoder

    def costs(self, group: Sequence[TrainSample]) -> list[int]:
        return self.base.costs(group)

    def parameters(self) -> dict[str, nn.Parameter]:
        return self.adapter.parameters

    def logprobs(self, groups: Groups, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
        with nullcontext() if self.instead is None else self.adapter.replaced(self.instead):
            return self.base.logprobs(groups, temperature, top_p)

    def as_reference(self, start: Lora | None) -> "LoraPolicy":
        """The starting model, at no cost of a second one: the adapter is off, or is the one that the run began with."""
        weights = {name: torch.empty_like(parameter) for name, parameter in self.parameters().items()} if start else {}
        if start:
            self.adapter.read(weights, start)
        return replace(self, instead=weights)

    def read(self, weights: Weights) -> None:
        self.adapter.read(weights)

    def save(self, path: Path, weights: Weights) -> None:
        self.base.folder.write_adapter(path, self.in_transformers(weights))

    def in_transformers(self, weights: Weights) -> dict[str, Tensor]:
        return self.adapter.in_peft(weights)


def load_policy(
    folder: ModelFolder,
    device: torch.device,
    dtype: torch.dtype,
    kernels: LogprobKernels,
    layer_kernels: LayerKernels = REFERENCE_LAYER,
    recompute: bool = False,
    frozen: bool = False,
) -> NativePolicy | TransformersPolicy | LoraPolicy:
    base: NativePolicy | TransformersPolicy
    if isinstance(folder.spec, DecoderSpec):
        base = NativePolicy(folder, folder.load(device, dtype), kernels, recompute, layer_kernels)
    else:
        model = load_model(folder.base.fetch(), folder.spec, device, dtype, folder.spec.quantize)
        decoder = TransformersDecoder(model, folder.spec, folder.tokenizer.unused_ids(folder.spec.vocab))
        base = TransformersPolicy(folder, decoder, kernels, recompute)
    for parameter in base.parameters().values() if frozen or folder.lora else ():
        parameter.requires_grad_(False)
    if not folder.lora:
        return base
    if not frozen:
        _ = folder.base.sha256  # of the bytes that were just read, whatever becomes of the folder
    base.attach(adapter := Adapter(folder.lora, device, dtype))
    adapter.read(adapter.parameters)
    return LoraPolicy(base, adapter)


def load_merged(folder: ModelFolder, dtype: torch.dtype) -> Any:
    """A plain transformers model on the CPU. An adapter is merged into the weights that it was trained on."""
    model = load_model(folder.base.fetch(), folder.general, torch.device("cpu"), dtype)
    if folder.general.quantize:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for name in linear_modules(model):
            weight = model.get_parameter(f"{name}.weight")
            rows = weight.data.T if isinstance(model.get_submodule(name), Conv1D) else weight.data
            rows.copy_(dequantize_4bit(*quantize_4bit(rows.contiguous(), quant_type=folder.general.quantize)))
    if folder.lora:
        folder.lora.merge_into(model, folder.lora.weights())
    return model


def _both(logprobs: Callable[[LogprobKernels], Tensor], kernels: LogprobKernels, top_p: float) -> tuple[Tensor, Tensor]:
    full = logprobs(kernels)
    return full, full if top_p == 1 else logprobs(over_nucleus(kernels, top_p))
