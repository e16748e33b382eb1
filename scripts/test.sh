#!/usr/bin/env bash
# Sets up, then runs ruff, mypy, import-linter and the tests.
#   scripts/test.sh [PYTEST_ARGUMENTS]
source "$(dirname "$0")/setup.sh" dev
cd "$root"

bash scripts/postgres.sh install || [ -z "${CI:-}" ]  # elsewhere, the tests that need it are skipped

"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
"$PYTHON" -m mypy
"$PYTHON" -c "from importlinter.cli import lint_imports_command; lint_imports_command()" --no-cache
"$PYTHON" -m compileall -q tbps  # or, with PYTHONDONTWRITEBYTECODE, every command in a test would compile it again
"$PYTHON" -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -ra "$@"
