"""The parts of the GPU check that measure. Every timed call ends by reading from the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from rlvr.distributed import Ranks
from rlvr.engine.backend import Backend
from rlvr.engine.cache import CacheShape
from rlvr.engine.runner import Sampling
from rlvr.hardware import peak_memory_gib, pick_dtype
from rlvr.models.folder import open_model
from rlvr.plan import plan_run
from rlvr.runs.claim import claim
from rlvr.trainer import Trainer
from scripts.gpu.form import Form, Row
from scripts.gpu.inputs import configure, random_model

GROUP_SIZE = 8


def decode_few(form: Form, scratch: Path) -> Iterator[Row]:
    name, (ours, kernels) = _decode_name(form, 1), _our_step(form, scratch, 1, "auto")
    yield Row(name, f"{ours * 1e3:.2f} ms a step, {kernels} kernels", "1.3 ms", met=ours <= 1.3e-3)
    theirs = _generate_step(form, scratch, 1)
    yield Row("  against generate", f"{theirs / ours:.1f}x ({theirs * 1e3:.1f} ms)", "12x", met=theirs / ours >= 12)
    reference, _ = _our_step(form, scratch, 1, "torch")
    yield Row("  against rollout.kernels=torch", f"{reference / ours:.1f}x ({reference * 1e3:.2f} ms)")


def decode_many(form: Form, scratch: Path) -> Iterator[Row]:
    name, (ours, kernels) = _decode_name(form, form.many_groups), _our_step(form, scratch, form.many_groups, "auto")
    rate = form.many_groups * GROUP_SIZE / ours
    yield Row(name, f"{rate:,.0f} tokens/s, {kernels} kernels", "35,000 tokens/s", met=rate >= 35_000)
    theirs = _generate_step(form, scratch, form.many_groups)
    yield Row("  against generate", f"{theirs / ours:.1f}x ({theirs * 1e3:.1f} ms a step)")


def update(form: Form, scratch: Path) -> Iterator[Row]:
    ours, metrics = _our_update(form, scratch, deterministic=False)
    name = f"Update, {form.many_groups * GROUP_SIZE} rollouts of {form.prompt} + {form.suffix} tokens"
    yield Row(name, f"{ours:.2f} s", "1.7 s", met=ours <= 1.7)
    gap = metrics["logprob_gap"]
    yield Row("  sampler against trainer", f"{gap:.1e} a token", "no gap alarm", not metrics["logprob_gap_alarm"])
    theirs = _plain_update(form, scratch)
    yield Row("  against a plain update", f"{theirs / ours:.1f}x ({theirs:.2f} s)")


def deterministic(form: Form, scratch: Path) -> Iterator[Row]:
    # In this order, because cuBLAS reads its setting once.
    exact, usual = (_our_update(form, scratch, deterministic=each)[0] for each in (True, False))
    yield Row("The update with deterministic=true", f"{exact / usual:.2f} times as long ({exact:.2f} s)")


def reference(form: Form, scratch: Path) -> Iterator[Row]:
    """Every group is mixed and every rollout runs to the cap. Start-up, evaluation and saving are left out."""
    with _trainer(form, scratch, {"rollout.max_new_tokens": form.new_tokens}) as trainer:
        began = time.perf_counter()
        for step in range(1, form.steps + 1):
            trainer.update(trainer.roll_out(step))
        seconds = time.perf_counter() - began
    name = f"Reference run, {form.steps} steps of {form.new_tokens} tokens"
    yield Row(name, f"{seconds:.1f} s", "60 s", met=seconds <= 60)
    peak = peak_memory_gib(torch.device(form.device)) * 2**30 / 1e9
    reserved = f" ({torch.cuda.max_memory_reserved() / 1e9:.1f} reserved)" if form.device == "cuda" else ""
    yield Row("  peak memory", f"{peak:.1f} GB{reserved}", "14 GB", met=peak <= 14)


def _decode_name(form: Form, groups: int) -> str:
    return f"Decode, {groups * GROUP_SIZE} rows, context {form.prompt + form.suffix}"


def _our_step(form: Form, scratch: Path, groups: int, kernels: str) -> tuple[float, object]:
    """Seconds for every row to gain a token around the wanted context, with host syncs and rejected draws."""
    folder, device, margin = random_model(form, scratch), torch.device(form.device), form.suffix // 6
    model = open_model(str(folder)).load(device, pick_dtype("auto", device))
    backend = Backend(model, replace(configure(form, folder, {}).rollout, kernels=kernels))
    capacity = CacheShape(groups * GROUP_SIZE, groups, form.prompt, form.suffix + margin)
    sampler = backend.sampler("train", Sampling(0.8, 0.9, 0.8, ()), GROUP_SIZE, capacity)
    advance, marks = sampler._advance, []

    def marked(live: list[Any], *others: object) -> None:
        if abs((length := fmean(row.length for row in live)) - form.suffix) <= margin / 2:
            marks.append((time.perf_counter(), length))
        advance(live, *others)

    with patch.object(sampler, "_advance", marked):
        sampler.sample(torch.randint(model.spec.vocab, (groups, form.prompt)).tolist(), (0,))
    (began, first), (ended, last) = marks[0], marks[-1]
    return (ended - began) / (last - first), backend.record["kernels"]


def _generate_step(form: Form, scratch: Path, groups: int) -> float:
    """The same for transformers. The earlier tokens are prefilled, to spare the wait."""
    model, margin, marks = _transformers_model(form, scratch), max(2, form.suffix // 12), []
    shape = groups * GROUP_SIZE, form.prompt + form.suffix - margin
    ids = torch.randint(model.config.vocab_size, shape, device=form.device)
    settings = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 0, "attention_mask": torch.ones_like(ids)}
    clock = SimpleNamespace(put=lambda _: marks.append(time.perf_counter()), end=lambda: None)
    for _ in range(2):  # an attention kernel may plan for each length when it first meets it
        marks.clear()
        model.generate(ids, max_new_tokens=2 * margin, streamer=clock, **settings)
    return median(later - earlier for earlier, later in pairwise(marks[1:]))


def _our_update(form: Form, scratch: Path, deterministic: bool) -> tuple[float, dict[str, Any]]:
    """Seconds, and the metrics of the first step on these rollouts."""
    changes = {"train.prompts_per_step": form.many_groups, "rollout.max_new_tokens": form.suffix}
    with _trainer(form, scratch, {**changes, "deterministic": deterministic}) as trainer:
        batch = trainer.roll_out(1)
        steps = [trainer.update(batch)[0] for _ in range(4)]
    return median(each["update_seconds"] for each in steps[1:]), steps[0]


def _plain_update(form: Form, scratch: Path) -> float:
    """transformers' model on one group at a time, with full logits and no master weights."""
    model = _transformers_model(form, scratch)
    adamw = torch.optim.AdamW(model.parameters(), 3e-6, fused=True)
    shape = form.many_groups, GROUP_SIZE, form.prompt + form.suffix
    groups = torch.randint(model.config.vocab_size, shape, device=form.device)
    advantages = torch.randn(GROUP_SIZE, device=form.device)

    def seconds() -> float:
        began = time.perf_counter()
        for ids in groups:
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=form.suffix).logits.float() / 0.8
            logprobs = logits.log_softmax(dim=2).gather(2, ids[:, form.prompt :, None]).sum(dim=(1, 2))
            (-(advantages * logprobs).mean() / len(groups)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        model.lm_head.weight[0, 0].item()
        return time.perf_counter() - began

    return median([seconds() for _ in range(4)][1:])


def _transformers_model(form: Form, scratch: Path) -> Any:
    dtype = pick_dtype("auto", torch.device(form.device))
    return AutoModelForCausalLM.from_pretrained(random_model(form, scratch), dtype=dtype).to(form.device)


@contextmanager
def _trainer(form: Form, scratch: Path, changes: dict[str, Any]) -> Iterator[Trainer]:
    """As `rlvr train` would build it, with the sizes that it would choose."""
    config = configure(form, random_model(form, scratch), changes)
    with claim(str(scratch / "timed"), resume=False) as run:
        yield Trainer(plan_run("train", config, run, Ranks()))
