"""A stand-in for a CUDA graph that needs no GPU."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

HOST_TRAFFIC = ("_local_scalar_dense", "lift_fresh", "nonzero")


class Recording(TorchDispatchMode):
    """Like a graph: a replay runs no Python of ours, only these operators on these tensors and scalars."""

    def __init__(self, step):
        super().__init__()
        self.calls = []
        with self:
            step()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not any(name in str(operator) for name in HOST_TRAFFIC), f"{operator} cannot be captured"
        return self.record(operator, args, kwargs or {})

    def record(self, operator, args, kwargs):
        # An alias keeps the memory, as a graph keeps an address, even if `.data` is later rebound.
        inputs = tree_map_only(torch.Tensor, Operand, (args, kwargs))
        result = operator(*args, **kwargs)
        self.calls.append((operator, inputs, result))
        return result

    def __call__(self):
        fresh = {}
        for operator, inputs, result in self.calls:
            args, kwargs = tree_map_only(Operand, lambda x: fresh.get(id(x.tensor), x.alias), inputs)
            outputs = operator(*args, **kwargs)
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(outputs), strict=True))

    @property
    def devices(self):
        leaves = tree_leaves([inputs for _, inputs, _ in self.calls])
        return {each.tensor.device for each in leaves if isinstance(each, Operand)}


class TritonRecording(Recording):
    """Also records Triton's launches, with their grids. On the meta device they are not run."""

    def __init__(self, step):
        from tests.kernels.triton.launches import intercepted

        self.kernels = []
        with intercepted(self._launch):
            super().__init__(step)

    def _launch(self, kernel, grid, *args, **options):
        self.kernels.append(kernel.__name__)
        with _disable_current_modes():
            self.record(partial(kernel.run, grid=grid, warmup=False) if not args[0].is_meta else _skip, args, options)


def _skip(*_, **__):
    pass


class Operand:
    def __init__(self, tensor):
        self.tensor, self.alias = tensor, tensor.detach()


def assert_same(groups, expected):
    for group, other in zip(groups, expected, strict=True):
        assert [each.ids for each in group] == [each.ids for each in other]
        for completion, reference in zip(group, other, strict=True):
            assert completion.logprobs == pytest.approx(reference.logprobs, abs=2e-5)
            assert completion.entropies == pytest.approx(reference.entropies, abs=2e-5)
            assert completion.truncated == reference.truncated
