"""The real TRL trains on the rollouts that we sampled. All of its code runs but the sampler and the shuffle."""

from copy import deepcopy
from itertools import count, product
from pathlib import Path

import peft
import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback
from trl.trainer import grpo_trainer

import rlvr.trl
from rlvr.learner.packing import shuffled_minibatches
from rlvr.types import TrainSample
from tests import tiny
from tests.trl.scripts import CHAT, ROWS, At, make_trainer

EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
UNLIKE = ("on_substep_end", "on_prediction_step")  # they follow TRL's micro-batches
NOT_MEASURED = ("clip_ratio/low_min", "clip_ratio/high_max", "total_flos", "eval_num_tokens", "eval_entropy")


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def digits(completions, log_metric, **kwargs):
    log_metric("seen/characters", sum(len(text_of(completion)) for completion in completions))
    return [None if "a" in text else sum(map(str.isdigit, text)) for text in map(text_of, completions)]


async def has_answer(completions, answer, **kwargs):
    return [
        None if len(text) % 2 else float(right in text)
        for text, right in zip(map(text_of, completions), answer, strict=True)
    ]


class Watch(TrainerCallback):
    def __init__(self):
        self.gradients, self.events = [], []
        for event in {*EVENTS} - {*UNLIKE}:
            setattr(self, event, lambda args, state, control, event=event, **kwargs: self.see(event, state, **kwargs))

    def see(self, event, state, model, **kwargs):
        self.events.append((event, state.global_step))
        if event == "on_pre_optimizer_step":
            self.gradients.append(
                {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}
            )


