#!/bin/bash
# Ten jobs in turn as one run, where a site forbids requeues. From the project's root: sbatch slurm_examples/chain.sbatch
# Once training has finished, the jobs that are left end at once. A new training needs a new job name.
#SBATCH --job-name=chain
#SBATCH --array=1-10%1
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
#SBATCH --signal=USR2@120
#SBATCH --no-requeue
#SBATCH --open-mode=append

export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

srun preempt run --chain -- python slurm_examples/train.py "$@"
