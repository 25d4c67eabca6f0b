"""The last steps of a job's start: ask Slurm, decide, requeue, and write it down.

Three parties call `finalize`. Inside a guard's block it is the guard (`finalizer.py`). Outside it is the
supervisor (`_job/supervisor/job_end.py`), or with no supervisor the process itself (`requeue.py`).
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
from preempt._job.state import chain, run_dir
from preempt._job.state.job import shared_query
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once
from preempt._run.record import Record
from preempt.config import Config


def state_after(job: Job, stops: Stops) -> JobState:
    """What Slurm is doing to the job, which has had these stops. One task asks for all."""
    since = min(stop.at for stop in stops.values())
    return shared_query(job, f"after {' and '.join(sorted(stops))}", since, waits.controller_s).state


def context_outside_guard(
    job: Job | None, config: Config, notice: Notice | None, failure: FailureKind | None, *, stalled: bool
) -> ExitContext:
    """`stalled` if this start is known to have saved no new step."""
    start, stalls = run_dir.this_start(job), int(stalled)
    if stalled and not start.is_first:
        stalls += fold(Journal(job).read()).stalls_before(start)
    return ExitContext(
        notice, failure, config.requeue, config.max_requeues, run_dir.restart_number(job), stalls
    )


def query_and_decide(
    job: Job | None, context: ExitContext, progress: AttemptProgress, detail: str
) -> Outcome:
    """Ask Slurm what is happening to the job, unless no answer could matter, and decide."""
    info = JobInfo(JobState.NO_SLURM)
    failed_by_itself = context.failure is FailureKind.FAILED and context.notice is None
    if job is not None and context.failure is not FailureKind.ABORTED and not failed_by_itself:
        notice = context.notice
        for_good = notice is not None and (notice.cause is Cause.INTERRUPTED or not notice.requeue)
        info = job.query(notice.at if notice else time.time(), 0 if for_good else waits.controller_s)
    if info.state is JobState.CANCELLED and info.was_preempted and chain.is_link(job):
        info = dataclasses.replace(info, state=JobState.PREEMPTED)  # The next link needs no requeue.
    decided = decide(context, info.state)
    return Outcome(
        context,
        progress,
        decided.code,
        decided.reason,
        detail,
        info.state,
        to_requeue=decided.requeue and not info.refusal,
        comes_back=info.state is JobState.REQUEUED,
        problem=info.refusal if decided.requeue else "",
        unreachable=info.state is JobState.UNKNOWN,
    )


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
    """Decide, requeue and record, once among all the processes that have this `question`.

    They take turns, as `_job/state/turns.py` says. Unless `at_once`, the job's other trainings get the time
    to save. No file is needed before the requeue, and none is waited for long.
    """
    journal = Journal(job, run_folder)

    def work() -> dict[str, Any]:
        outcome = decided()
        if is_retried(outcome):
            outcome = dataclasses.replace(outcome, to_requeue=False, problem="")
        if job is not None and outcome.to_requeue and not at_once:
            outcome = _after_other_trainings(job, journal, outcome, config.lead_s)
        outcome = requeue_if_decided(job, outcome)
        if job is not None and outcome.comes_back:
            _prepare_next_start(job, journal, outcome, config)
        _write_down(job, outcome)
        if outcome.is_a_stop:
            _announce(job, outcome, supervised=supervised)
        return outcome.to_json()

    return Outcome.from_json(answer_once(journal, question, work, turn=turn) if question else work())


def question_of_attempt(progress: AttemptProgress) -> str:
    """An attempt's ranks share it with their supervisors, which end it if the ranks have died."""
    return f"how attempt {progress.token} ends"


