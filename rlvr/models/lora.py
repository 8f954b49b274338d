"""LoRA: which matrices get an adapter, the adapter's arithmetic, and its files in PEFT's format.

An adapter is never merged while it is trained. Its branch runs beside the frozen matrix, in decoding too, so the base
cannot drift and no update is lost to 16-bit rounding.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlvr.config.inputs import LoraConfig
from rlvr.errors import UserError, first_line
from rlvr.kernels.random import stream_key
from rlvr.kernels.reference.linear import Prepare, project, unchanged

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    modules: Mapping[str, tuple[int, int]]  # by transformers' name: outputs and inputs
    transposed: bool  # the model stores its matrices as [inputs, outputs], as GPT-2 does
    stored: Path | None = None  # the folder of its weights; a new adapter has none
    seed: int = 0
    rank_stabilised: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilised else self.rank)

    @property
    def size(self) -> int:
        return self.rank * sum(map(sum, self.modules.values()))

    def weights(self) -> dict[str, Tensor]:
        """Under PEFT's names. A new adapter starts as PEFT's do, and changes nothing."""
        if self.stored:
            return load_file(self.stored / ADAPTER_WEIGHTS)
        weights = {}
        for name, (outputs, inputs) in self.modules.items():
            draw, bound = torch.Generator().manual_seed(stream_key(self.seed, "lora", name)), inputs**-0.5
            weights[_key(name, "A")] = torch.empty(self.rank, inputs).uniform_(-bound, bound, generator=draw)
            weights[_key(name, "B")] = torch.zeros(outputs, self.rank)
        return weights

    def write(self, folder: Path, weights: Mapping[str, Tensor], base: str, revision: str | None) -> None:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.rank_stabilised,
            "target_modules": list(self.modules),
            "fan_in_fan_out": self.transposed,
            "inference_mode": True,
        }
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        copies = {name: weight.detach().cpu().clone() for name, weight in weights.items()}
        save_file(copies, folder / ADAPTER_WEIGHTS, {"format": "pt"})

    @torch.no_grad()
    def merge_into(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """Of a transformers model. Each sum is taken in float32, and rounded once."""
        for name in self.modules:
            matrix = model.get_parameter(f"{name}.weight")
            a, b = (weights[_key(name, part)].to(matrix.device, torch.float32) for part in "AB")
            matrix.copy_(matrix.float() + self.scale * ((b @ a).T if self.transposed else b @ a))


def new_lora(config: LoraConfig, model: Any, seed: int) -> Lora:
    """`model` is a transformers model, with or without weights. As in PEFT, a target is the end of a module's name."""
    linear = linear_modules(model)
    language = set(model.get_decoder().modules())  # and so no vision tower

    def usual(name: str) -> bool:
        """A state-space layer's kernel reads its output matrix directly, and PEFT refuses an adapter there."""
        parent, _, last = name.rpartition(".")
        fused = last == "out_proj" and hasattr(model.get_submodule(parent), "conv1d")
        return model.get_submodule(name) in language and not fused

    def named_by(target: str) -> list[str]:
        return [
            name for name in linear if (usual(name) if target == "all-linear" else f".{name}".endswith(f".{target}"))
        ]

    targets = config.targets or ("all-linear",)
    if unmatched := [target for target in targets if not named_by(target)]:
        names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
        raise UserError(
            f"lora.targets has {unmatched[0]}, which matches no linear layer but the head. Choose from {names}."
        )
    chosen = {name for target in targets for name in named_by(target)}
    modules = {name: shape for name, shape in linear.items() if name in chosen}
    return Lora(config.rank or 0, config.alpha, modules, _is_transposed(model), seed=seed)


