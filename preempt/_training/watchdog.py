"""The thread that watches a rank while it trains: for dead ranks, dead children and hangs.

It uses neither the disk nor the store, so it keeps running when they hang. `chores.py` has the regular work
that needs the disk.

A *stretch* is the time from one safe point to the next. A stretch that is far longer than usual only puts
the stacks in the log, since it may be a first validation. We end the job in two cases:

- The user has set `hang_timeout_s`, and the stretch is longer than that.
- This rank has waited for another for so long that the timeout of its process group is about to end the job
  anyway. That timeout would name no rank, and on NCCL it aborts the process.
"""

from __future__ import annotations

from preempt._base import stacks, threads
from preempt._base.log import log
from preempt._base.notice import Failure, FailureKind
from preempt._base.threads import Ticker
from preempt._base.waits import waits
from preempt._data.passes import source
from preempt._ranks import stuck
from preempt._ranks.heartbeat import RankWait
from preempt._training.coordinator import RankCoordinator
from preempt._training.phases import Phase
from preempt._training.reporting import OutcomeReporter
from preempt._training.saver import Saver
from preempt._training.signal_handlers import SignalHandlers
from preempt._training.state import AttemptState
from preempt._training.timing import Throttle

_TICK_S = 0.1
_LONGEST_TICK_S = 5 * _TICK_S
"""If two ticks are further apart than this, we assume that the process was suspended in between."""
_TELL_SUPERVISOR_EVERY_S = 0.5
_UNUSUAL_FACTOR = 10
"""A stretch is unusual if it is this many times as long as the longest one before it."""
_AHEAD_OF_TIMEOUT_S = 5.0
"""We end a hung job this long before the timeout of its process group would."""


