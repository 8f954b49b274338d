import gc
import json
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import pytest
import torch

from benchmarks import fits
from rlvr.cli.compose import compose_jobs
from rlvr.doctor.fits import least_needs
from rlvr.doctor.stand_in import qwen3
from rlvr.engine.cache import CacheShape, rollouts_held
from rlvr.engine.footprint import NativeFootprint
from rlvr.engine.memory import GIB, Sizes, choose_sizes, evaluation_capacity, training_needs
from rlvr.engine.scheduler import Engine
from rlvr.errors import UserError
from rlvr.learner.learner import Learner
from rlvr.models.spec import transformers_spec
from tests import tiny
from tests.shapes import QWEN3

CUDA, BF16 = torch.device("cuda"), torch.bfloat16
# The reference run, if the longest of its prompts has 1,700 tokens and the longest for development 900.
REFERENCE, DEVELOPMENT = CacheShape(8, 1, 1700, 512), CacheShape(640, 640, 900, 512)
LARGE = CacheShape(256, 32, 128, 384)
CARD_16_GB, H100 = 14.5, 78  # GiB that are free beside the CUDA context


@cache
def config(*overrides):
    return compose_jobs(overrides)[0]


@pytest.fixture
def choose(monkeypatch):
    def run(free_gib, *overrides, training=REFERENCE, evaluation=DEVELOPMENT, dtype=BF16, stored=None):
        monkeypatch.setattr("rlvr.engine.memory.free_bytes", lambda _: int(free_gib * GIB))
        own, footprint = config(*overrides), NativeFootprint(QWEN3, CUDA, dtype)
        footprint = replace(footprint, optim=own.optim, has_reference=bool(own.loss.kl))
        return choose_sizes(own.rollout, own.train, footprint, training, evaluation, stored and asdict(stored))

    return run


def peak(sizes, training=REFERENCE, evaluation=DEVELOPMENT, dtype=BF16):
    return sum(training_needs(NativeFootprint(QWEN3, CUDA, dtype), training, evaluation, sizes).values())


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_reference_run_fits_a_16_gb_card_with_its_whole_group_at_once(choose, dtype):
    sizes = choose(CARD_16_GB, dtype=dtype)
    assert peak(sizes, dtype=dtype) < (CARD_16_GB - 0.5) * GIB and not sizes.lend
    assert rollouts_held(REFERENCE, NativeFootprint(QWEN3, CUDA, dtype).capacity(REFERENCE, sizes.cache_gib)) == 8
    assert sizes.micro_batch_tokens >= 128 + 8 * 512 or dtype != BF16


def test_the_reference_steps_take_under_14_gb_however_much_is_free(choose):
    sizes = choose(H100, evaluation=None)
    assert sizes == choose(CARD_16_GB, evaluation=None)
    assert peak(sizes, evaluation=None) < 14e9


def test_a_large_step_on_a_large_card_keeps_every_row_and_recomputes_nothing(choose):
    assert choose(H100, training=LARGE, evaluation=None) == Sizes(16, 16_384, recompute=False)


@pytest.mark.parametrize("training", [REFERENCE, LARGE])
def test_choices_always_fit_and_the_pool_grows_with_free_memory(choose, training):
    amounts = [12.5 * 1.15**power for power in range(14)]
    chosen = [choose(free, training=training) for free in amounts]
    assert all(peak(sizes, training) <= free * GIB for sizes, free in zip(chosen, amounts, strict=True))
    pools = [NativeFootprint(QWEN3, CUDA, BF16).capacity(training, sizes.cache_gib).blocks for sizes in chosen]
    assert pools == sorted(pools)
    assert chosen[0].lend and not chosen[-1].lend


@pytest.mark.parametrize(("free", "prompt", "rollouts"), [(CARD_16_GB, 1700, 32), (21.8, 900, 96), (23, 1700, 96)])
def test_the_maths_experiment_holds_many_full_rollouts_on_a_small_card(choose, free, prompt, rollouts):
    """A T4, an L4 and an RTX 4090, if every prompt had this many tokens."""
    step = CacheShape(256, 32, prompt, 1024)
    sizes = choose(free, "experiment=math", training=step, evaluation=replace(DEVELOPMENT, suffix_span=1024))
    assert peak(sizes, step) < free * GIB
    assert rollouts_held(step, NativeFootprint(QWEN3, CUDA, BF16).capacity(step, sizes.cache_gib)) >= rollouts


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_that_lends_its_pool_to_the_update_has_the_same_bits(train, monkeypatch, dtype):
    kept, held, step = train("train.steps=3", f"model.dtype={dtype}", name="kept"), [], Learner.step

    def watched(learner, *arguments):
        held.append((any(type(each) is Engine for each in gc.get_objects()), learner.optimizer.gradients))
        return step(learner, *arguments)

    gc.collect()
    monkeypatch.setattr(Learner, "step", watched)
    monkeypatch.setattr("rlvr.plan.choose_sizes", lambda *given: replace(choose_sizes(*given), lend=True))
    tiny.assert_same_run(train("train.steps=3", f"model.dtype={dtype}"), kept)
    assert held == [(False, [])] * 3


