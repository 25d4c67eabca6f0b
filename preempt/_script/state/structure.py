"""Notices that the script has changed the structure of a tracked model or optimizer since `resume()`.

A resumed script builds them as they were at `resume()`, so it could not load a later checkpoint. It is better
to say so at once than after the first preemption. We find out by running the check that a load would run,
with the structure from `resume()` in the place of the checkpoint.
"""

from __future__ import annotations

from typing import Any

import torch

from preempt._checkpoint.tracking.handlers import Module, Stateful
from preempt._checkpoint.tracking.optimizers import Optimizer
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._script.state import checksums
from preempt.errors import CheckpointError, PreemptError


class Structure:
    """The layers, shapes and parameter groups of the tracked objects. Make it at `resume()`."""

    def __init__(self, tracked: Tracked) -> None:
        # Subclasses are left out, since asking for their state may be a collective.
        items = [item for item in tracked.items.values() if type(item) in (Module, Optimizer)]
        self._at_resume = [(item, _shapes(item), item.describe()) for item in items]

    def refuse_if_changed(self, *, only_optimizers: bool = False) -> None:
        """Raise `PreemptError` if the structure is no longer that of `resume()`."""
        for item, shapes, notes in self._at_resume:
            if only_optimizers and not isinstance(item, Optimizer):
                continue
            try:
                item.check(shapes, notes)
            except CheckpointError as error:
                change = str(error).replace("in the checkpoint", "at resume()")
                change = change.replace("the checkpoint", "resume()")
                raise PreemptError(
                    f"the script has changed the structure of {item.name} since guard.resume(), so a resumed "
                    f"script could not load its checkpoints: {change}. "
                    "Make all layers and parameter groups above resume(), and freeze those that should wait. "
                    "If a resumed script does so already, set on_change='continue'."
                ) from None


def _shapes(item: Stateful) -> dict[str, Any]:
    """A module's state, with tensors that have a shape but no data. It is empty for an optimizer."""
    if not isinstance(item, Module):
        return {}
    shapes: dict[str, Any] = {}
    for key, value in item.get().items():
        if torch.is_tensor(value) and checksums.has_data(value):
            shapes[key] = torch.empty(value.shape, device="meta")
        else:
            shapes[key] = None
    return shapes
