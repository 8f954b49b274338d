"""The parts that measure. A missed target fails no test, but work that was not done in full does.

Every timed call ends by reading from the device.
"""

import json
import time
from dataclasses import replace
from importlib.util import find_spec
from itertools import count, pairwise
from statistics import fmean, median
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import rlvr
from benchmarks.steps import time_steps
from benchmarks.workload import Prompt, Work
from rlvr.engine.cache import CacheShape
from rlvr.engine.footprint import NativeFootprint
from rlvr.engine.memory import Sizes, training_needs
from rlvr.engine.sampling import Sampling
from rlvr.hardware import Determinism
from rlvr.models.folder import open_model
from tests import tiny
from tests.gpu.form import engine_on, learner_on
from tests.shapes import SHAPES, write_random_model

GROUP_SIZE = 8


@pytest.fixture(scope="module")
def folder(form, tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("timed"), SHAPES[form.shape], form.device, None, form.prompt)


@pytest.fixture
def train(form, folder, monkeypatch):
    """Every group is mixed and every rollout runs to the cap. Returns each step's metrics, with when it ended."""
    monkeypatch.setattr("rlvr.runs.recorder.Recorder.write", lambda *_, **__: None)

    def run(steps, groups, new_tokens):
        calls, metrics = count(), []
        run = rlvr.train(
            model=folder,
            data=folder / "problems.jsonl",
            rewards=lambda response, task: next(calls) % 2,
            callbacks=[lambda step: metrics.append({**step, "ended": time.perf_counter()})],
            settings=form.settings
            | {"train.steps": steps, "train.prompts_per_step": groups, "rollout.max_new_tokens": new_tokens},
        )
        assert [step["trained_tokens"] for step in metrics] == [groups * GROUP_SIZE * new_tokens] * steps
        assert not any(step["logprob_gap_alarm"] or step["update_skipped"] for step in metrics)
        assert not any(run.path.glob("step-*"))
        manifest = json.loads((run.path / "manifest.json").read_text())
        assert manifest["kernels_fallback"] is None
        if form.on_gpu:
            footprint = NativeFootprint(SHAPES[form.shape], form.device, form.dtype)
            shape = CacheShape(groups * GROUP_SIZE, groups, form.prompt, new_tokens)
            needs = training_needs(footprint, shape, None, Sizes(**manifest["sizes"]))
            metrics[-1]["estimate"] = sum(needs.values())
            assert torch.cuda.max_memory_allocated() <= metrics[-1]["estimate"]
        return metrics

    return run


@pytest.mark.part(name="decode-few")
def test_decoding_a_few_rows(form, figure, folder):
    ours, theirs = our_pass(form, folder, 1), generate_pass(form, folder, 1)
    figure(decode_name(form, 1), f"{ours * 1e3:.2f} ms a pass", "1.3 ms", ours <= 1.3e-3)
    figure("  against generate", f"{theirs / ours:.1f}x ({theirs * 1e3:.1f} ms)", "12x", theirs / ours >= 12)
    reference = our_pass(form, folder, 1, kernels="torch")
    figure("  against rollout.kernels=torch", f"{reference / ours:.1f}x ({reference * 1e3:.2f} ms)")
    for speculate in (3, "auto"):  # the text is random, so drafts are all cost
        drafted = our_pass(form, folder, 1, speculate=speculate)
        figure(f"  with rollout.speculate={speculate}, on random text", f"{drafted / ours:.2f} times as long")


@pytest.mark.part(name="decode-many")
def test_decoding_many_rows(form, figure, folder):
    ours = our_pass(form, folder, form.many_groups)
    rate, name = form.many_groups * GROUP_SIZE / ours, decode_name(form, form.many_groups)
    figure(name, f"{rate:,.0f} tokens/s ({ours * 1e3:.2f} ms a pass)", "35,000 tokens/s", rate >= 35_000)
    theirs = generate_pass(form, folder, form.many_groups)
    figure("  against generate", f"{theirs / ours:.1f}x ({theirs * 1e3:.1f} ms)")
    for name, share in (("all", 1.0), ("half", 0.5)):
        figure(
            f"  whole rollouts, in a pool for {name} of them", f"{whole_rollouts(form, folder, share):,.0f} tokens/s"
        )


