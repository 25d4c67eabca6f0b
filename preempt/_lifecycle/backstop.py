"""Ending a job that no guard ends: before the first, between two, after the last, or when one has died.

A supervisor and a process's `cover` both use this. The outcome comes from the same `finalize` as a guard's.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from preempt import _threads
from preempt._lifecycle.countdown import Countdown
from preempt._outcome import ExitContext
from preempt._run import run_dir, starts
from preempt._run.files import once
from preempt._scheduler import Job, JobInfo, JobState
from preempt._waits import waits
from preempt.config import Config
from preempt.notice import Cause, FailureKind, Notice
from preempt.sync import group

_ENDS_UNLESS_REQUEUED = (JobState.PREEMPTED, JobState.TIME_LIMIT)


class Backstop:
    """After a stop signal, waits on a thread for as long as Slurm will, and then calls `on_time_up`.

    It leaves alone a job that Slurm is not ending, and calls `otherwise` with its state. A warning thus costs
    no time: the work may yet be done before the limit, and Slurm's SIGTERM still leaves time to requeue.
    """

    def __init__(
        self,
        job: Job,
        lead_s: float,
        stops: Callable[[], dict[Cause, Notice]],
        on_time_up: Callable[[], object],
        otherwise: Callable[[JobState], object] = lambda _state: None,
        *,
        reserve: float = 1.0,
        delay_s: float = 0.0,
    ) -> None:
        self._job, self._lead_s, self._reserve, self._delay_s = job, lead_s, reserve, delay_s
        self._stops, self._on_time_up, self._otherwise = stops, on_time_up, otherwise
        self._news, self._closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        """A signal has come."""
        self._news.set()
        self._thread = self._thread or _threads.start("backstop", self._run)

    def close(self) -> None:
        self._closed.set()
        self._news.set()

    def _run(self) -> None:
        while self._news.wait() and not self._closed.wait(self._delay_s):
            self._news.clear()
            countdown = Countdown(self._job, self._lead_s, reserve=self._reserve, query=self._query)
            while not (self._news.is_set() or self._closed.is_set()) and (stops := self._stops()):
                is_up, info = countdown.is_up(stops), countdown.info
                if not (self._stops() and not self._closed.is_set()):  # A guard has come meanwhile.
                    break
                if info.state not in _ENDS_UNLESS_REQUEUED and not info.silent:
                    self._otherwise(info.state)
                    break
                if is_up and (Cause.TERMINATED in stops or info.state in _ENDS_UNLESS_REQUEUED):
                    self._on_time_up()
                    break
                self._news.wait(5.0 if is_up else 0.1)

    def _query(self, since: float) -> JobInfo:
        return _shared_query(self._job, self._stops(), since)


def is_being_ended(job: Job, stops: dict[Cause, Notice]) -> bool:
    """Whether Slurm has preempted the job, or its time is over."""
    info = _shared_query(job, stops, min(stop.at for stop in stops.values()), waits.controller_s)
    return info.state in (*_ENDS_UNLESS_REQUEUED, JobState.REQUEUED)


def _shared_query(job: Job, stops: dict[Cause, Notice], since: float, patience_s: float = 0.0) -> JobInfo:
    """Slurm signals all ranks at once. The first asks for itself, and one of the others for all of them."""
    if group.likely_rank() == 0:
        return job.query(since, patience_s)
    which = "-".join(["state", *sorted(stops), str(int(time.time()) // 3)])
    answer = once(run_dir.requeue_marker(job, which), lambda: vars(job.query(since, patience_s)))
    return JobInfo(**{**answer, "state": JobState(answer["state"])})


def context_outside_guard(
    job: Job | None, config: Config, notice: Notice | None, failure: FailureKind | None, *, stalled: bool
) -> ExitContext:
    """`stalled` if this start is known to have saved no new step."""
    stalls = starts.stalls(job) + 1 if stalled else 0
    return ExitContext(
        notice, failure, config.requeue, config.max_requeues, run_dir.restart_number(job), stalls
    )
