"""`preempt.requeue()`, for a user's own handler."""

from __future__ import annotations

import time

from preempt._lifecycle import catcher
from preempt._lifecycle.decision import Case
from preempt._lifecycle.ending import Ending, Progress, announce, carry_out, conclude
from preempt._log import log
from preempt._run import place
from preempt._run.channel import Channel
from preempt._run.files import once
from preempt.config import Config
from preempt.notice import Cause, Notice
from preempt.slurm.job import Job

_answers: dict[Job, bool] = {}


def requeue() -> bool:
    """Ask Slurm, and requeue this job safely, at most once. Returns whether it will come back.

    Any number of ranks may call this, any number of times, also from a signal handler. A cancelled job
    stays cancelled, and only this task of an array is requeued. The SIGTERM that a requeue causes is
    absorbed, so exit soon after, with 75.
    """
    job = Job.current()
    if job is None:
        log.warning("requeue() does nothing outside a Slurm job")
        return False
    if job not in _answers:
        config = Config()
        _answers[job] = True  # What a handler that interrupts this call is told.
        stop_absorbing = catcher.absorb_sigterm()
        notice = Notice(Cause.REQUESTED, "requeue()", time.time())
        ending = settle_for_job(job, Case(notice, None, config.requeue, config.max_requeues, job.restarts))
        channel = Channel.inherited()
        if channel is not None:
            channel.report(ending.to_json())
        _answers[job] = ending.comes_back or (ending.unsettled and channel is not None)
        if not _answers[job]:
            stop_absorbing()
    return _answers[job]


def settle_for_job(job: Job, case: Case) -> Ending:
    """Decide and requeue, once among all the processes of this attempt that call it."""

    def settle() -> dict[str, object]:
        ending = carry_out(job, conclude(job, case, Progress()))
        announce(job, ending, supervised=Channel.inherited() is not None)
        return ending.to_json()

    return Ending.from_json(once(place.requeue_marker(job), settle))
