import pytest
from transformers import AutoTokenizer

from rlvr.config import Example, PromptConfig
from rlvr.errors import UserError
from rlvr.model.tokenizer import Tokenizer
from tests import tiny

TURNS = "{% for message in messages %}{{ message.content }}={% endfor %}"
PLAIN, CHAT = PromptConfig("{problem}", False, ()), PromptConfig("{problem}", True, ())


def make(folder, **options):
    tiny.write_tokenizer(folder, **options)
    return Tokenizer(AutoTokenizer.from_pretrained(folder), [])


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
    """Trap 3."""
    assert spelt(make(tmp_path, post=post, chat_template=template).encode(text, prompt)) == expected


def test_examples_become_earlier_turns_under_the_same_template(tmp_path):
    prompt = PromptConfig("{problem}+", True, (Example("a", "b"),))
    assert spelt(make(tmp_path, chat_template=TURNS).encode("c", prompt)) == "a+=b=c+="


def test_chat_without_a_chat_template_is_refused(tmp_path):
    with pytest.raises(UserError, match="no chat template"):
        make(tmp_path).encode("a", CHAT)


def test_a_response_leaves_out_its_stop_token_even_if_that_is_ordinary_text(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(tmp_path), [tiny.WORDS.index("=")])
    assert tokenizer.decode([tiny.WORDS.index(each) for each in "12="]) == "12"
