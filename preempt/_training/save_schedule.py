"""When the next periodic save is due, as rank 0 sees it.

Where the user has set no interval, it follows from what a save costs: the time for which training stands
still, and the time that the steps lose while it is written behind them.
"""

from __future__ import annotations

import collections
import dataclasses
import statistics
import time

from preempt._base.waits import waits
from preempt.config import Config

_DISK_SHARE = 0.1
"""Of the time, in which one job may be writing to the shared disk."""


def interval_s(overhead: float, cost_s: float, write_s: float, longest_s: float) -> float:
    """From the end of one save to the start of the next."""
    cheap_enough_s = max(cost_s / overhead, write_s / _DISK_SHARE - write_s)
    return min(max(cheap_enough_s, waits.save_gap_s), longest_s)


@dataclasses.dataclass(frozen=True)
class _Moment:
    at: float
    steps: int


class SaveSchedule:
    """The training thread and a save's thread tell it what happens, and a ticker calls `tick`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._costs: collections.deque[float] = collections.deque(maxlen=3)
        self._write_s = 0.0
        self._failures = 0
        self._ended_at: float | None = None
        """Of the last save. None while one is under way, or has been asked for."""
        self._quiet_since: _Moment | None = None
        self._step_s = 0.0
        """The mean, between the last two saves."""
        self._began: _Moment | None = None
        """A save whose cost is not known yet."""
        self._stall_s = 0.0
        self._steps = 0

    @property
    def cost_s(self) -> float | None:
        return statistics.median_low(self._costs) if self._costs else None

    def start(self, steps: int, cost_s: float | None, write_s: float) -> None:
        """With the figures of the attempt before."""
        self._costs.extend([] if cost_s is None else [cost_s])
        self._steps, self._write_s = steps, write_s
        self.restart()

    def restart(self) -> None:
        self._ended_at = time.monotonic()

    def on_begin(self, steps: int, stall_s: float) -> None:
        """Training goes on, after it has stood still for a periodic save."""
        now, quiet = time.monotonic(), self._quiet_since
        if quiet is not None and steps > quiet.steps:
            self._step_s = (now - stall_s - quiet.at) / (steps - quiet.steps)
        self._steps, self._stall_s, self._ended_at = steps, stall_s, None
        self._began, self._quiet_since = _Moment(now, steps), None

    def on_end(self, write_s: float | None) -> None:
        """`write_s` is the whole save's time, or None if it has failed."""
        self._failures = 0 if write_s is not None else self._failures + 1
        self._write_s = self._write_s if write_s is None else write_s
        self.restart()

    def tick(self, steps: int, *, put_off: bool = False) -> bool:
        """Whether a save is due. True once for each. `put_off` leaves out those that nobody has asked for."""
        now, ended_at, config = time.monotonic(), self._ended_at, self._config
        if steps != self._steps and ended_at is not None:
            self._measure(_Moment(now, steps))
        self._steps = steps
        if ended_at is None or (gap_s := config.save_every_s) is None:
            return False
        if config.adapts_interval and config.save_overhead and not put_off:
            usual_s = interval_s(config.save_overhead, self.cost_s or 0.0, self._write_s, gap_s)
            gap_s = min(usual_s * 2 ** min(self._failures, 20), gap_s)
        if now - ended_at < gap_s:
            return False
        self._ended_at = None
        return True

    def _measure(self, now: _Moment) -> None:
        """A step has just ended, and no save is under way."""
        if (began := self._began) is not None and not self._failures:
            drag_s = now.at - began.at - (now.steps - began.steps) * self._step_s
            # A validation may have come in between, and no write holds training up for longer than it lasts.
            self._costs.append(self._stall_s + max(min(drag_s, self._write_s - self._stall_s), 0.0))
        self._began, self._quiet_since = None, self._quiet_since or now
