#!/usr/bin/env bash
# Says what holds on this machine's GPUs: runs the CUDA tests and the benchmark, and writes one JSON file.
#   scripts/gpu_check.sh [--out gpu_check.json] [--pretend]
# Once tbps is installed with its dev extra, this needs no network and no data, and ends within ten minutes.
source "$(dirname "$0")/setup.sh" dev
PYTHONPATH="$root" HF_HUB_OFFLINE=1 "$PYTHON" -m tests.cuda.gpu_check "$@"
