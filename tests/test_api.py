import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from statistics import mean

import datasets
import pandas
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlvr
from rlvr.algo.advantages import group_advantages
from rlvr.algo.losses import policy_loss
from rlvr.cli.main import main
from tests import tiny
from tests.rewards.examples import always_right, starts_with_a_digit

ROWS = [{"problem": f"{n} + {n % 3} =", "answer": n % 7} for n in range(12)]
DEV = [{"problem": f"{n} + 1 =", "answer": n % 7} for n in range(50, 54)]
SETTINGS = {"device": "cpu", "prompt": "plain", "rollout.max_new_tokens": 6, "train.steps": 4, "optim.lr": 1e-3}
SETTINGS |= {"wandb.mode": "disabled"}
ROOT = Path(__file__).parents[1]


@pytest.fixture
def call(model_folder):
    def run(name="python", function=rlvr.train, settings=(), **arguments):
        arguments = {"model": model_folder, "data": ROWS, **arguments}
        return function(**arguments, settings={**SETTINGS, "run.dir": name, **dict(settings)})

    return run


def loaded(folder, **options):
    return {
        "model": AutoModelForCausalLM.from_pretrained(folder, **options),
        "tokenizer": AutoTokenizer.from_pretrained(folder),
    }


def weights(run):
    return (Path(getattr(run, "path", run)) / "step-000004/model.safetensors").read_bytes()


class Counting:
    def __init__(self, task, seed):
        self.digits = 0

    async def step(self, action):
        self.digits += action[:1].isdigit()
        return "+"

    def score(self):
        return self.digits


def test_the_same_settings_give_the_same_bits_as_the_command_line(call, train, tmp_path):
    expected = train("loss=dapo", "optim.betas=[0.8,0.9]", "reward.function=tests.rewards.examples.starts_with_a_digit")
    nested = {"loss": "dapo", "optim": {"betas": (0.8, 0.9)}}
    run = call(data=tmp_path / "problems.jsonl", rewards=[starts_with_a_digit], settings=nested)
    tiny.assert_same_run(run.path, expected)
    assert run == rlvr.load_run("python")
    assert (run.last, run.best, run.evals) == (run.path / "step-000004", None, [])
    assert run.metrics == tiny.read_log(run.path, "metrics")
    assert weights(call("other", rewards=starts_with_a_digit, settings={"loss": "dapo"})) != weights(run)


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list, pandas.DataFrame])
def test_rows_in_memory_train_as_their_file_does(call, train, kind):
    assert weights(call(data=kind(ROWS))) == weights(train())