class Watchdog:
    """The work of the thread `watchdog`. Other threads call only `start` and `ignore_this_stretch`."""

    def __init__(
        self,
        state: AttemptState,
        signals: SignalHandlers,
        coordinator: RankCoordinator,
        reporter: OutcomeReporter,
        saver: Saver,
    ) -> None:
        self._state = state
        self._signals = signals
        self._coordinator = coordinator
        self._reporter = reporter
        self._saver = saver
        self._supervisor_throttle = Throttle()
        self._stretch_point = 0
        """The safe point at which the current stretch began."""
        self._stretch_began_at = 0.0
        self._is_warm = False
        """Whether this attempt's first step is over. That step may compile, so it is not a usual one."""
        self._ignored_point = -1
        """The safe point at which a stretch began for which a stop need not wait."""
        self._stacks_logged_at_point: int | None = None

    def start(self) -> Ticker:
        """Start the thread, and return the object that stops it."""
        return Ticker("watchdog", _TICK_S, self._tick)

    def ignore_this_stretch(self) -> None:
        """A save begins here. A kill before the next safe point then loses nothing, so no stop need wait."""
        self._ignored_point = self._state.gate.point

    def _tick(self) -> None:
        state = self._state
        state.clock.advance(at_most_s=_LONGEST_TICK_S)
        if state.channel is not None and state.channel.is_local:  # A local channel does not use the disk.
            self._signals.take_forwarded_signals()
            if self._supervisor_throttle.is_due(_TELL_SUPERVISOR_EVERY_S):
                self._reporter.tell_supervisor()
        if state.has_seen(Failure):
            return
        self._coordinator.check_liveness()
        stretch_s = self._measure_stretch()
        if stretch_s > 0 and state.is_managed:
            state.pace.note_current(stretch_s)
            self._check_for_a_hang(stretch_s)
            self._stop_if_nothing_to_save(stretch_s)

    def _measure_stretch(self) -> float:
        """Return the time since the last safe point. It is 0 if one has just come, or if we are saving."""
        state = self._state
        is_running = state.phase is Phase.RUNNING
        point = state.gate.point
        stretch_s = state.clock.now() - self._stretch_began_at
        stretch_has_ended = point != self._stretch_point
        if is_running and stretch_has_ended:
            if self._is_warm:
                state.pace.add(stretch_s, must_wait=self._stretch_point != self._ignored_point)
            self._is_warm = state.gate.steps > self._saver.saved_work.first_step
        elif is_running and not self._saver.is_busy:
            return stretch_s
        self._stretch_point = point
        self._stretch_began_at = state.clock.now()
        return 0.0

    # Hangs.

    def _check_for_a_hang(self, stretch_s: float) -> None:
        """No safe point has come for `stretch_s`. Log the stacks or end the job, if that is too long."""
        state = self._state
        hang_timeout_s = state.config.hang_timeout_s
        after = f"after step {state.gate.steps}"
        if hang_timeout_s is not None and stretch_s > hang_timeout_s:
            text = f"no safe point has come for hang_timeout_s={hang_timeout_s:g} {after}"
            self._coordinator.report_failure(FailureKind.HUNG, text)
            return

        standing = self._coordinator.compare_with_neighbour()
        is_unusual = stretch_s > self._longest_usual_stretch_s()
        if is_unusual:
            self._log_stacks_once(f"no safe point has come for {stretch_s:.0f} s {after}", standing)
        if not _is_about_to_time_out(standing):
            return
        # A wait at our own safe point has no timeout, so the other rank may just be doing long work. We end
        # it only if that is unusual, and if the user has not said how long is too long.
        is_too_long_for_a_safe_point = is_unusual and hang_timeout_s is None
        if is_too_long_for_a_safe_point or not standing.at_a_safe_point:
            text = (
                f"{state.rank_name} has waited for {standing.waits_for} for {standing.waited_s:.0f} s "
                f"{after}, and its group's timeout is {standing.timeout_s:g} s"
            )
            self._coordinator.report_failure(FailureKind.HUNG, text)

    def _longest_usual_stretch_s(self) -> float:
        """Return the length above which a stretch may be a hang."""
        least_s = waits.stall_s
        if not self._is_warm:  # The first stretch may have a compilation in it.
            least_s *= _UNUSUAL_FACTOR
        return max(_UNUSUAL_FACTOR * self._state.pace.longest_s, least_s)

    def _log_stacks_once(self, finding: str, standing: RankWait) -> None:
        """Log this rank's stacks once in a stretch, if it is rank 0 or the one for which the others wait."""
        state = self._state
        is_of_interest = standing.is_behind or state.rank == 0
        if not is_of_interest or self._stacks_logged_at_point == state.gate.point:
            return
        self._stacks_logged_at_point = state.gate.point
        longest_s = state.pace.longest_s
        if longest_s:
            finding += f", where {longest_s:.1f} s was the longest so far"
        if standing.is_behind:
            who = f"The others wait for {state.rank_name}, which"
        else:
            who = f"Rank {state.rank} ({state.host})"
        # We use another thread, because a stack shows source lines, and their disk may be what hangs.
        threads.start("stacks", lambda: log.warning("%s. %s is at:\n%s", finding, who, stacks.dump()))

    # A stop that needs no safe point.

    def _stop_if_nothing_to_save(self, stretch_s: float) -> None:
        """Obey a stop at once, if no safe point is near and no step has come since the checkpoint."""
        state = self._state
        if not state.stops or state.gate.steps != self._saver.saved_work.saved_step:
            return
        reason = self._why_no_safe_point_is_near(stretch_s)
        if reason is None:
            return
        independent_ranks = self._coordinator.independent_ranks
        if independent_ranks is not None:
            independent_ranks.settle()
            if not independent_ranks.all_settled:  # Some other rank still has work to save.
                return
        self._coordinator.report_failure(FailureKind.NOTHING_TO_SAVE, reason)

    def _why_no_safe_point_is_near(self, stretch_s: float) -> str | None:
        """Return what keeps this rank from its next safe point, if we know the reason."""
        # After a resume, some loaders must go through their earlier batches again to find their place.
        replay = source.replay_under_way()
        if replay and replay.is_long():
            return f"loader {replay.name!r} was still being replayed"
        if self._coordinator.independent_ranks is None:
            return None
        if stretch_s > waits.gate_s and stuck.in_a_collective():
            return f"{self._state.rank_name} had ended its loop, and was waiting for the others"
        return None


def _is_about_to_time_out(standing: RankWait) -> bool:
    """Whether this rank has waited for another for almost the whole timeout of its process group."""
    margin_s = min(_AHEAD_OF_TIMEOUT_S, standing.timeout_s / 10)
    return standing.waited_s >= standing.timeout_s - margin_s
