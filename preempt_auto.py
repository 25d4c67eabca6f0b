"""`preempt run --auto`: gives the callback to the trainers of a program that knows nothing of it.

Lightning imports this for every `Trainer` once we are installed. So it does nothing without the flag.
"""

from __future__ import annotations

import os
from typing import Any

ENV = "_PREEMPT_AUTO"


def lightning_callbacks() -> list[Any]:
    """The entry point `callbacks_factory`."""
    if not os.environ.get(ENV):
        return []
    from preempt._base import job_variables

    if job_variables.are_another_jobs():  # The flag is that of the job that has submitted this one.
        return []
    from preempt.integrations.lightning import PreemptCallback

    return [PreemptCallback.automatic()]


def patch_transformers(module: Any) -> None:
    """`sitecustomize` calls this with `transformers.trainer`, which has no such entry point."""
    from preempt._base.patches import wrapped

    def init(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        from preempt.integrations.transformers import PreemptCallback

        stock(trainer, *args, **kwargs)
        trainer.callback_handler.callbacks.append(PreemptCallback.automatic())

    wrapped(module.Trainer, "__init__", init)
