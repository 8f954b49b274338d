"""Refusals of impossible values."""

from rlvr.errors import UserError


def require(holds: bool, key: str, value: object, rule: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not possible: it must be {rule}.")


def at_least(minimum: int, key: str, value: float) -> None:
    require(value >= minimum, key, value, f"{minimum} or more")


def positive(key: str, value: float) -> None:
    require(value > 0, key, value, "above 0")


def within(low: float, high: float, key: str, value: float) -> None:
    require(low <= value <= high, key, value, f"from {low} to {high}")
