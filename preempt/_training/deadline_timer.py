"""The thread on rank 0 that keeps track of how much time the job has left.

It does three things, one after the other:

1. If the time limit comes near and no signal has stopped the job, it asks for a stop.
2. If a stop is still not complete when Slurm is about to kill the job, it requeues the job at once.
3. If the ranks have still not left the guard after that, it reports a failure, which ends them.

The class `Deadline` in `_job/ending/deadline.py` works out when those moments are.
"""

from __future__ import annotations

import threading

from preempt._base import threads
from preempt._base.notice import FailureKind
from preempt._job.ending.deadline import Deadline
from preempt._training.coordinator import RankCoordinator
from preempt._training.phases import Finalized, Finished, Joined, StopAgreed
from preempt._training.requeuer import Requeuer
from preempt._training.saver import Saver
from preempt._training.state import AttemptState

_TICK_S = 0.1
_USUAL_STOP_S = 1.0
"""Most stops are over in this time, and we need not ask Slurm about them."""
_TIME_TO_LEAVE_S = 5.0
"""After a late save has ended, the ranks get this long to leave the guard."""


class DeadlineTimer:
    """The work of the thread `deadline`.

    Each method whose name begins with `_wait` returns False if the timer is no longer needed.
    """

    def __init__(
        self, state: AttemptState, coordinator: RankCoordinator, saver: Saver, requeuer: Requeuer
    ) -> None:
        self._state = state
        self._coordinator = coordinator
        self._saver = saver
        self._requeuer = requeuer
        self._deadline = Deadline(state.job, state.config.lead_s, spare_end_time=self._end_time_without_slurm)
        self._is_stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = threads.start("deadline", self._run)

    def stop(self) -> None:
        self._is_stopped.set()
        threads.join(self._thread, 0.5)

    def _run(self) -> None:
        if not self._wait_to_be_rank_0():
            return
        if not self._wait_for_a_stop():
            return
        if not self._wait_until_the_kill_is_near():
            return
        self._requeuer.requeue_early()
        if not self._wait_for_the_save():
            return
        state = self._state
        problem = "the ranks did not leave the guard" if state.has_seen(StopAgreed) else "no safe point came"
        self._coordinator.report_failure(FailureKind.LATE, f"{problem} in time after step {state.gate.steps}")

    def _wait_to_be_rank_0(self) -> bool:
        """Until the ranks have joined, our rank is a guess. So any rank may yet turn out to be rank 0."""
        while self._state.rank != 0:
            if not self._wait():
                return False
        return True

    def _wait_for_a_stop(self) -> bool:
        """Wait until something asks for a stop. If the time limit comes near first, ask for one."""
        state = self._state
        while not state.stops:
            notice = self._deadline.time_limit_notice(state.pace.step_s, self._saver.saved_work.save_s)
            # That call may have waited for Slurm, and training may have finished meanwhile.
            if notice is not None and self._is_needed():
                state.notify(notice)
            if not self._wait():
                return False
        return True

    def _wait_until_the_kill_is_near(self) -> bool:
        self._wait(_USUAL_STOP_S)
        while self._wait():
            if self._deadline.is_up(self._state.stops):
                return True
        return False

    def _wait_for_the_save(self) -> bool:
        """A save that is under way may still succeed, because the kill comes some time after the requeue."""
        while self._saver.is_busy:
            while self._saver.is_busy and self._wait():
                pass
            if not self._wait(_TIME_TO_LEAVE_S):
                return False
        return True

    def _wait(self, seconds: float = _TICK_S) -> bool:
        self._is_stopped.wait(seconds)
        return self._is_needed()

    def _is_needed(self) -> bool:
        state = self._state
        if self._is_stopped.is_set():
            return False
        if state.has_seen(Joined) and state.rank != 0:
            return False
        return not (state.has_seen(Finished) or state.has_seen(Finalized))

    def _end_time_without_slurm(self) -> float | None:
        """Return the job's end time for a process that cannot ask Slurm, as in a container."""
        state = self._state
        if state.channel is not None:
            told_by_supervisor = state.channel.end_time()
            if told_by_supervisor:
                return told_by_supervisor
        return state.job.first_end_time if state.job else None
