"""Sets of problems that are known by their hashes alone, and recognised inside a wrapper of instructions too."""

import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, takewhile

from rlvr.data.problems import identity, questions
from rlvr.types import Problem

SHORTEST_PASSAGE = 24  # characters other than spaces. A shorter problem may stand inside another text by chance.
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[a-z]+|\S")  # a match never cuts a word or a number in two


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
        return cls(_shared(lines), _shared([own[::-1] for own in lines]))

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
        return cls.of({item.text: item.origin for item in items if isinstance(item, Problem)})

    def __or__(self, other: "ProblemSet") -> "ProblemSet":
        return ProblemSet({**other.origins, **self.origins})

    def find(self, problem: Problem) -> str | None:
        """Where it occurs in this set. Earlier turns count too, since one may be a worked example."""
        if not self.origins:
            return None
        texts = [problem.text, *(content for role, content in problem.messages if role != "assistant")]
        return next(filter(None, map(self.find_text, [*texts, questions(problem.text, problem.messages)])), None)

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


def _shared(texts: Iterable[list[str]]) -> int:
    """How many first lines all have in common."""
    return sum(1 for _ in takewhile(lambda lines: len(set(lines)) == 1, zip(*texts, strict=False)))


def _tokens(text: str) -> list[str]:
    """Joined, they are the text that an identity hashes."""
    return _TOKEN.findall(unicodedata.normalize("NFD", text).casefold().replace("\u200b", ""))


def _opening(plain: str, start: int) -> int:
    return zlib.crc32(plain[start : start + SHORTEST_PASSAGE].encode(errors="surrogatepass"))
