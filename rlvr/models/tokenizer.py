"""Text to ids and back, the same way in training and evaluation.

Only a config and a chat template may write the tokens that structure a prompt. In a problem or an observation they
stay text, so data cannot open a turn of its own.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlvr.config.inputs import PromptConfig, fill
from rlvr.errors import UserError
from rlvr.models.chat import ChatTemplate, final_tag, open_reasoning
from rlvr.models.tool_calls import CallSyntax, call_syntax
from rlvr.types import TEMPLATE_MARKS, Message, Problem, ToolCall, Turn

_BREAK = "\ufdd0"  # no character of any text. Each side of one is encoded apart, so no token spans it.


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    in_reasoning: bool  # it ends inside an open reasoning block
    verbatim: bool  # the problem was a finished prompt, so no template was applied
    prefill: str = ""  # what it holds of the response, if a reward must see that too


class Tokenizer:
    def __init__(self, backend: Any, model_stop_ids: Sequence[int], add_bos: bool = False) -> None:
        """`add_bos` is the tokenizer's own config's wish, which transformers no longer reads for every class."""
        self.backend, self.template, self._bos = backend, ChatTemplate(backend), backend.bos_token or ""
        self._adds_bos = add_bos or backend.encode("a")[:1] == [backend.bos_token_id]
        added = {token.content: (index, token.special) for index, token in backend.added_tokens_decoder.items()}
        opening, asking, between, closing = self._frame()
        specials = {text: index for text, (index, special) in added.items() if special}

        def first_special(text: str) -> int | None:
            return specials[found[0]] if (found := _pattern(specials).search(text)) else None

        # Base models and their tokenizers often disagree on the end token; any of them ends a rollout.
        named = {*model_stop_ids, backend.eos_token_id} - {None}
        # A base model may ship a chat template too. An instruct model is one that was taught to stop where turns end.
        self.is_instruct = bool(named & {*backend.encode(closing, add_special_tokens=False)})
        self._end_of_turn = first_special(closing)
        self.stop_ids = tuple(sorted(token for token in named | {self._end_of_turn} if token is not None))
        self._closers = {*self.stop_ids, first_special(between)}  # of a turn, which needs only one

        framing = {text for text in added if text.strip() and text in opening + asking + between}
        framing -= {*TEMPLATE_MARKS, *TEMPLATE_MARKS.values()}
        edges = {text for text, index in specials.items() if index in (*self.stop_ids, backend.bos_token_id)}
        self._structure, self._special = _pattern(framing | edges), _pattern(framing | specials.keys())
        self._tags = _pattern(framing | specials.keys() | {text for text in added if re.match(r"[^\w\s].", text)})
        # A finished prompt starts with one of the first, and holds the second.
        starts = {text for text in framing if text in opening + asking} if asking else specials.keys() - edges
        starts -= {text for text, index in specials.items() if index in self._closers}
        self._openers, self._asking = _pattern(starts), "".join(asking.split()).partition("<think")[0]

    def unused_ids(self, vocab: int) -> list[int]:
        """Rows of a padded output layer that no token maps to."""
        return sorted(set(range(vocab)) - set(self.backend.get_vocab().values()))

    def is_chat(self, problem: Problem, prompt: PromptConfig) -> bool:
        wanted = self.is_instruct if prompt.chat is None else prompt.chat
        return wanted or bool(prompt.examples or problem.tools or (problem.messages and self.backend.chat_template))

    def template_options(self, problem: Problem, prompt: PromptConfig) -> dict[str, Any]:
        """The chat template's variables. A row may bring its own tools, so those are data too."""
        tools = list(problem.tools) if prompt.special_tokens else self.as_written(list(problem.tools))
        return {**({"tools": tools} if tools else {}), **prompt.template_kwargs}

    def encode(self, problem: Problem, prompt: PromptConfig) -> Encoded:
        """A chat that ends with the assistant's turn is a prefill, which the model continues."""
        prompt = prompt.of(problem.source) if prompt.by_source else prompt
        turns = problem.messages or (("user", problem.text),)
        turns, prefill = (turns[:-1], turns[-1][1]) if turns[-1][0] == "assistant" else (turns, "")
        verbatim = len(turns) == 1 and self._is_templated(turns[0][1])
        chat = self.is_chat(problem, prompt) and not (verbatim or self._is_templated(prompt.template))
        if prompt.system and self._is_templated(prompt.template):
            raise UserError("prompt.template is a finished chat prompt. Write prompt.system into it.")
        own = "" if prefill or not prompt.prefill else fill(prompt.prefill, self._values(problem, prompt))
        if verbatim:
            text = turns[0][1]
        elif chat:
            options = self.template_options(problem, prompt)
            text = self.template.render(self._messages(turns, problem, prompt), prompt.thinking, options)
            if prompt.system and fill(prompt.system, self._values(problem, prompt)).strip() not in text:
                raise UserError("The model's chat template leaves out system turns. Put prompt.system in the template.")
        else:
            contents = [message["content"] for message in self._messages(turns, problem, prompt)]
            text = "\n\n".join([*contents, ""] if prefill else contents)
        tag = final_tag(text) if chat else open_reasoning(text)
        # A data set's own rewards expect the continuation alone. Without the start of a box or of code, none could pay.
        shown = own or prefill * bool("\\boxed" in prefill or prefill.count("```") % 2)
        prefill = own or self.as_written(prefill)
        if tag and (not own or own.lstrip().startswith(tag)):  # it is not opened twice
            prefill = prefill.lstrip().removeprefix(tag).lstrip()
        text += prefill
        ids = self.encode_rendered(text)
        ids = ids if chat else self._with_bos(ids, problem.text.startswith(self._bos or _BREAK))
        in_reasoning = bool(open_reasoning(f"{tag or ''}\n{prefill}"))
        if in_reasoning and own.rstrip().endswith("\\boxed{"):
            raise UserError(
                "prompt.prefill opens a box inside reasoning, where none counts. Set prompt.thinking=false."
            )
        return Encoded(tuple(ids), in_reasoning, verbatim, shown.replace(_BREAK, ""))

    def encode_response(self, text: str, chat: bool) -> tuple[int, ...]:
        """As the model would have to write it, with the stop token that ends its turn."""
        choices = (self._end_of_turn if chat else None, self.backend.eos_token_id, *self.stop_ids)
        return (*self.encode_rendered(self.as_written(text)), next(token for token in choices if token is not None))

    def encode_observation(self, text: str, action: Sequence[int], chat: PromptConfig | None) -> list[int]:
        """What follows `action` in an episode. In a `chat` it is a user's turn, and the opening of the model's next."""
        if chat is None:
            return self.encode_text(text)
        before, after = map(self.encode_rendered, self.template.between_turns(chat.thinking, chat.template_kwargs))
        return [*self._following(action, before), *self.encode_text(text), *after]

    def encode_turn(self, turn: Turn, action: Sequence[int], problem: Problem, prompt: PromptConfig) -> list[int]:
        """What follows `action` in an episode. In messages and tools' results, even a tag like `<think>` stays text."""
        chat = prompt if self.is_chat(problem, prompt) else None
        if not (chat and (turn.calls or turn.messages)):
            return self.encode_observation(turn.observation or "", action, chat)
        replies = _all_kept_as_text(self._tags, turn.replies)
        text, in_call = self.template.after_action(replies, prompt.thinking, prompt.template_kwargs)
        ids = self.encode_rendered(text[stop.start() :] if in_call and (stop := self._stops.search(text)) else text)
        return self._following(action, ids)

    def tool_calls(self, action: str, problem: Problem, in_reasoning: bool | None = None) -> tuple[ToolCall, ...]:
        """`in_reasoning` is the turn's, where that is not the problem's."""
        opened = problem.in_reasoning if in_reasoning is None else in_reasoning
        return self.call_syntax.read(action, problem.tools, opened)

    @cached_property
    def call_syntax(self) -> CallSyntax:
        """Refuses a template that has none."""
        return call_syntax(self.template, self._stops)

    @cached_property
    def _stops(self) -> re.Pattern[str]:
        return _pattern([*filter(None, (self.backend.decode([token]) for token in self.stop_ids))])

    def encode_text(self, text: str) -> list[int]:
        """A special token that the text spells stays text."""
        return self.encode_rendered(_kept_as_text(self._special, text))

    def as_written(self, value: Any) -> Any:
        """Of what the model is to write: it may have any token but those that structure a chat."""
        return _all_kept_as_text(self._structure, value)

    def encode_rendered(self, text: str) -> list[int]:
        """Any token that the text spells is that token, so data must have been through `as_written`."""
        text = text.encode(errors="replace").decode()  # a lone surrogate would crash the tokenizer
        pieces = (self.backend.encode(piece, add_special_tokens=False, verbose=False) for piece in text.split(_BREAK))
        return [token for piece in pieces for token in piece]

    def without_stop(self, text: str) -> str:
        """Data may spell the token that ends a response."""
        return re.sub(rf"(?:{self._stops.pattern})\s*\Z", "", text)

    def decode(self, ids: Sequence[int]) -> str:
        """The response that a completion spells: every token of it but a final stop token."""
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.backend.decode(list(body), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _messages(self, turns: Sequence[tuple[str, str]], problem: Problem, prompt: PromptConfig) -> list[Message]:
        """The template goes around the last user turn and each example. Examples follow the system turns."""
        special = _pattern(()) if prompt.special_tokens else self._special
        texts = [(role, _kept_as_text(special, content.removeprefix(self._bos))) for role, content in turns]
        fields = self._values(problem, prompt)
        asked = [index for index, (role, _) in enumerate(texts) if role == "user"]
        texts[asked[-1]] = "user", prompt.filled(texts[asked[-1]][1], fields)
        messages: list[Message] = [{"role": role, "content": content} for role, content in texts]
        for index, extras in enumerate(problem.message_extras[: len(messages)]):
            messages[index] = {**messages[index], **_all_kept_as_text(self._special, extras)}
        messages[asked[0] : asked[0]] = [
            {"role": role, "content": content}
            for example in prompt.examples
            for role, content in (("user", prompt.filled(example.problem, {})), ("assistant", example.response))
        ]
        if prompt.system:  # many templates take only one system turn, so a row's own follows in the same
            own = [messages.pop(0)["content"]] if messages[0]["role"] in ("system", "developer") else []
            messages.insert(0, {"role": "system", "content": "\n\n".join([fill(prompt.system, fields), *own])})
        return messages

    def _values(self, problem: Problem, prompt: PromptConfig) -> dict[str, str]:
        """What the names in braces stand for."""
        values = {"problem": problem.text, **dict(problem.fields)}
        return values if prompt.special_tokens else _all_kept_as_text(self._special, values)

    def _is_templated(self, text: str) -> bool:
        """Whether it opens as a chat template would, and asks for the reply in the same words."""
        start = text.lstrip()
        opens = self._openers.match(start) or self._openers.match(start.removeprefix(self._bos).lstrip())
        return bool(opens) and self._asking in "".join(text.split())

    def _with_bos(self, ids: list[int], wanted: bool) -> list[int]:
        """One BOS, if the tokenizer or the data wants it. No EOS, though some tokenizers add it: the text goes on."""
        bos = self.backend.bos_token_id
        return [bos, *ids] if bos is not None and (wanted or self._adds_bos) and ids[:1] != [bos] else ids

    def _following(self, action: Sequence[int], ids: list[int]) -> list[int]:
        """The template's `ids` after a turn, without the one that closes it if the model has done so."""
        return ids[1:] if action[-1] in self.stop_ids and ids and ids[0] in self._closers else ids

    def _frame(self) -> tuple[str, str, str, str]:
        """As far as it can be told: what comes before a question, after it, between turns, and at a reply's end."""
        opening = asking = between = closing = ""
        with suppress(UserError):  # there is no chat template, or it takes no such turns
            opening, asking = self.template.around_question(True, {})
            between, closing = self.template.between_turns(True, {})[0], self.template.end_of_turn()
        return opening, asking, between, closing


def _pattern(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or r"(?!)")


def _all_kept_as_text(tokens: re.Pattern[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_kept_as_text(tokens, key): _all_kept_as_text(tokens, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_all_kept_as_text(tokens, item) for item in value]
    return _kept_as_text(tokens, value) if isinstance(value, str) else value


def _kept_as_text(tokens: re.Pattern[str], text: str) -> str:
    return tokens.sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)
