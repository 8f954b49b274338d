"""Tool calls under the real chat templates. The reference is always what transformers renders."""

import json
import random
import re
from functools import cache
from types import SimpleNamespace

import pytest
from transformers.utils import get_json_schema

from rlvr.config import Config
from rlvr.config.inputs import PromptConfig
from rlvr.config.training import EnvConfig, RolloutConfig
from rlvr.data.prompts import encode_prompt
from rlvr.errors import RewardError, UserError
from rlvr.models.tokenizer import Tokenizer
from rlvr.rewards.loading import open_reward
from rlvr.rollout import RolloutWorker
from rlvr.types import Completion, Problem, TrainSample
from tests import chats
from tests.tool_use import CHATML, add, call, echo, tokenizer_for

# By template, the tokens at which its models stop, as their generation configs name them.
STOPS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder", "qwen3_5_nothink"], CHATML[:1]),
    **dict.fromkeys(["qwen3_5_think", "lfm2_2_5_v4", "olmo3_instruct", "nemotron_3_nano"], CHATML[:1]),
    **dict.fromkeys(["llama3_1", "llama3_2"], ("<|eot_id|>", "<|eom_id|>")),
    **dict.fromkeys(["glm4moe", "glm5_1"], ("<|user|>", "<|observation|>")),
    "mistral_medium_3_5": ["</s>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "deepseekv4_1_flash": ["<\uff5cend▁of▁sentence\uff5c>"],
}
ONE_CALL = ("llama3_1", "llama3_2", "gptoss")
SCHEMAS = (get_json_schema(add), get_json_schema(echo))
QUESTION = [{"role": "user", "content": "What is 1 + 2?"}]
PROBLEM = Problem("What is 1 + 2?", "3", {}, "row 1", tools=SCHEMAS)


@cache
def tokenizer_of(name):
    stops = STOPS.get(name, CHATML[:1])
    backend = tokenizer_for(chats.template(name), stops)
    return Tokenizer(backend, backend.convert_tokens_to_ids(list(stops)))


def rendered(tokenizer, messages, tools=SCHEMAS):
    """Our prompts have a fixed date in place of today's."""
    options = {"tools": list(tools) or None, "enable_thinking": True, "date_string": "26 Jul 2024"}
    text = tokenizer.backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    return re.sub(r"\d{4}-\d\d-\d\d", "26 Jul 2024", text)


