"""`preempt demo`: a training script, and its drill told as it happens."""

__all__: list[str] = []
