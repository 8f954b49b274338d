import json
from statistics import fmean

import pytest
import torch

from rlvr.cli.main import main
from rlvr.config.inputs import PromptConfig
from rlvr.models.folder import open_model
from rlvr.types import Episode, Turn
from tests import tiny

ENV = "env.name=tests.environments"
SHORT = ["rollout.max_new_tokens=2", "env.max_turns=3", "env.max_tokens=20"]
CHAT = "{% for m in messages %}<bos>{{ m.role[0] == 'a' and 'a' or 'b' }}{{ m.content }}<eos>\n{% endfor %}<bos>a"


def test_only_actions_are_trained_and_their_ids_are_never_encoded_again(train, tmp_path):
    """`ab` is one token, so a rollout that draws `a`, `b` would change if it went through text."""
    words = [*tiny.WORDS[:3], *"01abc= +23456789", "ab"]
    folder = tiny.write_model(tmp_path / "model", words=words)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["merges"] = [["a", "b"]]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    a, b, ab = map(words.index, ("a", "b", "ab"))
    assert open_model(str(folder)).tokenizer.backend.encode("ab") == [ab]

    changes = ["env.advantages=turn", "env.shaping=1", "env.discount=0.9", "rollout.temperature=5", "rollout.top_p=1"]
    run = train(f"model.name={folder}", f"{ENV}.Echo", *SHORT, *changes, "train.steps=1", "rollout.group_size=400")
    rollouts, (metrics,) = tiny.read_log(run, "rollouts"), tiny.read_log(run, "metrics")
    reference, loss, actions = tiny.load_reference(folder), 0, []
    for each in rollouts:
        logprobs = tiny.reference_logprobs(reference, each["prompt_ids"], each["completion_ids"], 5.0)
        for turn in each["turns"]:
            actions.append(each["completion_ids"][turn["start"] : turn["end"]])
            loss -= turn["advantage"] * logprobs[turn["start"] : turn["end"]].sum() / len(rollouts)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])
    assert [a, b] in actions
    assert metrics["sampled_tokens"] == sum(map(len, actions)) < sum(len(each["completion_ids"]) for each in rollouts)
    assert metrics["gradient_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert metrics["logprob_gap"] < 1e-5
    assert any(len({turn["advantage"] for turn in each["turns"]}) > 1 for each in rollouts)


@pytest.mark.parametrize("advantages", ["episode", "turn"])
def test_an_environments_reward_rises(train, advantages):
    changes = [f"env.advantages={advantages}", "train.steps=16", "train.prompts_per_step=2", "optim.lr=5e-3"]
    metrics = tiny.read_log(train(f"{ENV}.PaysByTurn", *SHORT, *changes), "metrics")
    assert fmean(each["success_rate"] for each in metrics[-3:]) > metrics[0]["success_rate"] + 0.3
    assert metrics[-1]["exploit_share"] == metrics[-1]["monitors"]["exploit"] > 0.5


def test_episodes_resume_exactly_and_the_audit_plays_them_again(train, tmp_path, capsys):
    changes = [f"{ENV}.Echo", *SHORT, f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 3, 50)}"]
    train(*changes, "train.steps=2", "eval.every=2")
    run = train(*changes, "eval.every=2", "resume=auto")
    tiny.assert_same_run(run, train(*changes, "eval.every=2", name="unbroken"))
    assert main(["audit", str(run)]) == 0
    assert main(["eval", f"eval.run={run}"]) == 0
    assert (
        json.loads(capsys.readouterr().out.splitlines()[-1])["accuracy"] == tiny.read_log(run, "evals")[-1]["accuracy"]
    )
    assert main(["audit", str(train(f"{ENV}.Unseeded", *SHORT, name="unseeded"))]) == 1
    assert "the episode goes another way" in capsys.readouterr().out


def test_an_episode_stops_as_truncated_before_it_outgrows_its_tokens(train):
    run = train(f"{ENV}.Echo", "rollout.max_new_tokens=2", "env.max_tokens=7", "rollout.group_size=32", "train.steps=1")
    rollouts = tiny.read_log(run, "rollouts")
    assert max(len(each["completion_ids"]) for each in rollouts) <= 7
    assert all(each["truncated"] for each in rollouts if each["turns"][-1]["observation"])
    assert main(["audit", str(run)]) == 0


def test_a_box_in_an_observation_is_not_the_models_answer(train):
    run = train(f"{ENV}.Boxes", *SHORT, "reward.name=boxed", "rollout.group_size=16")
    rollouts = tiny.read_log(run, "rollouts")
    assert all(r"< \boxed{0}" in each["response"] for each in rollouts)
    assert all((each["extracted"] is None) == ("boxed" not in each["turns"][-1]["action"]) for each in rollouts)


@pytest.mark.parametrize("action", [[5, tiny.EOS], [5, 6]])
def test_in_a_chat_an_observation_is_the_users_next_turn(tmp_path, action):
    tiny.write_tokenizer(tiny.write_model(tmp_path), chat_template=CHAT)
    tokenizer = open_model(str(tmp_path)).tokenizer
    turns = [("user", "c"), ("assistant", tokenizer.decode(action)), ("user", "d")]
    first, whole = (
        tokenizer.backend.apply_chat_template([{"role": role, "content": text} for role, text in each])["input_ids"]
        for each in (turns[:1], turns)
    )
    assert [*first, *action, *tokenizer.encode_observation("d", action, PromptConfig("{problem}", True))] == whole
    assert tiny.EOS not in tokenizer.encode_observation("<eos>", action, None)


def test_an_action_cannot_pose_as_an_observation_in_the_transcript():
    assert Episode(0, (Turn("a\n< pass\r< ok", "fail", 0, 0),)).transcript == "> a\n> < pass\n> < ok\n< fail"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Raises", "raised KeyError"),
        ("ReturnsNumber", "returned 3 on"),
        ("ScoresNaN", "when it was scored. Make it return a finite number"),
        ("ReturnsDone", "None as the observation to end"),
        ("FailsInALibrary", "at environments.py:"),
        ("Floods", "250,000"),
        ("JustOver", "250,000"),
        ("Missing", "cannot be imported"),
        ("random.Random", "has no method step"),
    ],
)
def test_a_faulty_environment_stops_the_run_and_is_never_scored(refusal, tmp_path, name, message):
    assert message in refusal(f"{ENV}.{name}", *SHORT, "run.dir=run")
    assert not any(each.read_text() for each in tmp_path.glob("run/rollouts.jsonl"))
