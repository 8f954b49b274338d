import pytest

from rlvr.config.inputs import Example, PromptConfig
from rlvr.data.prompts import encode_dataset
from rlvr.errors import UserError
from rlvr.models.folder import open_model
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
    prompts = [tokenizer.encode("a", PromptConfig("{problem}", True, (), thinking=each)) for each in (True, False)]
    assert list(map(tokenizer.decode, prompts)) == ["2024a", "2024a="]


@pytest.mark.parametrize(("closing", "runs_on"), [("<eos>", False), ("<bos>", True), ("=", False)])
def test_a_turn_that_ends_in_no_stop_token_is_noticed(tmp_path, closing, runs_on):
    template = "{% for each in messages %}{{ each.content }}" + closing + "{% endfor %}"
    tiny.write_tokenizer(tiny.write_model(tmp_path), chat_template=template)
    assert open_model(str(tmp_path)).tokenizer.runs_past_its_turn == runs_on
