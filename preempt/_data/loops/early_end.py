"""Decides what a new job does with a run that the script itself has ended, as early stopping does.

A new job with more epochs usually extends a finished run. But a run that was ended early would have ended at
the same step if it had had those epochs from its start. So it stays ended, unless the script's condition has
changed too. `EarlyExit` handles a plain script, and `Patience` handles Lightning and the `Trainer`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._script.loops import exits
from preempt._script.loops.position import Position
from preempt._script.loops.route import Role, RunningLoop

_PATIENCE_NAMES = ("patience", "early_stopping_patience")  # In Lightning, and in transformers.


def stays_ended_early(step: int, on_change: str) -> bool:
    """Return whether a run that was ended early at `step` stays ended. If so, rank 0 tells the user why."""
    if on_change == "continue":
        return False
    if rank_and_size()[0] == 0:
        log.info(
            "the script has ended this run early, at step %d, so nothing is trained. To train on, set "
            "on_change='continue'.",
            step,
        )
    return True


class EarlyExit:
    """Remembers the conditions under which a plain script has left its newest outermost loop."""

    def __init__(self, position: Position, on_change: str) -> None:
        self._position = position
        self._on_change = on_change
        self._exit: exits.Exit | None = None

    def note(self) -> None:
        """Note which conditions hold now, as the script leaves a loop of the guard by `break` or `return`."""
        running = self._position.outermost
        if running is not None and running.role is not Role.OWN:
            self._exit = exits.describe(running)

    def forget(self) -> None:
        self._exit = None

    def describe(self, *, has_cut_a_pass: bool) -> exits.Exit | None:
        """Return the conditions for the final checkpoint, or None if the script has not left a loop early."""
        own_loop = self._position.last_own_loop()
        if own_loop is None:
            return self._exit
        return exits.describe_own(own_loop, has_cut_a_pass=has_cut_a_pass)

    def would_recur(self, running: RunningLoop | None, saved: exits.Exit | None, step: int) -> bool:
        """Return whether the run stays ended, because the `saved` conditions still hold.

        A new job calls this when it is back at the loop that the script had left.
        """
        self.forget()
        if running is None or saved is None:
            return False
        return exits.would_recur(running, saved) and stays_ended_early(step, self._on_change)


class _PatienceAsBuilt(NamedTuple):
    callback: Any
    attribute: str
    value: int


class Patience:
    """The patience that the script has given to a trainer's early-stopping callbacks.

    Make it before the checkpoint is loaded, since the checkpoint overrides these values with the old ones.
    """

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._as_built: list[_PatienceAsBuilt] = []
        for callback in callbacks:
            for attribute in _PATIENCE_NAMES:
                value = vars(callback).get(attribute)
                if isinstance(value, int):
                    self._as_built.append(_PatienceAsBuilt(callback, attribute, value))

    def apply_if_raised(self) -> bool:
        """Put back each patience that the script has raised, and return whether there was one.

        Call this after a final checkpoint is loaded. With more patience, the run would not have ended there.
        """
        is_raised = False
        for callback, attribute, value in self._as_built:
            if value > getattr(callback, attribute):
                setattr(callback, attribute, value)
                is_raised = True
        return is_raised
