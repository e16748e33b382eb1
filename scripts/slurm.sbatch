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

torchrun --standalone --nproc_per_node=gpu -m tbps train --resume "$@" &
launcher=$!
# The signal goes to torchrun's workers, which finish their step, save and exit.
trap 'pkill -USR1 -P "$launcher"; wait "$launcher" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$launcher"
