"""Whole runs, started from Python as a user would."""

import json
import multiprocessing
import os
import signal
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlvr
from rlvr.engine.memory import choose_sizes
from tests import tiny
from tests.environments import Echo
from tests.rewards.examples import starts_with_a_digit
from tests.shapes import SHAPES, write_random_model

LEARNING = {"rollout.max_new_tokens": 4, "train.prompts_per_step": 4, "optim.lr": 1e-2, "train.steps": 25}

SMALL_CARDS = {
    "LoRA": {"lora.rank": 8, "optim.lr": 3e-3},
    "nf4": {"lora.rank": 8, "optim.lr": 3e-3, "model.quantize": "nf4"},
    "8-bit moments": {"optim.state": "8bit", "optim.lr": 5e-3},
    "float16": {"model.dtype": "float16", "optim.lr": 5e-3},
    "the transformers back end": {"model.backend": "transformers", "optim.lr": 5e-3},
}


def manifest_of(run):
    return json.loads((run.path / "manifest.json").read_text())


def assert_learns(figure, name, run):
    rewards, manifest = [step["reward_mean"] for step in run.metrics], manifest_of(run)
    first, last = fmean(rewards[:2]), fmean(rewards[-5:])
    figure(name, f"reward {first:.2f} to {last:.2f}, on {manifest['kernels']} kernels", "0.80")
    assert first < 0.8 < last
    assert not any(step["logprob_gap_alarm"] for step in run.metrics)
    graphs = manifest["device"] != "cpu" and manifest["backend"] == "native"
    assert (manifest["kernels_fallback"], manifest["cuda_graphs"]) == (None, graphs)
    assert "nondeterministic" not in manifest


@pytest.mark.part(name="learning")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("A tiny policy learns", {}),
        ("  in minibatches, with a KL term", {"loss": "grpo", "train.minibatches": 2, "loss.kl": 0.01}),
        ("  with sequence ratios over the top-p set", {"loss": "gspo", "loss.nucleus": True}),
    ],
    ids=["plain", "minibatches", "nucleus"],
)
def test_a_tiny_policy_learns(form, figure, model_folder, problems, name, changes):
    settings = form.settings | LEARNING | changes
    run = rlvr.train(model=model_folder, data=problems, rewards=starts_with_a_digit, settings=settings)
    assert_learns(figure, name, run)
    if "train.minibatches" in changes:
        assert any(step["clip_share"] for step in run.metrics)


@pytest.mark.part(name="learning")
@pytest.mark.parametrize("name", SMALL_CARDS)
def test_a_tiny_policy_learns_on_a_small_card(form, figure, tmp_path, problems, name):
    folder = tiny.write_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    settings = form.settings | LEARNING | SMALL_CARDS[name]
    run = rlvr.train(model=folder, data=problems, rewards=starts_with_a_digit, settings=settings)
    assert_learns(figure, f"  with {name}", run)


@pytest.mark.part(name="learning")
def test_a_tiny_policy_learns_from_episodes(form, figure, model_folder, problems):
    settings = form.settings | LEARNING | {"env.max_turns": 2, "env.max_tokens": 32}
    run = rlvr.train(model=model_folder, data=problems, env=Echo, settings=settings)
    assert_learns(figure, "  from episodes of two turns", run)
    assert run.metrics[-1]["turns_mean"] == 2


@pytest.mark.part(name="learning")
def test_fine_tuning_teaches_answers_that_an_evaluation_then_finds(form, figure, model_folder):
    rows = [{"problem": f"{letter} =", "answer": 3} for letter in "abcdefgh"]
    settings = form.settings | {"rollout.max_new_tokens": 16}
    steps = {"sft.target": "answer", "train.steps": 60, "train.prompts_per_step": 4, "optim.lr": 1e-2}
    given = {"data": rows, "rewards": lambda response, task: response.count("3") == 1}
    run = rlvr.sft(model=model_folder, **given, settings=settings | steps)
    first, last = run.metrics[0]["policy_loss"], run.metrics[-1]["policy_loss"]
    figure("  by supervised fine-tuning", f"loss {first:.2f} to {last:.2f}", "0.10")
    assert last < 0.1 < first
    assert rlvr.evaluate(model=run.last, **given, settings=settings | {"eval.split": "train"})["accuracy"] == 1


@pytest.mark.part(name="memory")
def test_a_run_that_lends_its_pool_to_the_update_has_the_same_bits(form, figure, model_folder, problems, monkeypatch):
    """On a small card the pool is freed for every update, and the graphs are captured again after it."""
    settings = form.settings | LEARNING | {"train.steps": 4}
    given = {"model": model_folder, "data": problems, "rewards": starts_with_a_digit, "settings": settings}
    kept = rlvr.train(**given)
    monkeypatch.setattr("rlvr.plan.choose_sizes", lambda *wanted: replace(choose_sizes(*wanted), lend=True))
    lent = rlvr.train(**given)
    assert (manifest_of(kept)["sizes"]["lend"], manifest_of(lent)["sizes"]["lend"]) == (False, True)
    tiny.assert_same_run(kept.path, lent.path)
    figure("A run that lends its pool to the update", "equals one that keeps it", "bit for bit")


