"""Fuzzes the boxed reward with atheris (pip install atheris). It stops at any exception or hang.

    python scripts/fuzz_verifier.py [SECONDS]

An input is a response and a reference, parted by a NUL. The golden verdicts are the first inputs.
"""

import re
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["rlvr"], exclude=["rlvr.rewards.math.series"]):
    from rlvr.standalone import verify

from rlvr.rewards.math.vocabulary import FUNCTIONS, SYMBOLS
from tests.rewards.golden import GOLDEN, GOLDEN_2


def check(data: bytes) -> None:
    answer, _, reference = data.decode(errors="ignore").partition("\0")
    # The space makes the texts differ, so that both are parsed and compared in full.
    pairs = [(answer, reference), (reference + r"\,", answer), (answer + r"\,", answer)]
    for at, (ours, theirs) in enumerate(pairs):
        verdict = verify(rf"\boxed{{{ours}}}", theirs, version=1 if len(data) % 8 == 0 else 2, ordered=at == 1)
        assert verdict.reward == {"correct": 1, "bad_reference": None}.get(verdict.reason, 0), verdict


def main() -> None:
    seconds = int(sys.argv[1]) if sys.argv[1:] else 600
    kinds = [*GOLDEN.values(), *GOLDEN_2.values()]
    cases = [(response[len(r"\boxed{") : -1], wanted) for kind in kinds for response, wanted, _ in kind]
    words = {*SYMBOLS, *FUNCTIONS, *re.findall(r"\\[a-z]+(?:\{[a-z]+\})?", "".join(answer for answer, _ in cases))}
    scratch = Path(tempfile.mkdtemp(prefix="fuzz-"))  # a failing input is kept here
    (scratch / "corpus").mkdir()
    for at, case in enumerate(cases):
        (scratch / "corpus" / str(at)).write_bytes("\0".join(case).encode())
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in sorted(words))
    (scratch / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {"dict": scratch / "words", "artifact_prefix": f"{scratch}/", "max_total_time": seconds, "max_len": 400}
    flags |= {"timeout": 20, "rss_limit_mb": 500, "print_final_stats": 1}  # instrumented code is many times slower
    atheris.Setup([sys.argv[0], str(scratch / "corpus"), *(f"-{key}={value}" for key, value in flags.items())], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
