"""How values pass between the tests' process and the program's. Both run this, each in its own sandbox.

Data is copied, and rebuilt from the receiver's own types, so it brings no behaviour with it. A change to a mutable
value is copied back. Any other object stays where it is, and the receiver gets a number for it.
"""

import builtins
import json
import sys
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Callable, ItemsView, Iterable, KeysView, Mapping
from enum import Enum
from importlib import import_module
from itertools import count
from types import GeneratorType, MappingProxyType
from typing import IO, Any

MAX_MESSAGE_BYTES = 2**24
_MUTABLE = {kind.__name__: kind for kind in (list, set, bytearray, deque, Counter, OrderedDict, defaultdict, dict)}
_IMMUTABLE: Mapping[str, Callable[[list[Any]], object]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "keys": lambda keys: dict.fromkeys(keys).keys(),
    "mapping": dict,
    "items": lambda items: dict(items).items(),
}
_DAY, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
# The attributes that each type's constructor takes.
_VALUES = {
    "builtins.complex": ("real", "imag"),
    "builtins.range": ("start", "stop", "step"),
    "builtins.slice": ("start", "stop", "step"),
    "datetime.date": _DAY,
    "datetime.datetime": _DAY + _TIME,
    "datetime.time": _TIME,
    "datetime.timedelta": ("days", "seconds", "microseconds"),
    "fractions.Fraction": ("numerator", "denominator"),
}


class TooLong(Exception):
    pass


