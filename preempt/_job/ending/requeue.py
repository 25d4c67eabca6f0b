"""Ending a job from inside its process while no guard does: for `preempt.requeue()` and the listener."""

from __future__ import annotations

import time

from preempt._base.log import log
from preempt._base.notice import Cause, Notice
from preempt._base.outcome import AttemptProgress, ExitContext, Outcome
from preempt._base.scheduler import Job
from preempt._job.ending.finalize import finalize, query_and_decide
from preempt._job.state.channel import Channel
from preempt._job.state.job import current_job, question_of_step
from preempt.config import Config
from preempt.signals import _stops

_answers: dict[Job, bool] = {}


def requeue() -> bool:
    """Ask Slurm, and requeue this job safely, at most once. Returns whether it will come back.

    Any number of ranks may call this, any number of times, also from a signal handler. A cancelled job
    stays cancelled, and only this task of an array is requeued. The SIGTERM that a requeue causes is
    absorbed, so exit soon after, with 75.
    """
    return requeue_with(Config())


def requeue_with(config: Config) -> bool:
    if (job := current_job()) is None:
        log.warning("requeue() does nothing outside a Slurm job")
        return False
    if job not in _answers:
        channel = Channel.inherited()
        _answers[job] = True  # What a handler that interrupts this call is told.
        stop_absorbing = _stops.absorb_sigterm()
        notice = Notice(Cause.REQUESTED, "requeue()", time.time())
        context = ExitContext(notice, None, config.requeue, config.max_requeues, job.restarts)
        outcome = end_from_inside(job, config, context, at_once=True)
        _answers[job] = outcome.comes_back or (outcome.unreachable and channel is not None)
        if channel is not None:
            channel.report(outcome, binding=_answers[job])
        if not _answers[job]:
            stop_absorbing()
    return _answers[job]


def end_from_inside(
    job: Job | None,
    config: Config,
    context: ExitContext,
    progress: AttemptProgress | None = None,
    detail: str = "",
    *,
    at_once: bool = False,
) -> Outcome:
    return finalize(
        job,
        config,
        lambda: query_and_decide(job, context, progress or AttemptProgress(), detail),
        question=question_of_step(job, "how the ranks end") if job else None,
        supervised=Channel.inherited() is not None,
        at_once=at_once,
    )