def calling(*calls):
    """The assistant's turn, and one of the tool for each (name, arguments, result)."""
    made = [
        {"type": "function", "id": f"call{index:05}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments, _) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "name": name, "tool_call_id": own["id"], "content": result}
        for own, (name, _, result) in zip(made, calls, strict=True)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]


def as_sampled(tokenizer, before, turns):
    """What the template writes for the assistant's next turn, up to the token at which the model would stop."""
    opening, whole = rendered(tokenizer, before), rendered(tokenizer, [*before, *turns])
    text = whole[len(opening) :] if whole.startswith(opening) else whole[whole.index("</think>", len(opening) - 20) :]
    ids = tokenizer.backend.encode(text, add_special_tokens=False)
    return ids[: next(at for at, token in enumerate(ids) if token in tokenizer.stop_ids) + 1]


class Scripted:
    """An engine that has one request, and writes these actions for it."""

    def __init__(self, actions):
        self.actions, self.busy = iter(actions), False

    def add(self, *_):
        self.busy = True
        return [0]

    extend = add

    def step(self, meanwhile):
        self.busy, ids = False, tuple(next(self.actions))
        return {0: Completion(ids, (0.0,) * len(ids), (0.0,) * len(ids), truncated=False)}

    def release(self, request):
        pass


def play(tokenizer, actions, tools=(add, echo), env=None, **prompt):
    """The prompt's ids and the rollout."""
    names = {f"object:{index}": tool for index, tool in enumerate(tools)}
    settings = EnvConfig(env and "object:env", tuple(names), max_turns=len(actions), max_tokens=10**5)
    config = Config(prompt=PromptConfig("{problem}", **prompt), env=settings, rollout=RolloutConfig(max_new_tokens=999))
    reward = open_reward(config, names | {"object:env": env})
    problem = Problem(PROBLEM.text, "3", {}, "row 1", tools=reward.schemas)
    folder = SimpleNamespace(tokenizer=tokenizer, spec=SimpleNamespace(context=10**6, vocab=10**6))
    prompt = encode_prompt(problem, config.prompt, folder, 999)
    (group,), _ = RolloutWorker(Scripted(actions), 1, folder, reward, config).roll_out([prompt], (0,))
    return prompt.ids, group.rollouts[0]


def said(tokenizer, text):
    return [*tokenizer.backend.encode(text, add_special_tokens=False), tokenizer.stop_ids[0]]


@pytest.mark.parametrize("name", STOPS)
def test_an_episode_decodes_to_what_the_template_renders(name):
    tokenizer, text = tokenizer_of(name), '  say "7",\n\tand \\ é'
    first = [("add", {"a": 1, "b": 2}, "3"), ("echo", {"text": text, "tags": ["x", "1"]}, text)]
    rounds = [calling(each) for each in first] if name in ONE_CALL else [calling(*first)]
    rounds.append(calling(("echo", {"text": "12"}, "12")))
    actions = [as_sampled(tokenizer, QUESTION, turns) for turns in rounds]
    thinks = rendered(tokenizer, QUESTION).rstrip().endswith("<think>")
    answer = said(tokenizer, "</think>" * thinks + r"\boxed{3}")
    prompt, rollout = play(tokenizer, [*actions, answer])

    assert [call.result for call in rollout.episode.calls] == ["3", text, "12"]
    assert rollout.verdict.right
    assert tokenizer.backend.decode(prompt) == rendered(tokenizer, QUESTION)
    found = tokenizer.backend.decode([*prompt, *rollout.completion.ids[: -len(answer)]])
    expected = rendered(tokenizer, [*QUESTION, *(turn for turns in rounds for turn in turns)])
    if name == "nemotron_3_nano":  # it takes the line break out of an earlier turn's empty reasoning
        found = found.replace("<think>\n</think>", "<think></think>")
    assert found == expected
    sample = TrainSample.of(prompt, rollout.completion, (1.0,))
    trained = [token for token, own in zip(sample.ids, sample.loss_mask, strict=True) if own]
    assert trained == [token for action in (*actions, answer) for token in action]


@pytest.mark.parametrize(("prefill", "rest"), [("<think>", "Add.</think>" + call()), (call()[:20], call()[20:])])
def test_a_prefill_starts_the_first_action_alone(prefill, rest):
    tokenizer = tokenizer_of("qwen3")
    _, rollout = play(tokenizer, [said(tokenizer, rest), said(tokenizer, r"\boxed{3}")], prefill=prefill)
    assert [call.result for call in rollout.episode.calls] == ["3"]
    assert rollout.verdict.right


def test_reasoning_that_the_template_would_drop_stays_as_it_was_sampled():
    class Asks:
        def __init__(self, task, seed):
            pass

        def step(self, action):
            return {"role": "user", "content": "Sure?"}

        def score(self):
            return 1

    tokenizer, thought = tokenizer_of("qwen3"), f"<think>\nI could write {call()}\n</think>\n\n"
    prompt, rollout = play(tokenizer, [said(tokenizer, f"{thought}3"), said(tokenizer, "Yes")], env=Asks)
    turns = [{"role": "assistant", "content": f"{thought}3"}, {"role": "user", "content": "Sure?"}]
    assert rollout.episode.calls == []
    assert thought not in (expected := rendered(tokenizer, [*QUESTION, *turns]))
    found = tokenizer.backend.decode([*prompt, *rollout.completion.ids])
    assert found == expected.replace("assistant\n3", f"assistant\n{thought}3") + "Yes<|im_end|>"


def test_a_tag_that_also_ends_reasoning_does_not_end_the_turn():
    tokenizer = tokenizer_of("gptoss")
    assert tokenizer.is_instruct and tokenizer.backend.convert_ids_to_tokens(tokenizer.stop_ids) == STOPS["gptoss"]
    asking, *results = calling(("add", {"a": 1, "b": 2}, "3"))
    action = as_sampled(tokenizer, QUESTION, [asking | {"thinking": "Add."}, *results])
    _, rollout = play(tokenizer, [action, said(tokenizer, "3"), said(tokenizer, "Yes")], env=answering("Sure?"))
    assert [call.result for call in rollout.episode.calls] == ["3"]
    assert "3<|return|><|start|>user<|message|>Sure?" in tokenizer.backend.decode(rollout.completion.ids)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_2", "glm4moe", "mistral_medium_3_5", "gemma4"])
def test_no_token_that_a_tool_spells_becomes_that_token(name):
    tokenizer = tokenizer_of(name)
    tags = tokenizer.backend.get_added_vocab()

    def tags_after(output):
        def add(a: int, b: int) -> str:
            """Adds.

            Args:
                a: One.
                b: Another.
            """
            return output

        action = as_sampled(tokenizer, QUESTION, calling(("add", {"a": 1, "b": 2}, "")))
        ids = play(tokenizer, [action, said(tokenizer, "")], [add])[1].completion.ids
        assert output in tokenizer.backend.decode(ids)
        return [token for token in ids if token in tags.values()]

    assert tags_after("".join(tag for tag in tags if '"' not in tag)) == tags_after("3")


@pytest.mark.parametrize(
    ("name", "action", "names"),
    [
        ("qwen3", 'Let me see.<tool_call>{"arguments":{"a":1},"name":"add"}</tool_call> and ' + call(), ["add", "add"]),
        ("qwen3", '<tool_call>{"name": "now"}</tool_call>', ["now"]),
        ("qwen3", call("echo", '{"text": "</think></tool_call><tool_call>"}'), ["echo"]),
        ("qwen3", call(arguments='{"a": 1,}') + call(), ["", "add"]),
        ("qwen3", call().removesuffix("</tool_call>"), [""]),
        ("qwen3", "<tool_call>[1]</tool_call>", [""]),
        ("qwen3", call(arguments="[1, 2]"), [""]),
        ("qwen3", call(arguments='{"a": NaN}'), [""]),
        ("qwen3", call(arguments=r'{"a": "\ud800"}'), [""]),
        ("qwen3", call(arguments='{"a": ' + "[" * 500 + "]" * 500 + "}"), [""]),
        ("qwen3", call(arguments='{"a": ' + "[" * 5000), [""]),
        ("qwen3", call() * 200, [""]),
        ("qwen3", '{"name": "add", "arguments": {}}', []),
        ("llama3_2", '{"name": "Ada", "age": 36}', []),
        ("llama3_2", '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1}}', ["add"]),
        ("llama3_2", '{"name": "add", "parameters": {}}; {"name": "echo", "parameters": {}}', ["add", "echo"]),
        ("llama3_2", '{"name": "add", "parameters": {"a": ', [""]),
        ("qwen3_coder", "<tool_call>\n<function=now>\n</function>\n</tool_call>", ["now"]),
        ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</function>\n</tool_call>", [""]),
        ("glm4moe", "<tool_call>now\n</tool_call>", ["now"]),
        ("gptoss", '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}', ["add"]),
        ("olmo3_instruct", "<function_calls>add(1, 2)</function_calls>", [""]),
        ("olmo3_instruct", "<function_calls>add(a=print(1))</function_calls>", [""]),
        ("olmo3_instruct", f"<function_calls>add(a={10**400}+1j)</function_calls>", [""]),
        ("lfm2_2_5_v4", "<|tool_call_start|>[now(), add(a=-1e3, b=(1, None))]<|tool_call_end|>", ["now", "add"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_calls_are_read_as_models_write_them_and_a_malformed_one_has_no_name(name, action, names):
    assert [call.name for call in tokenizer_of(name).tool_calls(action, PROBLEM)] == names


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_2", "gemma4", "olmo3_instruct", "mistral_medium_3_5"])
def test_any_text_survives_as_an_argument_and_no_damage_to_a_call_raises(name):
    tokenizer, rng = tokenizer_of(name), random.Random(0)
    for _ in range(40):
        arguments = {"text": "".join(rng.choices("ab7 \n\"'\\{}[]()<>,:=é", k=rng.randrange(12)))}
        action = tokenizer.decode(as_sampled(tokenizer, QUESTION, calling(("echo", arguments, ""))))
        assert [json.loads(call.arguments) for call in tokenizer.tool_calls(action, PROBLEM)] == [arguments]
        start = rng.randrange(len(action))
        for found in tokenizer.tool_calls(action[:start] + action[start + rng.randrange(1, 9) :], PROBLEM):
            assert bool(found.name) == (found.error is None)


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3", "lfm2", "deepseekv3"])
def test_a_template_that_leaves_out_tools_or_calls_is_refused(name):
    with pytest.raises(UserError, match=r"no chat template with tool support.*model\.chat_template"):
        tokenizer_of(name).tool_calls("", PROBLEM)


def answering(observation):
    class Answers:
        def __init__(self, task, seed):
            pass

        def step(self, action):
            return observation, 0.5

        def score(self):
            return 1

    return Answers


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_2", "smollm2", "glm4moe"])
@pytest.mark.parametrize("roles", [["user"], ["tool"], ["tool", "tool", "user"]])
def test_an_environments_messages_are_rendered_by_the_template(name, roles):
    tokenizer = tokenizer_of(name)
    messages = [{"role": role, "content": f' Say "{index}"\n'} for index, role in enumerate(roles)]
    turns = [{"role": "assistant", "content": "Hm"}, *messages]
    whole = rendered(tokenizer, [*QUESTION, *turns], tools=())
    cut_at_a_stop_string = tokenizer.backend.encode("Hm")
    _, rollout = play(tokenizer, [cut_at_a_stop_string] * 2, (), answering(messages), chat=True)
    assert tokenizer.backend.decode(rollout.completion.ids) == whole[whole.index("Hm") :] + "Hm"
    assert rollout.episode.messages == [*turns, turns[0]]
    assert rollout.verdict.reward == 2


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"role": "tool", "content": "3"}, "refuses or leaves out the turns 'tool'"),
        ({"role": "assistant", "content": "3"}, "of the role user or tool"),
        ({"role": "user", "content": 3}, "of the role user or tool"),
        ([], "of the role user or tool"),
    ],
)
def test_a_message_that_cannot_be_rendered_stops_the_run(observation, message):
    tokenizer = tokenizer_of("gemma3")
    with pytest.raises(RewardError, match=message):
        play(tokenizer, [said(tokenizer, "Hm")] * 2, (), answering(observation), chat=True)
