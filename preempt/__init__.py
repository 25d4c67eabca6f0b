"""PyTorch jobs that survive Slurm preemption and resume to the same bits.

When a job is preempted or nears its time limit, `preempt` stops all ranks at one step, saves a checkpoint and
requeues the job. The next start goes on from that step. Most scripts need only `Guard`.

The names in `__all__` are public, here and in the subpackages `signals` and `integrations`. Everything else
is private. Importing this package changes nothing in the process, and does not import torch: each name is
loaded when it is first used.

To read the code, begin with `guard.py` and `config.py`, and go on with the package `_training`.
"""

from __future__ import annotations

import importlib

# Type checkers treat any constant of this name as true. We do not take it from `typing`, because importing
# that module would slow down the start of `preempt run`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from preempt import integrations, signals
    from preempt._checkpoint.load.reading import load
    from preempt._checkpoint.markers import ignore, per_rank, pickled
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

_MODULE_OF_NAME = {
    "Config": "config",
    "Guard": "guard",
    "PreemptError": "errors",
    "Preempted": "errors",
    "ignore": "_checkpoint.markers",
    "load": "_checkpoint.load.reading",
    "per_rank": "_checkpoint.markers",
    "pickled": "_checkpoint.markers",
    "requeue": "_job.ending.requeue",
    "shield_worker": "signals._workers",
    "spawn": "_training.spawn",
}
"""The module that defines each public class and function. The other public names are subpackages."""


def __getattr__(name: str) -> object:
    """Import a public name when it is used. Python calls this for names that the module does not have."""
    if name in _MODULE_OF_NAME:
        module = importlib.import_module(f"preempt.{_MODULE_OF_NAME[name]}")
        return getattr(module, name)
    if name in __all__:
        return importlib.import_module(f"preempt.{name}")
    raise AttributeError(f"module 'preempt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
