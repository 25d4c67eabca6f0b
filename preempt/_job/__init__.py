"""The Slurm job. All code that calls Slurm from inside a job is here, and none of it imports torch."""