def global_settings():
    return {
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        ),
        "precision": (torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "attention": (torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()),
        "stream": torch.cuda.is_available() and torch.cuda.current_stream(),
        "seeds": [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())],
        "cublas": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }


@pytest.mark.part(name="api")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_loaded_model_is_trained_in_place_with_no_second_copy(form, figure, tmp_path, dtype):
    """Weights of 30 MB or more outweigh all else that the device holds."""
    folder = tiny.write_model(tmp_path / "model", intermediate_size=80_000 if form.on_gpu else 48)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(form.device)
    start = {name: weight.detach().cpu().clone() for name, weight in model.named_parameters()}
    own, held = sum(weight.nbytes for weight in start.values()), {"folder": [], "loaded": []}
    arguments = {"data": tiny.write_problems(tmp_path / "problems.jsonl"), "rewards": starts_with_a_digit}
    arguments["settings"] = form.settings | LEARNING | {"train.steps": 3}

    def train(name, **given):
        before = torch.cuda.memory_allocated() if form.on_gpu else 0
        measure = [lambda _: held[name].append(torch.cuda.memory_allocated() - before)] * form.on_gpu
        return rlvr.train(**arguments, **given, callbacks=measure)

    train("folder", model=folder)
    settings = global_settings()
    run = train("loaded", model=model, tokenizer=AutoTokenizer.from_pretrained(folder))
    assert global_settings() == settings
    saved = load_file(run.last / "model.safetensors")
    for name, weight in model.named_parameters():
        assert weight.device == form.device
        assert not torch.equal(weight.cpu(), start[name])
        assert torch.equal(weight.cpu(), saved[name].to(weight.dtype))
    assert model(torch.tensor([[5, 6]], device=form.device)).logits.isfinite().all()
    if form.on_gpu:  # the model's own weights were there before, and must have made room
        copies = 1 + (max(held["loaded"]) - max(held["folder"])) / own
        figure(f"A loaded model in {dtype}", f"{copies:.2f} copies more than from a folder", "0.25")
        assert copies < 0.25


@pytest.mark.part(name="api")
def test_a_loss_with_no_deterministic_form_is_recorded_and_the_run_goes_on(form, model_folder, problems, capsys):
    def loss(logprobs, advantages):
        return (
            -advantages
            * logprobs
            * torch.ones_like(logprobs).put_(logprobs.new_zeros(1, dtype=int), logprobs.new_ones(1))
        )

    settings = form.settings | LEARNING | {"train.steps": 2}
    run = rlvr.train(model=model_folder, data=problems, rewards=starts_with_a_digit, loss=loss, settings=settings)
    assert (len(run.metrics), manifest_of(run)["nondeterministic"]) == (2, "put_")
    assert capsys.readouterr().err.count("no deterministic form") == 1


def ends_in_an_even_digit(response, task):
    return response.endswith(tuple("02468"))


def train_until(fatal, folder, settings):
    def die(metrics):
        if metrics["step"] == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(1)
    data = folder / "problems.jsonl"
    return rlvr.train(model=folder, data=data, rewards=ends_in_an_even_digit, callbacks=[die], settings=settings)


@pytest.mark.part(name="resume")
@pytest.mark.parametrize("name", ["default settings", *SMALL_CARDS])
def test_a_killed_and_resumed_run_equals_an_unbroken_one(form, figure, tmp_path, name):
    """Killed after step 3, and resumed from step 2. The rollouts span many tiles."""
    folder = write_random_model(tmp_path / "model", SHAPES["small"], prompt_length=form.prompt)
    settings = form.settings | {"train.steps": 5, "checkpoint.every": 2, "optim.lr": 1e-3, "resume": "auto"}
    settings |= {"rollout.max_new_tokens": form.new_tokens} | SMALL_CARDS.get(name, {})
    unbroken, broken = ({**settings, "run.dir": str(tmp_path / own)} for own in ("unbroken", "broken"))
    train_until(None, folder, unbroken)
    killed = multiprocessing.get_context("spawn").Process(target=train_until, args=(3, folder, broken), daemon=True)
    killed.start()
    killed.join()
    assert (killed.exitcode, tiny.saved_steps(tmp_path / "broken")) == (-signal.SIGKILL, [2])
    assert all(step["gradient_norm"] for step in train_until(None, folder, broken).metrics[2:4])
    tiny.assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    figure(f"Kill and resume, with {name}", "equals an unbroken run", "bit for bit")
