"""The last steps of a job's start: ask Slurm, decide, requeue, and write it down.

The package's docstring names the three parties that call `finalize`. Several processes may call it at the
same moment. One of them then does the work, and all get the same outcome.

The job may be ending because a file system has stalled. So the requeue needs no file, and every file
operation here has a timeout. That includes logging, because the job's log is a file too.
"""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt._base.log import log
from preempt._base.notice import Cause, FailureKind, Notice
from preempt._base.outcome import (
    AGAIN,
    FAILED,
    INTERRUPTED,
    TERMINATED,
    AttemptProgress,
    ExitContext,
    Outcome,
)
from preempt._base.scheduler import Job, JobInfo, JobState
from preempt._base.threads import Timebox
from preempt._base.waits import waits
from preempt._job.ending.deadline import Deadline, Reserve, Stops
from preempt._job.ending.decision import decide, is_retried
from preempt._job.ending.other_trainings import OtherTrainings
from preempt._job.state import chain, identity
from preempt._job.state.job import shared_query
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once
from preempt._run.record import Record
from preempt.config import Config


def finalize(
    job: Job | None,
    config: Config,
    decided: Callable[[], Outcome],
    *,
    question: str | None,
    supervised: bool,
    turn: float | None = None,
    run_folder: str | None = None,
    at_once: bool = False,
) -> Outcome:
    """Decide how the job ends, requeue it if that is the decision, and record it. Return the outcome.

    Of all processes that call this with the same `question`, only one does the work, and all get its outcome.
    No process has to take part. `_job/state/turns.py` says how that works.

    Args:
        job: The Slurm job, or None outside Slurm.
        config: The options of the guard or the supervisor.
        decided: Returns the decision, usually from `query_and_decide`. Only the working process calls it.
        question: Names this ending. With None, this process does the work, whatever the others do.
        supervised: Whether a supervisor above this process can take over if Slurm is out of reach here.
        turn: Replaces this process's usual place in the order.
        run_folder: Holds the journal if there is no job's folder.
        at_once: Requeue without giving the job's other trainings the time to save.
    """
    journal = Journal(job, run_folder)

    def end_the_job() -> dict[str, Any]:
        outcome = decided()
        if is_retried(outcome):
            outcome = dataclasses.replace(outcome, to_requeue=False, problem="")
        may_wait = outcome.to_requeue and not at_once
        if job is not None and may_wait:
            outcome = _wait_for_other_trainings(job, journal, outcome, config.lead_s)
        outcome = requeue_if_decided(job, outcome)
        if job is not None and outcome.comes_back:
            _prepare_next_start(job, journal, outcome, config)
        _write_down(job, outcome)
        if outcome.is_a_stop:
            _log_outcome(job, outcome, supervised=supervised)
        return outcome.to_json()

    if not question:
        return Outcome.from_json(end_the_job())
    return Outcome.from_json(answer_once(journal, question, end_the_job, turn=turn))


def question_of_attempt(progress: AttemptProgress) -> str:
    """Return the `question` for an attempt's end. Its supervisors use it too, in case the ranks have died."""
    return f"how attempt {progress.token} ends"


# Asking Slurm, and deciding


def state_after(job: Job, stops: Stops) -> JobState:
    """Return what Slurm is doing to the job, which has had these `stops`. One task asks for all."""
    since = min(stop.at for stop in stops.values())
    topic = f"after {' and '.join(sorted(stops))}"
    return shared_query(job, topic, since, waits.controller_s).state


def context_outside_guard(
    job: Job | None, config: Config, notice: Notice | None, failure: FailureKind | None, *, stalled: bool
) -> ExitContext:
    """Gather what `decide` needs, where no guard is open to supply it.

    `stalled` says that this start is known to have saved no new step. The journal then tells how many starts
    before it have done no better.
    """
    start = identity.this_start(job)
    stalls = 0
    if stalled:
        stalls = 1
        if not start.is_first:
            stalls += fold(Journal(job).read()).stalls_before(start)
    return ExitContext(
        notice,
        failure,
        may_requeue=config.requeue,
        max_requeues=config.max_requeues,
        requeues=identity.restart_number(job),
        stalls=stalls,
    )


