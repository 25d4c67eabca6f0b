"""Finding a job whose ranks are all alive, and that makes no progress.

A stretch far beyond the usual ones only draws the stacks into the log: it may be a first validation. The job
is ended once a rank has waited for another so long that its group's timeout is about to end it anyway. That
timeout names no rank, and on NCCL it aborts the process.
"""

from __future__ import annotations

from preempt._base import stacks, threads
from preempt._base.log import log
from preempt._base.notice import FailureKind
from preempt._base.waits import waits
from preempt._training.coordinator import Coordinator
from preempt._training.lifecycle import Lifecycle

_FAR = 10
_AHEAD_OF_TIMEOUT_S = 5.0


class HangWatch:
    """For the watchdog's thread."""

    def __init__(self, lifecycle: Lifecycle, coordinator: Coordinator) -> None:
        self._lifecycle, self._coordinator = lifecycle, coordinator
        self._shown_at: int | None = None

    def check(self, stretch_s: float, *, is_first: bool) -> None:
        """No safe point has come for `stretch_s`. The first stretch may have a compilation in it."""
        life, limit_s = self._lifecycle, self._lifecycle.config.hang_timeout_s
        after = f"after step {life.gate.steps}"
        if limit_s is not None and stretch_s > limit_s:
            text = f"no safe point has come for hang_timeout_s={limit_s:g} {after}"
            return self._coordinator.report(FailureKind.HUNG, text)
        standing = self._coordinator.standing()
        far_s = max(_FAR * life.pace.longest_s, waits.stall_s * (_FAR if is_first else 1))
        if stretch_s > far_s and self._shown_at != life.gate.point and (standing.is_behind or not life.rank):
            self._shown_at = life.gate.point
            self._show(f"no safe point has come for {stretch_s:.0f} s {after}", standing.is_behind)
        timeout_s = standing.timeout_s
        if standing.waited_s < timeout_s - min(_AHEAD_OF_TIMEOUT_S, timeout_s / 10):
            return None
        if not standing.at_a_safe_point or (stretch_s > far_s and limit_s is None):
            text = (
                f"{life.name} has waited for {standing.waits_for} for {standing.waited_s:.0f} s {after}, "
                f"and its group's timeout is {timeout_s:g} s"
            )
            self._coordinator.report(FailureKind.HUNG, text)
        return None

    def _show(self, finding: str, is_behind: bool) -> None:
        life = self._lifecycle
        usual = (
            f", where {longest_s:.1f} s was the longest so far" if (longest_s := life.pace.longest_s) else ""
        )
        who = f"The others wait for {life.name}, which" if is_behind else f"Rank {life.rank} ({life.host})"
        # On a thread, as the stacks come from source files, on a disk that may be what hangs.
        threads.start(
            "stacks", lambda: log.warning("%s%s. %s is at:\n%s", finding, usual, who, stacks.dump())
        )
