"""How long the stretches between safe points are, learned over a run's attempts.

A long stretch that comes again, as a validation does, is expected until it is overdue by far. One that came
only once is a stall, and is soon forgotten.
"""

from __future__ import annotations

import dataclasses
from typing import Any

_ALIKE = 0.7
_MEMORY = 3


@dataclasses.dataclass(frozen=True)
class _Stretch:
    seconds: float
    ended_at: float
    gap_s: float
    """Since the last one that was about as long, or 0."""


class Pace:
    """Its clock counts the seconds of training, and runs on from one attempt to the next."""

    def __init__(self) -> None:
        self._now = 0.0
        self._stretches: list[_Stretch] = []
        """Each is clearly shorter than the one before it, and later."""
        self.longest_s = 0.0
        """Of all stretches, those that a save has made free to drop included."""
        self.current_s = 0.0

    def note(self, seconds: float) -> None:
        """The stretch under way has lasted this long."""
        self.current_s = seconds

    def add(self, seconds: float, *, must_wait: bool) -> None:
        """`must_wait` if a stop has to wait for the end of such a stretch."""
        self._now += seconds
        self.longest_s = max(self.longest_s, seconds)
        if must_wait:
            alike = [each.ended_at for each in self._stretches if each.seconds >= _ALIKE * seconds]
            new = _Stretch(seconds, self._now, self._now - max(alike, default=self._now))
            self._stretches = [*(each for each in self._stretches if each.seconds > 1.1 * seconds), new]

    @property
    def step_s(self) -> float:
        """The longest stretch that a stop must expect to wait for."""
        expected = (
            each.seconds
            for each in self._stretches
            if self._now - each.ended_at <= _MEMORY * max(each.gap_s, each.seconds)
        )
        return max(expected, default=0.0)

    def to_json(self) -> dict[str, Any]:
        rows = [[each.seconds, self._now - each.ended_at, each.gap_s] for each in self._stretches[:8]]
        return {
            "longest_s": round(max(self.longest_s, self.current_s), 1),
            "stretches": [[round(x, 1) for x in row] for row in rows],
        }

    def load(self, saved: dict[str, Any]) -> None:
        self.longest_s = saved["longest_s"]
        self._stretches = [
            _Stretch(seconds, self._now - age, gap) for seconds, age, gap in saved["stretches"]
        ]
