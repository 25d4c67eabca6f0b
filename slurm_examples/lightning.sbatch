#!/bin/bash
# Lightning over two nodes, one task a rank. From the project's root: sbatch slurm_examples/lightning.sbatch
#SBATCH --job-name=lightning
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun preempt run -- python slurm_examples/train_lightning.py \
    --nodes "$SLURM_NNODES" --devices "$SLURM_NTASKS_PER_NODE" "$@"
