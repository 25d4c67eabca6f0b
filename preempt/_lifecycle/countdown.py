"""How long a job that was asked to stop has left before it must be requeued, saved or not."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable

from preempt._scheduler import BEING_KILLED, Job, JobInfo, JobState
from preempt.notice import Cause, Notice

_RETRY_S = 2.0


def give_up_at(
    stops: dict[Cause, Notice],
    info: JobInfo,
    lead_s: float,
    kill_wait: Callable[[], float],
    reserve: float = 1.0,
) -> float:
    """The last moment at which the job can still be requeued. `reserve` scales the time kept for that."""
    latest = max(notice.at for notice in stops.values())
    if info.state in BEING_KILLED:
        wait_s = kill_wait()
        return latest + wait_s - reserve * min(5.0, wait_s / 3)
    moment, patience_s = math.inf, lead_s / reserve
    if info.end_time is not None:
        moment = info.end_time - reserve * min(10.0, max(info.end_time - latest, 0) / 4)
    elif info.state is JobState.PREEMPTED:
        moment = latest + patience_s
    elif Cause.WARNING in stops:
        moment = stops[Cause.WARNING].at + patience_s
    if Cause.TERMINATED in stops and info.state is not JobState.PREEMPTED:
        moment = min(moment, stops[Cause.TERMINATED].at + patience_s)
    return moment


class Countdown:
    """Asks Slurm when a new kind of stop arrives, and once more before it says that the time is up.

    Several may watch one job. The one with the largest `reserve` is due first.
    """

    def __init__(
        self,
        job: Job | None,
        lead_s: float,
        *,
        reserve: float = 1.0,
        query: Callable[[float], JobInfo] | None = None,
    ) -> None:
        self._job, self._lead_s, self._reserve = job, lead_s, reserve
        self._query = query or (job.query if job else lambda _since: JobInfo(JobState.NO_SLURM))
        self._stops: dict[Cause, Notice] = {}
        self._moment = self._retry_at = math.inf
        self.info = JobInfo(JobState.UNKNOWN, silent=True)

    def is_up(self, stops: dict[Cause, Notice]) -> bool:
        """Call this several times a second, with all the stops so far."""
        due = time.time() >= self._moment
        if due or stops.keys() != self._stops.keys() or time.time() >= self._retry_at:
            self._stops = dict(stops)
            info = self._query(min(stop.at for stop in self._stops.values()))
            # What Slurm said before it fell silent still holds.
            self.info = dataclasses.replace(self.info, silent=True) if info.silent and due else info
            kill_wait = self._job.kill_wait_s if self._job else float
            self._moment = give_up_at(self._stops, self.info, self._lead_s, kill_wait, self._reserve)
            self._retry_at = time.time() + _RETRY_S if info.silent else math.inf
        return due and time.time() >= self._moment
