#!/usr/bin/env bash
# Sets up, then runs ruff, mypy, import-linter and the tests. It fails if any of them does.
#   scripts/test.sh [PYTEST_ARGUMENTS]
source "$(dirname "$0")/setup.sh" dev
cd "$root"
unset PYTHONDONTWRITEBYTECODE  # or every command in a test would compile tbps again

"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .

# The slower linters run beside the tests, and report after them.
lint_log=$(mktemp)
trap 'rm -f "$lint_log"' EXIT
{
  "$PYTHON" -m mypy
  "$PYTHON" -c "from importlinter.cli import lint_imports_command; lint_imports_command()" --no-cache
} >"$lint_log" 2>&1 &
linters=$!

status=0
bash scripts/postgres.sh install || [ -z "${CI:-}" ]  # elsewhere, the tests that need it are skipped
"$PYTHON" -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -ra "$@" || status=$?
wait "$linters" || status=$?
cat "$lint_log"
exit "$status"
