#!/usr/bin/env bash
# sbatch scripts/slurm.sh run.yaml [key.path=value ...]
# Submitting it again continues the run, on any number of nodes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@1800
#SBATCH --requeue
set -euo pipefail

# Each task is one rank. Half an hour before the time limit, the signal makes the run save a checkpoint and stop.
srun --kill-on-bad-exit=1 --cpu-bind=none --gpu-bind=none vidllm train --config "$@"