def train_both(model, monkeypatch, rows=ROWS, callbacks=(), eval_rows=None, adapter=None, **options):
    # A larger epsilon keeps Adam from magnifying rounding in gradients that are nearly 0.
    options = {"adam_epsilon": 1e-3, "shuffle_dataset": False, "reward_weights": [0.5, 2.0], **options}
    watches, sampled, advantages = (Watch(), Watch()), [], []

    def spied(completion_ids, **kwargs):
        sampled.append(list(zip(kwargs["prompts"], completion_ids, strict=True)))
        return digits(**kwargs)

    spied.__name__ = "digits"
    given = [
        {
            "callbacks": [*callbacks, watch],
            "eval_dataset": eval_rows and Dataset.from_list(eval_rows),
            "peft_config": adapter and peft.LoraConfig(**adapter),
        }
        for watch in watches
    ]
    ours = make_trainer(model, rlvr.trl, [spied, has_answer], rows, given[0], output_dir="ours", **options)
    start = deepcopy(ours.model.state_dict())
    ours.train()
    theirs = make_trainer(model, trl, [digits, has_answer], rows, given[1], output_dir="theirs", **options)
    theirs.model.load_state_dict(start)  # an adapter starts at random
    records, size, steps = tiny.read_log("ours/rlvr-1", "rollouts"), ours.args.num_generations, count(1)
    calls, batch = iter(sampled), []

    def sample(prompt_ids, *_, **__):
        call = next(calls)
        if not theirs.model.training:  # TRL shuffles the evaluation's prompts
            call.sort(key=lambda pair: prompt_ids.index(ours.processing_class.encode(pair[0])))
        else:
            step = next(steps)
            batch[:] = [record for record in records if record["step"] == step]
            assert [record["prompt_ids"] for record in batch] == prompt_ids
        return [ids for _, ids in call], None, None

    def shuffle(tensors):
        advantages.extend(tensors["advantages"].tolist())
        masked = [each["truncated"] and ours.args.mask_truncated_completions for each in batch]
        samples = [
            TrainSample(tuple(each["prompt_ids"]), () if masked[at] else tuple(each["completion_ids"]), (), (at,))
            for at, each in enumerate(batch)
        ]
        groups = [samples[start : start + size] for start in range(0, len(samples), size)]
        parts = shuffled_minibatches(groups, ours.args.steps_per_generation // ours.args.gradient_accumulation_steps)
        order = [each.advantages[0] for part in parts for group in part for each in group]
        return {name: value[order] if value.ndim else value for name, value in tensors.items()}

    monkeypatch.setattr(theirs, "_generate_single_turn", sample)
    monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", shuffle)
    theirs.train()

    assert [record["advantage"] for record in records] == pytest.approx(advantages, abs=1e-4)
    assert len(watches[0].gradients) == ours.state.global_step == theirs.state.global_step
    assert max(gradient.abs().max() for step in watches[0].gradients[1:] for gradient in step.values()) > 1e-3
    torch.testing.assert_close(watches[0].gradients, watches[1].gradients, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=1e-4, rtol=0)
    off_policy = ours.args.steps_per_generation * ours.args.num_iterations > ours.args.gradient_accumulation_steps
    for own, real in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        # Our entropy is the sampler's, and TRL's that of the weights at each optimiser step.
        skipped = (*NOT_MEASURED, "_time", "runtime", "_second", *["entropy"] * off_policy)
        own, real = (
            {key: log[key] for key in log if not key.endswith(skipped) and "eval_clip" not in key}
            for log in (own, real)
        )
        if ours.args.gradient_accumulation_steps > 1 or ours.args.importance_sampling_level == "sequence":
            # TRL averages these over its micro-batches or over rollouts, and we over tokens.
            own, real = (
                {key: log[key] for key in log if not key.startswith(("kl", "entropy", "clip_", "cispo"))}
                for log in (own, real)
            )
        assert own == pytest.approx(real, abs=1e-4)
    assert off_policy or watches[0].events == watches[1].events
    return ours, theirs


LOSSES, SCALES = ("dapo", "grpo", "dr_grpo", "cispo", "luspo"), ("group", "batch", "none")
QUICK = [
    ("dapo", "batch", 0.1, True),
    ("grpo", "none", 0.1, True),
    ("dr_grpo", "none", 0.0, True),
    ("cispo", "batch", 0.0, True),
    ("luspo", "group", 0.1, False),
]


@pytest.mark.parametrize(
    ("loss_type", "scale", "beta", "off_policy"),
    [
        pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
        for case in product(LOSSES, SCALES, (0.0, 0.1), (False, True))
    ],
)
def test_advantages_loss_and_gradients_are_trls(model_folder, monkeypatch, loss_type, scale, beta, off_policy):
    options = {"steps_per_generation": 2, "num_iterations": 2, "max_steps": 7} if off_policy else {"max_steps": 3}
    options |= {"epsilon_high": 1.1} if loss_type == "cispo" else {"epsilon": 0.1, "epsilon_high": 0.15}
    ours, _ = train_both(model_folder, monkeypatch, loss_type=loss_type, scale_rewards=scale, beta=beta, **options)
    logs = ours.state.log_history[:-1]
    assert any(log.get("clip_ratio/region_mean", log.get("cispo_clip_ratio")) for log in logs) == off_policy
    assert not beta or logs[-1]["kl"] > 1e-3


OTHERS = [
    {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2, "beta": 0.1, "epsilon": 0.02},
    {"weight_decay": 0.5, "adam_beta1": 0.5, "warmup_steps": 0.3, "max_grad_norm": 0.1, "temperature": 0.7},
    {"max_steps": -1, "num_train_epochs": 1.5, "logging_steps": 2, "reward_weights": [0.0, 1.0], "top_p": 0.9},
    {"gradient_accumulation_steps": 2, "generation_batch_size": 16, "per_device_train_batch_size": 4},
    {"mask_truncated_completions": True, "max_completion_length": 40, "loss_type": "grpo"},
    {"mask_truncated_completions": True, "max_completion_length": 40, "num_iterations": 2},
    {"beta": 0.1, "use_bias_correction_kl": False, "num_iterations": 2, "max_grad_norm": 0.0},
    {"importance_sampling_level": "sequence", "loss_type": "luspo", "steps_per_generation": 2, "epsilon": 0.02},
    {"importance_sampling_level": "sequence", "loss_type": "cispo", "steps_per_generation": 2, "scale_rewards": False},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}, "num_iterations": 3},
    {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2},
    {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2.0}, "warmup_steps": 1},
]