def stored_lora(folder: Path, config: Mapping[str, Any], model: Any, base_checked: bool) -> Lora:
    """`config` is the folder's own. `base_checked` says that the base is known to be the one that it was made on."""
    linear = linear_modules(model)
    try:
        shapes = {key: tuple(weight.shape) for key, weight in load_file(folder / ADAPTER_WEIGHTS).items()}
        if odd := [key for key in _VARIANTS if config.get(key)] or [key for key in shapes if not _KEY.fullmatch(key)]:
            raise ValueError(f"it is more than plain LoRA on linear layers ({odd[0]})")
        if not base_checked and str(start := config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
            raise ValueError(f"its start, {start}, changed the weights of its base")
        modules = {name: shape for name, shape in linear.items() if _key(name, "A") in shapes}
        rank, due = config["r"], dict[str, tuple[int, ...]]()
        for name, (outputs, inputs) in modules.items():
            due |= {_key(name, "A"): (rank, inputs), _key(name, "B"): (outputs, rank)}
        if unfit := sorted(due.items() ^ shapes.items()):
            raise ValueError(f"{unfit[0][0]} does not fit its base model")
        stabilised = bool(config.get("use_rslora"))
        return Lora(rank, config["lora_alpha"], modules, _is_transposed(model), folder, rank_stabilised=stabilised)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(
            f"The adapter in {folder} cannot be used: {first_line(error)}. "
            "Merge it into its base with PEFT's merge_and_unload, and give that folder."
        ) from error


class Adapter:
    """The trained weights of a `Lora`, on a device."""

    def __init__(self, lora: Lora, device: torch.device, dtype: torch.dtype) -> None:
        self.lora, self.enabled = lora, True
        self.parameters: dict[str, nn.Parameter] = {}
        self._device, self._dtype = device, dtype
        self._stacked: list[list[str]] = []

    def branch(self, parts: Mapping[str, int]) -> "Branch | None":
        """For one matmul, whose outputs are those of these modules side by side, with their widths."""
        if not (names := [name for name in parts if name in self.lora.modules]):
            return None

        def parameter(key: str, *shape: int) -> nn.Parameter:
            self.parameters[key] = nn.Parameter(torch.empty(shape, device=self._device, dtype=self._dtype))
            return self.parameters[key]

        self._stacked.append(names)
        rank, inputs = self.lora.rank, self.lora.modules[names[0]][1]
        down = parameter(_key(names[0], "A"), len(names) * rank, inputs)  # their A matrices, one on another
        ups = [
            parameter(_key(name, "B"), width, rank) if name in names else down.new_empty(width, 0)
            for name, width in parts.items()
        ]
        return Branch(self, down, ups)

    def in_peft(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of tensors that are named like `parameters`, under PEFT's names."""
        views = {key: weight.detach() for key, weight in weights.items()}
        for names in self._stacked:
            stack = views[_key(names[0], "A")].chunk(len(names))
            views |= {_key(name, "A"): part for name, part in zip(names, stack, strict=True)}
        return views

    def read(self, weights: Mapping[str, Tensor], source: Lora | None = None) -> None:
        stored = (source or self.lora).weights()
        for key, view in self.in_peft(weights).items():
            view.copy_(stored[key])

    @contextmanager
    def replaced(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """By other weights, or with none switched off."""
        own, self.enabled = {name: self.parameters[name].data for name in weights}, bool(weights)
        try:
            for name in own:
                self.parameters[name].data = weights[name]
            yield
        finally:
            self.enabled = True
            for name in own:
                self.parameters[name].data = own[name]


@dataclass(frozen=True)
class Branch:
    adapter: Adapter
    down: Tensor
    ups: Sequence[Tensor]

    def __call__(self, y: Tensor, x: Tensor, prepare: Prepare = unchanged) -> Tensor:
        """y [rows, outputs], the frozen matrix's product with prepare(x) [rows, inputs], plus the adapter's."""
        if not self.adapter.enabled:
            return y
        up = self.ups[0] if len(self.ups) == 1 else torch.block_diag(*self.ups)
        return torch.addmm(y, project(x, self.down, None, prepare), up.T, alpha=self.adapter.lora.scale)

    def hook(self, module: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        """After a module of a transformers model, whose tensors may have any leading dimensions."""
        return self(y.reshape(-1, y.shape[-1]), inputs[0].reshape(-1, inputs[0].shape[-1]).to(y.dtype)).view(y.shape)


def linear_modules(model: Any) -> dict[str, tuple[int, int]]:
    """All but the head, by name: outputs and inputs."""
    head = model.get_output_embeddings()
    return {
        name: (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and _is_a_product(module)
    }


def _is_a_product(module: nn.Module) -> bool:
    """Some routers of experts are linear layers by class, and return more than their product."""
    if type(module) in (nn.Linear, Conv1D) or not isinstance(module, nn.Linear):
        return True
    try:
        return isinstance(module(module.weight.new_zeros(1, module.in_features)), Tensor)
    except (RuntimeError, TypeError):
        return False


def _is_transposed(model: Any) -> bool:
    return any(isinstance(module, Conv1D) for module in model.modules())


def _key(module: str, part: str) -> str:
    return f"base_model.model.{module}.lora_{part}.weight"
