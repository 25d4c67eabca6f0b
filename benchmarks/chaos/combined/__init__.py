"""Trials on Slurm that combine the faults with retries, chains, several commands and child jobs."""