@pytest.mark.parametrize(
    "options",
    [pytest.param(options, marks=[] if at < 2 else pytest.mark.slow) for at, options in enumerate(OTHERS)],
    ids=lambda options: "-".join(options),
)
def test_other_options_have_trls_effect(model_folder, monkeypatch, options):
    train_both(model_folder, monkeypatch, **options)


def test_an_adapter_learns_as_in_trl(model_folder, monkeypatch):
    adapter = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    ours, _ = train_both(model_folder, monkeypatch, adapter=adapter, beta=0.1, save_steps=2)
    ours.save_model("adapter")
    saved = peft.PeftModel.from_pretrained(tiny.load_reference(model_folder), "adapter")
    torch.testing.assert_close(saved.state_dict(), ours.model.state_dict())


def test_a_chat_is_written_and_ended_as_in_trl(tmp_path, monkeypatch):
    tiny.write_tokenizer(tiny.write_model(tmp_path / "chat"), chat_template=CHAT)
    rows = [
        {**row, "prompt": [{"role": "system", "content": "b"}, {"role": "user", "content": row["prompt"]}]}
        for row in ROWS
    ]
    options = {"max_completion_length": 30, "chat_template_kwargs": {"opening": "cd"}}
    ours, theirs = train_both(tmp_path / "chat", monkeypatch, rows, **options)
    assert {*ours.model.generation_config.eos_token_id} == {*theirs.model.generation_config.eos_token_id}
    assert {tiny.BOS, tiny.EOS} <= {each["completion_ids"][-1] for each in tiny.read_log("ours/rlvr-1", "rollouts")}


@pytest.mark.parametrize(
    ("template", "prompt", "options"),
    [
        ("qwen3", [{"role": "user", "content": "1 <bos> 2"}], {"enable_thinking": False}),
        ("qwen2_5", [{"role": "system", "content": "End with <eos>"}, {"role": "user", "content": "1"}], {}),
        ("qwen3", "a <eos> b <bos>", {}),
    ],
)
def test_a_prompt_has_the_tokens_that_trl_gives_it(tmp_path, template, prompt, options):
    folder = tiny.write_model(tmp_path / "chat", max_position_embeddings=512)
    tiny.write_tokenizer(
        folder, chat_template=(Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    )
    ours, theirs = (
        make_trainer(folder, library, digits, [{"prompt": prompt}] * 2, max_steps=1, chat_template_kwargs=options)
        for library in (rlvr.trl, trl)
    )
    ours.train()
    assert [tiny.read_log("out/rlvr-1", "rollouts")[0]["prompt_ids"]] == theirs._tokenize_prompts([prompt])[0]


@pytest.mark.parametrize(
    "options",
    [
        {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2, "eval_on_start": True},
        pytest.param(
            {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch", "loss_type": "dr_grpo"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["steps", "epochs", "best"],
)
def test_events_evaluations_and_checkpoints_come_as_in_trl(model_folder, monkeypatch, options):
    callbacks = [At(1, "should_save", "should_evaluate"), At(5, "should_training_stop")]
    options = {"max_steps": 8, "per_device_eval_batch_size": 16, "metric_for_best_model": "reward", **options}
    ours, theirs = train_both(model_folder, monkeypatch, ROWS, callbacks, ROWS[:4], **options)
    own, real = (sorted(path.name for path in Path(name).glob("checkpoint-*")) for name in ("ours", "theirs"))
    assert own == real != []
    assert ours.state.best_global_step == theirs.state.best_global_step
