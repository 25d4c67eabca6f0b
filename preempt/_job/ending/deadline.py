"""How much time a job has left. There are two moments to watch for.

The first is when to *stop*: early enough before the time limit that one more step and a save still fit.

The second is when to *give up*. After a stop was asked for, the save may take too long, or no safe point may
come. Slurm then kills the job, and nobody is left to requeue it. So shortly before that kill we requeue the
job whether it has saved or not, and it goes on from its last checkpoint.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from preempt._base.log import log
from preempt._base.notice import Cause, Notice
from preempt._base.scheduler import BEING_KILLED, ENDS_UNLESS_REQUEUED, Job, JobInfo, JobState
from preempt._base.waits import waits

Stops = dict[Cause, Notice]
"""The requests to stop that a process has had, with one notice for each cause."""

_TICK_S = 0.1
_ASK_AGAIN_S = 2.0
# The time that we keep for the requeue itself, before Slurm's SIGKILL and before the job's end time.
_BEFORE_THE_KILL_S = 5.0
_BEFORE_THE_END_S = 10.0


class Reserve(float, enum.Enum):
    """A factor on the time that is kept for the requeue. The party with the largest one gives up first.

    The supervisor comes last, because it should act only if the training process has failed to.
    """

    WAITING_FOR_OTHER_TRAININGS = 1.5
    TRAINING_PROCESS = 1.0
    SUPERVISOR = 0.6


def margin_s(lead_s: float, allotted_s: float, step_s: float, save_s: float) -> float:
    """Return how long before its time limit a job should stop. `allotted_s` is all the time that it has."""
    wanted_s = min(lead_s, allotted_s / 2)  # A short job keeps half of its time for training.
    needed_s = 1.5 * (step_s + save_s) + 3
    return max(wanted_s, min(needed_s, 0.9 * allotted_s))


def give_up_at(
    stops: Stops, info: JobInfo, lead_s: float, kill_wait: Callable[[], float], reserve: float = 1.0
) -> float:
    """Return the last moment at which a job that has had these `stops` can still be requeued.

    The result is infinite if nothing is known to end the job. `kill_wait` returns the cluster's `KillWait`.
    It is a function because that costs a call to Slurm, which is often not needed.
    """
    latest_stop_at = max(notice.at for notice in stops.values())
    if info.state in BEING_KILLED:  # The latest stop was Slurm's SIGTERM, and SIGKILL follows it.
        kill_wait_s = kill_wait()
        return latest_stop_at + kill_wait_s - reserve * min(_BEFORE_THE_KILL_S, kill_wait_s / 3)

    # Where Slurm names no end time, we assume that the job has about `lead_s` after the signal.
    patience_s = lead_s / reserve
    if info.end_time is not None:
        time_left_s = max(info.end_time - latest_stop_at, 0)
        moment = info.end_time - reserve * min(_BEFORE_THE_END_S, time_left_s / 4)
    elif info.state is JobState.PREEMPTED:
        moment = latest_stop_at + patience_s
    elif Cause.WARNING in stops:
        moment = stops[Cause.WARNING].at + patience_s
    else:
        moment = math.inf

    # Whoever has sent a SIGTERM will not wait until the time limit. Only grace time has a known end.
    if Cause.TERMINATED in stops and info.state is not JobState.PREEMPTED:
        moment = min(moment, stops[Cause.TERMINATED].at + patience_s)
    return moment


class _FirstAnswer(NamedTuple):
    info: JobInfo
    at: float


@functools.cache
def _first_query(job: Job) -> _FirstAnswer:
    """Ask Slurm once for each process, so that a script of many short trainings does not poll it."""
    info = job.query(time.time())
    return _FirstAnswer(info, at=time.time())


class Deadline:
    """Watches the job's time, for one thread of task 0. That thread calls a method several times a second.

    This class does not poll Slurm. It asks at the start, and when a new kind of stop arrives. It asks once
    more before it says that a moment has come, since an administrator may have changed the time limit.
    """

    def __init__(
        self,
        job: Job | None,
        lead_s: float,
        reserve: Reserve = Reserve.TRAINING_PROCESS,
        spare_end_time: Callable[[], float | None] = lambda: None,
    ) -> None:
        """`spare_end_time` is used only if Slurm cannot be asked, as it does not follow a changed limit."""
        self._job = job
        self._lead_s = lead_s
        self._reserve = reserve
        self._spare_end_time = spare_end_time
        self._info = JobInfo(JobState.UNKNOWN, silent=True)
        """Slurm's latest answer."""
        self._first_asked_at: float | None = None
        self._retries = 0
        """How often the first query has been repeated because it had failed."""
        self._stops: Stops = {}
        """The stops from which `_give_up_at` was worked out."""
        self._give_up_at = math.inf
        self._ask_again_at = math.inf

    def time_limit_notice(self, step_s: float, save_s: float) -> Notice | None:
        """Return a notice to stop once the time limit is near. The arguments are the usual durations."""
        if self._job is None:
            return None
        began = self._learn_the_limit(self._job)
        end = self._end_time(self._info)
        if end is None:
            return None
        if time.time() < end - margin_s(self._lead_s, end - began, step_s, save_s):
            return None

        self._info = self._job.query(time.time())
        new_end = self._info.end_time or math.inf
        if self._info.state is JobState.RUNNING and new_end > end + 1:
            return None  # The limit has been extended.
        left_s = max(end - time.time(), 0)
        return Notice(Cause.DEADLINE, f"{left_s:.0f} s left of the time limit")

    def is_up(self, stops: Stops) -> bool:
        """Whether the job, which has had these `stops`, must be requeued now, saved or not."""
        if time.time() >= self._give_up_at:
            self._plan_to_give_up(stops, was_due=True)  # The limit may have been extended since we asked.
            return time.time() >= self._give_up_at
        has_a_new_stop = stops.keys() != self._stops.keys()
        if has_a_new_stop or time.time() >= self._ask_again_at:
            self._plan_to_give_up(stops, was_due=False)
        return False

    def _plan_to_give_up(self, stops: Stops, *, was_due: bool) -> None:
        """Ask Slurm what is happening to the job, and work out `_give_up_at` anew."""
        self._stops = dict(stops)
        since = min(stop.at for stop in self._stops.values())
        info = self._job.query(since) if self._job else JobInfo(JobState.NO_SLURM)
        if info.silent and was_due:  # What Slurm said before it fell silent still holds.
            self._info = dataclasses.replace(self._info, silent=True)
        else:
            self._info = dataclasses.replace(info, end_time=self._end_time(info))
        self._give_up_at = give_up_at(self._stops, self._info, self._lead_s, self._kill_wait_s, self._reserve)
        self._ask_again_at = math.inf
        if info.silent:
            self._ask_again_at = time.time() + _ASK_AGAIN_S

    def _kill_wait_s(self) -> float:
        return self._job.kill_wait_s() if self._job else 0.0

    def wait_for_the_kill(self, stops: Callable[[], Stops], is_needed: Callable[[], bool]) -> bool:
        """Wait until Slurm is about to kill a job that should come back, and then return True.

        Return False as soon as Slurm turns out not to be ending the job, `stops()` is empty, or `is_needed()`
        is false. A warning alone thus leads to no requeue here. The work may yet be done before the time
        limit, and Slurm's SIGTERM at the limit still leaves time to requeue.
        """
        while is_needed():
            known_stops = stops()
            if not known_stops:
                return False
            time_is_up = self.is_up(known_stops)
            slurm_is_ending_it = self._info.state in ENDS_UNLESS_REQUEUED
            if not slurm_is_ending_it and not self._info.silent:
                return False
            if not time_is_up:
                time.sleep(_TICK_S)
                continue
            # If the controller is silent, a SIGTERM is our only sign that the job is being ended.
            if slurm_is_ending_it or Cause.TERMINATED in known_stops:
                return is_needed()
            time.sleep(_ASK_AGAIN_S)  # From now on each call of `is_up` asks Slurm, so we make fewer calls.
        return False

    def _learn_the_limit(self, job: Job) -> float:
        """Ask for the time limit, unless it is known. Return when this process first asked."""
        if self._first_asked_at is None:
            first = _first_query(job)
            self._info = first.info
            self._first_asked_at = first.at
        if self._info.state is JobState.UNKNOWN and self._retries < len(waits.query_retries_s):
            retry_at = self._first_asked_at + waits.query_retries_s[self._retries]
            if time.time() >= retry_at:
                self._retry_first_query(job)
        return self._first_asked_at

    def _retry_first_query(self, job: Job) -> None:
        _first_query.cache_clear()
        self._info = _first_query(job).info
        self._retries += 1
        has_no_end_time = self._info.state is JobState.UNKNOWN and self._end_time(self._info) is None
        if has_no_end_time and self._retries == 2:  # Earlier failures are common while a large array starts.
            log.warning(
                "Slurm cannot be asked for the job's time limit, so the job stops in time only if it gets "
                "the warning signal. Make sure that the job has an #SBATCH --signal line"
            )

    def _end_time(self, info: JobInfo) -> float | None:
        return self._spare_end_time() if info.state is JobState.UNKNOWN else info.end_time
