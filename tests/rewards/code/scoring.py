from functools import cache

from rlvr.config.inputs import PromptConfig
from rlvr.config.rewards import CodeConfig
from rlvr.rewards.code.reward import CodeReward
from rlvr.types import Problem


@cache
def reward(share=False, seconds=2):
    return CodeReward("hidden", share, CodeConfig(seconds, 256, "bubblewrap"), PromptConfig("{problem}"))


def problem(**row):
    return Problem(row.get("problem") or row.get("prompt") or "Write f.", None, row, f"row {hash(str(row))}")


def reason(response, **row):
    return reward().score(response, problem(**row)).reason
