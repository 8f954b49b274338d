"""The parts of the GPU check that pass or fail."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch

import rlvr.engine.graphs
from rlvr.config import Config
from rlvr.engine.backend import Backend
from rlvr.engine.cache import CacheShape
from rlvr.engine.graphs import CudaCapture
from rlvr.engine.runner import ModelRunner, Sampling
from rlvr.engine.scheduler import Engine
from rlvr.hardware import pick_dtype
from rlvr.models.folder import open_model
from rlvr.models.weights import unfused
from rlvr.session import train
from rlvr.trainer import Trainer
from scripts.gpu.form import Form, Row
from scripts.gpu.inputs import configure, random_model
from tests import tiny
from tests.engine.recording import TritonRecording
from tests.kernels.triton import interpreter
from tests.kernels.triton.shapes import SHAPES

PROMPTS = [[5, 6, 7], [8], list(range(3, 30))]
DIGITS = "tests.rewards.examples.starts_with_a_digit"


def kernels(form: Form, scratch: Path) -> Iterator[Row]:
    from rlvr.engine.parity import triton_differences
    from rlvr.kernels.triton import attention

    interpreter.prepare()
    if form.device == "cpu":
        attention.PROGRAMS = 16  # spares the interpreter most of the rows
    others = [(form.shape, torch.float32), ("smollm2", interpreter.HALF)] if form.device == "cuda" else []
    for shape, dtype in [(form.shape, interpreter.HALF), *others]:
        found = triton_differences(SHAPES[shape], torch.device(form.device), dtype)
        worst = max(found, key=lambda each: (not each.acceptable, each.size / each.limit))
        name = f"Kernels against their references, {shape} shape, {str(dtype).removeprefix('torch.')}"
        yield Row(name, f"{worst.size:.1e} in {worst.name}", f"{worst.limit:.1e}", passed=worst.acceptable)


def graphs(form: Form, scratch: Path) -> Iterator[Row]:
    """In float32, where the same random numbers give the same tokens. Rows retire, move and refill."""
    interpreter.prepare()
    on_gpu = form.device == "cuda"
    model = tiny.load(_tiny_model(scratch)).to(form.device)
    settings = model, Sampling(0.8, 0.9, 0.8, (0, 3)), 2, CacheShape(3, 2, 27, 100 if on_gpu else 4)
    if not on_gpu:
        rlvr.engine.graphs.STEPS_PER_SYNC = 2  # spares the interpreter the idle steps
    eager, learner = Engine(*settings), tiny.make_learner(model, lr=0.02)
    for name in ("torch", "Triton"):
        runner = ModelRunner
        if name == "Triton":  # imported late, so that torch's rows appear even without it
            from rlvr.engine.triton_runner import TritonRunner as runner
        graphed = Engine(*settings, CudaCapture(torch.cuda.Stream()) if on_gpu else TritonRecording, runner)
        for moment in ("before", "after"):
            if moment == "after":
                learner.step([tiny.make_group(PROMPTS[0], [[5, 6], [7, 8]], [1, 0])], [[(1.0,), (-1.0,)]])
            both = [each.sample(PROMPTS if on_gpu else PROMPTS[:2], (moment,)) for each in (graphed, eager)]
            pairs = [pair for groups in zip(*both, strict=True) for pair in zip(*groups, strict=True)]
            check = f"Graph of {name}'s kernels against eager, {moment} an update"
            if any(ours.ids != theirs.ids for ours, theirs in pairs):
                yield Row(check, "other tokens", passed=False)
                continue
            gap = max(abs(a - b) for ours, theirs in pairs for a, b in zip(ours.logprobs, theirs.logprobs, strict=True))
            yield Row(check, f"same tokens, log-probabilities within {gap:.1e}", "1.0e-04", passed=gap < 1e-4)


def gradient(form: Form, scratch: Path) -> Iterator[Row]:
    """On a GPU the update takes other paths too: flash attention, and matmuls that add into float32."""
    folder, device = _tiny_model(scratch), torch.device(form.device)
    ids = torch.randint(len(tiny.WORDS), (4, 150), generator=torch.Generator().manual_seed(0)).tolist()
    completions, advantages = [each[:length] for each, length in zip(ids, (1, 2, 37, 150), strict=True)], [1, -1, 2, -1]
    reference = tiny.load_reference(folder)
    for prompt in PROMPTS:
        for completion, advantage in zip(completions, advantages, strict=True):
            logprobs = tiny.reference_logprobs(reference, prompt, completion, 0.8)
            (-advantage * logprobs.sum() / (len(PROMPTS) * len(completions))).backward()
    expected = {name: each.grad for name, each in reference.named_parameters()}
    groups = [tiny.make_group(each, completions, advantages) for each in PROMPTS]

    for dtype in dict.fromkeys([torch.float32, pick_dtype("auto", device)]):
        model = open_model(str(folder)).load(device, dtype)
        backend = Backend(model, configure(form, folder, {}).rollout)
        learner = replace(tiny.make_learner(model), kernels=backend.logprob_kernels)
        with patch.object(learner.optimizer, "step", return_value=0.0):  # which would clear the gradient
            learner.step(groups, [[(each,) for each in advantages]] * len(groups))
        ours = unfused(model.spec, {name: each.grad.cpu() for name, each in model.named_parameters()})
        error = torch.stack([(ours[name] - each).norm() / each.norm() for name, each in expected.items()]).max().item()
        limit, name = 1e-3 if dtype == torch.float32 else 0.15, str(dtype).removeprefix("torch.")
        yield Row(f"Gradient against transformers, {name}", f"{error:.1e} at worst", f"{limit:.1e}", error < limit)


def learning(form: Form, scratch: Path) -> Iterator[Row]:
    run = scratch / "learning"
    changes = {"reward.function": DIGITS, "rollout.max_new_tokens": 4, "train.prompts_per_step": 4, "optim.lr": 1e-2}
    train(configure(form, _tiny_model(scratch), {**changes, "train.steps": 25, "run.dir": str(run)}))
    rewards = [each["reward_mean"] for each in tiny.read_log(run, "metrics")]
    first, last = fmean(rewards[:2]), fmean(rewards[-5:])
    yield Row("A tiny policy learns", f"reward {first:.2f} to {last:.2f}", "0.80", passed=first < 0.8 < last)
    manifest = json.loads((run / "manifest.json").read_text())
    used = manifest["kernels_fallback"] or f"{manifest['kernels']}, {'in' if manifest['cuda_graphs'] else 'no'} graphs"
    yield Row("Kernels that the run chose", used, passed=manifest["kernels_fallback"] is None)


def resume(form: Form, scratch: Path) -> Iterator[Row]:
    """Killed in step 4, and resumed from step 2. The rollouts are long enough for attention to split its sums."""
    model = random_model(replace(form, shape="small"), scratch)
    changes = {"deterministic": True, "train.steps": 5, "checkpoint.every": 2, "optim.lr": 1e-3, "resume": "auto"}
    changes["rollout.max_new_tokens"] = form.new_tokens
    unbroken, broken = (configure(form, model, {**changes, "run.dir": str(scratch / name)}) for name in ("one", "two"))
    killed = form.processes().Process(target=_train_until_killed, args=(broken, 4))
    killed.start()
    killed.join()
    if killed.exitcode != -signal.SIGKILL or tiny.saved_steps(scratch / "two") != [2]:
        raise RuntimeError(f"the run that was to be killed ended with status {killed.exitcode}")
    train(broken)
    train(unbroken)
    try:
        tiny.assert_same_run(scratch / "one", scratch / "two")
    except AssertionError as error:
        print(error, file=sys.stderr)
        yield Row("Kill and resume", "differs from an unbroken run", "bit for bit", passed=False)
    else:
        yield Row("Kill and resume", "equals an unbroken run", "bit for bit", passed=True)


def _train_until_killed(config: Config, fatal: int) -> None:
    roll_out = Trainer.roll_out

    def dying(trainer: Trainer, step: int) -> object:
        return os.kill(os.getpid(), signal.SIGKILL) if step == fatal else roll_out(trainer, step)

    with patch.object(Trainer, "roll_out", dying), redirect_stdout(StringIO()):
        train(config)


def _tiny_model(scratch: Path) -> Path:
    folder = tiny.write_model(scratch / "tiny")
    tiny.write_problems(folder / "problems.jsonl")
    return folder
