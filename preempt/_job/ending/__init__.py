"""How a start of a job ends: ask Slurm, decide, and requeue."""
