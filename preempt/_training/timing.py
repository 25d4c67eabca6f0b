"""Three small tools that measure time for the background threads: `AwakeClock`, `Throttle` and `Pace`."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

_SIMILAR_LENGTH = 0.7
"""An earlier stretch counts as the same kind of work if it took at least this share of the new one's time."""
_CLEARLY_LONGER = 1.1
"""An earlier stretch is remembered beside a new one only if it was longer by this factor."""
_PERIODS_REMEMBERED = 3
"""A stretch is no longer expected when this many of its periods have passed without it."""
_MOST_STRETCHES_STORED = 8


class AwakeClock:
    """Counts the seconds for which this process has been running.

    Slurm can suspend a job for hours. By an ordinary clock, every rank would seem dead or hung after that.
    This clock moves only when the watchdog's thread advances it, and then by a limited amount.
    """

    def __init__(self) -> None:
        self._awake_s = 0.0
        self._advanced_at = time.monotonic()

    def now(self) -> float:
        return self._awake_s

    def advance(self, at_most_s: float) -> None:
        """Add the time since the last call, but no more than `at_most_s`."""
        now = time.monotonic()
        self._awake_s += min(now - self._advanced_at, at_most_s)
        self._advanced_at = now


class Throttle:
    """Lets a loop that runs often do one of its tasks less often."""

    def __init__(self) -> None:
        self._next_at = 0.0

    def is_due(self, interval_s: float) -> bool:
        """Return True at the first call, and from then on at most once in `interval_s`."""
        if time.monotonic() < self._next_at:
            return False
        self._next_at = time.monotonic() + interval_s
        return True


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """The time from one safe point to the next."""

    seconds: float
    ended_at: float
    """When it ended, in seconds of training."""
    gap_s: float
    """The time since the last stretch that was about as long. It is 0 if there was none."""


class Pace:
    """Learns how long the stretches between two safe points are, over all the attempts of a run.

    A stop has to wait for the next safe point, so the deadline timer must know how long that can take. Most
    stretches are single steps. A long stretch that comes regularly, as a validation does, is expected again
    until it is far overdue. A long stretch that came only once was a stall, and is soon forgotten.
    """

    def __init__(self) -> None:
        self._trained_s = 0.0
        """The sum of all stretches, which serves as this class's clock."""
        self._stretches: list[_Stretch] = []
        """The stretches worth remembering. Each is later and clearly shorter than the one before it."""
        self.longest_s = 0.0
        """The longest of all stretches, also of those for which a stop need not wait."""
        self.current_s = 0.0
        """How long the stretch under way has lasted so far."""

    def note_current(self, seconds: float) -> None:
        self.current_s = seconds

    def add(self, seconds: float, *, must_wait: bool) -> None:
        """Learn from a stretch that has ended. `must_wait` says whether a stop had to wait for its end."""
        self._trained_s += seconds
        self.longest_s = max(self.longest_s, seconds)
        if not must_wait:
            return
        similar = [each for each in self._stretches if each.seconds >= _SIMILAR_LENGTH * seconds]
        last_similar_at = max((each.ended_at for each in similar), default=self._trained_s)
        newest = _Stretch(seconds, ended_at=self._trained_s, gap_s=self._trained_s - last_similar_at)
        longer = [each for each in self._stretches if each.seconds > _CLEARLY_LONGER * seconds]
        self._stretches = [*longer, newest]

    @property
    def step_s(self) -> float:
        """The longest stretch that a stop must expect to wait for."""
        return max((each.seconds for each in self._stretches if self._is_expected(each)), default=0.0)

    def _is_expected(self, stretch: _Stretch) -> bool:
        period_s = max(stretch.gap_s, stretch.seconds)
        return self._trained_s - stretch.ended_at <= _PERIODS_REMEMBERED * period_s

    def to_json(self) -> dict[str, Any]:
        """Return what has been learned, for the run's record."""
        rows = []
        for stretch in self._stretches[:_MOST_STRETCHES_STORED]:
            age_s = self._trained_s - stretch.ended_at
            rows.append([round(stretch.seconds, 1), round(age_s, 1), round(stretch.gap_s, 1)])
        return {"longest_s": round(max(self.longest_s, self.current_s), 1), "stretches": rows}

    def load(self, saved: dict[str, Any]) -> None:
        """Go on from what `to_json` returned in an earlier attempt."""
        self.longest_s = saved["longest_s"]
        self._stretches = [
            _Stretch(seconds, self._trained_s - age_s, gap_s) for seconds, age_s, gap_s in saved["stretches"]
        ]
