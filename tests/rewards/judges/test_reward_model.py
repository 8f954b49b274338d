import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from rlvr.cli.main import main
from rlvr.data import preferences
from rlvr.errors import RewardError, UserError
from rlvr.models.folder import open_model
from rlvr.rewards.judges.reward_model import RECORD, RewardModel
from rlvr.runs.records import stored_problem
from rlvr.types import Completion, Group, Problem, Prompt, Rollout, Verdict
from tests import tiny

PROBLEM = Problem("1 + 2 =", None, {}, "test")


@pytest.fixture(scope="module")
def learned(model_folder, tmp_path_factory):
    """From a run that pays for any box, and learns nothing."""
    home = tmp_path_factory.mktemp("learned")
    (home / "rubric.yaml").write_text("- {name: boxed, contains: boxed}")
    settings = [f"model.name={model_folder}", f"data.path={tiny.write_problems(home / 'problems.jsonl', 30)}"]
    settings += ["reward.name=rubric", f"judge.rubric={home / 'rubric.yaml'}", "prompt=plain", "device=cpu"]
    settings += ["rollout.max_new_tokens=4", "train.steps=3", "train.prompts_per_step=20", "optim.lr=0"]
    assert main(["train", *settings, "wandb.mode=disabled", f"run.dir={home / 'run'}"]) == 0
    assert main(["reward-model", str(home / "run"), "--lr=5e-3", "--epochs=4", "--device=cpu"]) == 0
    return home / "run" / "reward-model"


def group(text, **responses):
    rollouts = (
        Rollout(Completion((0,), (), (), False), name[0], Verdict(reward, "")) for name, reward in responses.items()
    )
    return Group(Prompt(Problem(text, None, {}, "test"), ()), tuple(rollouts))


def test_pairs_are_distinct_and_within_a_group():
    groups = [group("p", a1=1, a2=1, b=0, c=0.5, d1=1, d2=0), group("p", a=1, e=1), group("q", f=0, g=0)]
    assert [(each.passed, each.failed) for each in preferences.contests(groups)] == [(("a",), ("b", "c"))]


def test_no_problem_is_on_both_sides_of_the_split():
    found = list(preferences.contests(group(form.format(n), a=1, b=0) for n in range(20) for form in ("p{}", "P {}")))
    training, held_out = ({each.problem.text[1:].strip() for each in side} for side in preferences.split(found))
    assert (len(training), len(held_out)) == (16, 4) and not training & held_out


def test_loss_and_accuracy_are_those_of_the_pairs():
    passed, failed = [2.0, -1.0], [0.5, -1.0, 3.0]
    expected = sum(-math.log(math.exp(a) / (math.exp(a) + math.exp(b))) for a in passed for b in failed) / 6
    assert preferences.pair_loss(torch.tensor(passed), torch.tensor(failed)).item() == pytest.approx(expected)
    assert preferences.pair_accuracy([(passed, failed)]) == 2.5 / 6


def test_model_learns_what_passed_on_problems_it_never_saw(learned):
    summary = json.loads((learned / RECORD).read_text())["training"]
    assert summary["pair_accuracy"] > 0.9 and summary["problems"] == 6
    reward = RewardModel(str(learned), tiny.CPU, 20)
    boxed, bare = (reward.score(each, PROBLEM) for each in (r"a\boxed{3}", "a3"))
    assert (boxed.reason, boxed.extracted, bare.reason) == ("preferred", "3", "dispreferred")


def test_default_rate_is_one_for_all_weights_after_any_run_of_an_adapter(train, model_folder):
    settings = ["reward.function=tests.rewards.examples.starts_with_a_digit", "train.steps=1", "optim.lr=3e-4"]
    settings += ["train.prompts_per_step=6", "rollout.group_size=16"]
    first = train(*settings, "lora.rank=2", name="first")
    for run in (first, train(*settings, f"model.name={first}")):
        output = f"~no-such-user/{run.name}"  # which stands for itself, as in a shell
        options = [f"--model={model_folder}", "--epochs=1", "--device=cpu", f"--output={output}"]
        assert main(["reward-model", str(run), *options]) == 0
        assert json.loads(Path(output, RECORD).read_text())["training"]["lr"] == pytest.approx(1e-5)


