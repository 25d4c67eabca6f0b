"""`preempt run --auto`: gives the callback to the trainers of a program that knows nothing of it.

Lightning imports this for every `Trainer` once we are installed. So it does nothing without the flag.
"""

from __future__ import annotations

import os
from typing import Any

ENV = "_PREEMPT_AUTO"


def lightning_callbacks() -> list[Any]:
    """The entry point `callbacks_factory`."""
    this_job = os.environ.get("SLURM_JOB_ID")
    is_inherited = this_job is not None and (os.environ.get("_PREEMPT_JOB") or this_job) != this_job
    if not os.environ.get(ENV) or is_inherited:  # The flag of the job that has submitted this one.
        return []
    from preempt.integrations.lightning import PreemptCallback

    return [PreemptCallback.automatic()]


def patch_transformers(module: Any) -> None:
    """`sitecustomize` calls this with `transformers.trainer`, which has no such entry point."""
    from preempt._patches import wrapped

    def init(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        from preempt.integrations.transformers import PreemptCallback

        stock(trainer, *args, **kwargs)
        trainer.callback_handler.callbacks.append(PreemptCallback.automatic())

    wrapped(module.Trainer, "__init__", init)
