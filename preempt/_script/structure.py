"""Notices that the script has changed the structure of a tracked model or optimizer since `resume()`.

A resumed script builds them as they were then, so it could not load a later checkpoint.
"""

from __future__ import annotations

from typing import Any

import torch

from preempt._checkpoint.kinds import Module, Stateful
from preempt._checkpoint.optimizers import Optimizer
from preempt._checkpoint.state import Tracked
from preempt._script import fingerprints
from preempt.errors import CheckpointError, PreemptError


class Structure:
    """Make it at `resume()`. It leaves out the kinds whose state only all ranks together can ask for."""

    def __init__(self, tracked: Tracked) -> None:
        items = (item for item in tracked.items.values() if type(item) in (Module, Optimizer))
        self._first = [(item, _shapes(item), item.describe()) for item in items]

    def refuse_if_changed(self, *, only_optimizers: bool = False) -> None:
        for item, shapes, notes in self._first:
            if only_optimizers and not isinstance(item, Optimizer):
                continue
            try:
                item.check(shapes, notes)
            except CheckpointError as error:
                change = str(error).replace("in the checkpoint", "at resume()")
                raise PreemptError(
                    f"the script has changed the structure of {item.name} since guard.resume(), so a resumed "
                    f"script could not load its checkpoints: {change.replace('the checkpoint', 'resume()')}. "
                    "Make all layers and parameter groups above resume(), and freeze those that should wait. "
                    "If a resumed script does so already, set on_change='continue'."
                ) from None


def _shapes(item: Stateful) -> dict[str, Any]:
    """A module's state with no data in it."""
    state = item.get() if isinstance(item, Module) else {}
    return {
        key: torch.empty(value.shape, device="meta")
        if torch.is_tensor(value) and fingerprints.has_data(value)
        else None
        for key, value in state.items()
    }
