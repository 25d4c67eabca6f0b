#!/bin/bash
# torchrun on two nodes, two ranks each. From the project's root: sbatch slurm_examples/torchrun.sbatch
#SBATCH --job-name=torchrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# This script runs on the first node, and so does rank 0.
export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Without `preempt run`, the warning signal would kill torchrun. Each task expands its own SLURM_NODEID.
srun preempt run -- bash -c 'exec torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node 2 --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
    slurm_examples/train.py "$@"' torchrun "$@"
