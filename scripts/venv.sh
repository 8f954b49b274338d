# Sourced by the other scripts: `install_into_venv [EXTRAS]` makes a venv and installs this checkout in it.
# RLVR_VENV names the venv (default: .venv in the checkout), and PYTHON the interpreter that makes it.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${RLVR_VENV:-$root/.venv}"
# Most of the installed modules are never imported, so each is compiled on its first use, and must then be kept.
unset PYTHONDONTWRITEBYTECODE

install_into_venv() {
    local python="${PYTHON:-python3}"
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: rlvr needs Python 3.11 or newer. Name one with PYTHON=python3.11." >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    echo "Installing into $venv" >&2
    (cd "$root" && "$venv/bin/pip" install --quiet --no-compile --constraint constraints.txt --editable ".${1:+[$1]}")
}
