"""The tests' end of the wire: stand-ins for the program's objects. All that the program sends is read as data.

An object of the program's is never asked how it compares with a value of the tests', or to order itself. The
exception is an instance that the tests have made themselves, since then its operators are what they test.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from io import IOBase
from types import GeneratorType
from typing import Any, NoReturn

from rlvr.rewards.code.runner import FAILURES
from rlvr.rewards.code.wire import TooLong, Wire, described

_KEPT, _KEPT_CHARACTERS = 16, 4096
# With these a test would hand its expected value to an object that only poses as a text, a list or a set.
_SEARCHES = frozenset("count endswith find index isdisjoint issubset issuperset rfind rindex startswith".split())  # noqa: SIM905


class Lost(BaseException):
    """The test at hand cannot go on. Catching this changes nothing, since the wire remembers it."""


class Client(Wire):
    def __init__(self, pipes: tuple[int, int], classes: dict[str, type]) -> None:
        super().__init__("t", os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb"), classes)
        self.failure: str | None = None  # of the test at hand
        self.ended: str | None = None  # why nothing more can be asked
        self.raised: list[Exception] = []  # by the program
        self.has_objects = False  # if so, they may hold on to the values that they are given or give
        self._kept: deque[object] = deque(maxlen=_KEPT)
        self._depth = 0

    def is_copied(self, kind: type) -> bool:
        return self.classes.get(kind.__name__) is kind and not {"__call__", "__next__"} & vars(kind).keys()

    def hold(self, value: object, handle: str = "") -> str:
        known = handle or id(value) in self._handles
        if not (known or callable(value) or type(value) in (GeneratorType, object)):
            self.lose("unsendable")
        return super().hold(value, handle)

    def _encode(self, value: Any, key_of: Callable[[object], str]) -> Any:
        if isinstance(value, Iterator) and type(value) not in (Remote, GeneratorType) and not isinstance(value, IOBase):
            value = (item for item in value)
        return super()._encode(value, key_of)

    def stand_in(self, handle: str, is_generator: bool) -> object:
        def generator() -> Generator[Any, Any, Any]:
            """A real one, for the tests that check the type."""
            sent = None
            while True:
                try:
                    item = self.ask("next", stand_in, sent)
                except StopIteration as end:
                    return end.value
                sent = yield item

        stand_in, self.has_objects = generator() if is_generator else Remote(self), True
        return stand_in

    def attribute(self, name: str, value: Any) -> Any:
        return (lambda: value()) if name in _SEARCHES and callable(value) else value

    def seen_again(self, value: object) -> None:
        if isinstance(value, Remote):
            vars(value).update(_tested=False, _seen=True)

    def ask(self, operation: str, *operands: Any) -> Any:
        if self.ended:
            self.lose(self.ended)
        if operation == "next" or sum(map(len, self.contents.values())) > _KEPT_CHARACTERS:
            self._kept.clear()
        verb, *reply = self._exchange((operation, *operands), self.shared.values() if self._depth else self._kept)
        while verb in ("call", "next"):
            verb, *reply = self._exchange(self._called_back(verb, *reply), self.shared.values())
        if verb == "raised":
            self.raised.append(reply[0])
            # StopIteration would quietly end a loop of the tests', such as all(map(f, cases)).
            raise reply[0] if operation == "next" or not isinstance(reply[0], StopIteration) else RuntimeError(reply[0])
        if verb != "returned":
            self.lose(reply[0])
        if self.has_objects:
            given = [reply[0], *(operands[1] if operation == "call" else operands)]
            shared = set(map(id, self.shared.values())) - set(map(id, self._kept))
            self._kept.extend(value for value in given if id(value) in shared)
        return reply[0]

    def lose(self, failure: str) -> NoReturn:
        self.failure = self.failure or failure
        raise Lost

    def _exchange(self, message: tuple[Any, ...], kept: Any) -> tuple[Any, ...]:
        try:
            self.send(message, kept)
        except BrokenPipeError:
            self.ended = "exited"
            self.lose(self.ended)
        try:
            match self.receive():
                case (str(printed), "raised", kind, tuple(args), fields):
                    reply: tuple[Any, ...] = "raised", self.rebuilt(kind, args, fields)
                case (str(printed), "failed", str(failure)) if failure in FAILURES:
                    reply = "failed", failure
                case (str(printed), "returned", value):
                    reply = "returned", value
                case (str(printed), "call" | "next" as verb, target, *operands) if self.is_ours(target):
                    reply = verb, target, *operands
                case _:
                    raise ValueError
            sys.stdout.write(printed)
            return reply
        except EOFError:
            self.ended = "exited"
        except (TooLong, MemoryError, RecursionError):
            self.ended = "output_limit"
        except Exception:
            self.ended = "not_plain_data"
        self.lose(self.ended)

    def _called_back(self, verb: str, target: Any, *operands: Any) -> tuple[Any, ...]:
        """The program may call a function that the tests passed to it, or advance an iterator, and no more."""
        self._depth += 1
        try:
            return "returned", next(target) if verb == "next" else target(*operands[0], **dict(operands[1]))
        except Exception as error:
            return "raised", *described(error)
        finally:
            self._depth -= 1


class Remote:
    _is_class = False  # one that the problem asks for
    _tested = False  # the tests made it from such a class, and the program has never offered it as an answer
    _derived = False  # an operator of such an instance gave it
    _seen = False  # the program has named it more than once
    _reused = False  # and had, when the tests asked for a new one
    _made_from: tuple[Any, ...] | None = None
    _wire: Client

    def __init__(self, wire: Client) -> None:
        vars(self)["_wire"] = wire

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value, given = self._wire.ask("call", self, args, tuple(kwargs.items())), (*args, *kwargs.values())
        if self._is_class and isinstance(value, Remote):
            vars(value).update(_tested=not value._seen, _made_from=given, _reused=value._seen)
        elif self._is_class and not (isinstance(value, tuple) and _holds(value, given)):
            self._wire.lose("wrong")
        return value

    def __getattr__(self, name: str) -> Any:
        value = self._wire.ask("getattr", self, name)
        return value if self._tested else self._wire.attribute(name, value)

    def __eq__(self, other: object) -> bool:
        """Two objects must also have the same fields, and one that the tests made must show its arguments."""
        if not isinstance(other, Remote):
            return False
        if self is other and not self._reused:
            return True
        made = [(side, side._made_from) for side in (self, other) if side._made_from is not None]
        if self._wire.ask("eq", self, other) is not True or (made and not any(_holds(*side) for side in made)):
            return False
        return self is other or bool(self._wire.ask("fields", self) == self._wire.ask("fields", other))

    def __hash__(self) -> int:
        return self._wire.ask("hash", self)

    def __contains__(self, item: object) -> bool:
        return (
            self._wire.ask("contains", self, item) if self._tested else any(item == element for element in iter(self))
        )

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Remote | tuple) and self._wire.ask("isinstance", value, self)

    def __subclasscheck__(self, kind: object) -> bool:
        return isinstance(kind, Remote) and self._wire.ask("issubclass", kind, self)

    def __enter__(self) -> Any:
        return self._wire.ask("getattr", self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        """It cannot swallow an exception, which may be a test's failure."""
        self._wire.ask("getattr", self, "__exit__")(None, None, None)

    def __deepcopy__(self, _: object) -> Any:
        return self._wire.ask("deepcopy", self)


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda self, *operands: self._wire.ask(operation, self, *operands)


