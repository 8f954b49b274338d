#!/usr/bin/env bash
# Gathers in .whl/ what scripts/gpu_check.py needs on an offline machine that has torch, triton and transformers.
# The arguments are that machine's Python version and processor; the defaults are 3.12 and x86_64.
set -euo pipefail
cd "$(dirname "$0")/.."

rm -f .whl/*.whl  # two versions of one package would be unpacked over each other
python3 -m pip download --quiet --dest .whl --constraint constraints.txt --only-binary :all: \
    --python-version "${1:-3.12}" --platform "manylinux2014_${2:-x86_64}" pydantic pytest pytest-xdist
