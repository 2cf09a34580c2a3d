#!/usr/bin/env bash
# Creates .venv, and hands over to scripts/installer. docs/install.md has the variables.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "error: $1" >&2; exit 1; }

# What a pip that was stopped leaves behind, and a later one takes for installed: a package that it had set aside
# under a name with a tilde, and one without INSTALLER, which is written last.
rm -rf .venv/lib/*/site-packages/\~*
for record in .venv/lib/*/site-packages/*.dist-info; do
    [ -e "$record/INSTALLER" ] || rm -rf "$record"
done

if ! .venv/bin/python -c 'import importlib.metadata; importlib.metadata.version("pip")' 2>/dev/null; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "Python 3.11 or newer is needed; name one with PYTHON="
    "$python" -m venv .venv >/dev/null || fail "$python could not create .venv (Debian: apt install python3-venv)"
fi
exec .venv/bin/python -m scripts.installer "$@"
