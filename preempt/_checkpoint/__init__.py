"""Atomic, checksummed checkpoints of tracked objects. The format is in docs/checkpoints.md.

Start reading at `manager`. This file imports nothing: `import preempt` needs only `marks`, and the other
modules load torch.
"""

__all__: list[str] = []
