import json
import shutil
from statistics import fmean

import pytest
import torch

from rlvr.engine.scheduler import Engine
from rlvr.models.folder import open_model
from tests import tiny
from tests.replay import replay

REWARDS = "reward.function=tests.rewards.examples"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", []),
        ("qwen2", ["train.prompts_per_step=2", "rollout.group_size=3", f"{REWARDS}.starts_with_a_digit"]),
        ("llama", ["experiment=book"]),
    ],
)
def test_replay_through_transformers_and_plain_adamw_gives_the_same_run(train, tmp_path, family, changes):
    run = train(f"model.name={tiny.write_model(tmp_path / family, family)}", "train.steps=16", *changes)
    metrics, replayed = tiny.read_log(run, "metrics"), replay(run)
    norms = [each["gradient_norm"] for each in metrics]
    assert 0 in norms[next(index for index, norm in enumerate(norms) if norm) :]  # momentum moves silent steps
    assert norms == pytest.approx(replayed.norms, rel=1e-4)
    assert [each["policy_loss"] for each in metrics] == pytest.approx(replayed.losses, abs=1e-4)
    assert replayed.weight_error < 1e-3
    assert max(each["logprob_gap"] or 0 for each in metrics) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reward_rises_on_training_and_on_held_out_problems(train, tmp_path, dtype):
    dev = tiny.write_problems(tmp_path / "dev.jsonl", 10, start=50)
    changes = [f"data.dev_path={dev}", "eval.samples=8", "train.steps=40", "train.prompts_per_step=2", "optim.lr=3e-3"]
    run = train(f"{REWARDS}.starts_with_a_digit", f"model.dtype={dtype}", *changes)
    rewards, evals = [each["reward_mean"] for each in tiny.read_log(run, "metrics")], tiny.read_log(run, "evals")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3
    assert [(each["step"], each["problems"]) for each in evals] == [(0, 10), (25, 10), (40, 10)]
    assert evals[0]["accuracy"] < 0.5 < 0.85 < evals[-1]["accuracy"]


@pytest.mark.parametrize(
    ("function", "counted"),
    [
        ("always_wrong", "4 all wrong, 0 all right"),
        ("always_right", "0 all wrong, 4 all right"),
        ("always_middling", "4 all wrong, 0 all right"),
    ],
)
def test_a_run_with_no_signal_changes_nothing_and_says_why(train, model, capsys, function, counted):
    """The group's rewards are constant."""
    run = train(f"{REWARDS}.{function}")
    assert {(each["policy_loss"], each["gradient_norm"]) for each in tiny.read_log(run, "metrics")} == {(0, 0)}
    assert {each["advantage"] for each in tiny.read_log(run, "rollouts")} == {0}
    torch.testing.assert_close(tiny.load(run / "step-000004").state_dict(), model.state_dict(), atol=0, rtol=0)
    output = capsys.readouterr().out
    assert output.count("loss 0 grad 0 (no signal: rewards were equal within every group)") == 4
    assert "0 of 4 groups carried signal" in output
    assert counted in output


def test_the_gradient_is_non_zero_exactly_when_a_group_is_mixed(train):
    metrics = tiny.read_log(train("train.steps=16"), "metrics")
    assert {(each["mixed_groups"], each["gradient_norm"] > 0) for each in metrics} == {(0, False), (1, True)}


def test_the_configs_and_the_tokenizers_end_tokens_both_stop_a_rollout(train, tmp_path):
    folder = tiny.write_model(tmp_path / "model", eos_token_id=5)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    run = train(f"model.name={folder}", "rollout.group_size=64", "rollout.top_p=1")
    completions = [each["completion_ids"] for each in tiny.read_log(run, "rollouts")]
    assert {each[-1] for each in completions if len(each) < 6} == {0, 5, 6}
    assert not {token for each in completions for token in each[:-1]} & {0, 5, 6}
    assert json.loads((run / "manifest.json").read_text())["stop_ids"] == [0, 5, 6]


