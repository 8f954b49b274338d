#!/usr/bin/env bash
# Installs the last commit into a fresh venv outside the checkout, from a wheel and from a git URL, and trains with each.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
git clone --quiet "$root" source
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source

install_and_train() {
    venv/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$2"
    [ -d model ] || venv/bin/python -I "$root/tests/tiny.py" model
    venv/bin/rlvr train experiment=book model.name=model data.path=model/problems.jsonl prompt=plain \
        rollout.max_new_tokens=6 train.steps=3 wandb.mode=offline "run.dir=$1"
    test -s "$1/step-000003/model.safetensors"
    venv/bin/pip uninstall --quiet --yes rlvr
    echo "Installed from a $1, rlvr trains."
}

install_and_train wheel dist/rlvr-*.whl
install_and_train git-url "git+file://$root"
