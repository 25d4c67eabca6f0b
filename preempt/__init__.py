"""PyTorch jobs that survive Slurm preemption and resume to the same bits.

The names in `__all__`, here and in `signals` and `integrations`, are public. All else is private.
"""

from __future__ import annotations

import importlib

from preempt._imports import when_imported as _when_imported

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


# Now, since a pool is often made before the guard.
for _package in ("multiprocessing", "multiprocess"):
    _when_imported(
        _package, lambda it: importlib.import_module("preempt.signals._workers").patch(it.__name__)
    )
