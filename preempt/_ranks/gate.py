"""The counter that every safe point passes."""

from __future__ import annotations

from collections.abc import Callable

NEVER = 2**30 - 1
"""The largest int that CPython compares at full speed. Steps beyond it are only slower."""


class Gate:
    """All that an idle `step()` touches: it adds one to `steps`, and looks further only from `limit` on.

    Only the training thread counts. `Guard.step` writes `steps` directly, as a call would double its cost.
    Any thread or signal handler may `close`, which takes no lock.
    """

    __slots__ = ("_closed_at", "extra", "limit", "steps")

    def __init__(self) -> None:
        self.steps = 0
        self.extra = 0
        """Safe points of this attempt that are no steps, such as those between epochs."""
        self.limit = 0
        self._closed_at: list[int] = []
        """The point at which the gate first closed since it last opened, if it has."""

    @property
    def point(self) -> int:
        """The number of the latest safe point. It means the same place on every rank."""
        return self.steps + self.extra

    def set_steps(self, steps: int) -> None:
        self.steps = steps

    def count_extra(self) -> None:
        self.extra += 1

    def close(self) -> int:
        """Returns the last safe point that may have found the gate open."""
        closed_at = self._closed_at  # First: a reopening that overtakes us must not inherit our point.
        self.limit = 0
        if not closed_at:
            closed_at.append(self.point)  # Only now: a further step finds the gate closed.
        return closed_at[0]

    def reopen(self, limit: int, busy: Callable[[], bool]) -> None:
        """Let steps below `limit` pass, unless `busy()`. Whoever closes the gate makes that true first."""
        self.limit = limit
        self._closed_at = []
        if busy():  # Only now: between an earlier look and the opening, a close would be lost.
            self.close()
