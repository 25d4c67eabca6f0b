"""PyTorch jobs that survive Slurm preemption and resume to the same bits.

The names in `__all__`, here and in `signals` and `integrations`, are public. All else is private.
Importing this package changes nothing in the process. Each name is loaded when it is first used.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # Spares `preempt run` the import of `typing`.
if TYPE_CHECKING:
    from preempt import integrations, signals
    from preempt._lifecycle.requeue import requeue
    from preempt.checkpoint.marks import ignore, per_rank, pickled
    from preempt.checkpoint.reading import load
    from preempt.config import Config
    from preempt.errors import Preempted, PreemptError
    from preempt.guard import Guard
    from preempt.launch.spawn import spawn
    from preempt.signals._workers import shield_worker

__all__ = [
    "Config",
    "Guard",
    "PreemptError",
    "Preempted",
    "ignore",
    "integrations",
    "load",
    "per_rank",
    "pickled",
    "requeue",
    "shield_worker",
    "signals",
    "spawn",
]

_HOMES = {
    "Config": "config",
    "Guard": "guard",
    "PreemptError": "errors",
    "Preempted": "errors",
    "ignore": "checkpoint.marks",
    "load": "checkpoint.reading",
    "per_rank": "checkpoint.marks",
    "pickled": "checkpoint.marks",
    "requeue": "_lifecycle.requeue",
    "shield_worker": "signals._workers",
    "spawn": "launch.spawn",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"preempt.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"preempt.{name}")
    raise AttributeError(f"module 'preempt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
