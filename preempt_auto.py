"""Gives our callback to the trainers of an unchanged program, for `preempt run --auto`.

Once we are installed, Lightning imports this module for every `Trainer`, in any program. So it is outside the
package `preempt`, and imports nothing of ours unless the flag is set.
"""

from __future__ import annotations

import os
from typing import Any

ENV = "_PREEMPT_AUTO"
"""`preempt run --auto` sets this variable for the program."""


def lightning_callbacks() -> list[Any]:
    """Return the callbacks to add to a `Trainer`. This is Lightning's entry point `callbacks_factory`."""
    if not os.environ.get(ENV):
        return []
    from preempt._base import job_variables

    if (
        job_variables.belong_to_another_job()
    ):  # We have inherited the flag from the job that submitted this one.
        return []
    from preempt.integrations.lightning import PreemptCallback

    return [PreemptCallback.automatic()]


def patch_transformers(module: Any) -> None:
    """Make each Hugging Face `Trainer` get our callback. transformers has no entry point for that.

    The start-up hook of `preempt run` calls this with `transformers.trainer`, once that is imported.
    """
    from preempt._base.patches import wrapped

    def init(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        from preempt.integrations.transformers import PreemptCallback

        original(trainer, *args, **kwargs)
        trainer.callback_handler.callbacks.append(PreemptCallback.automatic())

    wrapped(module.Trainer, "__init__", init)
