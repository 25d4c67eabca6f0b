"""The counter that every safe point passes.

`guard.step()` runs after each optimizer step, so it must cost almost nothing when there is nothing to do. It
only adds one to a counter, and compares the counter with a limit. While the counter is below the limit, the
gate is *open* and the step returns at once. To *close* the gate is to set the limit to 0. The next step then
takes the slow path, where it finds out whether to save or to stop.

A signal handler may close the gate between any two lines of this file, and a handler must not take a lock.
So the order of the lines in `close` and `reopen` matters. `tests/ranks/test_protocol.py` checks that order.
"""

from __future__ import annotations

from collections.abc import Callable

NEVER = 2**30 - 1
"""The limit when nothing is scheduled.

It is the largest int that CPython compares at full speed. Steps beyond it still work, but are slower.
"""


class Gate:
    """Counts the safe points, and tells a step whether it has to take the slow path.

    Only the training thread counts. `Guard.step` writes `steps` directly, as a call would double its cost.
    Any thread or signal handler may call `close`.
    """

    __slots__ = ("_closed_at", "extra", "limit", "steps")

    def __init__(self) -> None:
        self.steps = 0
        """The steps that the run has taken, including those of earlier attempts."""
        self.extra = 0
        """The safe points of this attempt that are not steps, such as those between epochs."""
        self.limit = 0
        """A step takes the slow path once `steps` has reached this number."""
        self._closed_at: list[int] = []
        """Empty while the gate is open. Otherwise its first item is the safe point at which it was closed."""

    @property
    def point(self) -> int:
        """The number of the latest safe point. It means the same place on every rank."""
        return self.steps + self.extra

    def set_steps(self, steps: int) -> None:
        self.steps = steps

    def count_extra(self) -> None:
        self.extra += 1

    def close(self) -> int:
        """Close the gate, and return the last safe point that may have found it open."""
        # Take the list first. If `reopen` overtakes us, it makes a new list, which must not get our point.
        closed_at = self._closed_at
        self.limit = 0
        # Read the point only now, when any further step is sure to find the gate closed.
        if not closed_at:
            closed_at.append(self.point)
        return closed_at[0]

    def reopen(self, limit: int, busy: Callable[[], bool]) -> None:
        """Let the steps below `limit` pass, unless `busy()` says that the gate has to stay closed.

        Whoever closes the gate must make `busy()` true before it calls `close`.
        """
        self.limit = limit
        self._closed_at = []
        # It is tempting to ask `busy()` before opening. But a `close` between the two would then be lost.
        if busy():
            self.close()
