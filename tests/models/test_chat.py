"""Prompts under real chat templates, against what transformers renders."""

import json
from functools import cache

import pytest

from rlvr.config.inputs import PromptConfig
from rlvr.models.folder import open_model
from rlvr.types import Problem
from tests import tiny
from tests.chats import FAMILIES, write_chat_model

AUTO, PLAIN = PromptConfig("{problem}"), PromptConfig("{problem}", chat=False)
R1 = "deepseek_r1_distill"


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    return cache(
        lambda name, eos=None: open_model(str(write_chat_model(tmp_path_factory.mktemp(name), name, eos))).tokenizer
    )


def encode(tokenizer, turns, prompt=AUTO):
    if isinstance(turns, str):
        return tokenizer.encode(Problem(turns, None, {}, "test"), prompt)
    return tokenizer.encode(Problem(dict(turns)["user"], None, {}, "test", tuple(turns)), prompt)


def rendered(tokenizer, text, tokenize=True):
    messages = [{"role": "user", "content": text}]
    found = tokenizer.backend.apply_chat_template(messages, add_generation_prompt=True, tokenize=tokenize)
    return tuple(found["input_ids"]) if tokenize else found


def structure(tokenizer, ids):
    return [token for token in ids if token in tokenizer.backend.added_tokens_decoder]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_instruct_model_gets_its_template_unless_the_prompt_is_plain(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    assert encode(tokenizer, "1 + 1").ids == rendered(tokenizer, "1 + 1")
    assert tokenizer.decode(encode(tokenizer, "1 + 1", PLAIN).ids) == "1 + 1"


@pytest.mark.parametrize(
    ("name", "eos", "closing"), [("qwen3", "<|endoftext|>", "<|im_end|>"), ("llama3", "<|end_of_text|>", "<|eot_id|>")]
)
def test_a_base_model_stays_plain_and_stops_where_its_template_ends_a_turn(tokenizer_of, name, eos, closing):
    tokenizer = tokenizer_of(name, eos)
    assert tokenizer.decode(encode(tokenizer, "1 + 1").ids) == "1 + 1"
    assert set(tokenizer.stop_ids) == set(tokenizer.backend.convert_tokens_to_ids([eos, closing]))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_token_that_a_problem_spells_stays_text(tokenizer_of, name):
    tokenizer, family = tokenizer_of(name), FAMILIES[name]
    tokens = [token for token in (*family["special"], *family.get("added", ())) if "think" not in token]
    for text in ("a " + " system ".join(tokens), f"{family['eos']} b"):
        for ids in (encode(tokenizer, text).ids, encode(tokenizer, [("user", text)]).ids):
            assert structure(tokenizer, ids) == structure(tokenizer, rendered(tokenizer, "a"))
            assert text in tokenizer.backend.decode(ids)
        assert not structure(tokenizer, encode(tokenizer, text, PLAIN).ids)
        assert not structure(tokenizer, tokenizer.encode_text(text))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_that_is_already_templated_is_used_once(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    text, expected = rendered(tokenizer, "1 + 1", tokenize=False), rendered(tokenizer, "1 + 1")
    for turns, prompt in ((text, PromptConfig()), (text, PLAIN), ([("user", text)], AUTO)):
        assert (encode(tokenizer, turns, prompt).ids, encode(tokenizer, turns, prompt).verbatim) == (expected, True)
    assert encode(tokenizer, "1 + 1", PromptConfig(rendered(tokenizer, "{problem}", tokenize=False))).ids == expected


@pytest.mark.parametrize("name", ["qwen2_5", R1])
def test_a_last_assistant_turn_is_continued_and_reasoning_is_opened_once(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    encoded = encode(tokenizer, [("user", "a"), ("assistant", "<think>")])
    text = tokenizer.backend.decode(encoded.ids)
    assert text.startswith(rendered(tokenizer, "a", tokenize=False))
    assert (text.count("<think>"), text.rstrip().endswith("<think>"), encoded.in_reasoning) == (1, True, True)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", R1, f"{R1}_v2"])
def test_thinking_is_closed_whatever_the_template_would_do(tokenizer_of, name):
    tokenizer, hasty = tokenizer_of(name), PromptConfig("{problem}", thinking=False)
    assert encode(tokenizer, "a").in_reasoning == (name in ("qwen3_thinking_2507", R1))
    for ids in (encode(tokenizer, "a", hasty).ids, tokenizer.encode_observation("b", [5], hasty)):
        assert tokenizer.backend.decode(ids).endswith("<think>\n\n</think>\n\n")
    assert not encode(tokenizer, "a", hasty).in_reasoning


@pytest.mark.parametrize(
    ("template", "opened"),
    [
        ("{problem}\nAssistant: <think>", True),
        ("{problem}\n<think>\nWell,", True),
        ("{problem}\n<thought>\n", True),
        ("{problem}\nA: <think>\nWell,", True),
        ("Use <think> tags. {problem}", False),
    ],
)
def test_a_plain_prompt_may_open_the_reasoning_too(tokenizer_of, template, opened):
    assert encode(tokenizer_of("qwen2_5"), "a", PromptConfig(template, chat=False)).in_reasoning == opened


def test_options_reach_the_template(tokenizer_of):
    tokenizer = tokenizer_of("qwen3")
    given = encode(tokenizer, "a", PromptConfig("{problem}", template_kwargs={"enable_thinking": False}))
    assert given == encode(tokenizer, "a", PromptConfig("{problem}", thinking=False)) != encode(tokenizer, "a")


def test_a_response_keeps_every_token_but_its_final_stop(tokenizer_of):
    tokenizer = tokenizer_of("qwen3")
    ids = tokenizer.backend.encode("<think>a</think><answer>1<|im_start|><|im_end|>")
    assert tokenizer.decode(ids) == "<think>a</think><answer>1<|im_start|>"
    assert tokenizer.encode_response("<answer>1", chat=True) == tuple(tokenizer.backend.encode("<answer>1<|im_end|>"))


def test_a_reward_sees_a_special_token_that_was_sampled(train):
    responses = [record["response"] for record in tiny.read_log(train("rollout.group_size=64"), "rollouts")]
    assert any("<bos>" in response for response in responses)
    assert not any("<eos>" in response for response in responses)


@pytest.mark.parametrize("text", ["a", "<\uff5cbegin▁of▁sentence\uff5c>a"])
def test_a_tokenizer_that_asks_for_bos_in_its_config_gets_one(tmp_path, text):
    path = write_chat_model(tmp_path, R1) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_bos_token": True}))
    tokenizer = open_model(str(tmp_path)).tokenizer
    assert encode(tokenizer, text, PLAIN).ids == (tokenizer.backend.bos_token_id, *tokenizer.encode_text("a"))
    assert encode(tokenizer, "a").ids.count(tokenizer.backend.bos_token_id) == 1
