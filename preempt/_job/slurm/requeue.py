"""Requeueing a job without ever reviving a cancelled one."""

from __future__ import annotations

import time

from preempt._base.scheduler import Job, JobState, RequeueResult
from preempt._base.waits import waits
from preempt._job.slurm.client import run_command

NO_REQUEUE = "it was submitted with --no-requeue, or the cluster has JobRequeue=0. Submit it with --requeue"
NOT_BATCH = "only batch jobs can be requeued"


def requeue_job(job: Job, state: JobState, patience_s: float = 0.0) -> RequeueResult:
    """Requeue `job`, last seen in `state`, and confirm it.

    It tries three times, and for up to `patience_s` goes on trying while the controller is silent.
    """
    until, pauses = time.monotonic() + patience_s, list(waits.requeue_pauses_s)
    while pauses:
        time.sleep(pauses[0])
        # The plain form revives a job that was cancelled since we asked. "Incomplete" acts only on a
        # running one, so a job past its time limit needs the plain form all the same.
        form = [] if state is JobState.TIME_LIMIT else ["Incomplete"]
        reply = run_command(["scontrol", "requeue", *form, job.id])
        if reply.missing:
            break
        if "presently disabled" in reply.err:
            return RequeueResult(problem=NO_REQUEUE)
        if "Only batch jobs" in reply.err:
            return RequeueResult(problem=NOT_BATCH)
        # scontrol exits 0 even when it skips the job, and may have succeeded though it timed out.
        seen = job.query(patience_s=0 if reply.ok else until - time.monotonic()).state
        unconfirmed = seen is JobState.UNKNOWN and (reply.ok or "pending execution" in reply.err)
        if seen is JobState.REQUEUED or unconfirmed:
            return RequeueResult(comes_back=True)
        if seen is JobState.CANCELLED:
            return RequeueResult(cancelled=True)
        state = state if seen is JobState.UNKNOWN else seen
        if len(pauses) > 1 or not reply.silent or time.monotonic() >= until:
            del pauses[0]
    error = reply.err.splitlines()[-1] if reply.err else "scontrol had no effect"
    return RequeueResult(problem=f"{error}. To go on, run: scontrol requeue {job.id}", unreachable=True)
