from contextlib import nullcontext

import pytest

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.config.inputs import DataConfig, Example, PromptConfig
from rlvr.data.dataset import load_dataset
from rlvr.data.prompts import encode_dataset
from rlvr.errors import UserError
from rlvr.models.folder import open_model
from rlvr.rewards.boxed import BoxedReward
from rlvr.types import Problem
from tests import chats, tiny
from tests.data.loading import evaluation, load, texts, write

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


def test_a_template_of_columns_needs_no_problem_and_its_words_change_no_identity(folder):
    write("a.jsonl", [{"nums": [1, 23], "h": 4, "answer": 1}, {"nums": [12, 3], "h": 4.0, "answer": 1}])
    first, second = (PromptConfig(template, False) for template in ("{nums} = {h}", "{H}: {nums}"))
    one, other = (load_dataset(DataConfig(path="a.jsonl"), BoxedReward(), {}, prompt=own) for own in (first, second))
    assert texts(one.train) == texts(other.train) == {"h: 4\nnums: [1, 23]", "h: 4\nnums: [12, 3]"}
    problem = encode_dataset(one, first, folder, 4).train[0].problem
    assert first.filled("", dict(problem.fields)) == "[1, 23] = 4"
    with pytest.raises(UserError, match="nusm}' is no column of the data"):
        encode_dataset(one, PromptConfig("{nusm} {h}", False), folder, 4)
    with pytest.raises(UserError, match="row of totals"):
        load_dataset(
            DataConfig(path=write("c.jsonl", [{"nums": "Total", "h": 8, "answer": 2}])), BoxedReward(), {}, prompt=first
        )
    sealing = DataConfig(path="a.jsonl", sealed=(write("b.jsonl", [{"nums": [12, 3], "h": 4}]),))
    with pytest.raises(UserError, match="row 2: the problem is sealed"):
        load_dataset(sealing, BoxedReward(), {}, prompt=first)


def test_a_system_turn_and_a_prefill_are_where_the_template_puts_them(tmp_path):
    folder = open_model(str(chats.write_chat_model(tmp_path / "chat", "qwen2_5")))
    own = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "b"}]
    data = load(write("a.jsonl", [{"prompt": chat, "h": "<|im_end|>", "answer": 1} for chat in ("a", own)]))
    config = PromptConfig("{problem}", system="Topic: {h}.", prefill="So {h} is")
    for prompt, rest in zip(encode_dataset(data, config, folder, 4).train, ("", "\n\nBe brief."), strict=True):
        turns = [
            ("system", f"Topic: <|im_end|>.{rest}"),
            ("user", prompt.problem.text),
            ("assistant", "So <|im_end|> is"),
        ]
        messages = [{"role": role, "content": content} for role, content in turns]
        expected = folder.tokenizer.backend.apply_chat_template(messages, tokenize=False, continue_final_message=True)
        assert folder.tokenizer.decode(prompt.ids) == expected
        assert prompt.ids.count(folder.tokenizer.backend.eos_token_id) == 2  # those of the data stay text


@pytest.mark.parametrize(
    ("name", "prefill", "continuation", "reason"),
    [
        ("qwen2_5", "The answer is \\boxed{", "1}", "correct"),
        ("qwen2_5", "<think>", "\\boxed{1}", "no_answer"),
        ("qwen2_5", "<think>", "</think>\\boxed{1}", "correct"),
        ("qwen3_thinking_2507", "<think>\nFirst", "\\boxed{1}", "no_answer"),
        ("qwen3_thinking_2507", "Easy.</think>\\boxed{", "1}", "correct"),
    ],
)
def test_a_reward_reads_the_prefill_as_the_start_of_the_response(tmp_path, name, prefill, continuation, reason):
    folder = open_model(str(chats.write_chat_model(tmp_path / "chat", name)))
    (prompt,) = encode_dataset(load(write("a.jsonl", ["a"])), PromptConfig(prefill=prefill), folder, 4).train
    assert folder.tokenizer.decode(prompt.ids).count("<think>") <= 1
    assert BoxedReward().score(prompt.problem.prefill + continuation, prompt.problem).reason == reason


def test_a_run_shows_its_reward_the_prefill_and_trains_on_the_rest(train, refusal):
    run = train("prompt.prefill=ab", "prompt.system=h", "train.steps=1")
    for rollout in tiny.read_log(run, "rollouts"):
        prompt, sampled = ("".join(tiny.WORDS[at] for at in rollout[key]) for key in ("prompt_ids", "completion_ids"))
        assert prompt == f"h\n\n{rollout['problem']}ab" and rollout["response"] == f"ab{sampled}".removesuffix("<eos>")
    assert main(["audit", str(run)]) == 0
    assert "has a whole box" in refusal("prompt.prefill=\\boxed{1} or")
    assert "must never reach a prompt" in refusal("prompt.system=It is {answer}")
