"""A conversation to imitate, as the ids that an episode would have if the model had played it.

Each of the assistant's turns is written as the chat template writes a last turn, and what lies between two of them
comes from the code that episodes use. A template that rewrites earlier turns therefore takes nothing out of them.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix

from rlvr.config.inputs import PromptConfig
from rlvr.errors import RewardError, UserError
from rlvr.models.chat import NO_TOOLS, REASONING_KEYS, final_tag
from rlvr.models.tokenizer import Encoded, Tokenizer
from rlvr.types import REASONING_MARKS, TEMPLATE_MARKS, Completion, Message, Problem, Turn

_ANY_MARK = "|".join(re.escape(mark) for pair in REASONING_MARKS for mark in pair)
_EMPTY_BLOCK = re.compile(rf"\A(?:\s*(?:{_ANY_MARK}))+\s*")


def is_taught(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def encode_conversation(tokenizer: Tokenizer, problem: Problem, prompt: PromptConfig) -> tuple[Encoded, Completion]:
    """The prompt, which ends where the first taught turn begins, and all that follows it."""
    conversation = problem.conversation
    first = next(at for at, message in enumerate(conversation) if is_taught(message))
    if problem.messages:
        turns = tuple((message["role"], message["content"]) for message in conversation[:first])
        extras = [{key: message[key] for key in message.keys() - {"role", "content"}} for message in conversation]
        problem = replace(problem, messages=turns, message_extras=tuple(extras[:first]))
    encoded = tokenizer.encode(problem, prompt)
    chat = tokenizer.is_chat(problem, prompt)
    continued = encoded.prefill or conversation[first - 1]["role"] == "assistant"

    ids: list[int] = []
    spans = []
    for at, message in enumerate(conversation):
        if at < first or message["role"] != "assistant":
            continue
        message = {**message, "content": tokenizer.without_stop(message["content"])}
        plain = not (chat and message.keys() & {"tool_calls", *REASONING_KEYS})
        if not chat or (plain and at == first and (continued or encoded.verbatim)):
            text = tokenizer.as_written(message["content"])
        else:
            opened = final_tag(tokenizer.decode(ids[-32:])) if at > first else None
            text = _turn_text(tokenizer, message, problem, prompt, opened)
        if at == first and encoded.prefill:
            text = after_prefill(text, tokenizer.as_written(encoded.prefill), encoded.in_reasoning)
        replies = list(takewhile(lambda reply: reply["role"] != "assistant", conversation[at + 1 :]))
        action, following = _played(tokenizer, text, _observed(message, replies), problem, prompt, chat)
        if any(call["function"]["name"] not in tokenizer.decode(action) for call in message.get("tool_calls", ())):
            raise UserError(f"The model's chat template is missing, or leaves out tool calls. {NO_TOOLS}")
        if is_taught(message):
            spans.append((len(ids), len(ids) + len(action)))
        ids += [*action, *following]
    return encoded, Completion(tuple(ids[: spans[-1][1]]), (), (), False, tuple(spans))


def _played(
    tokenizer: Tokenizer, text: str, turn: Turn, problem: Problem, prompt: PromptConfig, chat: bool
) -> tuple[list[int], list[int]]:
    """The model's ids, up to the token at which it stops, and those that it then reads."""
    ids = tokenizer.encode_rendered(text)
    try:
        if (stop := next((at for at, token in enumerate(ids) if token in tokenizer.stop_ids), None)) is None:
            # Some families stop at the token that opens the next turn. -1 stands for an action that has not stopped.
            opening = tokenizer.encode_turn(turn, [-1], problem, prompt)[:1] if chat else []
            ids += opening if {*opening} & {*tokenizer.stop_ids} else tokenizer.encode_response("", chat)
        action = ids if stop is None else ids[: stop + 1]
        return action, [] if turn.observation is None else tokenizer.encode_turn(turn, action, problem, prompt)
    except RewardError as error:
        raise UserError(str(error).partition(". ")[0]) from error


