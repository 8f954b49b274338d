"""The kinds of value that a setting may take, as pydantic checks them."""

import numbers
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from annotated_types import Ge, Gt, Interval, MinLen
from pydantic import AfterValidator, AllowInfNan, BeforeValidator, GetPydanticSchema, Strict

T = TypeVar("T")


def must_be(rule: str, holds: Callable[[Any], bool]) -> AfterValidator:
    """A constraint in words of its own, for where a bound needs its reason."""

    def check(value: T) -> T:
        if not holds(value):
            raise ValueError(rule)
        return value

    return AfterValidator(check)


def _whole(value: object) -> object:
    """1e3 and NumPy's integers are whole numbers, and true is not."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return int(value) if is_number and value % 1 == 0 else value  # type: ignore[call-overload,operator]


def _text(value: object) -> object:
    return str(value) if isinstance(value, os.PathLike) or type(value) is int else value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _lone(names: tuple[str, ...]) -> str | tuple[str, ...] | None:
    return names if len(names) > 1 else names[0] if names else None


def each_of(setting: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Of a setting that takes one name or a list."""
    return (setting,) if isinstance(setting, str) else setting or ()


Flag = Annotated[bool, Strict()]
Int = Annotated[int, Strict(), Interval(gt=-(2**63), lt=2**63), BeforeValidator(_whole)]
Float = Annotated[float, Strict(), AllowInfNan(False)]
Text = Annotated[str, MinLen(1), BeforeValidator(_text)]
Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]
_AS_LIST = GetPydanticSchema(lambda _, handler: handler(Annotated[Many[Text], AfterValidator(_lone)]))
Names = Annotated[str | tuple[str, ...] | None, _AS_LIST]  # one name, or a list of several

Count = Annotated[Int, Ge(1)]
Natural = Annotated[Int, Ge(0)]
Positive = Annotated[Float, Gt(0)]
NonNegative = Annotated[Float, Ge(0)]
Share = Annotated[Float, Interval(ge=0, le=1)]
PositiveShare = Annotated[Float, must_be("above 0 and at most 1", lambda share: 0 < share <= 1)]
