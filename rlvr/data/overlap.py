"""Sets of problems that are known by their hashes alone, and recognised inside a wrapper of instructions too."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, takewhile

from rlvr.data.problems import folded, identity, questions, user_turns
from rlvr.models.conversations import is_taught
from rlvr.types import Problem

SHORTEST_PASSAGE = 24  # characters other than spaces. A shorter problem may stand inside another text by chance.
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[a-z]+|\S")  # a match never cuts a word or a number in two
_LONGEST_GREETING = 12  # characters other than spaces
# How many different chats must go on from a short turn, and from any turn, for it to be no problem of theirs.
_CHATS_AFTER_SHORT, _CHATS_AFTER_ANY = 3, 10
_FIRST, _LATER = "first-", "later-"  # before an identity, they mark the questions of a chat


@dataclass(frozen=True)
class Wrapper:
    """How many lines all the problems of a source open and close with, as DAPO's do."""

    opening: int = 0
    closing: int = 0

    @classmethod
    def around(cls, texts: Iterable[str]) -> "Wrapper":
        lines = [text.splitlines() for text in set(texts)]
        if len(lines) < 2:
            return cls()
        return cls(_shared(lines), _shared([text_lines[::-1] for text_lines in lines]))

    def marks(self, text: str) -> set[str]:
        """Of the text, and of what the wrapper holds. A mark is an identity, with a passage's length and opening."""
        lines = text.splitlines()
        inner = "\n".join(lines[self.opening : len(lines) - self.closing])
        passages = {
            f"{identity(form)}:{len(plain)}:{_opening(plain, 0)}"
            for form in {text, inner}
            if len(plain := "".join(_tokens(form))) >= SHORTEST_PASSAGE
        }
        return passages or {identity(text)}


@dataclass(frozen=True)
class ProblemSet:
    origins: Mapping[str, str] = field(default_factory=dict)  # by mark

    @classmethod
    def of(cls, origins: Mapping[str, str]) -> "ProblemSet":
        """From the origin of each text of one source."""
        wrapper = Wrapper.around(origins)
        return cls({mark: origin for text, origin in origins.items() for mark in wrapper.marks(text)})

    @classmethod
    def of_problems(cls, items: Iterable[object]) -> "ProblemSet":
        problems = [item for item in items if isinstance(item, Problem)]
        chats = (
            (user_turns(problem.messages), _untaught(problem), problem.origin)
            for problem in problems
            if problem.conversation
        )
        return cls.of({problem.text: problem.origin for problem in problems}) | cls.of_chats(chats)

    @classmethod
    def of_chats(cls, chats: Iterable[tuple[Sequence[str], Collection[str], str]]) -> "ProblemSet":
        """From the user turns of each chat, those of them whose replies are only context, and its origin."""
        return cls(
            {
                (_LATER if at else _FIRST) + identity(turn): origin
                for turns, context, origin in chats
                if len(turns) > 1
                for at, turn in enumerate(turn for turn in turns if not _is_greeting(turn))
                if turn not in context
            }
        )

    def __or__(self, other: "ProblemSet") -> "ProblemSet":
        return ProblemSet({**other.origins, **self.origins})

    def find(self, problem: Problem) -> str | None:
        """Where it occurs in this set. Earlier turns count too, since one may be a worked example."""
        if not self.origins:
            return None
        texts = [problem.text, *(content for role, content in problem.messages if role != "assistant")]
        return next(filter(None, map(self.find_text, [*texts, questions(problem.text, problem.messages)])), None)

    def find_each(self, items: Sequence[object]) -> list[str | None]:
        """Also by the questions of this set's chats. It takes all the items to tell a greeting from a question."""
        has_chats = any(mark.startswith((_FIRST, _LATER)) for mark in self.origins)
        greetings = _greetings(items) if has_chats else set()
        return [
            self.find(item) or (self._find_question(item, greetings) if has_chats else None)
            if isinstance(item, Problem)
            else None
            for item in items
        ]

    def _find_question(self, problem: Problem, greetings: Collection[str]) -> str | None:
        """A shared question counts if it is the first of either chat. Later ones may be alike by chance: "Why so?"."""
        turns = user_turns(problem.messages) or [problem.text]
        if len(turns) > 1 and not problem.conversation:
            return None
        asked = [known for turn in turns if not _is_greeting(turn) and (known := identity(turn)) not in greetings]
        marks = [*(_FIRST + known for known in asked), *(_LATER + known for known in asked[:1])]
        return next(filter(None, map(self.origins.get, marks)), None)

    def find_text(self, text: str) -> str | None:
        if text not in self._found:  # a file may repeat each problem a hundred times
            self._found[text] = next(filter(None, map(self._by_identity.get, self._candidates(text))), None)
        return self._found[text]

    def _candidates(self, text: str) -> Iterator[str]:
        """The identities of the text, and of each stretch of it that opens like a passage and is as long."""
        yield identity(text)
        if not self._lengths:
            return
        tokens = _tokens(text)
        plain, edges = "".join(tokens), set(accumulate(map(len, tokens), initial=0))
        for start in edges:
            for length in self._lengths.get(_opening(plain, start), ()):
                if start + length in edges:
                    yield identity(plain[start : start + length])

    @cached_property
    def _found(self) -> dict[str, str | None]:
        return {}

    @cached_property
    def _by_identity(self) -> dict[str, str]:
        return {mark.partition(":")[0]: origin for mark, origin in self.origins.items()}

    @cached_property
    def _lengths(self) -> Mapping[int, Collection[int]]:
        """Of the passages, by opening."""
        lengths = defaultdict(set)
        for _, length, opening in (mark.split(":") for mark in self.origins if ":" in mark):
            lengths[int(opening)].add(int(length))
        return lengths


def _greetings(items: Iterable[object]) -> set[str]:
    """The identities of the user turns that many unrelated conversations go on from."""
    chats = {tuple(user_turns(item.messages)) for item in items if isinstance(item, Problem) and item.conversation}
    counts = Counter(turn for turns in chats for turn in {*turns[:-1]})
    return {
        identity(turn)
        for turn, count in counts.items()
        if count >= _CHATS_AFTER_ANY or (count >= _CHATS_AFTER_SHORT and _is_greeting(turn, SHORTEST_PASSAGE))
    }


def _is_greeting(turn: str, longest: int = _LONGEST_GREETING) -> bool:
    return len("".join(turn.split())) <= longest and not any(map(str.isdigit, turn))


def _untaught(problem: Problem) -> set[str]:
    pairs = pairwise(problem.conversation)
    return {turn["content"] for turn, reply in pairs if turn["role"] == "user" and not is_taught(reply)}


def _shared(texts: Iterable[list[str]]) -> int:
    """How many first lines all have in common."""
    return sum(1 for _ in takewhile(lambda lines: len(set(lines)) == 1, zip(*texts, strict=False)))


def _tokens(text: str) -> list[str]:
    """Joined, they are the text that an identity hashes."""
    return _TOKEN.findall(folded(text))


def _opening(plain: str, start: int) -> int:
    return zlib.crc32(plain[start : start + SHORTEST_PASSAGE].encode(errors="surrogatepass"))
