import random

import pytest
import torch

from rlvr.engine.drafts import CONTEXT, DraftPolicy, PassCost, largest_pass, propose
from tests import tiny


def by_search(texts, sources, count):
    own = [-1] * CONTEXT + texts[sources[0]]

    def likeness(text, at):
        return [a == b for a, b in zip(([-1] * CONTEXT + text)[at : at + CONTEXT], own[-CONTEXT:], strict=True)][::-1]

    places = [(texts[slot], at) for slot in sources for at in reversed(range(len(texts[slot])))]
    text, at = max(places, key=lambda place: likeness(*place))
    return (text[at:] + [0] * count)[:count] if any(likeness(text, at)) else None


@pytest.mark.parametrize("seed", range(5))
def test_a_draft_is_what_followed_the_best_match_whatever_lies_past_the_ends(seed):
    rng = random.Random(seed)
    texts = [[rng.randrange(4) for _ in range(rng.randint(1, 30))] for _ in range(6)]
    sources, lengths = [rng.sample(range(6), 3) for _ in range(20)], torch.tensor([len(text) for text in texts])
    found, again = (
        propose(torch.tensor([(text + [stale] * 30)[:30] for text in texts]), lengths, torch.tensor(sources), 4)
        for stale in (1, 2)
    )
    assert torch.equal(found, again)
    for own, draft in zip(sources, found.tolist(), strict=True):
        assert by_search(texts, own, 4) in (draft, None)


@pytest.mark.parametrize(("speculate", "most_passes"), [(3, 36), ("auto", 40)])
def test_drafts_save_passes_where_the_text_repeats(model, speculate, most_passes):
    plain, drafting = (tiny.make_engine(model, 0.0, stop_ids=(), new=60, speculate=own) for own in (0, speculate))
    groups = [tiny.sample(engine, [[5, 6]], (0,), 2) for engine in (plain, drafting)]
    assert groups[0][0][0].ids == groups[1][0][0].ids
    assert plain.work["decode_passes"] == 60
    assert drafting.work["decode_passes"] <= most_passes


def test_a_row_drafts_from_a_sibling_that_has_ended(model):
    """The same key gives the same text, which on its own does not repeat."""
    passes = []
    for keys in ([1], [1, 1]):
        engine = tiny.make_engine(model, 3.0, 1.0, stop_ids=(), new=24, rows=1, speculate=7)
        engine.add([5, 6], keys)
        while engine.busy:
            engine.step()
        passes.append(engine.work["decode_passes"])
    assert passes[0] > 20
    assert passes[1] == passes[0] + 3


def test_auto_repeats_its_choices_whatever_the_engine_did_before(model):
    used, fresh = (tiny.make_engine(model, 0.3, new=30, speculate="auto") for _ in range(2))
    tiny.sample(used, [[7] * 9, [8]], (1,))
    assert tiny.sample(used, [[5, 6]], (0,), 3) == tiny.sample(fresh, [[5, 6]], (0,), 3)
    assert used.work == fresh.work


@pytest.mark.parametrize(
    ("device", "rows", "chance", "drafts"),
    [
        ("cpu", 1, 0.05, False),
        ("cpu", 2, 0.6, True),
        ("cpu", 8, 0.3, False),
        ("cpu", 64, 1.0, False),
        ("cuda", 8, 0.3, True),
        ("cuda", 8, 0.0, False),
        ("cuda", 256, 1.0, False),
    ],
)
def test_auto_drafts_only_for_few_rows_whose_guesses_come_true(device, rows, chance, drafts):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    policy = DraftPolicy("auto", cost := PassCost.on(torch.device(device), dtype))
    assert policy.next_pass(rows)[0] == 1
    policy.count(1000, int(1000 * chance))
    width, _ = policy.next_pass(rows)
    assert (width > 1) == drafts
    assert rows * width <= largest_pass("auto", cost, rows)[1]
