# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The end of a decode step: record each row's token with its log-probability and entropy, and stop the row."""

import triton
import triton.language as tl
from torch import Tensor

from rlvr.kernels.triton.softmax import MASS, MOMENT, PEAK, load_field, load_scores, normaliser
from rlvr.kernels.triton.state import State


def append(
    logits: Tensor,
    mask: Tensor,
    summaries: Tensor,
    temperature: float,
    drawn: Tensor,
    rejected: Tensor | None,
    stops: Tensor,
    state: State,
    first_row: int,
) -> None:
    """`rejected` is None if no random number was used, and `stops` [vocab] marks the stop tokens."""
    rows, vocab = logits.shape
    _append[(rows,)](
        *(logits, mask, summaries, 1 / temperature, drawn, rejected, stops),
        *(state.active, state.length, state.draws, state.tokens, state.logprobs, state.entropies),
        *(first_row, state.tokens.shape[1], vocab),
        num_warps=1,
    )


# fmt: off
@triton.jit(do_not_specialize=["first_row", "span"])
def _append(
    logits, mask, summaries, scale, drawn, rejected, stops,
    active, length, draws, tokens, logprobs, entropies,
    first_row, span, VOCAB: tl.constexpr,
):
    # fmt: on
    row = tl.program_id(0).to(tl.int64)
    own, token = first_row + row, tl.load(drawn + row)
    live, count, counter = tl.load(active + own), tl.load(length + own), tl.load(draws + own)
    goes_on = (tl.load(stops + token) == 0) & (count + 1 < span)

    peak, mass = normaliser(summaries, row, VOCAB)
    logprob = load_scores(logits, mask, row, token, scale, VOCAB) - peak - tl.log(mass)
    below = load_field(summaries, row, PEAK, VOCAB) - peak
    moments = load_field(summaries, row, MOMENT, VOCAB) + below * load_field(summaries, row, MASS, VOCAB)
    entropy = tl.log(mass) - tl.sum(tl.exp(below) * moments) / mass

    tl.debug_barrier()  # every thread reads the row's state, and one of them is about to change it
    advances = live
    if rejected is not None:
        advances = live & (tl.load(rejected + row) == 0)
        tl.store(draws + own, counter + 1, live)
    tl.store(tokens + own * span + count, token, advances)
    tl.store(logprobs + own * span + count, logprob, advances)
    tl.store(entropies + own * span + count, entropy, advances)
    tl.store(length + own, count + 1, advances)
    tl.store(active + own, goes_on, advances)
