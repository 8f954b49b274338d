"""An environment: the model guesses the secret of a row of games.csv, and is told which way to go."""

import re
from collections.abc import Mapping

from rlvr import Verdict


class Guess:
    def __init__(self, task: Mapping[str, str], seed: int) -> None:
        self.secret, self.found = int(task["secret"]), False

    def step(self, action: str) -> str | None:
        digits = re.findall(r"\b[1-9]\b", action)
        if len(digits) != 1:  # or listing every digit would win
            return "Reply with one digit."
        self.found = int(digits[0]) == self.secret
        if self.found:
            return None
        return "Higher." if int(digits[0]) < self.secret else "Lower."

    def score(self) -> Verdict:
        return Verdict(float(self.found), "found" if self.found else "not_found")
