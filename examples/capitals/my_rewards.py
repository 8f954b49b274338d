"""Two rewards. `task` is the row of problems.csv."""

from collections.abc import Mapping


def short_and_right(response: str, task: Mapping[str, str]) -> float:
    """The fewer other words there are, the more the right city earns."""
    return names_the_city(response, task) / max(1, len(response.split()))


def names_the_city(response: str, task: Mapping[str, str]) -> float:
    return float(task["city"].casefold() in response.casefold())
