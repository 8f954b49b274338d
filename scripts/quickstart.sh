#!/usr/bin/env bash
# Installs rlvr and trains a small model on the CPU or a GPU. Arguments are overrides, such as seed=1.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

install_into_venv
exec "$venv/bin/rlvr" train experiment=quickstart "$@"
