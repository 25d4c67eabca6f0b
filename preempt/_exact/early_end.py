"""What a new job does with a run that the script itself has ended, as early stopping does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from preempt._log import log
from preempt._rank import rank_and_size

_PATIENCE = ("patience", "early_stopping_patience")  # Lightning's name, and that of transformers.


def stays_ended_early(step: int, on_change: str) -> bool:
    """More epochs change nothing, since a run that had them from its start would have ended here too."""
    if on_change == "continue":
        return False
    if not rank_and_size()[0]:
        log.info(
            "the script has ended this run early, at step %d, so nothing is trained. To train on, set "
            "on_change='continue'.",
            step,
        )
    return True


class Patience:
    """That of a trainer's callbacks. Make it before a checkpoint overrides what the script has set."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._as_built = [
            (callback, name, vars(callback)[name])
            for callback in callbacks
            for name in _PATIENCE
            if isinstance(vars(callback).get(name), int)
        ]

    def apply_if_raised(self) -> bool:
        """After a final checkpoint is loaded. With more patience the run would not have ended there."""
        raised = [(each, name, built) for each, name, built in self._as_built if built > getattr(each, name)]
        for callback, name, built in raised:
            setattr(callback, name, built)
        return bool(raised)
