import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer, EarlyStoppingCallback, TrainerCallback

from rlvr import UserError
from rlvr.cli.main import main
from rlvr.trl import GRPOConfig, GRPOTrainer
from tests import tiny
from tests.trl.scripts import CHAT, ROWS, At, digits, make_trainer

OFF_POLICY = {"steps_per_generation": 2, "max_steps": 8, "save_steps": 2, "beta": 0.1, "weight_decay": 0.1}


def same_weights(model, other):
    return all(torch.equal(value, other.state_dict()[name]) for name, value in model.state_dict().items())


def contents(folder):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checkpoints():
    return sorted(int(path.parent.name[11:]) for path in Path("out").glob("checkpoint-*/model.safetensors"))


def losses(trainer):
    return [(log["step"], log["loss"], log.get("num_tokens")) for log in trainer.state.log_history if "loss" in log]


def test_a_resume_equals_an_unbroken_run_from_the_newest_checkpoint_or_an_older_one(model_folder):
    (unbroken := make_trainer(model_folder, output_dir="unbroken", **OFF_POLICY)).train()
    make_trainer(model_folder, given={"callbacks": [At(3, "should_training_stop")]}, **OFF_POLICY).train()
    assert checkpoints() == [2, 4]  # the stop waits for the end of its generation batch
    for resume, run in ((True, "rlvr-1"), ("out/checkpoint-2", "rlvr-2")):
        before = Path("out/checkpoint-4/model.safetensors").read_bytes()
        (resumed := make_trainer(model_folder, **OFF_POLICY)).train(resume_from_checkpoint=resume)
        assert same_weights(resumed.model, unbroken.model) and losses(resumed) == losses(unbroken)
        tiny.assert_same_run(Path("out", run), Path("unbroken/rlvr-1"))
        assert main(["audit", f"out/{run}"]) == 0 and before in contents("out")


def fail():
    raise RuntimeError("the judge is down")


