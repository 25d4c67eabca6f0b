"""How much time a job has left: when to stop for its time limit, and when to requeue it, saved or not."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import time
from collections.abc import Callable

from preempt._base.log import log
from preempt._base.notice import Cause, Notice
from preempt._base.scheduler import BEING_KILLED, ENDS_UNLESS_REQUEUED, Job, JobInfo, JobState
from preempt._base.waits import waits

Stops = dict[Cause, Notice]

_TICK_S = 0.1
_ASK_AGAIN_S = 2.0
_BEFORE_THE_KILL_S = 5.0
_BEFORE_THE_END_S = 10.0


class Reserve(float, enum.Enum):
    """How much of the two margins above each party keeps for a requeue. The largest one is due first."""

    WAITING_FOR_OTHER_TRAININGS = 1.5
    TRAINING_PROCESS = 1.0
    SUPERVISOR = 0.6


def margin_s(lead_s: float, allotted_s: float, step_s: float, save_s: float) -> float:
    """How long before the time limit to stop. A short job keeps half of its time for training."""
    needed_s = 1.5 * (step_s + save_s) + 3
    return max(min(lead_s, allotted_s / 2), min(needed_s, 0.9 * allotted_s))


def give_up_at(
    stops: Stops, info: JobInfo, lead_s: float, kill_wait: Callable[[], float], reserve: float = 1.0
) -> float:
    """The last moment at which a job that has had these stops can still be requeued."""
    latest = max(notice.at for notice in stops.values())
    if info.state in BEING_KILLED:
        wait_s = kill_wait()
        return latest + wait_s - reserve * min(_BEFORE_THE_KILL_S, wait_s / 3)
    moment, patience_s = math.inf, lead_s / reserve
    if info.end_time is not None:
        moment = info.end_time - reserve * min(_BEFORE_THE_END_S, max(info.end_time - latest, 0) / 4)
    elif info.state is JobState.PREEMPTED:
        moment = latest + patience_s
    elif Cause.WARNING in stops:
        moment = stops[Cause.WARNING].at + patience_s
    if Cause.TERMINATED in stops and info.state is not JobState.PREEMPTED:
        moment = min(moment, stops[Cause.TERMINATED].at + patience_s)
    return moment


@functools.cache
def _first_query(job: Job) -> tuple[JobInfo, float]:
    """Once a process, so that a script of many short trainings does not poll Slurm."""
    return job.query(time.time()), time.time()


class Deadline:
    """For one thread of task 0, which calls a method several times a second.

    It does not poll Slurm. It asks at the start, when a new kind of stop arrives, and once more before it
    says that a moment has come, since the limit may have been changed.
    """

    def __init__(
        self,
        job: Job | None,
        lead_s: float,
        reserve: Reserve = Reserve.TRAINING_PROCESS,
        spare_end_time: Callable[[], float | None] = lambda: None,
    ) -> None:
        """`spare_end_time` serves only where Slurm cannot be asked, as it does not follow a changed limit."""
        self._job, self._lead_s, self._reserve, self._spare_end_time = job, lead_s, reserve, spare_end_time
        self._info = JobInfo(JobState.UNKNOWN, silent=True)
        self._began: float | None = None
        self._failed_queries = 0
        self._stops: Stops = {}
        self._give_up_at = self._ask_again_at = math.inf

    def time_limit_notice(self, step_s: float, save_s: float) -> Notice | None:
        """A reason to stop, once only a step and a save still fit before the time limit."""
        if self._job is None:
            return None
        began = self._learn_the_limit(self._job)
        end = self._end_time(self._info)
        if end is None or time.time() < end - margin_s(self._lead_s, end - began, step_s, save_s):
            return None
        self._info = self._job.query(time.time())
        was_extended = self._info.state is JobState.RUNNING and (self._info.end_time or math.inf) > end + 1
        left_s = max(end - time.time(), 0)
        return None if was_extended else Notice(Cause.DEADLINE, f"{left_s:.0f} s left of the time limit")

    def is_up(self, stops: Stops) -> bool:
        """Whether the job, which has had all these stops, must be requeued now."""
        is_due = time.time() >= self._give_up_at
        if is_due or stops.keys() != self._stops.keys() or time.time() >= self._ask_again_at:
            self._stops = dict(stops)
            since = min(stop.at for stop in self._stops.values())
            info = self._job.query(since) if self._job else JobInfo(JobState.NO_SLURM)
            if info.silent and is_due:  # What Slurm said before it fell silent still holds.
                self._info = dataclasses.replace(self._info, silent=True)
            else:
                self._info = dataclasses.replace(info, end_time=self._end_time(info))
            kill_wait = self._job.kill_wait_s if self._job else float
            self._give_up_at = give_up_at(self._stops, self._info, self._lead_s, kill_wait, self._reserve)
            self._ask_again_at = time.time() + _ASK_AGAIN_S if info.silent else math.inf
        return is_due and time.time() >= self._give_up_at

    def wait_for_the_kill(self, stops: Callable[[], Stops], is_needed: Callable[[], bool]) -> bool:
        """Wait until Slurm is about to kill the job. Returns False if it will not, or nobody needs to know.

        A warning alone thus costs no time. The work may yet be done before the limit, and Slurm's SIGTERM
        still leaves time to requeue.
        """
        while is_needed() and (known := stops()):
            is_up = self.is_up(known)
            is_ending = self._info.state in ENDS_UNLESS_REQUEUED
            if not is_ending and not self._info.silent:
                return False
            if is_up and (is_ending or Cause.TERMINATED in known):
                return is_needed()
            time.sleep(_ASK_AGAIN_S if is_up else _TICK_S)
        return False

    def _learn_the_limit(self, job: Job) -> float:
        """Returns when this process first asked."""
        if self._began is None:
            self._info, self._began = _first_query(job)
        pauses_s = waits.query_retries_s[self._failed_queries :]
        if self._info.state is JobState.UNKNOWN and pauses_s and time.time() >= self._began + pauses_s[0]:
            _first_query.cache_clear()
            self._info, _ = _first_query(job)
            self._failed_queries += 1
            is_unprotected = self._info.state is JobState.UNKNOWN and self._end_time(self._info) is None
            if is_unprotected and self._failed_queries == 2:
                log.warning("Slurm cannot be asked for the time limit, so only --signal protects against it")
        return self._began

    def _end_time(self, info: JobInfo) -> float | None:
        return self._spare_end_time() if info.state is JobState.UNKNOWN else info.end_time