def test_sft_and_evaluate_take_the_same_arguments(call, model_folder, tmp_path, capsys):
    run = call(
        function=rlvr.sft, rewards=always_right, dev_data=DEV, settings={"sft.target": "answer", "eval.every": 2}
    )
    assert ([record["step"] for record in run.evals], run.best) == ([0, 2, 4], run.last)

    path, own = tiny.write_problems(tmp_path / "other.jsonl", start=70), {"eval.samples": 8}
    found = call("scored", rlvr.evaluate, own, data=path)
    capsys.readouterr()
    overrides = [f"{key}={value}" for key, value in (SETTINGS | own).items()]
    assert main(["eval", f"model.name={model_folder}", f"data.path={path}", *overrides, "run.dir=line"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == found | {"folder": str(tmp_path / "line")}
    assert call("object", rlvr.evaluate, own, data=path, **loaded(model_folder))["reasons"] == found["reasons"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_ends_with_the_trained_weights_and_is_never_copied(call, model_folder, dtype):
    gc.collect()  # the models of earlier tests may have the same weights
    given, copies = loaded(model_folder), []
    shape = given["model"].get_input_embeddings().weight.shape

    def count(_):
        live = [each for each in gc.get_objects() if type(each) is torch.nn.Parameter and each.shape == shape]
        own = given["model"].get_input_embeddings().weight
        copies.append(len({each.data_ptr() for each in live if torch.equal(each.float(), own.float())}))

    run = call(**given, rewards=starts_with_a_digit, callbacks=[count], settings={"model.dtype": dtype})
    assert copies == [1] * 4
    assert weights(run) == weights(call("folder", rewards=starts_with_a_digit, settings={"model.dtype": dtype}))
    torch.testing.assert_close(given["model"].state_dict(), tiny.load_reference(run.last).state_dict(), atol=0, rtol=0)
    given["model"].save_pretrained("saved")
    assert tiny.load_reference("saved").lm_head.weight.equal(given["model"].lm_head.weight)


def test_a_bfloat16_model_does_not_round_its_training_away(call, model_folder):
    given = loaded(model_folder, dtype=torch.bfloat16)
    run = call(**given, rewards=starts_with_a_digit, settings={"optim.lr": 1e-6})
    torch.testing.assert_close(given["model"].state_dict(), tiny.load_reference(run.last).state_dict(), atol=0, rtol=0)


SCRIPT = """
import rlvr

def tidy(completions, **_):
    return [float(text[:1].isdigit()) for text in completions]
{edit}
run = rlvr.train(
    model=model, tokenizer=tokenizer, data=rows, rewards=[tidy, lambda response, task: len(response) / 9],
    reward_weights=[1, 0.2], callbacks={callbacks}, settings={{**settings, "loss": "grpo", "loss.kl": 0.1, {more}}},
)
"""


def test_a_run_of_objects_that_a_callback_stopped_resumes_from_an_edited_script(model_folder, capsys):
    def script(folder, given, edit="", callbacks="[]", more="", text=SCRIPT):
        names = {**given, "rows": ROWS, "settings": {**SETTINGS, "run.dir": folder}}
        exec(text.format(edit=edit, callbacks=callbacks, more=more), names)
        return names["run"]

    given = loaded(model_folder)
    stopped = script("run", given, callbacks="[lambda metrics: metrics['step'] == 2]")
    assert ([each["step"] for each in stopped.metrics], stopped.last.name) == ([1, 2], "step-000002")

    assert main(["train", "resume=run"]) == 1
    assert '"resume": "auto"' in capsys.readouterr().err
    assert main(["audit", "run"]) == 0
    assert "[skip] Every rollout scores as recorded" in capsys.readouterr().out
    with pytest.raises(rlvr.UserError, match="cannot be resumed"):
        script("run", given, more='"resume": "auto"', text=SCRIPT.replace("isdigit", "isalpha"))

    resumed = script("run", given, edit="\n# a note\nunused = 1\n", more='"resume": "auto"')
    tiny.assert_same_run(resumed.path, script("unbroken", loaded(model_folder)).path)


def test_only_true_from_a_callback_stops_a_run_and_its_fault_loses_no_step(call):
    seen = []
    assert call(callbacks=[seen.append, lambda _: 17]).metrics == seen
    assert len(seen) == 4
    with pytest.raises(rlvr.UserError, match="callback <lambda> raised ZeroDivisionError"):
        call("broken", callbacks=lambda metrics: 1 / (metrics["step"] - 3))
    assert rlvr.load_run("broken").last.name == "step-000003"


def test_an_environment_class_is_played(call):
    run = call(env=Counting, settings={"env.max_turns": 3, "env.max_tokens": 40})
    for record in tiny.read_log(run.path, "rollouts"):
        assert record["reward"] == sum(turn["action"][:1].isdigit() for turn in record["turns"])
        assert len(record["turns"]) == 3


def test_advantages_and_a_loss_of_ones_own_take_the_place_of_the_built_in_ones(call):
    def centred(rewards):
        return rewards - rewards.mean(dim=1, keepdim=True)

    def reinforce(logprobs, advantages):
        return -advantages * logprobs

    signal = {"rewards": starts_with_a_digit}
    expected = weights(call("built-in", **signal, settings={"loss.advantage_scale": "none"}))
    assert weights(call("own", **signal, advantages=centred, loss=reinforce)) == expected
    assert (
        weights(call("ours", **signal, advantages=partial(group_advantages, scale="none"), loss=policy_loss))
        == expected
    )
    assert main(["audit", "own"]) == 0
    silent = call("entropy", rewards=always_right, loss=lambda logprobs: logprobs)
    assert all(metrics["gradient_norm"] > 0 for metrics in silent.metrics)


def test_rloo_compares_each_reward_with_the_mean_of_its_siblings(call):
    run = call(
        rewards="tests.rewards.examples.starts_with_a_digit", data=tiny.write_problems(Path("a.jsonl")), loss="rloo"
    )
    group = tiny.read_log(run.path, "rollouts")[:8]
    expected = [own["reward"] - mean(other["reward"] for other in group if other is not own) for own in group]
    assert [record["advantage"] for record in group] == pytest.approx(expected)
    assert any(expected)
    assert main(["audit", str(run.path)]) == 0


def test_minibatches_are_ppo_steps_against_the_weights_that_sampled(call, model_folder):
    settings = {"loss": "grpo", "train.prompts_per_step": 4, "train.minibatches": 2, "train.steps": 1, "optim.lr": 0.01}
    run = call(rewards=starts_with_a_digit, settings=settings)
    model, old = tiny.load_reference(model_folder), tiny.load_reference(model_folder)
    adamw, records, norms = (
        torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0),
        tiny.read_log(run.path, "rollouts"),
        [],
    )
    for minibatch in (records[:16], records[16:]):
        adamw.zero_grad()
        for record in minibatch:
            new, before = (
                tiny.reference_logprobs(each, record["prompt_ids"], record["completion_ids"], 0.8)
                for each in (model, old)
            )
            ratio, advantage = (new - before.detach()).exp(), record["advantage"]
            (-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() / 16).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        adamw.step()
    assert run.metrics[0]["gradient_norm"] == pytest.approx(mean(norms), rel=1e-3)
    assert run.metrics[0]["clip_share"] > 0
    assert run.metrics[0]["logprob_gap"] < 1e-5


def test_it_runs_from_a_thread_and_inside_a_running_loop_and_changes_nothing_global(call):
    async def judge(response, task):
        await asyncio.sleep(0)
        return response[:1].isdigit()

    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        exact = torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory
        settings = torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()
        return handlers, exact, settings, torch.get_rng_state().tolist(), dict(os.environ)

    async def in_a_notebook():
        with torch.no_grad():
            return call("loop", rewards=judge, settings={"deterministic": True})

    expected, before = call(rewards=starts_with_a_digit), state()
    thread = threading.Thread(target=call, args=["thread"], kwargs={"rewards": judge})
    thread.start()
    thread.join()
    assert weights("thread") == weights(asyncio.run(in_a_notebook())) == weights(expected)
    assert state() == before


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")
@pytest.mark.slow
def test_a_script_trains_twice_under_torchrun(call, model_folder):
    Path("script.py").write_text(f"""
import rlvr
from transformers import AutoModelForCausalLM, AutoTokenizer
for name, dtype in (("first", "auto"), ("second", "auto"), ("coarse", "bfloat16")):
    model, tokenizer = (kind.from_pretrained({str(model_folder)!r}) for kind in (AutoModelForCausalLM, AutoTokenizer))
    run = rlvr.train(
        model=model, tokenizer=tokenizer, data={ROWS}, rewards=lambda response, task: response[:1].isdigit(),
        callbacks=[lambda metrics: metrics["step"] == 2],
        settings={{**{SETTINGS}, "train.prompts_per_step": 2, "run.dir": name, "model.dtype": dtype}},
    )
    saved = AutoModelForCausalLM.from_pretrained(run.last).state_dict()
    assert all(weight.equal(saved[key]) for key, weight in model.state_dict().items())
""")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [*launch, "script.py"], env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}, check=True
    )
    tiny.assert_same_run(Path("first"), Path("second"))
    alone = call(rewards=starts_with_a_digit, settings={"train.prompts_per_step": 2, "train.steps": 2})
    norms = [[metrics["gradient_norm"] for metrics in run.metrics] for run in (rlvr.load_run("first"), alone)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"train.stesp": 1}}, "no setting called train.stesp. Did you mean train.steps?"),
        ({"settings": {"train": {"steps": 0}}}, "train.steps=0 is not possible"),
        ({"settings": {"experiment": "quikstart"}}, "Choose from book"),
        ({"settings": {"optim.betas": [0.9]}}, "two numbers"),
        ({"settings": {"train.minibatches": 2, "loss": "grpo"}}, "splits a step's groups"),
        ({"settings": {"data.path": "other.csv"}}, "data.path is set by an argument, and again in settings"),
        ({"steps": 3}, "no argument called steps"),
        ({"model": torch.nn.Linear(1, 1)}, "model is a Linear"),
        ({"tokenizer": "mine"}, "goes with a loaded model"),
        ({"data": [{"problem": "a", "answer": 1}, {"problem": "", "answer": 1}]}, "data[1]: the problem is empty"),
        ({"data": {"problem": ["a"]}}, "data is a dict"),
        ({"data": "gone.csv"}, "gone.csv cannot be read"),
        ({"rewards": [len, 3]}, "rewards has a int"),
        ({"rewards": [lambda response: 1]}, "Write it as f(response, task)"),
        ({"rewards": ["boxed"], "reward_weights": [1, 2]}, "1 rewards and 2 reward_weights"),
        ({"rewards": "boxed", "reward_weights": 0.5}, "Give both as lists"),
        ({"rewards": {"sums": "boxed"}, "reward_weights": [1]}, "Give both as lists"),
        ({"tools": [len]}, "The tool len has no usable schema"),
        ({"loss": lambda logits: logits}, "needs an argument called logits"),
    ],
)
def test_a_mistake_is_a_user_error_that_leaves_nothing_behind(call, arguments, message):
    with pytest.raises(rlvr.UserError) as caught:
        call(**arguments)
    assert message in str(caught.value)
    assert not Path("python").exists()


