#!/usr/bin/env bash
# Installs tbps with pip into .venv, if that is not done yet, and sets PYTHON. The demo and the tests source this.
#   scripts/setup.sh [EXTRAS]      such as dev (default: serve)
# If PYTHON is already set, that interpreter is used as it is.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ -z "${PYTHON:-}" ]; then
  export PYTHON="$root/.venv/bin/python"
  installed="$root/.venv/installed-${1:-serve}.toml"
  if ! cmp -s "$root/pyproject.toml" "$installed"; then
    [ -x "$PYTHON" ] || python3 -m venv "$root/.venv"
    # On Linux, PyPI's PyTorch brings several GB of CUDA libraries, which a machine with no GPU cannot use.
    if [ "$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then
      "$PYTHON" -m pip install --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu \
        torch torchvision || echo "PyTorch's CPU build cannot be had, so PyPI's build is installed." >&2
    fi
    "$PYTHON" -m pip install --editable "${root}[${1:-serve}]"
    cp "$root/pyproject.toml" "$installed"
  fi
fi
