"""Lets a process end its job while no guard does so. `preempt.requeue()` and `listener.py` use this."""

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

_comes_back: dict[Job, bool] = {}
"""What the first call of `requeue` has answered. Later calls repeat that answer."""


def requeue() -> bool:
    """Requeue this Slurm job, for a script that saves its checkpoints by itself.

    Call it once every rank has saved, because a requeue makes Slurm end the job. A script with a guard does
    not need it, and uses `Guard.request_stop` instead.

    Any number of ranks may call it, any number of times, and also from a signal handler. The job is requeued
    at most once. A cancelled job stays cancelled. In a job array, only this task is requeued.

    Slurm answers a requeue with SIGTERM, and later with SIGKILL. If you call this on the main thread,
    that SIGTERM does not end the process. So exit soon afterwards, with the code 75.

    Returns:
        Whether the job will be started again. If it will not, nothing is raised, and the log says why. The
        result is False outside Slurm, for a cancelled job, and if the job may not be requeued.

    Example:
        Save and requeue when the warning signal arrives::

            def on_warning(signum, frame):
                save_checkpoint()
                sys.exit(75 if preempt.requeue() else 143)

            signal.signal(signal.SIGUSR1, on_warning)
    """
    return requeue_with(Config())


def requeue_with(config: Config) -> bool:
    """Like `requeue`, for an adapter that has its own options."""
    job = current_job()
    if job is None:
        log.warning("requeue() does nothing outside a Slurm job")
        return False
    if job in _comes_back:
        return _comes_back[job]

    channel = Channel.inherited()
    _comes_back[job] = True  # A signal handler that interrupts this call, and calls again, gets this answer.
    stop_absorbing_sigterm = _stops.absorb_sigterm()
    notice = Notice(Cause.REQUESTED, "requeue()", time.time())
    context = ExitContext(
        notice, may_requeue=config.requeue, max_requeues=config.max_requeues, requeues=job.restarts
    )
    outcome = end_from_inside(job, config, context, at_once=True)

    # In a container, Slurm may be out of reach. A supervisor outside it then requeues the job for us.
    supervisor_takes_over = outcome.unreachable and channel is not None
    comes_back = outcome.comes_back or supervisor_takes_over
    _comes_back[job] = comes_back
    if channel is not None:
        channel.report(outcome, binding=comes_back)
    if not comes_back:
        stop_absorbing_sigterm()
    return comes_back


def end_from_inside(
    job: Job | None,
    config: Config,
    context: ExitContext,
    progress: AttemptProgress | None = None,
    detail: str = "",
    *,
    at_once: bool = False,
) -> Outcome:
    """Call `finalize` for a process that has no open guard. Of the step's ranks, one does the work."""
    return finalize(
        job,
        config,
        lambda: query_and_decide(job, context, progress or AttemptProgress(), detail),
        question=question_of_step(job, "how the ranks end") if job else None,
        supervised=Channel.inherited() is not None,
        at_once=at_once,
    )