def query_and_decide(
    job: Job | None, context: ExitContext, progress: AttemptProgress, detail: str
) -> Outcome:
    """Ask Slurm what is happening to the job, and return the decision. This does not requeue yet."""
    info = _query_if_it_matters(job, context)
    was_cancelled_to_preempt = info.state is JobState.CANCELLED and info.was_preempted
    if was_cancelled_to_preempt and chain.is_link(job):
        # The chain's next link goes on without a requeue, so this must not count as a stop for good.
        info = dataclasses.replace(info, state=JobState.PREEMPTED)
    decision = decide(context, info.state)
    return Outcome(
        context,
        progress,
        decision.code,
        decision.reason,
        detail,
        info.state,
        to_requeue=decision.requeue and not info.refusal,
        comes_back=info.state is JobState.REQUEUED,
        problem=info.refusal if decision.requeue else "",
        unreachable=info.state is JobState.UNKNOWN,
    )


def _query_if_it_matters(job: Job | None, context: ExitContext) -> JobInfo:
    """Ask Slurm about the job, unless no answer could change the decision."""
    if job is None or context.failure is FailureKind.ABORTED:
        return JobInfo(JobState.NO_SLURM)
    notice = context.notice
    if notice is None:
        if context.failure is FailureKind.FAILED:
            return JobInfo(JobState.NO_SLURM)  # The job has failed by itself, with no signal before.
        return job.query(time.time(), waits.controller_s)
    if notice.cause is Cause.INTERRUPTED or not notice.requeue:
        return job.query(notice.at, 0)  # The job ends for good, so a silent controller is not worth a wait.
    return job.query(notice.at, waits.controller_s)


# Requeueing


def _wait_for_other_trainings(job: Job, journal: Journal, outcome: Outcome, lead_s: float) -> Outcome:
    """Ask the job's other trainings to stop, and wait until they have, or the time is up.

    If there was anything to wait for, the result is a new decision, since the job's state may have changed.
    """
    if outcome.progress.token:
        journal.add("training left", token=outcome.progress.token)  # Now the others do not wait for us.
    if outcome.state is JobState.TIME_LIMIT:
        return outcome  # Slurm has signalled them all, and the kill is near.
    others = OtherTrainings(journal, lead_s)
    still_running = others.ask_to_stop()
    if not still_running:
        return outcome

    log_in_time(logging.INFO, "the requeue waits until this job has saved %s too", ", ".join(still_running))
    # We treat any cause as a warning here, so that a job with no time limit does not wait for ever.
    notice = outcome.context.notice or Notice(Cause.WARNING, "", time.time())
    stops = {Cause.WARNING: notice}
    deadline = Deadline(job, lead_s, Reserve.WAITING_FOR_OTHER_TRAININGS)
    while others.ask_to_stop() and not deadline.is_up(stops):
        time.sleep(0.2)
    time.sleep(1)  # The last training to stop requeues the job itself, unless it has finished or died.
    return query_and_decide(job, outcome.context, outcome.progress, outcome.detail)


def requeue_if_decided(job: Job | None, outcome: Outcome) -> Outcome:
    """Requeue the job if `outcome` says so, and return the outcome with the result.

    This uses no file, so a guard also calls it ahead of `finalize` when the kill is near.
    """
    if job is None or not outcome.to_requeue:
        return outcome
    result = job.requeue(outcome.state, waits.controller_s)
    outcome = dataclasses.replace(
        outcome,
        to_requeue=False,
        comes_back=result.comes_back,
        problem=result.problem,
        unreachable=result.unreachable,
    )
    if not result.cancelled:
        return outcome
    # Someone has cancelled the job since we decided.
    decision = decide(outcome.context, JobState.CANCELLED)
    return dataclasses.replace(outcome, code=decision.code, reason=decision.reason, state=JobState.CANCELLED)


def _prepare_next_start(job: Job, journal: Journal, outcome: Outcome, config: Config) -> None:
    """After a requeue, keep the job off the nodes that have failed, and give it its full time limit back."""
    if config.avoid_failed_nodes and _may_blame_nodes(outcome):
        history = fold(journal.read_this_start())
        _exclude_nodes(job, history.faulty_nodes(identity.this_start(job)))

    why_not = job.restore_time_limit()
    if why_not:
        log_in_time(logging.WARNING, "job %s may keep a shortened time limit: %s", job.id, why_not)


