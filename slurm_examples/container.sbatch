#!/bin/bash
# Ranks in a container that has no Slurm commands. `preempt run` stays outside, and requeues for them.
# From the project's root: CONTAINER="apptainer exec image.sif" sbatch slurm_examples/container.sbatch
#SBATCH --job-name=container
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# This script runs on the first node, and so does rank 0.
export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# The container must see the submit folder. With no CONTAINER, a PATH that holds
# only Python's own folder stands in for one.
read -r -a container <<<"${CONTAINER:-}"
[ ${#container[@]} -gt 0 ] || container=(env "PATH=$(dirname "$(command -v python)")")

srun preempt run -- "${container[@]}" python slurm_examples/train.py "$@"
