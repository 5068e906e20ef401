#!/usr/bin/env bash
# sbatch scripts/slurm.sh run.yaml [key.path=value ...]
# Submitting it again continues the run, on any number of nodes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# The time limit is half an hour short of Slurm's, for the last update and its checkpoint.
srun --kill-on-bad-exit=1 torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "$first:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m vidllm train train.time_limit=84600 --config "$@"
