"""A transformers model that a script has loaded, and hands over to be trained or scored."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlvr.errors import UserError
from rlvr.models.spec import FAMILIES, decoder_spec, unsupported


class LoadedModel:
    """A run starts from a folder that this writes. The model then shares the run's weights, and keeps them."""

    def __init__(self, model: Any, tokenizer: Any, trained: bool) -> None:
        self.name = type(model).__name__
        if not (isinstance(model, PreTrainedModel) and model.can_generate()):
            raise UserError(
                f"model is a {self.name}. Give a hub id, a folder, or a model that AutoModelForCausalLM has loaded."
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise UserError("A loaded model needs its tokenizer. Add tokenizer=AutoTokenizer.from_pretrained(...).")
        if model.config.model_type not in FAMILIES:
            raise unsupported(self.name, f"has the architecture {model.config.model_type}")
        decoder_spec(model.config, self.name)
        if trained and (frozen := [name for name, each in model.named_parameters() if not each.requires_grad]):
            raise UserError(f"{frozen[0]} of the model is frozen, but every weight is trained. Unfreeze it.")
        self.model = self._model = model
        self._tokenizer, self.dtype = tokenizer, model.dtype

    def __call__(self, folder: Path) -> None:
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    @contextmanager
    def lent(self) -> Iterator[Self]:
        """Makes room on the model's device. It comes back with the weights that it last shared, and loses no digit."""
        device = self._model.device
        self._model.cpu()
        try:
            yield self
        finally:
            self._model.to(device)
            for parameter in self._model.parameters():
                parameter.data = parameter.data.to(torch.promote_types(self.dtype, parameter.dtype))

    def share(self, weights: Mapping[str, Tensor]) -> None:
        """Drop the model's own weights for these, which are not copied."""
        own = dict(self._model.named_parameters())
        if {name: each.shape for name, each in own.items()} != {name: each.shape for name, each in weights.items()}:
            raise UserError(f"The run's weights do not fit this {self.name}. Give the model that it started from.")
        for name, parameter in own.items():
            parameter.grad, parameter.data = None, weights[name]
        self._model.to(self._model.device)  # its buffers follow