def test_a_loaded_model_needs_its_tokenizer(call, model_folder):
    with pytest.raises(rlvr.UserError, match="needs its tokenizer"):
        call(model=tiny.load_reference(model_folder))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (["good"] * 8, r"late returned 'good' on data\[\d+\]"),
        ([float("inf")] * 8, r"late returned inf on data\[\d+\]"),
        ([1] * 7, "for each of the 8 completions, not 7"),
        (1, "a list with a number for each completion"),
    ],
)
def test_a_reward_that_goes_wrong_is_named_and_the_finished_steps_are_saved(call, bad, message):
    def late(completions, trainer_state, **_):
        return bad if trainer_state.global_step == 2 else [len(text) % 2 for text in completions]

    with pytest.raises(rlvr.UserError, match=message):
        call(rewards=[late])
    assert rlvr.load_run("python").last.name == "step-000002"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"advantages": lambda rewards: rewards.mean(dim=1)}, r"shaped \[1, 8\]"),
        ({"advantages": lambda rewards: rewards / 0}, "finite numbers"),
        ({"loss": lambda logprobs: logprobs.sum()}, "a loss for each token"),
        ({"loss": lambda old_logprobs: old_logprobs}, "has a gradient"),
    ],
)
def test_advantages_or_a_loss_of_the_wrong_shape_are_refused(call, arguments, message):
    with pytest.raises(rlvr.UserError, match=message):
        call(**arguments)


