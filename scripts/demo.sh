#!/usr/bin/env bash
# Sets up, then trains, tests and searches a tiny model on generated data.
#   scripts/demo.sh [RUN_FOLDER]
source "$(dirname "$0")/setup.sh" serve
run=${1:-runs/demo-$(date +%Y%m%d-%H%M%S)}
query="a person in a red jacket and blue trousers"

"$PYTHON" -m tbps train --recipe demo --checkpoint_dir "$run"
"$PYTHON" -m tbps test --model_path "$run" --image_dir "$run/sample" --json "$run/test.json" --report
"$PYTHON" -m tbps index "$run/sample/imgs" --model_path "$run" --out "$run/index"
printf '\nFor the search page, run: %q -m tbps serve %q\n\nBest matches for "%s":\n' "$PYTHON" "$run/index" "$query"
"$PYTHON" -m tbps search "$run/index" "$query" --top_k 5 --sheet "$run/matches.png"
printf '\nReport: %s\n' "$run/report.html"
