"""Requeueing a job without ever reviving a cancelled one."""

from __future__ import annotations

import dataclasses
import time

from preempt._waits import waits
from preempt.slurm.client import run_command
from preempt.slurm.job import Job, JobInfo, JobState

_NO_REQUEUE = "it was submitted with --no-requeue, or the cluster has JobRequeue=0. Submit it with --requeue"
_NOT_BATCH = "only batch jobs can be requeued"


@dataclasses.dataclass(frozen=True)
class Result:
    """Either the job will come back, or was cancelled, or there is a `problem` to tell the user."""

    comes_back: bool = False
    cancelled: bool = False
    problem: str = ""
    unreachable: bool = False
    """Slurm gave no answer here, so a process that can reach it may still try."""


def refusal(view: JobInfo) -> str | None:
    """Why Slurm would refuse, if that is known beforehand."""
    if view.batch is False:
        return _NOT_BATCH
    return _NO_REQUEUE if view.requeueable is False else None


def requeue_job(job: Job, standing: JobState) -> Result:
    """Requeue `job`, last seen in `standing`, and confirm it. Tries three times at most."""
    for pause_s in waits.requeue_pauses_s:
        time.sleep(pause_s)
        # The plain form revives a job that was cancelled since we asked. "Incomplete" acts only on a
        # running one, so a job past its time limit needs the plain form all the same.
        form = [] if standing is JobState.TIME_LIMIT else ["Incomplete"]
        reply = run_command(["scontrol", "requeue", *form, job.id])
        if reply.missing:
            break
        if "presently disabled" in reply.err:
            return Result(problem=_NO_REQUEUE)
        if "Only batch jobs" in reply.err:
            return Result(problem=_NOT_BATCH)
        # scontrol exits 0 even when it skips the job, and may have succeeded though it timed out.
        seen = job.query().standing
        unconfirmed = seen is JobState.UNKNOWN and (reply.ok or "pending execution" in reply.err)
        if seen is JobState.REQUEUED or unconfirmed:
            return Result(comes_back=True)
        if seen is JobState.CANCELLED:
            return Result(cancelled=True)
        standing = standing if seen is JobState.UNKNOWN else seen
    error = reply.err.splitlines()[-1] if reply.err else "scontrol had no effect"
    return Result(problem=f"{error}. To go on, run: scontrol requeue {job.id}", unreachable=True)