@pytest.mark.part(name="update")
def test_the_update_of_many_rollouts(form, figure, folder, train):
    steps = train(4, form.many_groups, form.suffix)
    ours = median(step["update_seconds"] for step in steps[1:])
    name = f"Update, {form.many_groups * GROUP_SIZE} rollouts of {form.prompt} + {form.suffix} tokens"
    figure(name, f"{ours:.2f} s", "1.3 s", ours <= 1.3)
    figure("  with sampling and scoring", f"{median(step['step_seconds'] for step in steps[1:]):.2f} s")
    figure("  peak memory", memory(form, steps))
    figure("  sampler against trainer", f"{steps[0]['logprob_gap']:.1e} a token", "no gap alarm")
    theirs = plain_update(form, folder)
    figure("  against a plain update", f"{theirs / ours:.1f}x ({theirs:.2f} s)")


@pytest.mark.part(name="deterministic")
@pytest.mark.parametrize(("kernels", "share"), [("auto", 1), ("torch", 8)])
def test_the_cost_of_a_deterministic_update(form, figure, folder, kernels, share):
    """The two take turns, so that a drift of the card's clock meets both."""
    model = open_model(str(folder)).load(form.device, form.dtype)
    learner = learner_on(model, kernels, micro_batch_tokens=16_384 if kernels == "auto" else 4096)
    shape = max(1, form.many_groups // share), GROUP_SIZE, form.suffix
    groups = [tiny.make_group(ids[0][: form.prompt], ids, [1] * GROUP_SIZE) for ids in random_ids(form, *shape)]
    seconds = {True: [], False: []}
    for wanted in [True, False] * 4:
        began, own = time.perf_counter(), replace(learner, determinism=Determinism(wanted))
        assert tiny.learn(own, groups, [[(1.0,)] * GROUP_SIZE] * len(groups)).gradient_norm > 0
        seconds[wanted].append(time.perf_counter() - began)
    exact, free = median(seconds[True][1:]), median(seconds[False][1:])
    name = f"Deterministic update of {len(groups) * GROUP_SIZE} rollouts, rollout.kernels={kernels}"
    figure(name, f"{exact / free:.3f} times as long ({exact:.2f} s)")


@pytest.mark.part(name="reference")
def test_the_reference_run(form, figure, train):
    """From the start of the first step to the end of the last, with logging. Start-up and saving are left out."""
    steps = train(form.steps, 1, form.new_tokens)
    seconds = steps[-1]["ended"] - steps[0]["ended"] + steps[0]["step_seconds"]
    sampling, update = (sum(step[f"{phase}_seconds"] for step in steps) for phase in ("sample", "update"))
    name = f"Reference run, {form.steps} steps of {form.new_tokens} tokens"
    figure(name, f"{seconds:.1f} s (sampling {sampling:.1f}, update {update:.1f})", "45 s", seconds <= 45)
    figure("  peak memory", memory(form, steps), "12 GB", steps[-1]["peak_memory_gib"] * 2**30 <= 12e9)


@pytest.mark.part(name="trl")
def test_a_step_against_trls(form, figure, folder):
    """A step of the reference run, with TRL at its best micro-batch size."""
    name = f"Step of {GROUP_SIZE} rollouts of {form.new_tokens} tokens against TRL's"
    if not (find_spec("trl") and find_spec("datasets")):
        return figure(name, "not measured, since trl is not installed")
    rows = map(json.loads, (folder / "problems.jsonl").read_text().splitlines())
    work = Work(str(folder), form.device.type, str(form.dtype).removeprefix("torch."), form.new_tokens)
    steps = time_steps(work, [Prompt(row["problem"], form.prompt) for row in rows], 1, [1], rounds=2)
    # An attention kernel may plan for each length when it first meets it, which TRL does in its first full step.
    ours, theirs = steps.our_seconds({1: 1.0}), min(timing.seconds for timing in steps.theirs)
    result = f"{theirs / ours:.1f}x ({ours:.2f} s against {theirs:.2f} s, in micro-batches of {steps.micro_batch})"
    figure(name, result, "10x", theirs / ours >= 10)


def memory(form, steps):
    peak = f"{steps[-1]['peak_memory_gib'] * 2**30 / 1e9:.2f} GB"
    if not form.on_gpu:
        return peak
    return (
        f"{peak} ({torch.cuda.max_memory_reserved() / 1e9:.2f} reserved, {steps[-1]['estimate'] / 1e9:.2f} estimated)"
    )


def decode_name(form, groups):
    return f"Decode, {groups * GROUP_SIZE} rows, context {form.prompt + form.suffix}"


def random_ids(form, *shape):
    return torch.randint(SHAPES[form.shape].vocab, shape, generator=torch.Generator().manual_seed(0)).tolist()


def started(form, folder, groups, new_tokens, kernels="auto", speculate=0, share=1.0):
    """An engine that has been given its groups."""
    model = open_model(str(folder)).load(form.device, form.dtype)
    shape = CacheShape(groups * GROUP_SIZE, groups, form.prompt, new_tokens)
    engine = engine_on(model, kernels, Sampling(0.8, 0.9, 0.8, (), new_tokens, speculate=speculate), shape, share)
    for group, prompt in enumerate(random_ids(form, groups, form.prompt)):
        engine.add(prompt, range(group * GROUP_SIZE, (group + 1) * GROUP_SIZE))
    return engine


def our_pass(form, folder, groups, **options):
    """Seconds for every row to gain a token around the wanted context, with host syncs and rejected draws."""
    margin, marks = form.suffix // 6, []
    engine = started(form, folder, groups, form.suffix + margin, **options)
    while not engine.step():
        if abs((length := fmean(request.written for request in engine._live)) - form.suffix) <= margin / 2:
            marks.append((time.perf_counter(), length))
    (began, first), (ended, last) = marks[0], marks[-1]
    return (ended - began) / (last - first)


def whole_rollouts(form, folder, share):
    """Tokens a second, with the prefill and the capture of graphs, in a pool that holds that share of the rollouts."""
    engine, ended = started(form, folder, form.many_groups, form.suffix, share=share), {}
    began = time.perf_counter()
    while engine.busy:
        ended |= engine.step()
    seconds = time.perf_counter() - began
    assert [len(completion.ids) for completion in ended.values()] == [form.suffix] * form.many_groups * GROUP_SIZE
    return len(ended) * form.suffix / seconds


def generate_pass(form, folder, groups):
    """The same for transformers. The earlier tokens are prefilled, to spare the wait."""
    model, margin, marks = transformers_model(form, folder), max(2, form.suffix // 48), []
    ids = torch.tensor(random_ids(form, groups * GROUP_SIZE, form.prompt + form.suffix - margin), device=form.device)
    settings = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 0, "attention_mask": torch.ones_like(ids)}
    clock = SimpleNamespace(put=lambda _: marks.append(time.perf_counter()), end=lambda: None)
    for _ in range(2):  # an attention kernel may plan for each length when it first meets it
        marks.clear()
        model.generate(ids, max_new_tokens=2 * margin, streamer=clock, **settings)
    return median(later - earlier for earlier, later in pairwise(marks[1:]))


def plain_update(form, folder):
    """transformers' model on one group at a time, with full logits and no master weights."""
    model = transformers_model(form, folder)
    adamw = torch.optim.AdamW(model.parameters(), 3e-6, fused=True)
    groups = torch.tensor(random_ids(form, form.many_groups, GROUP_SIZE, form.prompt + form.suffix), device=form.device)
    advantages = torch.randn(GROUP_SIZE, device=form.device)

    def seconds():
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

    return min(seconds() for _ in range(2))  # the first warms up


def transformers_model(form, folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=form.dtype).to(form.device)
