"""Rank 0's timers: when to stop for the time limit, and when to stop waiting for a stop."""

from __future__ import annotations

import functools
import math
import os
import threading
import time
from collections.abc import Callable

from preempt import _threads
from preempt._lifecycle.attempt import Attempt
from preempt._log import log
from preempt._waits import waits
from preempt.notice import Cause, Notice
from preempt.slurm.client import kill_wait_s
from preempt.slurm.job import BEING_KILLED, Job, JobInfo, JobState

_TICK_S = 0.1


def margin_s(lead_s: float, allotted_s: float, step_s: float, save_s: float) -> float:
    """How long before the time limit to stop. A short job keeps half of its time for training."""
    needed_s = 1.5 * (step_s + save_s) + 3
    return max(min(lead_s, allotted_s / 2), min(needed_s, 0.9 * allotted_s))


def give_up_at(
    stops: dict[Cause, Notice], view: JobInfo, lead_s: float, kill_wait: Callable[[], float]
) -> float:
    """The last moment at which a job that was asked to stop can still be requeued."""
    latest = max(notice.at for notice in stops.values())
    if view.standing in BEING_KILLED:
        wait_s = kill_wait()
        return latest + wait_s - min(5.0, wait_s / 3)
    moment = math.inf
    if view.end_time is not None:
        moment = view.end_time - min(10.0, max(view.end_time - latest, 0) / 4)
    elif Cause.WARNING in stops:
        moment = stops[Cause.WARNING].at + lead_s
    if Cause.TERMINATED in stops and view.standing is not JobState.PREEMPTED:
        moment = min(moment, stops[Cause.TERMINATED].at + lead_s)
    return moment


@functools.cache
def _first_look(job: Job) -> tuple[JobInfo, float]:
    """Once a process, so that a script of many short trainings does not poll Slurm."""
    return job.query(time.time()), time.time()


class Deadline:
    """Asks Slurm at the start, when a timer is about to fire, and when a stop is slow. It never polls."""

    def __init__(self, attempt: Attempt, step_s: Callable[[], float], too_late: Callable[[], None]) -> None:
        self._attempt = attempt
        self._step_s = step_s
        self._too_late = too_late
        self._stopped = threading.Event()
        self._thread = _threads.start("deadline", self._run)

    def stop(self) -> None:
        self._stopped.set()
        _threads.join(self._thread, 0.5)

    def _run(self) -> None:
        if self._wait_for_a_stop() and self._wait_until_too_late():
            # A save may still make it: the kill comes some time after the requeue's SIGTERM.
            while self._attempt.saving:
                self._attempt.requeue_early()
                while self._attempt.saving and not self._stopped.wait(_TICK_S):
                    pass
                if self._stopped.wait(5):
                    return
            self._too_late()

    def _wait_for_a_stop(self) -> bool:
        attempt, job = self._attempt, self._attempt.job
        view, began = _first_look(job) if job else (JobInfo(JobState.NO_SLURM), 0.0)
        retries = [began + pause_s for pause_s in waits.query_retries_s]
        while not attempt.stops:
            end = self._end_time(view)
            if (
                job is not None
                and view.standing is JobState.UNKNOWN
                and retries
                and time.time() >= retries[0]
            ):
                _first_look.cache_clear()
                view, _ = _first_look(job)
                del retries[0]
                if view.standing is JobState.UNKNOWN and end is None and len(retries) == 2:
                    log.warning(
                        "Slurm cannot be asked for the time limit, so only --signal protects against it"
                    )
            if end is not None and job is not None:
                margin = margin_s(attempt.config.lead_s, end - began, self._step_s(), attempt.save_s)
                if time.time() >= end - margin:
                    view = job.query(time.time())
                    extended = view.standing is JobState.RUNNING and (view.end_time or math.inf) > end + 1
                    if not extended and not self._stopped.is_set():
                        attempt.notify(
                            Notice(
                                Cause.DEADLINE, f"{max(end - time.time(), 0):.0f} s left of the time limit"
                            )
                        )
            if self._stopped.wait(_TICK_S):
                return False
        return True

    def _wait_until_too_late(self) -> bool:
        known: set[Cause] = set()
        moment = math.inf
        if self._stopped.wait(1.0):  # Most stops are over by now, and need no further query.
            return False
        while not self._stopped.wait(_TICK_S):
            due = time.time() >= moment
            if due or known != self._attempt.stops.keys():
                stops, job = dict(self._attempt.stops), self._attempt.job
                view = (
                    job.query(min(stop.at for stop in stops.values())) if job else JobInfo(JobState.NO_SLURM)
                )
                view = JobInfo(view.standing, self._end_time(view))
                known, moment = set(stops), give_up_at(stops, view, self._attempt.config.lead_s, kill_wait_s)
                if due and time.time() >= moment:
                    return True
        return False

    def _end_time(self, view: JobInfo) -> float | None:
        if view.standing is not JobState.UNKNOWN:
            return view.end_time
        # Neither follows a change of the limit, so they serve only where Slurm cannot be asked.
        told = self._attempt.channel and self._attempt.channel.end_time()
        inherited = os.environ.get("SLURM_JOB_END_TIME", "")
        return told or (float(inherited) if inherited.isdigit() else None)
