"""PyTorch jobs that survive Slurm preemption and resume to the same bits.

The names in `__all__`, here and in `signals` and `integrations`, are public. All else is private.
Importing this package changes nothing in the process. Each name is loaded when it is first used.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # Spares `preempt run` the import of `typing`.
if TYPE_CHECKING:
    from preempt import integrations, signals
    from preempt._checkpoint.marks import ignore, per_rank, pickled
    from preempt._checkpoint.reading import load
    from preempt._job.ending.requeue import requeue
    from preempt._training.spawn import spawn
    from preempt.config import Config
    from preempt.errors import Preempted, PreemptError
    from preempt.guard import Guard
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
    "ignore": "_checkpoint.marks",
    "load": "_checkpoint.reading",
    "per_rank": "_checkpoint.marks",
    "pickled": "_checkpoint.marks",
    "requeue": "_job.ending.requeue",
    "shield_worker": "signals._workers",
    "spawn": "_training.spawn",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"preempt.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"preempt.{name}")
    raise AttributeError(f"module 'preempt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
