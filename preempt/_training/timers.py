"""Rank 0's thread that follows the `Deadline`: it stops for the time limit, and gives up on a slow stop."""

from __future__ import annotations

import threading

from preempt._base import threads
from preempt._base.notice import FailureKind
from preempt._job.ending.deadline import Deadline
from preempt._training.coordinator import Coordinator
from preempt._training.finalizer import Finalizer
from preempt._training.lifecycle import Lifecycle
from preempt._training.phases import Finalized, Finished, Joined, StopAgreed
from preempt._training.saver import Saver

_TICK_S = 0.1


class Timers:
    def __init__(
        self, lifecycle: Lifecycle, coordinator: Coordinator, finalizer: Finalizer, saver: Saver
    ) -> None:
        self._lifecycle, self._coordinator = lifecycle, coordinator
        self._finalizer, self._saver = finalizer, saver
        self._deadline = Deadline(lifecycle.job, lifecycle.config.lead_s, spare_end_time=self._spare_end_time)
        self._stopped = threading.Event()
        self._thread = threads.start("deadline", self._run)

    def stop(self) -> None:
        self._stopped.set()
        threads.join(self._thread, 0.5)

    def _sleep(self, seconds: float = _TICK_S) -> bool:
        """Returns whether this rank still needs the timers."""
        life, stopped = self._lifecycle, self._stopped.wait(seconds)
        is_another_rank = life.event(Joined) is not None and life.rank != 0
        return not (stopped or is_another_rank or life.event(Finished) or life.event(Finalized))

    def _run(self) -> None:
        life = self._lifecycle
        while life.rank != 0:  # Until the ranks have joined, that is a guess.
            if not self._sleep():
                return
        if not (self._wait_for_a_stop() and self._wait_until_too_late()):
            return
        self._finalizer.requeue_early()
        while self._saver.is_busy:  # The save may still make it: the kill comes some time after the requeue.
            while self._saver.is_busy and self._sleep():
                pass
            if not self._sleep(5):
                return
        what = "the ranks did not leave the guard" if life.event(StopAgreed) else "no safe point came"
        self._coordinator.report(FailureKind.LATE, f"{what} in time after step {life.gate.steps}")

    def _wait_for_a_stop(self) -> bool:
        life = self._lifecycle
        while not life.stops:
            notice = self._deadline.time_limit_notice(life.pace.step_s, self._saver.save_s)
            if notice is not None and self._sleep(0):
                life.notify(notice)
            if not self._sleep():
                return False
        return True

    def _wait_until_too_late(self) -> bool:
        self._sleep(1.0)  # Most stops are over by then, and need no further query.
        while self._sleep():
            if self._deadline.is_up(self._lifecycle.stops):
                return True
        return False

    def _spare_end_time(self) -> float | None:
        job, channel = self._lifecycle.job, self._lifecycle.channel
        return (channel.end_time() if channel else None) or (job.first_end_time if job else None)
