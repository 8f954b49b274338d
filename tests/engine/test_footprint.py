"""The estimates against the bytes that the real code allocates, traced operator by operator."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlvr.config.training import RolloutConfig
from rlvr.engine.cache import CacheShape, rollouts_held
from rlvr.engine.footprint import NativeFootprint
from rlvr.engine.runner import ModelRunner
from rlvr.engine.sampling import Sampling
from rlvr.engine.scheduler import Engine
from rlvr.engine.state import DecodeState
from rlvr.kernels.reference.decoding import REFERENCE_DECODING
from rlvr.learner.packing import micro_batches
from rlvr.models.decoder import Decoder
from rlvr.types import Completion, TrainSample
from tests import tiny
from tests.shapes import QWEN3

META, CUDA = torch.device("meta"), torch.device("cuda")
SMALL = replace(
    QWEN3, vocab=2048, hidden=64, mlp=160, layers=3, heads=4, kv_heads=2, head_dim=16, rope_frequencies=(1.0,) * 8
)


class Meter(TorchDispatchMode):
    """The most bytes held at once by tensors that were made inside the block."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for storage in storages(result) - storages((args, kwargs)):
            self.held += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _release(self, size):
        self.held -= size


def storages(tree):
    return {each.untyped_storage() for each in tree_leaves(tree) if isinstance(each, torch.Tensor)}


def random_model(spec, device, dtype):
    model = Decoder(spec, device, dtype)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.1)
    return model


def traced_update(model, prompt, lengths, groups, micro_batch_tokens, recompute):
    policy = tiny.make_learner(model, recompute=recompute).policy  # with its gradient buffers
    samples = [
        TrainSample.imitating((3,) * prompt, Completion((5 + at,) * n, (), (), truncated=True))
        for at, n in enumerate(lengths)
    ]
    with Meter() as meter:
        policy.logprobs(next(micro_batches([samples] * groups, micro_batch_tokens, policy.costs)), 0.8)[
            0
        ].sum().backward()
    return meter.peak


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("prompt", "lengths"),
    [(20, [60] * 8), (20, [240] + [2] * 15), (200, [2] * 16), (3, [2] * 24)],
    ids=["even", "one-long", "long-prompt", "tiny"],
)
@pytest.mark.parametrize(
    ("changes", "dtype"),
    [({}, torch.float32), ({}, torch.bfloat16), ({"qk_norm": False, "kv_heads": 4, "mlp": 64}, torch.float32)],
)
def test_micro_batch_tokens_bounds_the_update_whatever_the_rollouts_shapes(changes, dtype, prompt, lengths, recompute):
    spec = replace(SMALL, **changes)
    peak = traced_update(random_model(spec, tiny.CPU, dtype), prompt, lengths, 2, 512, recompute)
    step = CacheShape(2 * len(lengths), 2, prompt, max(lengths))
    estimate = NativeFootprint(spec, tiny.CPU, dtype).update(step, 512, recompute)
    assert peak <= estimate
    if lengths == [60] * 8:
        assert peak > 0.5 * estimate


@pytest.mark.parametrize("recompute", [False, True])
def test_the_reference_update_is_a_little_under_its_estimate_on_cuda(recompute):
    spec = replace(QWEN3, layers=14, vocab=QWEN3.vocab // 2)
    peak = traced_update(Decoder(spec, META, torch.bfloat16), 128, [384] * 8, 1, 8192, recompute)
    estimate = NativeFootprint(spec, CUDA, torch.bfloat16).update(CacheShape(8, 1, 128, 384), 8192, recompute)
    assert 0.75 * estimate < peak <= estimate


@pytest.mark.parametrize(("shape", "width"), [(CacheShape(8, 1, 1500, 512), 8), (CacheShape(256, 32, 128, 384), 1)])
@torch.no_grad()
def test_sampling_is_a_little_under_its_estimate_on_cuda(monkeypatch, shape, width):
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda query, *_: torch.empty_like(query))
    spec = replace(QWEN3, layers=2)
    model, footprint = Decoder(spec, META, torch.bfloat16), NativeFootprint(spec, CUDA, torch.bfloat16)
    capacity = footprint.capacity(shape, 100)
    with Meter() as decoding:
        state = DecodeState(spec, capacity, 8, META, torch.bfloat16)
        runner = ModelRunner(model, state, Sampling(0.8, 0.9, 1.0, (0,), shape.suffix_span), REFERENCE_DECODING)
        runner.decode(shape.rows, width, width > 1, shape.span)
    with Meter() as prefilling:
        runner.prefill([(slot, 0, shape.span) for slot in range(shape.prompts + 1)])
    assert 0.7 < decoding.peak / footprint.engine(capacity) <= 1
    assert 0.5 < prefilling.peak / footprint.sampling(shape, capacity) <= 1


@pytest.mark.parametrize("speculate", [0, 3])
def test_a_real_engine_holds_its_planned_rollouts_within_its_estimate(speculate):
    model, wanted = random_model(SMALL, tiny.CPU, torch.bfloat16), CacheShape(16, 2, 40, 12)
    footprint = NativeFootprint(SMALL, tiny.CPU, torch.bfloat16, rollout=RolloutConfig(speculate=speculate))
    capacity = footprint.capacity(wanted, 300 * 384 / 2**30)
    with Meter() as meter:
        engine = Engine(model, Sampling(0.8, 1.0, 0.8, (), 12, speculate=speculate), capacity)
        tiny.sample(engine, [[5] * 40, [6] * 40], (0,), 8)
    assert 0.4 < meter.peak / footprint.engine(capacity) <= 1
    assert (rollouts_held(wanted, capacity), engine.work["prefill_tokens"]) == (8, 80)
    assert engine.work["decode_passes"] <= 2 * 12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_state_is_what_the_optimiser_holds(dtype):
    model = random_model(SMALL, tiny.CPU, dtype)
    optimizer = tiny.make_learner(model).optimizer
    optimizer.step(0.0)
    held = storages([[(each, each.grad) for each in model.parameters()], optimizer.masters, optimizer.state_dict()])
    assert sum(each.nbytes() for each in held) == pytest.approx(NativeFootprint(SMALL, tiny.CPU, dtype).state, rel=1e-3)