def _operator(operation: str, reflected: bool) -> Callable[..., Any]:
    def apply(self: Remote, other: object) -> Any:
        if not (self._tested or (isinstance(other, Remote) and (other._tested or (self._derived and other._derived)))):
            return NotImplemented
        value = self._wire.ask(f"__{operation}__", *((other, self) if reflected else (self, other)))
        if isinstance(value, Remote):
            vars(value)["_derived"] = True
        return value

    return apply


for _name in "abs bool copy delitem float getitem int iter len neg next repr setattr setitem str".split():  # noqa: SIM905
    setattr(Remote, f"__{_name}__", _forwarded(_name))
for _name in "add and floordiv ge gt le lt matmul mod mul or pow sub truediv xor".split():  # noqa: SIM905
    setattr(Remote, f"__{_name}__", _operator(_name, reflected=False))
    setattr(Remote, f"__r{_name}__", _operator(_name, reflected=True))


def _holds(value: object, arguments: tuple[Any, ...]) -> bool:
    """Otherwise a class that forgets its arguments would make `f(x) == Point(1, 2)` true for any f."""
    found = _leaves(value)
    return all(leaf in found for leaf in _leaves(arguments))


def _leaves(value: object) -> list[object]:
    leaves, pending, seen = [], [value], set[int]()
    for item in pending:
        if not isinstance(item, Remote | Mapping | list | tuple | set | frozenset | deque):
            leaves.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            parts = item._wire.ask("fields", item) if isinstance(item, Remote) else item
            pending += parts.items() if isinstance(parts, Mapping) else parts
    return leaves