@pytest.mark.parametrize(("response", "reward"), [(r"\boxed{5} no, \boxed{7}", 1), ("it is 7", 0), (r"\boxed{7", 0)])
def test_training_and_evaluation_read_and_score_alike(train, tmp_path, monkeypatch, response, reward):
    """The model can say only `response`."""
    words = [*tiny.WORDS[:3], "a", "b", response]
    folder = tiny.write_model(tmp_path / "base", words=words, tie_word_embeddings=False)
    tiny.write_tokenizer(folder, words, post="<bos> $A")
    parrot = tiny.fix_logits(tiny.load(folder), [0, 0, 0, 0, 0, 50.0])
    open_model(str(folder)).export(tmp_path / "parrot", dict(parrot.named_parameters()))
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"problem,answer\n{name},7\n")
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda self, prompt, keys: seen.append([prompt]) or add(self, prompt, keys))

    run = train(
        "model.name=parrot", "data.path=a.csv", "data.dev_path=b.csv", "rollout.max_new_tokens=1", "train.steps=1"
    )
    assert {(each["response"], each["reward"]) for each in tiny.read_log(run, "rollouts")} == {(response, reward)}
    assert [each["accuracy"] for each in tiny.read_log(run, "evals")] == [reward] * 2
    assert seen == [[(tiny.BOS, 4)], [(tiny.BOS, 3)], [(tiny.BOS, 4)]]


def test_the_seed_alone_decides_the_rollouts(train, tmp_path):
    dev = tiny.write_problems(tmp_path / "dev.jsonl", 3, start=50)
    plain = tiny.read_log(train(name="plain"), "rollouts")
    busy = train(f"data.dev_path={dev}", "eval.every=1", "eval.samples=2", "rollout.cache_gib=2e-5", name="busy")
    assert tiny.read_log(busy, "rollouts") == plain
    assert tiny.read_log(train("seed=1", name="other"), "rollouts") != plain


def test_a_run_folder_holds_what_the_interface_promises(train):
    run = train("train.steps=7", "checkpoint.every=2", "checkpoint.keep=2", "data.shuffle=false")
    assert sorted(each.name for each in run.glob("[!.]*")) == [
        *["config.yaml", "evals.jsonl", "manifest.json", "metrics.jsonl", "rollouts.jsonl", "sealed.txt"],
        *["step-000006", "step-000007"],
    ]
    rollouts = tiny.read_log(run, "rollouts")
    assert [each["reference"] for each in rollouts] == [str(n) for n in range(7) for _ in range(8)]
    for metrics in tiny.read_log(run, "metrics"):
        own = [each for each in rollouts if each["step"] == metrics["step"]]
        assert metrics["reward_mean"] == fmean(each["reward"] for each in own)
        assert metrics["boxed_rate"] == fmean(r"\boxed" in each["response"] for each in own)
        assert metrics["sampled_tokens"] == sum(len(each["completion_ids"]) for each in own)


def test_an_overlong_prompt_is_named_before_the_weights_are_read(refusal, model_folder, tmp_path):
    (shutil.copytree(model_folder, tmp_path / "hollow") / "model.safetensors").unlink()
    (tmp_path / "long.csv").write_text(f"problem,answer\n{'1' * 250},1\n{'1' * 251},1\n")
    message = refusal("model.name=hollow", "data.path=long.csv")
    assert "long.csv, row 3: the prompt is too long: 251 tokens plus rollout.max_new_tokens=6" in message
    assert "row 2" not in message


def test_too_little_memory_is_found_before_the_weights_are_read(refusal, model_folder, tmp_path):
    path = shutil.copytree(model_folder, tmp_path / "huge") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 10**11}))
    message = refusal("model.name=huge")
    assert "GiB of memory" in message
    assert "smaller model.name" in message


def test_running_out_of_memory_midway_is_a_message(refusal, monkeypatch):
    monkeypatch.setattr("rlvr.learner.learner.Learner.step", lambda *_: torch.empty(2**58))
    assert "ran out of memory. Lower train.micro_batch_tokens" in refusal()