def test_a_sample_that_no_reward_applies_to_is_no_part_of_the_baseline(call):
    def partly(completions, **_):
        return [None, float("nan"), 1, 0, 0, 0, 0, 0]

    run = call(rewards=[partly], settings={"loss.advantage_scale": "none"})
    records = tiny.read_log(run.path, "rollouts")[:8]
    assert [record["advantage"] for record in records] == pytest.approx([0, 0, 5 / 6, *[-1 / 6] * 5])
    assert (run.metrics[0]["reward_mean"], records[0]["reason"]) == (1 / 6, "not_applicable")
    assert main(["audit", str(run.path)]) == 0


@pytest.mark.parametrize("library", ["rlvr", "rlvr.trl"])
def test_a_reward_that_asks_is_told_that_the_template_opened_the_reasoning(tmp_path, library):
    from tests.trl.scripts import CHAT, make_trainer

    folder, told = tiny.write_model(tmp_path / "chat"), []
    tiny.write_tokenizer(folder, chat_template=CHAT.replace("a {% endif", "a <think>{% endif"))

    def reward(completions, in_reasoning=False, **_):
        told.append(in_reasoning)
        return [0.0] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": text}]} for text in "12"]
    if library == "rlvr":
        settings = {"train.steps": 1, "rollout.max_new_tokens": 2, "wandb.mode": "disabled"}
        rlvr.train(model=folder, data=rows, rewards=reward, settings=settings | {"prompt.template": "{problem}"})
    else:
        make_trainer(folder, rewards=reward, rows=rows, max_steps=1).train()
    assert told == [[True] * 8]
