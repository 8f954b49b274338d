"""Stop strings and top-k, in both engines."""

import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.engine.sampling import StopStrings
from tests import tiny
from tests.engine.recording import Recording
from tests.top_p_reference import fit, nucleus


def spell(ids):
    return "".join(tiny.WORDS[token] for token in ids)


def up_to_the_stop(ids, stops, decode=spell):
    return next((ids[:n] for n in range(len(ids) + 1) if any(stop in decode(ids[:n]) for stop in stops)), None)


@pytest.mark.parametrize(("speculate", "capture"), [(0, None), (7, None), (3, Recording)])
def test_a_stop_string_ends_the_row_at_the_token_that_completes_it(model, speculate, capture):
    """The second row of a key is drafted whole from the first, so its stop falls inside an accepted draft."""

    def sample(stop=None, **options):
        engine, ended = tiny.make_engine(model, 1.0, stop_ids=(), new=16, rows=1, stop=stop, **options), {}
        requests = engine.add([5, 6], [1, 1, 2])
        while engine.busy:
            ended |= engine.step()
        return [ended[request] for request in requests]

    whole = sample()
    stops = (spell(whole[0].ids[6:10]) + spell(whole[0].ids[10:11])[0], "??!")
    found = sample(StopStrings(stops, spell), speculate=speculate, capture=capture)
    assert [(len(each.ids), len(each.logprobs), each.truncated) for each in found] == [(11, 11, False)] * 2 + [
        (16, 16, True)
    ]
    assert [each.ids for each in found] == [up_to_the_stop(each.ids, stops) or each.ids for each in whole]


@pytest.mark.parametrize("seed", range(3))
def test_a_stop_string_is_found_in_any_bytes_however_many_tokens_arrive_at_once(seed):
    words = ["▁a", "b", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend, rng = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [])), random.Random(seed)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    pieces = [[0], [1], [2], *([3 + byte for byte in letter.encode()] for letter in "。学😀\n")]
    for _ in range(200):
        ids = [id for piece in rng.choices(pieces, k=25) for id in piece]
        stop, checked, end = StopStrings((rng.choice(["。\n", " ab", "😀学学", "b "]),), backend.decode), 0, None
        while end is None and checked < len(ids):
            end, checked = stop.end(ids[: (more := checked + rng.randint(1, 9))], checked), more
        assert (end and ids[:end]) == up_to_the_stop(ids, stop.strings, backend.decode)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_run_keeps_its_stop_string_counts_no_truncation_and_logs_the_engines_work(train, backend):
    stops = "rollout.stop=[a,b,'=','+']"
    run = train(f"model.backend={backend}", stops, "rollout.top_k=20", "train.steps=1", "rollout.group_size=32")
    rollouts, (metrics,) = tiny.read_log(run, "rollouts"), tiny.read_log(run, "metrics")
    stopped = [each for each in rollouts if set(each["response"]) & set("ab=+")]
    assert len(stopped) > 5
    for each in stopped:
        assert up_to_the_stop(each["completion_ids"], "ab=+") == each["completion_ids"]
        assert not each["truncated"]
    assert metrics["prefill_tokens"] == sum({each["group"]: len(each["prompt_ids"]) for each in rollouts}.values())
    assert main(["audit", str(run)]) == 0
    assert 0 < metrics["decode_passes"] < metrics["sampled_tokens"] / 4


@pytest.mark.parametrize("top_p", [1.0, 0.7])
def test_top_k_comes_before_top_p_and_leaves_the_log_probabilities_alone(model_folder, model, top_p):
    probs = (tiny.load_reference(model_folder)(torch.tensor([[5, 6]])).logits[0, -1].detach() / 0.8).softmax(0)
    top = probs * (probs >= probs.topk(6).values[-1])
    engine = tiny.make_engine(model, top_p=top_p, new=1, rows=1000, span=3, top_k=6)
    (group,) = tiny.sample(engine, [[5, 6]], (0,), 2000)
    assert fit(torch.tensor([each.ids[0] for each in group]), nucleus(top / top.sum(), top_p)) > 1e-4
    assert group[0].logprobs[0] == pytest.approx(probs[group[0].ids[0]].log().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [("rollout.speculate=many", "auto, or a whole"), ("rollout.speculate=-1", "0 to 32"), ("rollout.top_k=0", "top_k")],
)
def test_impossible_sampling_settings_are_refused(refusal, override, message):
    assert message in refusal(override)


@pytest.mark.parametrize(
    ("typed", "stops"),
    [
        ("</answer>", ("</answer>",)),
        ("[</answer>,Question:]", ("</answer>", "Question:")),
        (r'["\n\nQ: ","\neq"]', ("\n\nQ: ", r"\neq")),
        ("null", ()),
    ],
)
def test_stop_strings_are_read_as_people_type_them(typed, stops):
    assert compose_jobs([f"rollout.stop={typed}"])[0].rollout.stop == stops
