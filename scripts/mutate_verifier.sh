#!/usr/bin/env bash
# Mutates extraction and equivalence with mutmut (pip install mutmut) in a copy, and prints the survivors.
#     scripts/mutate_verifier.sh FOLDER [MUTANT_PATTERN...]
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
mkdir -p "$1/rlvr" "$1/tests/rewards"
cd "$1"
shift
unset PYTHONPATH

# The copy leaves out conftest.py, which imports torch.
cp -r "$root"/rlvr/{__init__.py,errors.py,types.py,standalone.py,data,rewards} rlvr/
cp "$root"/tests/rewards/{golden.py,language*.txt,test_extraction.py} tests/rewards/
cp "$root"/tests/rewards/math/test_unevaluated.py tests/rewards/
cat >tests/rewards/test_golden.py <<'PYTHON'
"""The golden verdicts in small batches, so that each mutant meets only those that reach it, the quickest first."""
import pytest
from rlvr import verify
from tests.rewards.golden import GOLDEN, GOLDEN_2

CASES = [(*case, version) for version, golden in ((1, GOLDEN), (2, GOLDEN_2)) for kind in golden.values() for case in kind]

@pytest.mark.parametrize("start", range(0, len(CASES), 20))
def test_golden(start):
    for response, reference, reason, version in CASES[start : start + 20]:
        assert verify(response, reference, version).reason == reason
PYTHON
cat >pyproject.toml <<'TOML'
[tool.pytest.ini_options]
pythonpath = ["."]
addopts = "--import-mode=importlib --tb=no --assert=plain -p no:cacheprovider"

[tool.mutmut]
source_paths = ["rlvr"]
only_mutate = ["*/extraction.py", "*/judge.py", "*/equivalence.py", "*/regions.py", "*/identity.py", "*/shapes.py", "*/math/cells.py", "*/readings.py"]
do_not_mutate_patterns = ["raise Unsupported", "budget\\.spend"]
timeout_multiplier = 3.0
use_git_change_detection = false
TOML
mutmut run --max-children 1 "$@" >mutmut.log
mutmut results | sed '/not checked$/d'
