"""What becomes of one two-rank job under Lightning, submitit and preempt, on a real Slurm."""
