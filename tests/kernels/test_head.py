import weakref
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlvr.models.decoder import Decoder
from tests import tiny

VOCAB = 151_936


class LogitMeter(TorchDispatchMode):
    """The most bytes held at once by tensors that are as wide as the vocabulary."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and VOCAB in each.shape:
                self._storages.add(each.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result


def test_logit_memory_stays_flat_as_length_doubles(model, monkeypatch):
    monkeypatch.setattr("rlvr.kernels.head.CHUNK_TOKENS", 32)
    wide = Decoder(replace(model.spec, vocab=VOCAB, hidden=8), tiny.CPU, torch.float32)
    for parameter in wide.parameters():
        parameter.data.normal_(0, 0.1)
    learner, peaks = tiny.make_learner(wide), []
    learner.optimizer.step(0.0)
    for length in (128, 256):
        with LogitMeter() as meter:
            tiny.learn(learner, [tiny.make_group([3], [[5] * length, [6] * length], [1, 0])], [[(1.0,), (-1.0,)]])
        peaks.append(meter.peak)
    assert 32 * VOCAB * 4 < peaks[1] == peaks[0] < 256 * VOCAB * 4
