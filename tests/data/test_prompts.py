from contextlib import nullcontext

import pytest

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.config.inputs import Example, PromptConfig
from rlvr.data.prompts import encode_dataset
from rlvr.errors import UserError
from rlvr.models.folder import open_model
from rlvr.types import Problem
from tests import tiny
from tests.data.loading import evaluation, load, write

PLAIN = PromptConfig("{problem}", False, ())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tiny.write_model(tmp_path_factory.mktemp("chat"))
    tiny.write_tokenizer(path, chat_template="{% for message in messages %}{{ message.content }}={% endfor %}")
    return open_model(str(path))


def spelt(prompts):
    return ["".join(tiny.WORDS[each] for each in prompt.ids) for prompt in prompts]


@pytest.mark.parametrize(
    "use",
    [
        *("{answer}", "{Solution}", "{REFERENCE}", "{final answer}", "{gold.value}", "{{ answer }}", "{{answer|trim}}"),
        *("$answer", "${Answer}", "{answer!r}", "{row['answer']}", "{{ task.answer }}", "%(answer)s"),
        *(r"\n{answer}", r"\boxed{{{answer}}}", r"\boxed{$answer}"),
    ],
)
def test_a_template_that_uses_the_reference_is_refused(folder, use):
    data = load(write("a.jsonl", [{"problem": "a", "gold": {"value": 1}}]), answer_field="Gold.value")
    with pytest.raises(UserError, match="the reference must never reach a prompt"):
        encode_dataset(data, PromptConfig("{problem} " + use, False, ()), folder, 4)


@pytest.mark.parametrize(
    "text",
    [r"\boxed{}", r"\boxed{answer}", r"\boxed{\text{Final Answer}}", r"\begin{solution}", '{"answer": 1}', "$answer$"],
)
def test_latex_and_instructions_stay_as_they_are(folder, text):
    data = encode_dataset(load(write("a.jsonl", "a")), PromptConfig("{problem} " + text, False, ()), folder, 4)
    assert list(data.train[0].ids) == folder.tokenizer.backend.encode("a " + text)


def test_the_assistants_reply_in_a_chat_reaches_no_prompt(folder):
    turns = [
        {"role": "system", "content": "b"},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "7"},
    ]
    (prompt,) = encode_dataset(load(write("a.jsonl", [{"messages": turns}])), PLAIN, folder, 4).train
    assert (spelt([prompt]), prompt.problem.reference) == (["b=a="], "7")


@pytest.mark.parametrize(("example", "message"), [(" B", r"evaluated on \(dev.jsonl, row 1\)"), ("C", "is sealed")])
def test_an_example_that_is_held_out_is_refused(folder, example, message):
    data = load(write("a.jsonl", "a"), dev_path=write("dev.jsonl", "b"), sealed=(write("sealed.jsonl", "c"),))
    with pytest.raises(UserError, match=message):
        encode_dataset(data, PromptConfig("{problem}", True, (Example(example, "1"),)), folder, 4)


def test_a_training_problem_that_is_an_example_is_left_out_and_listed(folder):
    data = encode_dataset(
        load(write("a.jsonl", "ab")), PromptConfig("{problem}", True, (Example("a", "1"),)), folder, 4
    )
    assert (spelt(data.train), [row.origin for row in data.dropped]) == (["a=1=b="], ["a.jsonl, row 1"])
    assert not data.drops


def test_an_overlong_prompt_is_a_bad_row_in_evaluation_too(folder):
    path = write("a.jsonl", ["a", "b" * 253])
    with pytest.raises(UserError, match="row 2: the prompt is too long: 253 tokens"):
        encode_dataset(evaluation(path=path), PLAIN, folder, 4)
    assert spelt(encode_dataset(evaluation(path=path, on_bad_row="drop"), PLAIN, folder, 4).dev) == ["a"]


def test_a_chat_template_gets_a_fixed_date_and_the_choice_of_thinking(tmp_path):
    template = "{{ strftime_now('%Y')[-4:] }}{{ messages[-1].content }}{{ '' if enable_thinking else '=' }}"
    tiny.write_tokenizer(tiny.write_model(tmp_path), chat_template=template)
    tokenizer = open_model(str(tmp_path)).tokenizer
    prompts = [
        tokenizer.encode(Problem("a", None, {}, ""), PromptConfig("{problem}", True, thinking=each)).ids
        for each in (True, False)
    ]
    assert list(map(tokenizer.decode, prompts)) == ["2024a", "2024a="]


def filled(folder, template, *rows):
    data = encode_dataset(load(write("a.jsonl", rows)), PromptConfig(template, False), folder, 4)
    return [PromptConfig(template).filled(each.problem.text, dict(each.problem.fields)) for each in data.train]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{problem} {options}", "a {h} b\nc"),
        ("{H}{h}: {problem}", "77: a {h}"),
        (
            r"{problem} {nothing} {} \frac{h}{h} x^{h} \text{problem} \{h\}",
            r"a {h} {nothing} {} \frac{h}{h} x^{h} \texta {h} \{h\}",
        ),
    ],
)
def test_columns_are_filled_in_and_other_braces_stay(folder, template, expected):
    assert filled(folder, template, {"problem": "a {h}", "options": ["b", "c"], "h": 7, "answer": 1}) == [expected]


def test_a_row_that_lacks_a_column_of_the_template_is_named(folder):
    with pytest.raises(UserError, match="row 2: its h is empty"):
        filled(folder, "{problem} {h}", {"problem": "a", "h": 1, "answer": 1}, {"problem": "b", "answer": 1})


def test_a_run_trains_on_the_filled_template_and_passes_its_audit(train):
    write("a.jsonl", [{"problem": f"a{n}", "options": f"b{n}", "answer": n} for n in range(4)])
    run = train("data.path=a.jsonl", "prompt.template={problem} {options}", "data.shuffle=false")
    assert "".join(tiny.WORDS[token] for token in tiny.read_log(run, "rollouts")[0]["prompt_ids"]) == "a0 b0"
    assert main(["audit", str(run)]) == 0


@pytest.mark.parametrize(
    ("template", "refused"),
    [
        (r"Q: {problem}\nA:", True),
        (r"{problem}\nanswer:", True),
        (r"{problem}\tA", True),
        (r"{problem}, where x \neq \nu \times 2", False),
        ("{problem}\nEnd each line with \\n.", False),
    ],
)
def test_a_line_break_that_was_typed_as_two_characters_is_refused(template, refused):
    with pytest.raises(UserError, match=r"prompt\.file") if refused else nullcontext():
        compose_jobs([f"prompt.template={template}"])
