"""What `preempt doctor` knows: sbatch scripts, the cluster's settings, and where signals go."""

__all__: list[str] = []
