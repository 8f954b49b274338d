"""A reward and a monitor. `task` is the row of problems.csv."""

from collections.abc import Mapping


def names_the_city(response: str, task: Mapping[str, str]) -> float:
    return float(task["city"].casefold() in response.casefold())


def exploit(response: str, task: Mapping[str, str]) -> float:
    """Listing several cities would earn the reward too."""
    return float(response.count(",") > 1)
