#!/usr/bin/env bash
# Trains a recipe, then scores the selected model on the test split. Run it again to go on after a stop.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 RECIPE DATA_FOLDER RUN_FOLDER [TRAINING_FLAGS]" >&2; exit 2; }
recipe=$1 data=$2 run=$3
shift 3
shared=()  # the flags that testing needs too
for ((i = 1; i <= $#; i++)); do
  case ${!i} in
    --anno_dir | --columns | --plugin) shared+=("${@:i:2}") ;;
    --anno_dir=* | --columns=* | --plugin=*) shared+=("${!i}") ;;
  esac
done

"${PYTHON:-python}" -m tbps train --recipe "$recipe" --image_dir "$data" --checkpoint_dir "$run" --resume "$@"
"${PYTHON:-python}" -m tbps test --model_path "$run" --image_dir "$data" ${shared[@]+"${shared[@]}"} \
  --log_dir "$run" --reranking --json "$run/test.json" --report
