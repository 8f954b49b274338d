import pytest
from transformers import AutoTokenizer

from rlvr.config.inputs import Example, PromptConfig
from rlvr.errors import UserError
from rlvr.models.tokenizer import Tokenizer
from rlvr.types import Problem
from tests import tiny

TURNS = "{% for message in messages %}{{ message.content }}={% endfor %}"
PLAIN, CHAT = PromptConfig("{problem}", False, ()), PromptConfig("{problem}", True, ())


def make(folder, **options):
    tiny.write_tokenizer(folder, **options)
    return Tokenizer(AutoTokenizer.from_pretrained(folder), [])


def encode(tokenizer, text, prompt, messages=()):
    return tokenizer.encode(Problem(text, None, {}, "test", tuple(messages)), prompt).ids


def spelt(ids):
    return "".join(tiny.WORDS[each] for each in ids)


@pytest.mark.parametrize(
    ("post", "template", "prompt", "text", "expected"),
    [
        (None, None, PLAIN, "ab", "ab"),
        ("<bos> $A", None, PLAIN, "ab", "<bos>ab"),
        ("<bos> $A", None, PLAIN, "<bos>ab", "<bos>ab"),
        ("<bos> $A <eos>", None, PLAIN, "ab", "<bos>ab"),
        (None, TURNS, CHAT, "ab", "ab="),
        (None, "{{ bos_token }}" + TURNS, CHAT, "ab", "<bos>ab="),
        ("<bos> $A", "{{ bos_token }}" + TURNS, CHAT, "ab", "<bos>ab="),
        (None, TURNS, PLAIN, "ab", "ab"),  # a chat template is not switched on by being there
    ],
)
def test_a_prompt_has_one_bos_or_none(tmp_path, post, template, prompt, text, expected):
    assert spelt(encode(make(tmp_path, post=post, chat_template=template), text, prompt)) == expected


def test_examples_become_earlier_turns_under_the_same_template(tmp_path):
    prompt = PromptConfig("{problem}+", True, (Example("a", "b"),))
    assert spelt(encode(make(tmp_path, chat_template=TURNS), "c", prompt)) == "a+=b=c+="


def test_chat_without_a_chat_template_is_refused(tmp_path):
    with pytest.raises(UserError, match="no chat template"):
        encode(make(tmp_path), "a", CHAT)


def test_a_response_leaves_out_its_stop_token_even_if_that_is_ordinary_text(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(tmp_path), [tiny.WORDS.index("=")])
    assert tokenizer.decode([tiny.WORDS.index(each) for each in "12="]) == "12"


def test_a_chats_last_turn_takes_the_template_and_examples_follow_its_system_turn(tmp_path):
    messages = [("system", "d"), ("user", "e"), ("assistant", "f"), ("user", "c")]
    prompt = PromptConfig("{problem}+", True, (Example("a", "b"),))
    assert spelt(encode(make(tmp_path, chat_template=TURNS), "c", prompt, messages)) == "d=a+=b=e=f=c+="


@pytest.mark.parametrize(("template", "expected"), [(TURNS, "a=b="), (None, "<bos>a\n\nb")])
def test_a_chat_uses_the_models_template_if_there_is_one(tmp_path, template, expected):
    tokenizer = make(tmp_path, post="<bos> $A", chat_template=template)
    assert spelt(encode(tokenizer, "b", PLAIN, [("system", "a"), ("user", "b")])) == expected


def test_a_chat_templates_own_refusal_is_passed_on(tmp_path):
    tokenizer = make(tmp_path, chat_template="{{ raise_exception('No system role') }}")
    with pytest.raises(UserError, match="'system, user': No system role"):
        encode(tokenizer, "b", PLAIN, [("system", "a"), ("user", "b")])