def _observed(message: Message, replies: Sequence[Message]) -> Turn:
    """A result that does not name its tool answers the call with its id, or else the call in its place."""
    calls = message.get("tool_calls", ())
    names = {call.get("id") or at: call["function"]["name"] for at, call in enumerate(calls)}
    in_order = [call["function"]["name"] for call in calls]
    if not replies:  # they only tell how the turn ends
        stand_ins = [{"role": "tool", "name": name, "content": ""} for name in in_order]
        return Turn("", None, 0.0, 0.0, messages=tuple(stand_ins))
    named = [
        {"name": names.get(reply.get("tool_call_id"), in_order[min(at, len(calls) - 1)]), **reply}
        if reply["role"] == "tool" and calls
        else reply
        for at, reply in enumerate(replies)
    ]
    return Turn("", "\n".join(reply["content"] for reply in replies), 0.0, 0.0, messages=tuple(named))


def _turn_text(
    tokenizer: Tokenizer, message: Message, problem: Problem, prompt: PromptConfig, opened: str | None
) -> str:
    """What the model has to write after the template has asked for its turn.

    `opened` is the reasoning tag, if any, that a later turn follows. After a tool's result it may not be the usual one.
    """
    options = {"enable_thinking": prompt.thinking, **tokenizer.template_options(problem, prompt)}
    asking = tokenizer.template.around_question(prompt.thinking, options)[1]
    source = tokenizer.backend.get_chat_template(tools=options.get("tools"))
    tags = next((pair for pair in TEMPLATE_MARKS.items() if pair[1] in source), None)
    reasoning, bare = _without_reasoning(tokenizer.as_written(dict(message)), tags)
    opened = final_tag(asking) if opened is None else opened
    reasoning = reasoning if prompt.thinking else ""
    reasoned = {**bare, **dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)}
    whole = tokenizer.template.last_turn(reasoned, options)
    if whole.startswith(asking) and opened == final_tag(asking) and (reasoning in whole or not tags):
        return whole[len(asking) :]
    # The template drops reasoning even from a last turn, or asks for the turn in other words than it writes it.
    whole = tokenizer.template.last_turn(bare, options)
    header = re.split(_ANY_MARK, asking)[0]
    answer = _EMPTY_BLOCK.sub("", whole.removeprefix(commonprefix([header, whole])))  # noqa: RUF071
    if opened:
        closing = dict(REASONING_MARKS)[opened]
        return f"{reasoning}\n{closing}" + "\n\n" * (opened in TEMPLATE_MARKS) + answer
    return f"{tags[0]}\n{reasoning}\n{tags[1]}\n\n{answer}" if reasoning and tags else answer


def _without_reasoning(message: Message, tags: tuple[str, str] | None) -> tuple[str, Message]:
    """The turn's reasoning, from a key of its own or from between the template's `tags`, and the rest of it."""
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
    bare = {key: value for key, value in message.items() if key not in (*REASONING_KEYS, "weight")}
    if tags and not reasoning and tags[1] in message["content"]:
        thought, _, answer = message["content"].partition(tags[1])
        reasoning, bare["content"] = thought.strip().removeprefix(tags[0]), answer.lstrip("\n")
    return reasoning.strip(), bare


def after_prefill(text: str, prefill: str, in_reasoning: bool) -> str:
    """A response that does not start with the prefill follows it, once any reasoning that this opened is closed."""
    box = "\\boxed{" * prefill.endswith("\\boxed{")
    starts = (prefill, _EMPTY_BLOCK.sub("", prefill), box)  # the template may have written the opening tag
    start = next((start for start in starts if start and text.startswith(start)), "")
    if box and not start and box in text:
        raise UserError("The prefill opens a box, and the response has words before its own box.")
    text = text.removeprefix(start)
    closing = next((closing for opening, closing in REASONING_MARKS if opening in prefill), "</think>")
    return f"\n{closing}\n\n{text}" if in_reasoning and closing not in text else text
