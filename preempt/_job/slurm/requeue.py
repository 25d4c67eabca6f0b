"""Requeues a job, without ever bringing back one that was cancelled.

`scontrol requeue` has two traps. Its plain form also restarts a job that the user has just cancelled. And its
exit code proves nothing: it exits with 0 when it skips the job, and it may have succeeded although it timed
out. So we use the form `Incomplete` where we can, and we ask `squeue` after each try.
"""

from __future__ import annotations

import time

from preempt._base.scheduler import Job, JobState, RequeueResult
from preempt._base.waits import waits
from preempt._job.slurm.client import Reply, run_command

# Each of these follows the words "not requeued: " in the log.
NO_REQUEUE = "it was submitted with --no-requeue, or the cluster has JobRequeue=0. Submit it with --requeue"
NOT_BATCH = "only batch jobs can be requeued"


def requeue_job(job: Job, state: JobState, patience_s: float = 0.0) -> RequeueResult:
    """Requeue `job`, which was last seen in `state`, and confirm that it will come back.

    There are three tries. While the controller is silent, the last one is repeated for up to `patience_s`.
    """
    patient_until = time.monotonic() + patience_s
    pauses_s = list(waits.requeue_pauses_s)  # One for each try that is left.
    while pauses_s:
        time.sleep(pauses_s[0])
        reply = _scontrol_requeue(job, state)
        if reply.missing:
            break
        if "presently disabled" in reply.err:
            return RequeueResult(problem=NO_REQUEUE)
        if "Only batch jobs" in reply.err:
            return RequeueResult(problem=NOT_BATCH)

        query_patience_s = 0 if reply.ok else patient_until - time.monotonic()
        new_state = job.query(patience_s=query_patience_s).state
        if new_state is JobState.REQUEUED:
            return RequeueResult(comes_back=True)
        if new_state is JobState.CANCELLED:
            return RequeueResult(cancelled=True)
        if new_state is not JobState.UNKNOWN:
            state = new_state
        elif reply.ok or "pending execution" in reply.err:
            return RequeueResult(comes_back=True)  # `squeue` cannot confirm it, so we believe `scontrol`.

        may_answer_later = reply.silent and time.monotonic() < patient_until
        if len(pauses_s) == 1 and may_answer_later:
            continue  # We repeat the last try.
        del pauses_s[0]

    error = reply.err.splitlines()[-1] if reply.err else "scontrol had no effect"
    return RequeueResult(problem=f"{error}. To go on, run: scontrol requeue {job.id}", unreachable=True)


def _scontrol_requeue(job: Job, state: JobState) -> Reply:
    if state is JobState.TIME_LIMIT:
        # "Incomplete" acts only on a running job, so a job past its time limit needs the plain form.
        return run_command(["scontrol", "requeue", job.id])
    return run_command(["scontrol", "requeue", "Incomplete", job.id])
