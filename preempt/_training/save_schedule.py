"""Says when the next periodic save is due.

If the user has set no interval, we choose one, so that saving costs the share `save_overhead` of the time.
A save costs time in two ways. First, training stands still while the state is copied; we call that the
*stall*. Second, the steps run more slowly while the copy is written in the background. We measure both.
"""

from __future__ import annotations

import collections
import dataclasses
import statistics
import time

from preempt._base.waits import waits
from preempt.config import Config

_DISK_SHARE = 0.1
"""One job may be writing to the shared disk for this share of the time."""
_MOST_DOUBLINGS = 20
"""Each failed save doubles the interval. This limit only keeps the number from overflowing."""


def interval_s(overhead: float, cost_s: float, write_s: float, longest_s: float) -> float:
    """Return the time from the end of one save to the start of the next.

    Args:
        overhead: The share of the time that saves may cost.
        cost_s: The training time that one save costs.
        write_s: How long one save takes in all.
        longest_s: The upper limit for the result.
    """
    cheap_for_training_s = cost_s / overhead
    fair_to_the_disk_s = write_s / _DISK_SHARE - write_s
    return min(max(cheap_for_training_s, fair_to_the_disk_s, waits.save_gap_s), longest_s)


@dataclasses.dataclass(frozen=True)
class _Moment:
    """A time on the monotonic clock, and the step count at that time."""

    at: float
    steps: int


class SaveSchedule:
    """Measures what saves cost, and says when the next one is due.

    The training thread and the thread of a background save tell it what happens. The thread `chores` calls
    `tick` several times a second. It does so on rank 0 only, unless the ranks are independent.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._steps = 0
        """The step count when we last looked."""
        self._interval_began_at: float | None = None
        """When the last save ended. It is None while a save is under way, or has been asked for."""
        self._failures_in_a_row = 0
        self._recent_costs_s: collections.deque[float] = collections.deque(maxlen=3)
        self._write_s = 0.0
        """How long the last save took in all."""
        self._stall_s = 0.0
        """How long training stood still for the last save."""
        self._unmeasured_save: _Moment | None = None
        """When training went on after that stall, as long as the cost of that save is not known."""
        self._undisturbed_since: _Moment | None = None
        """The end of the first step after the last save."""
        self._undisturbed_step_s = 0.0
        """The mean time of a step between the last two saves."""

    @property
    def cost_s(self) -> float | None:
        """The training time that a save typically costs, or None if that is not known yet."""
        if not self._recent_costs_s:
            return None
        return statistics.median_low(self._recent_costs_s)

    def start(self, steps: int, cost_s: float | None, write_s: float) -> None:
        """Begin the first interval. `cost_s` and `write_s` are what the attempt before has measured."""
        if cost_s is not None:
            self._recent_costs_s.append(cost_s)
        self._steps = steps
        self._write_s = write_s
        self.restart_interval()

    def restart_interval(self) -> None:
        """Count the time to the next periodic save from now."""
        self._interval_began_at = time.monotonic()

    def on_begin(self, steps: int, stall_s: float) -> None:
        """A periodic save has begun, and training goes on after it has stood still for `stall_s`."""
        now = time.monotonic()
        since = self._undisturbed_since
        if since is not None and steps > since.steps:
            self._undisturbed_step_s = (now - stall_s - since.at) / (steps - since.steps)
        self._steps = steps
        self._stall_s = stall_s
        self._interval_began_at = None
        self._unmeasured_save = _Moment(now, steps)
        self._undisturbed_since = None

    def on_end(self, write_s: float | None) -> None:
        """A save has ended. `write_s` is how long it took in all, or None if it has failed."""
        if write_s is None:
            self._failures_in_a_row += 1
        else:
            self._failures_in_a_row = 0
            self._write_s = write_s
        self.restart_interval()

    def tick(self, steps: int, *, put_off: bool = False) -> bool:
        """Return whether a save is due. The answer is true once for each save.

        With `put_off`, we wait for the full `save_every_s`, and not for a shorter interval of our own choice.
        """
        now = time.monotonic()
        began_at = self._interval_began_at
        if steps != self._steps and began_at is not None:
            self._measure(_Moment(now, steps))
        self._steps = steps
        if began_at is None:
            return False
        wanted_s = self._wanted_interval_s(put_off=put_off)
        if wanted_s is None or now - began_at < wanted_s:
            return False
        self._interval_began_at = None
        return True

    def _wanted_interval_s(self, *, put_off: bool) -> float | None:
        """Return the time to leave between two saves, or None if saves by the clock are turned off."""
        config = self._config
        longest_s = config.save_every_s
        if longest_s is None:
            return None
        if put_off or not config.adapts_interval:
            return longest_s
        assert config.save_overhead is not None
        usual_s = interval_s(config.save_overhead, self.cost_s or 0.0, self._write_s, longest_s)
        backoff = 2.0 ** min(self._failures_in_a_row, _MOST_DOUBLINGS)
        return min(usual_s * backoff, longest_s)

    def _measure(self, now: _Moment) -> None:
        """A step has just ended, and no save is under way. Work out the cost of the last save, once."""
        began = self._unmeasured_save
        if began is not None and self._failures_in_a_row == 0:
            usual_s = (now.steps - began.steps) * self._undisturbed_step_s
            slowdown_s = now.at - began.at - usual_s
            # A validation may be part of that time. A write cannot cost more time than it lasts.
            slowdown_s = min(slowdown_s, self._write_s - self._stall_s)
            self._recent_costs_s.append(self._stall_s + max(slowdown_s, 0.0))
        self._unmeasured_save = None
        if self._undisturbed_since is None:
            self._undisturbed_since = now
