"""`preempt.requeue()`, for a user's own handler."""

from __future__ import annotations

import time

from preempt._lifecycle import catcher
from preempt._lifecycle.decision import Case
from preempt._lifecycle.ending import Progress, conclude, settle
from preempt._log import log
from preempt._run import run_dir
from preempt._run.channel import Channel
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
        case = Case(notice, None, config.requeue, config.max_requeues, job.restarts)
        channel = Channel.inherited()
        marker = run_dir.requeue_marker(job, "ranks")
        ending = settle(job, marker, lambda: conclude(job, case, Progress()), supervised=channel is not None)
        if channel is not None:
            channel.report(ending.to_json(), is_a_stop=ending.is_a_stop)
        _answers[job] = ending.comes_back or (ending.unsettled and channel is not None)
        if not _answers[job]:
            stop_absorbing()
    return _answers[job]


def was_promised() -> bool:
    """Whether `requeue()` has told this process that its job will come back."""
    return any(_answers.values())
