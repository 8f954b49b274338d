"""Finds the answer in a response: what follows the reasoning, and the content of its last box."""

import re
from array import array
from collections.abc import Iterator
from itertools import accumulate, islice
from operator import indexOf

from rlvr.types import REASONING_MARKS, REASONING_NAMES

MAX_ENCLOSING_GROUPS = 32
_PADDED_TAG = re.compile(
    rf"(</?(?:{'|'.join(REASONING_NAMES)}))\s++(?:\w++=[^<>]{{0,80}}+)?>"
)  # <think > or <think mode="long">
_LAST_BOX = re.compile(r".*(\\boxed(?![A-Za-z]))\s*(\{)?", re.DOTALL)
_STEP_OF_BYTE = bytes({ord("{"): 1, ord("}"): 255}.get(byte, 0) for byte in range(256))  # 255 is read as -1


def after_reasoning(response: str, in_reasoning: bool = False) -> str:
    """What follows the last block of reasoning, which is nothing while a block is open.

    `in_reasoning` says that the prompt has opened one.
    """
    opened, end = _reasoning(response)
    return "" if opened or (in_reasoning and not end) else response[end:]


def ends_in_reasoning(prompt: str) -> bool:
    """Whether a prompt leaves a block open. One that is only named, as in "Use <think> tags", is not."""
    opened, _ = _reasoning(prompt)
    return any(
        prompt[:start].rstrip(" ")[-1:] in ("", "\n", ":", ">", "]") or not prompt[end:].strip()
        for start, end in opened
    )


def _reasoning(text: str) -> tuple[list[tuple[int, int]], int]:
    """Where the marks of the blocks that are still open stand, and where the last closed block ends."""
    lowered = text.replace("\u0130", "?").lower()  # the one letter that lowers to two
    lowered = _PADDED_TAG.sub(lambda tag: f"{tag[1]}>".rjust(len(tag[0])), lowered)
    opened, closed = [], []
    for opener, closer in ((opener.lower(), closer.lower()) for opener, closer in REASONING_MARKS):
        start, end = lowered.rfind(opener), lowered.rfind(closer)
        if start > end:
            opened.append((start, start + len(opener)))
        if end >= 0:
            closed.append((lowered.rfind(opener, 0, end), end + len(closer)))
    # What was opened inside a block ends with it.
    opened = [span for span in opened if not any(0 <= start < span[0] < end for start, end in closed)]
    return opened, max((end for _, end in closed), default=0)


def last_answer(text: str) -> str | None:
    r"""The content of the last `<answer>` or `\boxed{}`, whichever opens later. None if that is unclosed or empty."""
    if text.rfind(r"\boxed") >= (start := text.rfind("<answer>")):
        return last_box(text)
    content, closed, _ = text[start + len("<answer>") :].partition("</answer>")
    return content.strip() or None if closed else None


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{...}`, or None if that box is missing, unclosed or empty.

    An earlier box never stands in: the policy would learn to scatter guesses. A box inside a closed box is only a part
    of that one's answer, as in `\boxed{-\boxed{4}}`.
    """
    box = _LAST_BOX.match(text)
    if not box or not box[2]:
        return None
    start, opening = box.start(1), box.start(2)
    closings = (opening + 1 + offset for offset in _unmatched(_steps(text[opening + 1 :]), -1))
    end = next(closings, None)
    if end is None:
        return None
    content = text[opening + 1 : end].strip()
    if text.find(r"\boxed", 0, start) < 0:
        return content or None
    openings = (box.start(1) - 1 - offset for offset in _unmatched(_steps(text[:start])[::-1], 1))
    groups = list(islice(zip(closings, openings, strict=False), MAX_ENCLOSING_GROUPS + 1))
    if len(groups) > MAX_ENCLOSING_GROUPS:
        return None
    for right, left in groups:
        before = text[:left].rstrip()
        if before.endswith(r"\boxed"):
            outer = text[left + 1 : right].strip()
            if outer != text[start : end + 1]:
                content = outer
            start, end = len(before) - len(r"\boxed"), right
    return content or None


def _steps(text: str) -> "array[int]":
    """For each character, how it changes the depth of braces. A megabyte passes through here without a Python loop."""
    plain = text.encode("ascii", "replace").replace(b"\\\\", b"  ").replace(b"\\{", b"  ").replace(b"\\}", b"  ")
    return array("b", plain.translate(_STEP_OF_BYTE))


def _unmatched(steps: "array[int]", step: int) -> Iterator[int]:
    """The positions of the braces of this kind that have no partner before them."""
    depths, position, depth = accumulate(steps), -1, 0
    while True:
        depth += step
        try:
            position += indexOf(depths, depth) + 1
        except ValueError:
            return
        yield position
