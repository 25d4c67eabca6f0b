#!/bin/bash
# A Hydra app with no launcher. From the project's root: sbatch slurm_examples/hydra_app.sbatch
#SBATCH --job-name=hydra
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun preempt run -- python slurm_examples/hydra_app.py preempt.signal=USR1 "$@"
