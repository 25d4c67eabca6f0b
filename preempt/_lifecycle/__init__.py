"""The one way through: notice, agree on a step, checkpoint, ask Slurm why, requeue, exit."""

__all__: list[str] = []
