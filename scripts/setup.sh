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
      cpu_builds=https://download.pytorch.org/whl/cpu
      # Ask first: without this index, pip would turn to its other sources, and might pair two builds that do not fit.
      if curl --fail --silent --max-time 10 --output /dev/null "$cpu_builds/torch/"; then
        "$PYTHON" -m pip install --index-url "$cpu_builds" torch torchvision
      else
        echo "PyTorch's CPU build cannot be reached, so PyPI's build is installed." >&2
      fi
    fi
    "$PYTHON" -m pip install --editable "${root}[${1:-serve}]"
    cp "$root/pyproject.toml" "$installed"
  fi
fi
