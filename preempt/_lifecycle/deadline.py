"""Rank 0's timers: when to stop for the time limit, and when to stop waiting for a stop.

One thread waits for both in turn. It asks Slurm at the start, when a timer is about to fire, and when a
stop is slow. It never polls.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import time

from preempt import _threads
from preempt._lifecycle.coordinator import Coordinator
from preempt._lifecycle.countdown import Countdown
from preempt._lifecycle.finalize import Finalizer
from preempt._lifecycle.lifecycle import Lifecycle
from preempt._lifecycle.phases import Finalized, Finished, Joined, StopAgreed
from preempt._lifecycle.saver import Saver
from preempt._log import log
from preempt._scheduler import Job, JobInfo, JobState
from preempt._waits import waits
from preempt.notice import Cause, FailureKind, Notice

_TICK_S = 0.1


def margin_s(lead_s: float, allotted_s: float, step_s: float, save_s: float) -> float:
    """How long before the time limit to stop. A short job keeps half of its time for training."""
    needed_s = 1.5 * (step_s + save_s) + 3
    return max(min(lead_s, allotted_s / 2), min(needed_s, 0.9 * allotted_s))


@functools.cache
def _first_query(job: Job) -> tuple[JobInfo, float]:
    """Once a process, so that a script of many short trainings does not poll Slurm."""
    return job.query(time.time()), time.time()


class Deadline:
    def __init__(
        self,
        lifecycle: Lifecycle,
        coordinator: Coordinator,
        finalizer: Finalizer,
        saver: Saver,
    ) -> None:
        self._lifecycle, self._coordinator, self._finalizer = lifecycle, coordinator, finalizer
        self._saver = saver
        self._stopped = threading.Event()
        self._thread = _threads.start("deadline", self._run)

    def stop(self) -> None:
        self._stopped.set()
        _threads.join(self._thread, 0.5)

    def _sleep(self, seconds: float = _TICK_S) -> bool:
        """Returns whether this rank still needs the timers."""
        life, stopped = self._lifecycle, self._stopped.wait(seconds)
        return not (
            stopped or life.event(Finished) or life.event(Finalized) or (life.event(Joined) and life.rank)
        )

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
        life, job = self._lifecycle, self._lifecycle.job
        info, began = _first_query(job) if job else (JobInfo(JobState.NO_SLURM), 0.0)
        retries = [began + pause_s for pause_s in waits.query_retries_s]
        while not life.stops:
            end = self._end_time(info)
            if job and info.state is JobState.UNKNOWN and retries and time.time() >= retries[0]:
                _first_query.cache_clear()
                info, _ = _first_query(job)
                del retries[0]
                if info.state is JobState.UNKNOWN and end is None and len(retries) == 2:
                    log.warning(
                        "Slurm cannot be asked for the time limit, so only --signal protects against it"
                    )
            if job and end is not None:
                margin = margin_s(life.config.lead_s, end - began, life.pace.step_s, self._saver.save_s)
                if time.time() >= end - margin:
                    info = job.query(time.time())
                    extended = info.state is JobState.RUNNING and (info.end_time or math.inf) > end + 1
                    if not extended and self._sleep(0):
                        left_s = max(end - time.time(), 0)
                        life.notify(Notice(Cause.DEADLINE, f"{left_s:.0f} s left of the time limit"))
            if not self._sleep():
                return False
        return True

    def _wait_until_too_late(self) -> bool:
        life = self._lifecycle
        countdown = Countdown(life.job, life.config.lead_s, query=self._query)
        self._sleep(1.0)  # Most stops are over by then, and need no further query.
        while self._sleep():
            if countdown.is_up(life.stops):
                return True
        return False

    def _query(self, since: float) -> JobInfo:
        job = self._lifecycle.job
        info = job.query(since) if job else JobInfo(JobState.NO_SLURM)
        return dataclasses.replace(info, end_time=self._end_time(info))

    def _end_time(self, info: JobInfo) -> float | None:
        job, channel = self._lifecycle.job, self._lifecycle.channel
        if job is None or info.state is not JobState.UNKNOWN:
            return info.end_time
        # Neither follows a change of the limit, so they serve only where Slurm cannot be asked.
        return (channel.end_time() if channel else None) or job.first_end_time
