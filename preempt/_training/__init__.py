"""The one way through: notice, agree on a step, checkpoint, ask Slurm why, requeue, exit.

Start at `phases`, and then `attempt`, which is all that the guard and the adapters use.
"""

__all__: list[str] = []
