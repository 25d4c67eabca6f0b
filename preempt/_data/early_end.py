"""What a new job does with a run that the script itself has ended, as early stopping does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._script import exits
from preempt._script.position import Position
from preempt._script.route import Role, RunningLoop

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


class EarlyExit:
    """How a plain script has left its newest outermost loop."""

    def __init__(self, position: Position, on_change: str) -> None:
        self._position, self._on_change = position, on_change
        self._exit: exits.Exit | None = None

    def note(self) -> None:
        """The script is leaving one of the guard's loops with `break` or `return`."""
        running = self._position.outermost
        if running is not None and running.role is not Role.OWN:
            self._exit = exits.describe(running)

    def forget(self) -> None:
        self._exit = None

    def describe(self, *, has_cut_a_pass: bool) -> exits.Exit | None:
        """For the final checkpoint."""
        running = self._position.last_own_loop()
        if running is None:
            return self._exit
        return exits.describe_own(running, has_cut_a_pass=has_cut_a_pass)

    def would_recur(self, running: RunningLoop | None, saved: exits.Exit | None, step: int) -> bool:
        """For a new job that is back at the loop which the script had left: whether it would leave again."""
        self.forget()
        if running is None or saved is None or not exits.would_recur(running, saved):
            return False
        return stays_ended_early(step, self._on_change)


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
