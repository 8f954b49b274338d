"""A transformers model that a script has loaded, and hands over to be trained or scored."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlvr.errors import UserError
from rlvr.models.folder import BASE_FOLDER, name_base
from rlvr.models.lora import Lora
from rlvr.models.spec import check_causal
from rlvr.models.transformers import save_weights


class LoadedModel:
    """A run starts from a folder that this writes. The model then shares the run's weights, and keeps them."""

    def __init__(self, model: Any, tokenizer: Any, trained: bool) -> None:
        self.name = type(model).__name__
        self.has_adapter = hasattr(model, "get_base_model")  # PEFT has wrapped it
        inner = model.get_base_model() if self.has_adapter else model
        if not (isinstance(inner, PreTrainedModel) and model.can_generate()):
            raise UserError(
                f"model is a {self.name}. Give a hub id, a folder, or a model that AutoModelForCausalLM has loaded."
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise UserError("A loaded model needs its tokenizer. Add tokenizer=AutoTokenizer.from_pretrained(...).")
        check_causal(model.config, self.name)
        if trained and not self.has_adapter:
            _check_trainable(model)
        self.model: Any = model
        self._tokenizer, self.dtype = tokenizer, model.dtype

    def __call__(self, folder: Path) -> None:
        """Under an adapter, the full weights go into the subfolder `base`, and the adapter names that."""
        self._tokenizer.save_pretrained(folder)
        if not self.has_adapter:
            save_weights(self.model, folder)
            return
        base = self.model.get_base_model()
        state = {_plain(name): weight for name, weight in base.state_dict().items() if ".lora_" not in name}
        save_weights(base, folder / BASE_FOLDER, state)
        self._tokenizer.save_pretrained(folder / BASE_FOLDER)
        self.model.save_pretrained(folder, save_embedding_layers=False)
        name_base(folder, folder / BASE_FOLDER)

    @property
    def hub_id(self) -> str | None:
        """That it was loaded by, if any."""
        name = str(getattr(self.model, "name_or_path", "") or "")
        return name if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).exists() else None

    def parameters(self) -> dict[str, Any]:
        """By the names that they have in files."""
        return {_plain(name): parameter for name, parameter in self.model.named_parameters()}

    @contextmanager
    def lent(self) -> Iterator[Self]:
        """Makes room on the model's device. It comes back with the weights that it last shared, and loses no digit."""
        device = self.model.device
        self.model.cpu()
        try:
            yield self
        finally:
            self.model.to(device)
            self._widen()

    def share(self, weights: Mapping[str, Tensor]) -> None:
        """Drop the model's own weights for these, which are not copied."""
        own = self.parameters()
        if any(name not in own or own[name].shape != weight.shape for name, weight in weights.items()):
            raise UserError(f"The run's weights do not fit this {self.name}. Give the model that it started from.")
        for name, weight in weights.items():
            own[name].grad, own[name].data = None, weight
        self.model.to(self.model.device)  # its buffers follow

    def merge(self, lora: Lora, weights: Mapping[str, Tensor]) -> None:
        """The model is widened first, if it is to be, so that the adapter's small changes are not rounded away."""
        self._widen()
        lora.merge_into(self.model, weights)

    def _widen(self) -> None:
        for parameter in self.model.parameters():
            parameter.data = parameter.data.to(torch.promote_types(self.dtype, parameter.dtype))


def _check_trainable(model: Any) -> None:
    """Of a model that PEFT has not wrapped."""
    if any(".lora_" in name for name, _ in model.named_parameters()):
        raise UserError(
            "The model has an adapter that transformers has put into it, and cannot be trained in that form. "
            "Merge the adapter with rlvr export, or load it with PEFT's PeftModel.from_pretrained."
        )
    if frozen := [name for name, parameter in model.named_parameters() if not parameter.requires_grad]:
        raise UserError(
            f"{frozen[0]} of the model is frozen, but which weights are trained is up to lora.rank. Unfreeze it."
        )


def _plain(name: str) -> str:
    """Without what PEFT adds to a name in memory."""
    if ".lora_" in name:
        return re.sub(r"(lora_[AB])\.[^.]+\.weight$", r"\1.weight", name)
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")
