#!/usr/bin/env bash
# Installs rlvr and runs its tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

install_into_venv test
cd "$root"
exec "$venv/bin/python" -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal "$@"
