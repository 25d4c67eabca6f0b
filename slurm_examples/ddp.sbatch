#!/bin/bash
# DDP over two nodes, one task a rank. From the project's root: sbatch slurm_examples/ddp.sbatch
#SBATCH --job-name=ddp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# This script runs on the first node, and so does rank 0.
export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

srun preempt run -- python slurm_examples/train.py "$@"
