"""Environments as a user would write them, in the tiny models' alphabet."""

import random

from rlvr import Verdict


class Echo:
    """Shows a letter after each action. Every action that starts with a digit is worth half."""

    def __init__(self, task, seed):
        self.draw, self.digits, self.turns = random.Random(seed), 0, 0

    def step(self, action):
        self.turns += 1
        self.digits += action[:1].isdigit()
        return None if self.digits == 2 else self.draw.choice("abc") + "="

    def score(self):
        return Verdict(self.digits / 2, f"digits_{self.digits}", monitors={"exploit": self.turns == 2})

    def potential(self):
        return self.digits / 2


class PaysByTurn(Echo):
    def step(self, action):
        return super().step(action), -0.1


class Boxes(Echo):
    def step(self, action):
        return None if self.turns else super().step(action) and r"\boxed{0}"


class Raises(Echo):
    def step(self, action):
        return {}[action]


class ReturnsNumber(Echo):
    def step(self, action):
        return 3


class ScoresNaN(Echo):
    def score(self):
        return float("nan")


class Unseeded(Echo):
    def __init__(self, task, seed):
        super().__init__(task, None)


class ReturnsDone(Echo):
    def step(self, action):
        return "a", True


class FailsInALibrary(Echo):
    def step(self, action):
        return self.draw.choice([])


class Floods(Echo):
    def step(self, action):
        return "a" * 2**20


class JustOver(Echo):
    def step(self, action):
        return "a" * 250_001, 0.5
