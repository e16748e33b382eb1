#!/usr/bin/env bash
# Sets up, then goes from Market-1501's released folder to the table and the report. docs/market.md explains it.
#   scripts/market.sh MARKET_FOLDER [--baselines] [--also_test_on FOLDER] [--out runs/market]
source "$(dirname "$0")/setup.sh" serve
"$PYTHON" "$root/scripts/market.py" "$@"
