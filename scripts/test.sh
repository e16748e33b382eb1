#!/usr/bin/env bash
# Sets up, then runs ruff, mypy and the tests.
#   scripts/test.sh [PYTEST_ARGUMENTS]
source "$(dirname "$0")/setup.sh" dev
cd "$root"

"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
"$PYTHON" -m mypy
"$PYTHON" -m pytest --numprocesses 2 --dist loadfile -ra "$@"
