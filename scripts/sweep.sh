#!/usr/bin/env bash
# One experiment for each seed, then their mean and spread.
set -euo pipefail
[ $# -ge 4 ] || { echo "usage: $0 RECIPE DATA_FOLDER OUT_FOLDER '0 1 2' [TRAINING_FLAGS]" >&2; exit 2; }
recipe=$1 data=$2 out=$3 seeds=$4
shift 4

runs=()
for seed in $seeds; do
  bash "$(dirname "$0")/experiment.sh" "$recipe" "$data" "$out/seed_$seed" --seed "$seed" "$@"
  runs+=("$out/seed_$seed")
done
"${PYTHON:-python}" -m tbps compare "${runs[@]}"
