"""Times the boxed reward beside math-verify on labelled answers, and alone on costly input.

    pip install -e '.[benchmark]'
    python benchmarks/verifier.py ANSWERS.jsonl... [--rounds 3]

A row has `response`, `reference` and `accept`. The first file must show 15 times math-verify's throughput. Both sides
parse the reference and the response on every call, on one thread, after a pass that warms them up. Times are
CPU time.
"""

import argparse
import json
import logging
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import rlvr
from rlvr.rewards.extraction import last_box
from rlvr.rewards.math.judge import parsed_reference
from tests.rewards.costly import COSTLY

LEAST_RATIO, MOST_SECONDS, MOST_BYTES = 15, 0.1, 200e6
PEER_TIMEOUT = 1  # seconds, for each of its steps


def ours(response: str, reference: str) -> bool:
    parsed_reference.cache_clear()
    return rlvr.verify(response, reference).reward == 1


def peer(response: str, reference: str) -> bool:
    """math-verify at its strictest: it gets the last box alone, with no fallback and tight tolerances."""
    import math_verify.parser

    math_verify.parser.parse_latex_cached.cache_clear()  # or every round after the first would only look up
    math_verify.parser.extract_latex.cache_clear()
    if (answer := last_box(response)) is None:
        return False
    wanted, given = (
        math_verify.parse(rf"\boxed{{{text}}}", [math_verify.LatexExtractionConfig()], parsing_timeout=PEER_TIMEOUT)
        for text in (reference, answer)
    )
    return math_verify.verify(wanted, given, float_rounding=30, numeric_precision=50, timeout_seconds=PEER_TIMEOUT)


def timed(verifier: Callable[[str, str], bool], response: str, reference: str) -> tuple[bool, float]:
    start = time.process_time()
    return verifier(response, reference), time.process_time() - start


def compare(path: Path, rounds: int) -> float:
    cases = [json.loads(line) for line in path.read_bytes().splitlines()]
    print(f"{path.name}: {len(cases)} answers, {sum(not case['accept'] for case in cases)} of them wrong")
    rates = []
    for name, verifier in (("rlvr", ours), ("math-verify", peer)):
        passes = [[timed(verifier, c["response"], c["reference"]) for c in cases] for _ in range(1 + rounds)]
        errors = [case["accept"] for case, (paid, _) in zip(cases, passes[-1], strict=True) if paid != case["accept"]]
        seconds = [statistics.median(taken for _, taken in results) for results in zip(*passes[-rounds:], strict=True)]
        rates.append(len(cases) / sum(seconds))
        print(
            f"  {name:12}{rates[-1]:8,.0f} a second; median {statistics.median(seconds) * 1e3:.3f} ms, "
            f"p99 {statistics.quantiles(seconds, n=100)[-1] * 1e3:.1f} ms, worst {max(seconds) * 1e3:.0f} ms; "
            f"{errors.count(False)} false accepts, {errors.count(True)} false rejects",
            flush=True,
        )
    print(f"  throughput ratio {rates[0] / rates[1]:.1f}")
    return rates[0] / rates[1]


def costly_input() -> bool:
    seconds, peaks = {}, {}
    for name, case in COSTLY.items():
        seconds[name] = statistics.median(timed(ours, *case)[1] for _ in range(3))
        tracemalloc.start()
        ours(*case)
        peaks[name] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    slowest = ", ".join(f"{name} {seconds[name] * 1e3:.0f} ms" for name in sorted(seconds, key=seconds.get)[:-4:-1])
    print(f"{len(COSTLY)} costly inputs. Slowest: {slowest}. Most memory: {max(peaks.values()) / 1e6:.1f} MB")
    return max(seconds.values()) < MOST_SECONDS and max(peaks.values()) < MOST_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("answers", type=Path, nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)  # math-verify logs each timeout
    holds = costly_input()
    ratios = [compare(path, arguments.rounds) for path in arguments.answers]
    return int(not (holds and all(ratio >= LEAST_RATIO for ratio in ratios[:1])))


if __name__ == "__main__":
    sys.exit(main())