@pytest.mark.parametrize("source", ["reward", "callback", pytest.param("signal", marks=pytest.mark.slow)])
def test_a_failure_keeps_the_finished_steps_for_a_repaired_script(model_folder, source):
    def reward(completions, trainer_state, **kwargs):
        if trainer_state.global_step == 2:
            fail() if source == "reward" else signal.raise_signal(signal.SIGINT)
        return digits(completions)

    class Failing(TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            state.global_step == 2 and fail()

    reward.__name__ = "digits"
    broken = {"given": {"callbacks": [Failing()]}} if source == "callback" else {"rewards": reward}
    with pytest.raises({"reward": UserError, "callback": RuntimeError, "signal": KeyboardInterrupt}[source]):
        make_trainer(model_folder, save_strategy="no", **broken).train()
    assert checkpoints() == [2]
    (resumed := make_trainer(model_folder)).train(resume_from_checkpoint=True)
    (unbroken := make_trainer(model_folder, output_dir="unbroken")).train()
    assert same_weights(resumed.model, unbroken.model)


@pytest.mark.slow
def test_a_run_goes_on_with_more_steps_unless_it_ended_within_a_batch(model_folder):
    make_trainer(model_folder, max_steps=3, save_steps=2, num_iterations=2).train()
    longer = make_trainer(model_folder, max_steps=6, num_iterations=2)
    with pytest.raises(UserError, match="Step 3 ended partway"):
        longer.train(resume_from_checkpoint=True)
    assert longer.train(resume_from_checkpoint="out/checkpoint-2").global_step == 6
    with pytest.raises(UserError, match=r"cannot be resumed: weight_decay was 0"):
        make_trainer(model_folder, max_steps=8, num_iterations=2, weight_decay=0.5).train(resume_from_checkpoint=True)


def test_a_reused_output_folder_loses_nothing(model_folder):
    shutil.copytree(model_folder, "out")
    shutil.copytree(model_folder, "out/checkpoint-1")
    for name in ("notes.txt", "checkpoint-1/optimizer.pt", "adapter_config.json", "trainer_state.json", "rlvr-1"):
        Path("out", name).write_text(f"my {name}")
    for seed in (1, 2):
        before = contents("out")
        (trainer := make_trainer(model_folder, max_steps=2, save_steps=1, seed=seed)).train()
        trainer.save_model()
        trainer.save_state()
        assert before <= contents("out")
        assert all(same_weights(trainer.model, tiny.load_reference(name)) for name in ("out", "out/checkpoint-2"))
    folders = sorted(Path("out").iterdir())
    trainer.save_model()
    assert sorted(Path("out").iterdir()) == folders
    trainer.save_model("~no-such-user/model")
    assert Path("~no-such-user/model/config.json").is_file()  # as in a shell
    with pytest.raises(UserError, match="is no checkpoint"):
        trainer.train("~no-such-user/checkpoint-1")


@pytest.mark.slow
def test_resuming_takes_the_latest_run_and_not_the_highest_number(model_folder):
    make_trainer(model_folder, max_steps=3, seed=1).train()
    make_trainer(model_folder, max_steps=1, save_total_limit=1).train()
    assert make_trainer(model_folder, max_steps=2, save_total_limit=1).train(True).global_step == 2
    assert checkpoints() == [2, 3]


def test_old_checkpoints_go_and_a_users_files_in_them_stay(model_folder, monkeypatch):
    class Annotate(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "notes.txt").write_text("mine")

    def no_links(*_):
        raise OSError("this drive has no hard links")

    monkeypatch.setattr(os, "link", no_links)
    make_trainer(model_folder, given={"callbacks": [Annotate()]}, save_steps=1, save_total_limit=2).train()
    assert checkpoints() == [3, 4]
    assert [path.name for path in Path("out/checkpoint-1").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("resume", [True, "out", "out/checkpoint-7"])
def test_a_resume_with_no_checkpoint_of_ours_is_refused(model_folder, resume):
    shutil.copytree(model_folder, "out/checkpoint-7")
    with pytest.raises(UserError, match=r"no checkpoint that rlvr\.trl wrote"):
        make_trainer(model_folder).train(resume_from_checkpoint=resume)


@pytest.mark.slow
def test_a_callbacks_state_is_restored_on_request(model_folder):
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "reward", "learning_rate": 0.0}
    options |= {"max_steps": 6, "restore_callback_states_from_checkpoint": True, "save_steps": 1}
    for resume, more in ((False, [At(2, "should_training_stop")]), (True, [])):
        given = {"callbacks": [EarlyStoppingCallback(2), *more], "eval_dataset": ROWS[:2]}
        output = make_trainer(model_folder, given=given, **options).train(resume)
    assert output.global_step == 3


def test_evaluation_is_the_same_during_and_after_training(model_folder):
    given = {"eval_dataset": {"near": ROWS[:3], "far": ROWS[3:]}}
    trainer = make_trainer(model_folder, given=given, max_steps=2, eval_strategy="steps", num_generations_eval=1)
    before = trainer.evaluate()
    trainer.train()
    during = {name: value for log in trainer.state.log_history for name, value in log.items()}
    after = trainer.evaluate()
    names = [name for name in after if "reward" in name or "length" in name]
    assert {"eval_near_reward", "eval_far_rewards/digits/mean"} <= {*names}
    assert [during[name] for name in names] == [after[name] for name in names] != [before[name] for name in names]


def test_rewards_get_the_rows_as_they_are_and_text_without_special_tokens(model_folder):
    rows = [
        {**row, "question": "another text", "Prompt": 7, "solution": None, "task": {"tests": [1, 2]}, "columns": "c"}
        for row in ROWS
    ]
    seen = []

    class Spy:
        def __call__(self, **kwargs):
            seen.append(kwargs)
            return (float(len(text)) for text in kwargs["completions"])

    rewards = [
        Spy(),
        lambda completions, **_: torch.ones(len(completions)),
        partial(digits),
        lambda prompts, **_: [None] * len(prompts),
    ]
    trainer = make_trainer(model_folder, rewards=rewards, rows=rows, max_steps=1, max_completion_length=40)
    trainer.train()
    (kwargs,), tokenizer = seen, AutoTokenizer.from_pretrained(model_folder)
    given = [
        {"prompt": prompt, **{name: kwargs[name][at] for name in [*rows[0]][1:]}}
        for at, prompt in enumerate(kwargs["prompts"])
    ]
    assert all(row in rows for row in given) and kwargs["trainer_state"] is trainer.state
    assert any(tiny.BOS in ids for ids in kwargs["completion_ids"])
    assert kwargs["completions"] == tokenizer.batch_decode(kwargs["completion_ids"], skip_special_tokens=True)
    assert {"rewards/Spy/mean", "rewards/<lambda>/mean", "rewards/digits/mean"} <= trainer.state.log_history[0].keys()


def test_text_gets_no_chat_template_and_a_loaded_model_is_trained_in_place(tmp_path):
    tiny.write_tokenizer(folder := tiny.write_model(tmp_path / "chat"), chat_template=CHAT)
    model = tiny.load_reference(folder)
    trainer = make_trainer(model, max_steps=1, shuffle_dataset=False)
    trainer.train()
    assert tiny.read_log("out/rlvr-1", "rollouts")[0]["prompt_ids"] == trainer.processing_class.encode(
        ROWS[0]["prompt"]
    )
    assert trainer.model is model and not same_weights(model, tiny.load_reference(folder))
    assert same_weights(model, tiny.load_reference("out/checkpoint-1"))


def test_a_bfloat16_model_trains_on_the_cpu(model_folder):
    trainer = make_trainer(model_folder, max_steps=1, bf16=True, model_init_kwargs={"torch_dtype": "bfloat16"})
    assert trainer.model.dtype == torch.bfloat16
    trainer.train()
    assert same_weights(trainer.model, tiny.load_reference("out/checkpoint-1"))


@pytest.mark.parametrize("weight", [0.0, pytest.param(1.0, marks=pytest.mark.slow)])
@pytest.mark.parametrize("reply", [["good"] * 8, [float("inf")] * 8, [1.0], 1.0], ids=str)
def test_a_bad_reward_is_refused_with_its_name(model_folder, reply, weight):
    def judge(completions, **kwargs):
        return reply

    with pytest.raises(UserError, match=r"^judge returned"):
        make_trainer(model_folder, rewards=[digits, judge], reward_weights=[1.0, weight]).train()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        *(({"given": {name: object()}}, name) for name in ("peft_config", "environment_factory", "rollout_func")),
        ({"given": {"tools": [digits]}}, "with tools, each prompt must be a chat"),
        ({"given": {"optimizers": (object(), None)}}, "optimizers"),
        ({"given": {"settings": {"train.stesp": 1}}}, "train.stesp"),
        ({"given": {"settings": {"lora.rank": 2}}}, "Add peft_config"),
        ({"given": {"eval_dataset": Dataset.from_list(ROWS).to_iterable_dataset()}, "eval_on_start": True}, "Iterable"),
        ({"rewards": "me/reward-model"}, "reward models"),
        ({"reward_weights": [1.0, 2.0]}, "reward_weights"),
        ({"rows": [{"question": "1 + 1 ="}]}, r"train_dataset\[0\]: it has no prompt"),
        ({"rows": [{"prompt": [{"role": "user", "content": "1"}]}]}, "no chat template"),
        ({"rows": [{"prompt": "1", "image": "cat.png"}]}, "image"),
        ({"rows": ROWS[:1]}, "train_dataset has 1"),
        ({"num_generations": 3}, "num_generations=3"),
        ({"num_generations": 1}, "num_generations=1"),
        ({"generation_batch_size": 12}, "generation_batch_size=12"),
        ({"steps_per_generation": 1, "gradient_accumulation_steps": 2}, "steps_per_generation"),
        ({"temperature": 0.0}, "^temperature=0"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "epsilon_high"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "cosine_with_min_lr"),
        ({"eval_strategy": "steps"}, "eval_dataset"),
        ({"report_to": "my_diary"}, "my_diary"),
        ({"eval_strategy": "daily"}, "daily"),
        ({"model_init_kwargs": {"attention_dropout": 0.1}}, "disable_dropout"),
        (
            {"given": {"eval_dataset": ROWS}, "eval_on_start": True, "metric_for_best_model": "loss", "beta": 1.0},
            "eval_loss",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_before_anything_is_written(model_folder, changes, named):
    with pytest.raises(UserError, match=named):
        make_trainer(model_folder, **changes)
    assert not Path("out").exists()


def test_an_adapter_that_cannot_be_trained_as_it_is_given_is_refused_with_the_cure(model_folder):
    given = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}
    (trainer := make_trainer(model_folder, given=given)).save_model("adapter")
    with pytest.raises(UserError, match="Merge the adapter with rlvr export"):
        make_trainer("adapter")
    with pytest.raises(UserError, match="Leave peft_config out"):
        make_trainer(trainer.model, given=given)


def test_a_subclass_that_changes_the_algorithm_is_refused(model_folder):
    class Custom(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return 0

    with pytest.raises(UserError, match="Custom defines _compute_loss"):
        Custom(str(model_folder), digits, GRPOConfig("out"), ROWS)


@pytest.mark.slow
def test_report_to_gets_trls_names_at_trls_steps(model_folder):
    (trainer := make_trainer(model_folder, report_to="tensorboard", num_iterations=2, logging_steps=2)).train()
    events = EventAccumulator(str(next(Path("out").rglob("events.out.*")))).Reload().Scalars("train/reward")
    logged = [log for log in trainer.state.log_history if "reward" in log]
    assert [(event.step, event.value) for event in events] == [(log["step"], log["reward"]) for log in logged] != []


@pytest.fixture
def uploads(monkeypatch):
    """What a stand-in for the hub is given."""
    uploads = []

    class Hub:
        def __init__(self, token):
            pass

        def create_repo(self, name, private, exist_ok):
            return SimpleNamespace(repo_id=f"me/{name}-{private}")

        def upload_folder(self, repo_id, folder_path, **kwargs):
            uploads.append(
                (repo_id, {path.name for path in Path(folder_path).iterdir()}, tiny.load_reference(folder_path))
            )

    monkeypatch.setattr("rlvr.trl.trainer.HfApi", Hub)
    return uploads


def test_an_adapter_is_uploaded_without_pefts_blank_card(model_folder, uploads):
    make_trainer(model_folder, given={"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}).push_to_hub()
    ((_, names, _),) = uploads
    assert "adapter_config.json" in names and "README.md" not in names


@pytest.mark.slow
def test_the_hub_gets_the_model_and_none_of_the_data(model_folder, uploads):
    (trainer := make_trainer(model_folder, max_steps=2, save_steps=1, push_to_hub=True, hub_private_repo=True)).train()
    trainer.push_to_hub()
    files = {"history.json", "checkpoint.json", *(path.name for path in model_folder.iterdir())}
    assert [(repo, names) for repo, names, _ in uploads] == [("me/out-True", files)] * 3
    assert [same_weights(model, trainer.model) for *_, model in uploads] == [False, True, True]


@pytest.mark.slow
def test_two_processes_train_as_one_with_twice_the_batch(model_folder, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.trl.scripts import ROWS, make_trainer
options = dict(per_device_train_batch_size=4, steps_per_generation=2, adam_epsilon=1e-3, save_steps=2)
for steps in (2, 4):
    trainer = make_trainer({str(model_folder)!r}, given=dict(eval_dataset=ROWS), max_steps=steps, eval_strategy="steps",
                           eval_steps=2, lr_scheduler_type="constant", **options)
    trainer.train(resume_from_checkpoint=steps > 2)
trainer.evaluate()
trainer.save_model()
trainer.save_state()
""")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launch, "script.py"], check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    options = {"steps_per_generation": 2, "adam_epsilon": 1e-3, "lr_scheduler_type": "constant"}
    (alone := make_trainer(model_folder, given={"eval_dataset": ROWS}, output_dir="alone", **options)).train()
    torch.testing.assert_close(tiny.load_reference("out").state_dict(), alone.model.state_dict(), atol=1e-4, rtol=0)
    logs = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert logs[0]["reward"] == alone.state.log_history[0]["reward"]
    assert [log["eval_reward"] for log in logs if "eval_reward" in log][-2:] == [alone.evaluate()["eval_reward"]] * 2