def _may_blame_nodes(outcome: Outcome) -> bool:
    """Whether the job has had a failure that may be the fault of a node."""
    if outcome.context.failure is None:
        return False
    # If ranks vanish while Slurm ends the job, that says nothing about their nodes.
    slurm_was_ending_it = outcome.context.notice is not None and outcome.state is not JobState.RUNNING
    return not slurm_was_ending_it


def _exclude_nodes(job: Job, nodes: list[str]) -> None:
    if not nodes:
        return
    why_not = job.exclude(nodes)
    names = ", ".join(nodes)
    if why_not:
        log_in_time(logging.WARNING, "job %s may get %s again: %s", job.id, names, why_not)
    else:
        log_in_time(logging.WARNING, "job %s will not get %s again", job.id, names)


# Writing it down


def _write_down(job: Job | None, outcome: Outcome) -> None:
    """Record the outcome for `preempt status`, for the job's next start, and for the next link of a chain."""
    is_stopped_for_good = outcome.code in (INTERRUPTED, TERMINATED) and not outcome.unreachable
    if job is not None and chain.is_link(job) and is_stopped_for_good:
        Journal(job).add("stopped for good", id=job.id)
    Timebox().run(lambda: _add_to_record(outcome))
    if outcome.code == AGAIN:
        # From these entries, a later start counts how many starts in a row have made no progress.
        stalled = outcome.context.stalls > 0 and not _was_preempted(outcome)
        Journal(job).add("cut short", stalled=stalled)


def _add_to_record(outcome: Outcome) -> None:
    progress = outcome.progress
    if progress.run_dir is None:
        return
    notice = outcome.context.notice
    how: str
    if outcome.context.failure is not None:
        how = outcome.context.failure
    elif notice is not None:
        how = "stopped"
    else:
        how = "finished"
    Record(Path(progress.run_dir), progress.attempt).add(
        "end",
        step=progress.step,
        outcome=how,
        cause=notice.cause if notice else None,
        code=outcome.code,
        reason=outcome.reason,
        detail=outcome.detail,
        comes_back=outcome.comes_back,
        preempted=_was_preempted(outcome),
        saved_step=progress.saved_step,
        progressed=progress.progressed,
        self_saved=progress.self_saved,
    )


def _was_preempted(outcome: Outcome) -> bool:
    return outcome.state in (JobState.PREEMPTED, JobState.REQUEUED)


def log_in_time(level: int, message: str, *args: object) -> None:
    """Log a message, but wait only a few seconds if the log is on a stalled file system."""
    Timebox().run(lambda: log.log(level, message, *args))


def _log_outcome(job: Job | None, outcome: Outcome, *, supervised: bool) -> None:
    supervisor_takes_over = supervised and outcome.unreachable
    if outcome.code == FAILED:
        level = logging.ERROR
    elif outcome.problem and not supervisor_takes_over:
        level = logging.WARNING
    else:
        level = logging.INFO
    Timebox().run(lambda: log.log(level, "%s", describe(job, outcome, supervised=supervised)))


def describe(job: Job | None, outcome: Outcome, *, supervised: bool = False) -> str:
    """Return the outcome as one line, such as "job 812 was preempted; requeued (restart 2)"."""
    subject = f"job {job.id}" if job else "the job"
    text = f"{subject} {outcome.reason}"
    if job is not None and outcome.comes_back:
        return f"{text}; requeued (restart {job.restarts + 1})"
    if is_retried(outcome):
        return f"{text}, and keeps its nodes for a retry"
    if supervised and outcome.unreachable:
        return f"{text}; Slurm cannot be reached from here, so the launcher takes over"
    if chain.is_link(job) and outcome.code == AGAIN:
        return f"{text}; the next link of its chain goes on"

    if outcome.problem:
        text += f"; not requeued: {outcome.problem}"
    if outcome.progress.checkpoint is not None:
        text += f". To resume, {outcome.progress.resume_with}"
    return text
