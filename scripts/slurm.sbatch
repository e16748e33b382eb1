#!/usr/bin/env bash
# Trains on one node's GPUs, and requeues itself at the time limit until the run is finished.
#   sbatch scripts/slurm.sbatch --recipe irra --image_dir DATA --checkpoint_dir RUN
#SBATCH --job-name=tbps
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# If a signal reaches torchrun itself, it kills its workers after this many seconds (30 by default): let them save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}

torchrun --standalone --nproc_per_node=gpu -m tbps train --resume "$@" &
launcher=$!
# Each signal goes on to torchrun's workers, which finish their step, save and exit.
# USR1 announces the time limit. TERM is a preemption, which Slurm requeues by itself, or scancel.
trap 'pkill -USR1 -P "$launcher"; wait "$launcher" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'pkill -TERM -P "$launcher"; wait "$launcher"; exit 143' TERM
wait "$launcher"
