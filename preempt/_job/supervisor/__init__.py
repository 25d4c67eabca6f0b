"""Supervising child processes: `preempt run` and `preempt.spawn`."""

__all__: list[str] = []