class Wire:
    """One end. `classes` are those whose instances are copied field by field: both ends have each under its name."""

    def __init__(self, side: str, reading: IO[bytes], writing: IO[bytes], classes: Mapping[str, Any]) -> None:
        self._side, self._reading, self._writing, self.classes = side, reading, writing, classes
        self._numbers = count()
        self._held: dict[str, Any] = {}  # by handle: our objects that the other end knows, and stand-ins for its own
        self._handles: dict[int, str] = {}
        self._errors: dict[str, type] = {}
        self.shared: dict[str, Any] = {}  # the mutable values of the last message
        self.contents: dict[str, str] = {}  # what each held then

    def stand_in(self, handle: str, is_generator: bool) -> object:
        raise NotImplementedError

    def is_copied(self, kind: type) -> bool:
        raise NotImplementedError

    def seen_again(self, value: object) -> None:
        """The other end has named an object for the second time."""

    def changing(self, value: object) -> None:
        """The other end has changed a value that both had, and the change is about to be copied."""

    def attribute(self, name: str, value: Any) -> Any:
        """What an attribute that the other end supplies may be here."""
        return value

    def hold(self, value: object, handle: str = "") -> str:
        if id(value) not in self._handles:
            self._handles[id(value)] = handle or f"{self._side}{next(self._numbers)}"
        self._held[self._handles[id(value)]] = value
        return self._handles[id(value)]

    def is_ours(self, value: object) -> bool:
        return self._handles.get(id(value), "").startswith(self._side)

    def send(self, message: tuple[Any, ...], kept: Iterable[object]) -> None:
        """Of the values in the last message, those that `kept` or this message reach stay shared."""
        earlier = {id(value): key for key, value in self.shared.items()}
        keys, found = dict[int, str](), list[Any]()

        def key_of(value: object) -> str:
            if id(value) not in keys:
                keys[id(value)] = earlier.get(id(value)) or f"{self._side}{next(self._numbers)}"
                found.append(value)
            return keys[id(value)]

        root, _ = self._encode((message, tuple(kept)), key_of)[1]
        nodes, contents = {}, {}
        for value in found:  # it grows, so a long linked list takes no recursion
            key, node = keys[id(value)], self._node(value, key_of)
            contents[key] = json.dumps(node)
            nodes[key] = None if contents[key] == self.contents.get(key) else node
        self.shared, self.contents = {keys[id(value)]: value for value in found}, contents
        self._writing.write(json.dumps([root, nodes]).encode() + b"\n")
        self._writing.flush()

    def receive(self) -> Any:
        line = self._reading.readline(MAX_MESSAGE_BYTES)
        if not line.endswith(b"\n"):
            raise TooLong if len(line) == MAX_MESSAGE_BYTES else EOFError
        root, nodes = json.loads(line)
        for key in filter(nodes.get, self.shared):
            self.changing(self.shared[key])
        self.shared = {
            key: self.shared[key] if key in self.shared else self._empty(node) for key, node in nodes.items()
        }
        self.contents = {key: json.dumps(node) if node else self.contents[key] for key, node in nodes.items()}
        # Objects come first, since a set may need their hashes.
        for key in sorted(filter(nodes.get, reversed(nodes)), key=lambda key: nodes[key][0] != "object"):
            self._fill(self.shared[key], self._decode(nodes[key][2]))
        return self._decode(root)

    def _encode(self, value: Any, key_of: Callable[[object], str]) -> Any:
        def each(items: Iterable[object]) -> list[Any]:
            return [self._encode(item, key_of) for item in items]

        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and -(2**63) < value < 2**63):
            return value
        if isinstance(value, Enum) and self.is_copied(kind):
            return ["member", [kind.__name__, value.name]]
        if id(value) in self._handles or isinstance(value, Enum):
            return ["handle", [self.hold(value), kind is GeneratorType]]
        if isinstance(value, float | str):
            return value
        if isinstance(value, int):
            return ["int", [hex(value)]]  # decimal digits are slow to read
        if isinstance(value, bytes):
            return ["bytes", [value.hex()]]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["named", each([kind.__name__, kind._fields, *value])]
        for name, base in (("tuple", tuple), ("frozenset", frozenset), ("keys", KeysView), ("items", ItemsView)):
            if isinstance(value, base):
                return [name, each(value)]
        if (path := f"{kind.__module__}.{kind.__name__}") in _VALUES:
            return [path, each(getattr(value, name) for name in _VALUES[path])]
        if path in ("decimal.Decimal", "array.array"):
            return [path, each([value.typecode, tuple(value)] if path == "array.array" else [str(value)])]
        if isinstance(value, ChainMap | UserDict | MappingProxyType):
            return ["mapping", each(value.items())]
        if isinstance(value, type) and issubclass(value, Exception):
            parent = next((parent for parent in value.__bases__ if issubclass(parent, Exception)), None)
            return ["error", each([value.__module__, value.__name__, parent])]
        if isinstance(value, type) and getattr(builtins, name := value.__name__, None) is value:
            return ["type", [name]]
        if isinstance(value, tuple(_MUTABLE.values())) or self.is_copied(kind):
            return ["shared", [key_of(value)]]
        return ["handle", [self.hold(value), kind is GeneratorType]]

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list | dict):
            return value
        kind, content = value
        items = list(map(self._decode, content))
        match kind, items:
            case "shared", [key]:
                return self.shared[key]
            case "handle", [handle, is_generator]:
                if handle in self._held:
                    self.seen_again(self._held[handle])
                elif not handle.startswith(self._side):
                    self.hold(self.stand_in(handle, is_generator), handle)
                return self._held[handle]
            case "int", [digits]:
                return int(digits, 16)
            case "bytes", [digits]:
                return bytes.fromhex(digits)
            case "member", [name, member]:
                return self.classes[name].__members__[member]
            case "named", [name, names, *fields]:
                known: Any = self.classes.get(name)
                known = known if hasattr(known, "_fields") else namedtuple(name, names, rename=True)
                return known._make(map(self.attribute, known._fields, fields))
            case "type", [name] if isinstance(getattr(builtins, name), type):
                return getattr(builtins, name)
            case "error", [module, name, base]:
                return self._error_class(module, name, base)
        if kind in (*_VALUES, "decimal.Decimal", "array.array"):
            module, name = kind.split(".")
            return getattr(import_module(module), name)(*items)
        return _IMMUTABLE[kind](items)

    def _error_class(self, module: str, name: str, base: type) -> type:
        """Never one that ends a process."""
        library = sys.modules.get(module) if module.partition(".")[0] in sys.stdlib_module_names else None
        known = vars(library).get(name) if library else self.classes.get(name) or self._errors.get(name)
        if isinstance(known, type) and issubclass(known, Exception):
            return known
        return self._errors.setdefault(name, type(name, (base if issubclass(base, Exception) else Exception,), {}))

    def _node(self, value: Any, key_of: Callable[[object], str]) -> list[Any]:
        kind = next((name for name, base in _MUTABLE.items() if isinstance(value, base)), "object")
        return [kind, type(value).__name__ if kind == "object" else "", self._encode(items_of(value), key_of)]

    def _empty(self, node: list[Any]) -> object:
        return object.__new__(self.classes[node[1]]) if node[0] == "object" else _MUTABLE[node[0]]()

    def _fill(self, value: Any, items: tuple[Any, ...]) -> None:
        if not isinstance(value, tuple(_MUTABLE.values())):
            self._set_fields(value, items)
            return
        if isinstance(value, defaultdict):
            value.default_factory, items = items[0], items[1:]
        value.clear()  # type: ignore[attr-defined]
        if isinstance(value, dict | set):
            value.update(dict(items) if isinstance(value, dict) else items)
        else:
            value.extend(items)  # type: ignore[attr-defined]

    def _set_fields(self, value: object, fields: Iterable[tuple[str, Any]]) -> None:
        """No field takes the place of a method."""
        for name, field in fields:
            if not (name.startswith("__") or callable(getattr(type(value), name, None))):
                object.__setattr__(value, name, self.attribute(name, field))

    def rebuilt(self, kind: type[Exception], args: tuple[Any, ...], fields: Iterable[tuple[str, Any]]) -> Exception:
        """Undoes `described`."""
        if not issubclass(kind, Exception):
            raise TypeError("not an ordinary exception")
        error = kind.__new__(kind, *args)
        error.args = args
        self._set_fields(error, fields)
        return error


def items_of(value: Any) -> tuple[Any, ...]:
    """All that a mutable value holds."""
    if not isinstance(value, tuple(_MUTABLE.values())):
        return tuple(fields_of(value).items())
    factory = [value.default_factory] if isinstance(value, defaultdict) else []
    return *factory, *(value.items() if isinstance(value, dict) else value)  # type: ignore[misc]


def fields_of(value: object) -> dict[str, Any]:
    state = object.__getstate__(value) or {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)  # type: ignore[call-overload]


def described(error: Exception) -> tuple[Any, ...]:
    return type(error), error.args, tuple(vars(error).items())
