"""Which job this is, what Slurm says of it, and how to requeue it."""

__all__: list[str] = []
