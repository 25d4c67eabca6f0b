"""Atomic, checksummed checkpoints of tracked objects. The format is in docs/checkpoints.md.

`marks` is all that `import preempt` needs, so this file imports nothing: the other modules load torch.
"""

__all__: list[str] = []
