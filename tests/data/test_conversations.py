"""`rlvr sft` on data that is imitated as it is written."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import rlvr
from rlvr.cli.main import main
from rlvr.config.inputs import DataConfig
from rlvr.config.training import SftConfig
from rlvr.data.chats import message_extras
from rlvr.data.dataset import load_dataset
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from tests import chats, tiny
from tests.data.loading import write
from tests.tool_use import add, echo

QUICK = {"train.steps": 2, "train.prompts_per_step": 2, "wandb.mode": "disabled", "rollout.max_new_tokens": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.write_chat_model(tmp_path_factory.mktemp("chat"), "qwen2_5", max_position_embeddings=2048)


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def with_call(a, name="add", arguments=None):
    call = {"type": "function", "function": {"name": name, "arguments": arguments or {"a": a, "b": 1}}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": str(a + 1)}]
    return [*chat(f"{a} + 1?"), *turns, {"role": "assistant", "content": rf"\boxed{{{a + 1}}}"}]


def taught(run, folder):
    """By problem: the whole text, and its taught parts."""
    spelt = AutoTokenizer.from_pretrained(folder).decode
    return {
        line["problem"]: (
            spelt(line["prompt_ids"] + line["completion_ids"]),
            [spelt(line["completion_ids"][start:end]) for start, end in line["spans"]],
        )
        for line in tiny.read_log(run.path, "rollouts")
    }


def test_both_losses_are_transformers_own_on_the_assistants_tokens(folder):
    rows = [chat(f"q{n}", f"a{n}", "And again?", "b" * (n + 1)) for n in range(5)]
    data, dev = ([{"messages": messages} for messages in part] for part in (rows[:2], rows[2:]))
    run = rlvr.sft(model=folder, data=data, dev_data=dev, settings=QUICK | {"train.micro_batch_tokens": 200})
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def loss(model, conversations):
        total = count = 0
        for messages in conversations:
            marked = tokenizer.apply_chat_template(
                messages, chat_template=chats.template("qwen2_5_training"), return_assistant_tokens_mask=True
            )
            ids, mask = torch.tensor([marked["input_ids"]]), torch.tensor([marked["assistant_masks"]]).bool()
            mask[:, 1:] &= ids[:, :-1] != tokenizer.eos_token_id  # no model writes the line break after its stop
            total += tiny.load_reference(model)(ids, labels=ids.where(mask, -100)).loss.item() * mask.sum().item()
            count += mask.sum().item()
        return pytest.approx(total / count, rel=1e-4)

    assert run.metrics[0]["policy_loss"] == loss(folder, rows[:2])
    assert [record["loss"] for record in run.evals] == [loss(folder, rows[2:]), loss(run.last, rows[2:])]


def test_a_run_with_no_answers_resumes_is_audited_and_starts_the_next(folder, capsys):
    write("a.jsonl", [{"prompt": f"q{n}", "completion": f"reply {n}"} for n in range(12)])
    settings = [f"model.name={folder}", "data.path=a.jsonl", "data.dev_size=3", "data.sealed_size=2", "eval.every=1"]
    settings += ["wandb.mode=disabled", "train.prompts_per_step=3", "optim.lr=0.3", "rollout.max_new_tokens=4"]
    for more in (["train.steps=2", "run.dir=run"], ["run.dir=run", "resume=auto"], ["run.dir=whole"]):
        assert main(["sft", *settings, "train.steps=4", *more]) == 0
    tiny.assert_same_run(Path("run"), Path("whole"))
    run = rlvr.load_run("run")
    assert f"eval at step 4: loss {run.evals[-1]['loss']:.4g} on 3" in capsys.readouterr().out
    assert run.best.name == f"step-{min(run.evals[1:], key=lambda record: record['loss'])['step']:06d}"
    assert main(["audit", "run"]) == main(["report", "run"]) == main(["rollouts", "run"]) == 0
    assert "Held-out loss went from" in Path("run/report.html").read_text()
    assert main(["sft", "resume=whole", "eval.limit=2", "train.steps=5"]) == 0
    with pytest.raises(UserError, match="has no accuracy"):
        rlvr.evaluate(settings={"eval.run": "run"})

    settings = QUICK | {"data.dev_size": 3, "data.sealed_size": 2, "rollout.group_size": 2}
    later = rlvr.train(model=run.path, data="a.jsonl", rewards=lambda response, task: len(response), settings=settings)
    prompts = {line["problem"]: line["prompt_ids"] for line in tiny.read_log("run", "rollouts")}
    assert all(line["prompt_ids"] == prompts[line["problem"]] for line in tiny.read_log(later.path, "rollouts"))
    assert later.evals[0]["problems"] == 3

    log = Path("run/rollouts.jsonl")
    log.write_text(log.read_text().replace('"content": "reply', '"content": "other', 1))
    assert main(["audit", "run"]) == 1


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_calls_and_each_rows_tools_are_rendered_from_any_format(folder, form):
    schemas = [get_json_schema(add), get_json_schema(echo)]
    rows = [
        {"messages": with_call(1), "tools": schemas},
        {"messages": with_call(2, "echo", {"text": "é"}), "tools": schemas[1:]},
    ]
    frame = pd.DataFrame(rows).assign(tools=lambda frame: frame.tools.map(json.dumps))
    frame.to_parquet("a.parquet") if form == "parquet" else frame.to_csv("a.csv")
    run = rlvr.sft(model=folder, data=f"a.{form}", settings=QUICK | {"train.steps": 1})
    render, found = AutoTokenizer.from_pretrained(folder).apply_chat_template, taught(run, folder)
    for row in rows:
        assert found[row["messages"][0]["content"]][0] + "\n" == render(row["messages"], row["tools"], tokenize=False)
    assert main(["audit", str(run.path)]) == 0


def test_with_its_tools_a_run_has_an_accuracy_and_no_prompt_holds_a_result(folder, capsys):
    rows = [{"messages": with_call(a), "answer": a + 1} for a in range(4)]
    settings = QUICK | {"data.dev_size": 1, "train.steps": 1, "rollout.group_size": 2}
    run = rlvr.sft(model=folder, data=rows, tools=[add], settings=settings)
    assert {"loss", "accuracy"} <= run.evals[-1].keys()
    later = rlvr.train(model=run.path, data=rows, tools=[add], settings=settings | {"train.prompts_per_step": 3})
    prompts = {line["problem"]: line["prompt_ids"] for line in tiny.read_log(later.path, "rollouts")}
    assert all(line["prompt_ids"] == prompts[line["problem"]] for line in tiny.read_log(run.path, "rollouts"))
    assert "accuracy" not in rlvr.sft(model=folder, data=rows, settings=settings).evals[-1]
    assert "its tool 'add' is not in env.tools" in capsys.readouterr().out


def test_a_prompts_own_turns_are_not_taught_and_a_chosen_template_is_used(folder):
    rows = [{"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}, {"prompt": "e", "completion": 4}]
    found = taught(rlvr.sft(model=folder, data=rows, settings=QUICK | {"prompt": "boxed"}), folder)
    assert [parts for _, parts in map(found.get, ("a\n\nc", "e"))] == [["d<|im_end|>"], ["4<|im_end|>"]]
    assert all("put the final answer in" in text for text, _ in found.values())


def test_in_a_mix_only_the_worked_solutions_are_asked_for_a_box(folder):
    write("sums.jsonl", [{"problem": "1 + 1", "solution": r"It is \boxed{2}."}])
    write("talk.jsonl", [{"messages": chat("Hi", "Hello")}])
    run = rlvr.sft(model=folder, data=["sums.jsonl", "talk.jsonl"], settings=QUICK)
    spelt = AutoTokenizer.from_pretrained(folder).decode
    asked = {
        line["source"]: "final answer" in spelt(line["prompt_ids"]) for line in tiny.read_log(run.path, "rollouts")
    }
    assert asked == {"sums": True, "talk": False} and main(["audit", str(run.path)]) == 0


def test_a_base_model_learns_a_named_column_right_after_its_prompt(model_folder):
    rows = [{"instruction": "1+1=", "output": "2"}]
    columns = {"data.prompt_field": "instruction", "sft.solution_field": "output", "train.prompts_per_step": 1}
    (line, _) = tiny.read_log(rlvr.sft(model=model_folder, data=rows, settings=QUICK | columns).path, "rollouts")
    assert "".join(tiny.WORDS[token] for token in line["prompt_ids"] + line["completion_ids"]) == "1+1=2<eos>"


def test_every_question_of_a_chat_counts_for_the_seal_and_as_trained_on(folder):
    rows = [{"messages": chat("first", "1", "second", "2")}]
    with pytest.raises(UserError, match="the problem is sealed"):
        rlvr.sft(model=folder, data=rows, settings=QUICK | {"data.sealed": write("sealed.jsonl", ["first"])})
    run = rlvr.sft(model=folder, data=rows, settings=QUICK)
    assert rlvr.evaluate(model=run.path, data=write("test.jsonl", ["first", "second", "third"]))["trained_on"] == 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat("a")}, "the chat has no turn of the assistant"),
        ({"messages": chat("a", " ")}, "a turn of the assistant is empty"),
        ({"messages": [*chat("a", "b"), *chat("", "c")[1:]]}, "the assistant has two turns in a row"),
        ({"messages": with_call(1, arguments="{a: 1")}, "the arguments of its call to 'add' are not a JSON object"),
        ({"messages": chat("a", "b"), "tools": ["add"]}, "its tools are not a list of JSON schemas"),
        ({"messages": chat("a", "b" * 2100)}, r"its \d+ tokens exceed the model's context of 2048"),
        ({"prompt": "a", "completion": ""}, "it has no response to imitate"),
    ],
)
def test_a_row_that_cannot_be_imitated_is_named(folder, row, cause):
    with pytest.raises(UserError, match=f"row 1: {cause}"):
        rlvr.sft(model=folder, data=write("a.jsonl", [row]), settings=QUICK)


PERU, PEOPLE = "Capital of Peru?", "How many people live in Lima?"


def split_chats(train, held_out=(), **options):
    write("held.jsonl", [{"messages": chat(*texts)} for texts in held_out])
    config = DataConfig(path=write("train.jsonl", [{"messages": chat(*texts)} for texts in train]), **options)
    return load_dataset(config, BoxedReward(), {}, sft=SftConfig())


@pytest.mark.parametrize("held", [{"dev_path": "held.jsonl"}, {"sealed": ("held.jsonl",)}])
@pytest.mark.parametrize("greeting", ["Hi", "Hello, can you help me?", "Good morning, I would like to ask something."])
def test_no_part_of_a_held_out_chat_is_taught_but_its_greeting(held, greeting):
    leaks = [
        (PERU, "Lima"),
        (PERU, "Lima", "And of Chile?", "Santiago"),
        (PEOPLE, "Many"),
        ("Name a fruit that is yellow.", "A lemon", PERU, "Lima"),
        (greeting, "Yes?", "What is 2 + 2?", "4", "Is that even?", "Yes"),
    ]
    others = [(greeting, "Yes?", f"What is {n} + 3?", "No idea", "Can you say more?", "No") for n in range(10)]
    held_out = [
        (PERU, "Lima", PEOPLE, "Many", "And in the whole country?", "More"),
        (greeting, "Yes?", "What is 2 + 2?", "4", "Can you say more?", "No", "Then I give up on it.", "Sorry"),
    ]
    data = split_chats([*leaks, *others], held_out, on_overlap="drop", **held)
    assert [row.origin for row in data.dropped] == [f"train.jsonl, row {n + 1}" for n in range(len(leaks))]


def test_a_split_by_hash_parts_no_chats_that_open_with_one_question():
    opening = [(f"What is {n} + 1?", "No idea") for n in range(8)]
    data = split_chats([own + rest for own in opening for rest in ((), ("Why?", "So"), ("Sure?", "Yes"))], dev_size=3)
    train, dev = ({problem.conversation[0]["content"] for problem in part} for part in (data.train, data.dev))
    assert train and dev and not train & dev


def test_a_checkpoint_hands_on_the_questions_of_a_sealed_chat(folder):
    write("held.jsonl", [{"messages": chat(PERU, "Lima", PEOPLE, "Many")}])
    settings = QUICK | {"train.steps": 1}
    data = [{"messages": chat("1 + 1?", "2")}]
    run = rlvr.sft(model=folder, data=data, settings=settings | {"data.sealed": ["held.jsonl"]})
    with pytest.raises(UserError, match="the problem is sealed"):
        rlvr.sft(model=f"{run.path}:last", data=[*data, {"messages": chat(PERU, "Lima")}], settings=settings)


def test_arguments_that_were_written_as_json_are_kept_as_they_are():
    arguments = {"a": None, "b": {"c": [None, {"d": None}]}, "arguments": "[1]"}
    as_text = [{"id": None, "function": {"name": "add", "arguments": json.dumps(arguments)}}]
    expected = [{"function": {"name": "add", "arguments": arguments}}]
    for calls in (as_text, json.dumps(as_text), json.dumps(expected)):
        assert message_extras("assistant", {"tool_calls": calls}) == {"tool_calls": expected}


def arguments_read(data):
    name = data if isinstance(data, str) else "object:data"
    problems = load_dataset(DataConfig(path=name), BoxedReward(), {"object:data": data}, sft=SftConfig()).train
    return [problem.conversation[1]["tool_calls"][0]["function"]["arguments"] for problem in problems]


def test_a_null_argument_is_taught_where_the_data_can_hold_one():
    arguments = [{"a": 1, "b": None}, {"a": 2, "b": {"c": None}}]
    rows = [{"messages": with_call(at, arguments=own)} for at, own in enumerate(arguments)]
    pd.DataFrame(rows).to_csv("a.csv")
    for data in (rows, pd.DataFrame(rows), write("a.jsonl", rows), "a.csv"):
        assert arguments_read(data) == arguments


def test_no_call_gets_the_arguments_of_another_by_way_of_an_arrow_table():
    arguments = [{"a": 1, "b": {"c": 1}}, {"text": "x", "b": {"d": 2}}]
    whole = [with_call(at, arguments=own) for at, own in enumerate(arguments)]
    pd.DataFrame([{"prompt": turns[:1], "completion": turns[1:2]} for turns in whole]).to_parquet("parts.parquet")
    pd.DataFrame({"messages": whole}).to_parquet("whole.parquet")
    table = datasets.Dataset.from_parquet("whole.parquet")
    table.to_json("exported.jsonl")
    assert table[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["text"] is None
    for data in ("parts.parquet", pd.read_parquet("parts.parquet"), table, list(table), "exported.jsonl"):
        assert arguments_read(data) == arguments


@pytest.mark.parametrize("column", ["messages", "conversations", "log.turns"])
def test_training_with_tools_shows_no_recorded_result_whatever_the_column(folder, column):
    cells = {"log": {"turns": with_call(40)}} if "." in column else {column: with_call(40)}
    settings = QUICK | {"train.steps": 1, "rollout.group_size": 2, "data.prompt_field": column}
    run = rlvr.train(model=folder, data=[cells | {"answer": 41}], tools=[add], settings=settings)
    prompt = AutoTokenizer.from_pretrained(folder).decode(tiny.read_log(run.path, "rollouts")[0]["prompt_ids"])
    assert "40 + 1?" in prompt and "41" not in prompt