def test_score_is_the_head_on_transformers_last_hidden_state(learned):
    record, tokenizer = json.loads((learned / RECORD).read_text()), open_model(str(learned)).tokenizer.backend
    ids = torch.tensor([[*tokenizer.encode(PROBLEM.text + "12 a"), tiny.EOS]])
    state = tiny.load_reference(learned).model(ids).last_hidden_state[0, -1]
    expected = (state @ torch.tensor(record["head"])).item() - record["threshold"]
    assert RewardModel(str(learned), tiny.CPU, 20).score("12 a", PROBLEM).reward == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_scores_as_the_cpu_does(learned):
    cpu, cuda = (RewardModel(str(learned), torch.device(name), 20).score("12 a", PROBLEM) for name in ("cpu", "cuda"))
    assert cuda.reward == pytest.approx(cpu.reward, abs=1e-4)


def test_a_response_is_never_judged_in_part(learned):
    reward = RewardModel(str(learned), tiny.CPU, 20)
    with pytest.raises(RewardError, match="has 401 of the judge's tokens"):
        reward.score("1" * 400, PROBLEM)
    assert "a response may have 21" in reward.fault(Problem("1" * 240, None, {}, "test"))


def test_contract_follows_weights_and_head_but_not_the_place(learned, model_folder, tmp_path):
    def fingerprint(folder):
        return RewardModel(str(folder), tiny.CPU, 20).contract["fingerprint"]

    copy = shutil.copytree(learned, tmp_path / "copy")
    seen = [fingerprint(copy)]
    assert seen == [fingerprint(learned)]
    record = json.loads((copy / RECORD).read_text())
    (copy / RECORD).write_text(json.dumps({**record, "head": record["head"][::-1]}))
    seen.append(fingerprint(copy))
    shutil.copy(model_folder / "model.safetensors", copy)
    assert len({*seen, fingerprint(copy)}) == 3


def test_run_on_the_reward_model_resumes_exactly_and_passes_the_audit(learned, train):
    settings = "reward.name=reward_model", f"judge.reward_model={learned}"
    whole, broken = train(*settings), train(*settings, "train.steps=2", name="broken")
    assert main(["train", f"resume={broken}", "train.steps=4"]) == 0
    tiny.assert_same_run(whole, broken)
    assert main(["audit", str(broken)]) == 0


def test_mistakes_are_named(learned, model_folder, train, capsys):
    assert main(["reward-model", str(learned.parent)]) == 1
    assert "never overwritten" in capsys.readouterr().err
    assert main(["reward-model", str(train("train.steps=1"))]) == 1
    assert "both a pass and a failure" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"no usable {RECORD}"):
        RewardModel(str(model_folder), tiny.CPU, 20)


def test_episodes_are_judged_by_their_whole_transcript(train):
    settings = ["env.name=tests.environments.Echo", "rollout.max_new_tokens=2", "env.max_turns=3", "env.max_tokens=20"]
    folder = train(*settings, "train.steps=1", "train.prompts_per_step=12") / "reward-model"
    assert main(["reward-model", str(folder.parent), "--epochs=1", "--device=cpu"]) == 0
    run = train(*settings, "train.steps=1", "reward.name=reward_model", f"judge.reward_model={folder}", name="judged")
    judge = RewardModel(str(folder), tiny.CPU, 20)
    for each in tiny.read_log(run, "rollouts"):
        assert len(each["turns"]) > 1 and each["reward"] == judge.score(each["response"], stored_problem(each)).reward
    assert main(["audit", str(run)]) == 0