def _after_other_trainings(job: Job, journal: Journal, outcome: Outcome, lead_s: float) -> Outcome:
    """Wait until the trainings beside this one have stopped, or must be cut short."""
    if outcome.progress.token:
        journal.add("training left", token=outcome.progress.token)
    others = OtherTrainings(journal, lead_s)
    if outcome.state is JobState.TIME_LIMIT or not (working := others.ask_to_stop()):
        return outcome
    Timebox().run(lambda: log.info("the requeue waits until this job has saved %s too", ", ".join(working)))
    # As after a warning, so that a job with no time limit waits for `lead_s`.
    stops = {Cause.WARNING: outcome.context.notice or Notice(Cause.WARNING, "", time.time())}
    deadline = Deadline(job, lead_s, Reserve.WAITING_FOR_OTHER_TRAININGS)
    while others.ask_to_stop() and not deadline.is_up(stops):
        time.sleep(0.2)
    time.sleep(1)  # The last of them requeues, unless it has finished or died.
    return query_and_decide(job, outcome.context, outcome.progress, outcome.detail)


def _prepare_next_start(job: Job, journal: Journal, outcome: Outcome, config: Config) -> None:
    # Ranks that vanish as Slurm ends the job say nothing of their nodes.
    was_being_ended = outcome.context.notice is not None and outcome.state is not JobState.RUNNING
    if config.avoid_failed_nodes and outcome.context.failure is not None and not was_being_ended:
        _avoid(job, fold(journal.read_this_start()).faulty_nodes(run_dir.this_start(job)))
    if why_not := job.restore_time_limit():
        Timebox().run(lambda: log.warning("job %s may keep a shortened time limit: %s", job.id, why_not))


def _avoid(job: Job, nodes: list[str]) -> None:
    if nodes:
        why_not, names = job.exclude(nodes), ", ".join(nodes)
        text = f"may get {names} again: {why_not}" if why_not else f"will not get {names} again"
        Timebox().run(lambda: log.warning("job %s %s", job.id, text))


def _was_preempted(outcome: Outcome) -> bool:
    return outcome.state in (JobState.PREEMPTED, JobState.REQUEUED)


def requeue_if_decided(job: Job | None, outcome: Outcome) -> Outcome:
    """It does not use the disk, so a guard also calls it ahead of `finalize` when the kill is near."""
    if job is None or not outcome.to_requeue:
        return outcome
    result = job.requeue(outcome.state, waits.controller_s)
    changes = {"comes_back": result.comes_back, "problem": result.problem, "unreachable": result.unreachable}
    if result.cancelled:
        late = decide(outcome.context, JobState.CANCELLED)
        changes.update(code=late.code, reason=late.reason, state=JobState.CANCELLED)
    return dataclasses.replace(outcome, to_requeue=False, **changes)  # type: ignore[arg-type]


def _write_down(job: Job | None, outcome: Outcome) -> None:
    """For `preempt status`, the job's next start, and the next link of its chain."""
    is_for_good = outcome.code in (INTERRUPTED, TERMINATED) and not outcome.unreachable
    if job is not None and chain.is_link(job) and is_for_good:
        Journal(job).add("stopped for good", id=job.id)
    Timebox().run(lambda: _record(outcome))
    if outcome.code == AGAIN:
        Journal(job).add("cut short", stalled=outcome.context.stalls > 0 and not _was_preempted(outcome))


def _announce(job: Job | None, outcome: Outcome, *, supervised: bool) -> None:
    bad = outcome.problem and not (supervised and outcome.unreachable)
    level = logging.ERROR if outcome.code == FAILED else logging.WARNING if bad else logging.INFO
    Timebox().run(lambda: log.log(level, "%s", describe(job, outcome, supervised=supervised)))


def _record(outcome: Outcome) -> None:
    progress, context = outcome.progress, outcome.context
    if progress.run_dir is not None:
        Record(Path(progress.run_dir), progress.attempt).add(
            "end",
            step=progress.step,
            outcome=context.failure or ("stopped" if context.notice else "finished"),
            cause=context.notice and context.notice.cause,
            code=outcome.code,
            reason=outcome.reason,
            detail=outcome.detail,
            comes_back=outcome.comes_back,
            preempted=_was_preempted(outcome),
            saved_step=progress.saved_step,
            progressed=progress.progressed,
            self_saved=progress.self_saved,
        )


def describe(job: Job | None, outcome: Outcome, *, supervised: bool = False) -> str:
    """The outcome in one line: "job 812 was preempted; requeued (restart 2)"."""
    text = f"{f'job {job.id}' if job else 'the job'} {outcome.reason}"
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