def test_the_users_sizes_are_kept_and_the_others_make_room(choose):
    given = ("rollout.cache_gib=0.7", "train.micro_batch_tokens=3000", "train.recompute=false")
    assert choose(H100, *given) == Sizes(0.7, 3000, recompute=False)
    assert choose(24, "train.micro_batch_tokens=16000", training=LARGE).recompute
    assert choose(H100, "train.recompute=true", training=LARGE).recompute
    assert choose(20, "train.recompute=false").micro_batch_tokens <= 4096


@pytest.mark.parametrize(("free", "overrides"), [(11, ()), (CARD_16_GB, ("rollout.cache_gib=8",))])
def test_a_run_that_cannot_fit_is_refused_with_its_parts(choose, free, overrides):
    with pytest.raises(UserError, match=rf"(10.0|7.8) for weights and optimiser.* has {free:.1f} GiB free"):
        choose(free, *overrides)


def test_a_resume_keeps_its_sizes_while_they_fit(choose, capsys):
    stored = choose(24, training=LARGE)
    for free in (H100, peak(stored, LARGE) / GIB + 0.01):
        assert choose(free, training=LARGE) != stored
        assert choose(free, training=LARGE, stored=stored) == stored
    assert not capsys.readouterr().err
    assert choose(CARD_16_GB, training=LARGE, stored=stored) == choose(CARD_16_GB, training=LARGE)
    assert "round differently" in capsys.readouterr().err


def test_on_a_resume_the_user_may_set_one_size_and_keep_the_others(choose):
    stored = Sizes(1, 2048, recompute=True)
    assert choose(H100, "train.recompute=false", stored=stored) == Sizes(1, 2048, recompute=False)


def test_a_run_records_its_sizes_and_resumes_with_them(train, monkeypatch):
    run = train("train.steps=1")
    monkeypatch.setattr("rlvr.engine.memory.MICRO_BATCH_RANGE", {"cpu": (512, 512)})
    train("resume=auto", "train.steps=2")
    manifest = json.loads((run / "manifest.json").read_text())
    assert manifest["sizes"]["micro_batch_tokens"] == 1024
    assert manifest["resumes"][0]["sizes"] == manifest["sizes"]


def test_evaluation_alone_gives_the_optimisers_memory_to_the_cache(monkeypatch):
    footprint = NativeFootprint(QWEN3, CUDA, BF16)

    def capacity(free_gib):
        monkeypatch.setattr("rlvr.engine.memory.free_bytes", lambda _: int(free_gib * GIB))
        return evaluation_capacity(config().rollout, footprint, DEVELOPMENT)

    assert footprint.capacity(DEVELOPMENT, 8).blocks < capacity(CARD_16_GB).blocks
    with pytest.raises(UserError, match=r"1\.1 for weights"):
        capacity(1.5)


def test_a_kl_terms_reference_model_is_counted(choose):
    choose(12.5, evaluation=None)
    with pytest.raises(UserError, match=r"1\.1 for the KL term's reference"):
        choose(12.5, "loss.kl=0.1", evaluation=None)


def test_the_manuals_table_is_the_plan_and_a_quantised_qwen3_of_1_7b_takes_under_6_gb():
    assert fits.table() in (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    general = transformers_spec(qwen3("1.7B"), False, None)
    assert general.skeleton.num_parameters() == pytest.approx(1.72e9, rel=0.01)
    assert least_needs(general, torch.device("cuda"), torch.bfloat16)["and model.quantize=nf4"] < 6e9


def test_a_run_that_does_not_fit_is_told_the_settings_with_which_it_would(train, refusal, tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path / "wide", hidden_size=512, intermediate_size=2048)
    monkeypatch.setattr("rlvr.engine.memory.free_bytes", lambda _: GIB // 2 + 80 * 2**20)
    assert "fit with optim.state=8bit, or with lora.rank=16, or with lora.rank=16 model.quantize=nf4." in refusal(
        f"model.name={folder}"
    )
    train(f"model.name={folder}", "lora.rank=16", "train.steps=1")
