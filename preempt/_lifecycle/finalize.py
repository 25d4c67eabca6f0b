"""The last steps of an attempt, for guards and supervisors alike: ask Slurm, decide, requeue, record.

Any rank or thread may get there first, and after a failure the store may be gone. So they all call
`finalize`, and a marker file picks the one that does the work. The others read its outcome in that file.
"""

from __future__ import annotations

import dataclasses
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preempt._lifecycle.countdown import Countdown
from preempt._lifecycle.decision import decide, is_retried
from preempt._lifecycle.observers import Observer
from preempt._lifecycle.phases import Finished, Resumed
from preempt._log import log
from preempt._outcome import AGAIN, FAILED, INTERRUPTED, TERMINATED, AttemptProgress, ExitContext, Outcome
from preempt._run import chain, retries, run_dir, siblings, starts
from preempt._run.files import once
from preempt._run.record import Record
from preempt._run.run import ending_marker
from preempt._scheduler import Job, JobInfo, JobState
from preempt._threads import Timebox
from preempt._waits import waits
from preempt.config import Config
from preempt.notice import Cause, Failure, FailureKind, Notice
from preempt.sync import group

if TYPE_CHECKING:  # A supervisor must not import torch.
    from preempt._lifecycle.lifecycle import Lifecycle
    from preempt._lifecycle.saver import Saver
    from preempt._run.folder import RunFolder


def query_and_decide(
    job: Job | None, context: ExitContext, progress: AttemptProgress | None = None, detail: str = ""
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
        progress or AttemptProgress(),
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
    marker: Path | None,
    decided: Callable[[], Outcome],
    *,
    supervised: bool = False,
    config: Config | None = None,
    at_once: bool = False,
) -> Outcome:
    """Decide, requeue and record, once among all the processes and threads that share `marker`.

    With a `config`, and unless `at_once`, the job's other trainings get the time to save. No file is needed
    before the requeue, and none is waited for long.
    """

    def work() -> dict[str, Any]:
        outcome = decided()
        if is_retried(outcome):
            outcome = dataclasses.replace(outcome, to_requeue=False, problem="")
        if job is not None and outcome.to_requeue and config is not None and not at_once:
            outcome = _after_other_trainings(job, outcome, config.lead_s)
        outcome = _requeue_if_decided(job, outcome)
        if job is not None and outcome.comes_back:
            _prepare_next_start(job, outcome, config)
        _write_down(job, outcome)
        if outcome.is_a_stop:
            _announce(job, outcome, supervised=supervised)
        return outcome.to_json()

    # On a full or stalled disk there is no marker. The others then find that rank 0 has requeued.
    delay_s = waits.marker_silence_s if job is not None and group.likely_rank() else 0.0
    return Outcome.from_json(once(marker, work, unmarked_delay_s=delay_s))


def _after_other_trainings(job: Job, outcome: Outcome, lead_s: float) -> Outcome:
    """Wait until the trainings beside this one have stopped, or must be cut short."""
    if outcome.progress.run_dir is not None:
        siblings.withdraw(job, outcome.progress.run_dir)
    others = siblings.Siblings(job, lead_s)
    if outcome.state is JobState.TIME_LIMIT or not (working := others.ask_to_stop()):
        return outcome
    Timebox().run(lambda: log.info("the requeue waits until this job has saved %s too", ", ".join(working)))
    # As after a warning, so that a job with no time limit waits for `lead_s`.
    stops = {Cause.WARNING: outcome.context.notice or Notice(Cause.WARNING, "", time.time())}
    countdown = Countdown(job, lead_s, reserve=1.5)
    while others.ask_to_stop() and not countdown.is_up(stops):
        time.sleep(0.2)
    time.sleep(1)  # The last of them requeues, unless it has finished or died.
    return query_and_decide(job, outcome.context, outcome.progress, outcome.detail)


def _prepare_next_start(job: Job, outcome: Outcome, config: Config | None) -> None:
    if config is not None and config.avoid_failed_nodes:
        _avoid_faulty_nodes(job, outcome)
    if why_not := job.restore_time_limit():
        Timebox().run(lambda: log.warning("job %s may keep a shortened time limit: %s", job.id, why_not))


def _avoid_faulty_nodes(job: Job, outcome: Outcome) -> None:
    # Ranks that vanish as Slurm ends the job say nothing of their nodes.
    if outcome.context.failure is None or (outcome.context.notice and outcome.state is not JobState.RUNNING):
        return
    if nodes := retries.faulty_nodes(job):
        why_not, names = job.exclude(nodes), ", ".join(nodes)
        text = f"may get {names} again: {why_not}" if why_not else f"will not get {names} again"
        Timebox().run(lambda: log.warning("job %s %s", job.id, text))


def _was_preempted(outcome: Outcome) -> bool:
    return outcome.state in (JobState.PREEMPTED, JobState.REQUEUED)


def _requeue_if_decided(job: Job | None, outcome: Outcome) -> Outcome:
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
    if outcome.code in (INTERRUPTED, TERMINATED) and not outcome.unreachable:
        chain.note_stop(job)
    Timebox().run(lambda: _record(outcome))
    if outcome.code == AGAIN:
        starts.note_requeue(job, stalled=outcome.context.stalls > 0 and not _was_preempted(outcome))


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


class Finalizer(Observer):
    """Gives the functions above what a guard knows. Any thread may call it."""

    def __init__(self, lifecycle: Lifecycle, folder: RunFolder, saver: Saver) -> None:
        self._lifecycle, self._folder, self._saver = lifecycle, folder, saver
        self._requeueing = threading.Lock()
        self.requeued_early: Outcome | None = None
        self.has_begun = False
        """Whether this process is the one that finalizes, and has decided."""

    def success(self) -> Outcome:
        return Outcome(ExitContext(None), self._saver.progress(), 0, "finished")

    def on_saved(self) -> None:
        self.tell_progress()

    def tell_progress(self) -> None:
        """Tell the supervisor what it needs to end this attempt, should the process die."""
        life = self._lifecycle
        if life.channel is not None and (life.channel.is_local or life.rank == 0):
            context = self._context(life.notice, None)
            life.channel.tell_progress(Outcome(context, self._saver.progress(), AGAIN, ""), life.size)

    def _context(self, notice: Notice | None, kind: FailureKind | None) -> ExitContext:
        life, run, saver = self._lifecycle, self._folder.agreed, self._saver
        # A script that tracks nothing, and exits with 75, has saved in a way of its own.
        own_exit = kind is FailureKind.FAILED and notice is not None and notice.cause is Cause.REQUESTED
        saves_itself = own_exit and not (life.event(Resumed) and saver.tracked.items)
        return ExitContext(
            notice,
            kind,
            # Outside `managed`, whoever owns the signals does the requeueing, or else a supervisor.
            may_requeue=life.config.requeue and bool(life.managed or notice or life.channel),
            max_requeues=life.config.max_requeues,
            requeues=run.requeues if run else run_dir.restart_number(life.job),
            stalls=0 if saves_itself else saver.stalls(),
        )

    def decide(self, notice: Notice | None, failure: Failure | None = None) -> Outcome:
        life, progress = self._lifecycle, self._saver.progress()
        kind, detail = (failure.kind, failure.text) if failure else (None, "")
        if life.event(Finished) and kind is not FailureKind.ABORTED:
            notice, kind = None, FailureKind.FAILED  # There is nothing to come back for.
        context = self._context(notice, kind)
        if kind is FailureKind.HUNG and progress.run_dir is not None:
            record = Record(Path(progress.run_dir), progress.attempt)  # Any rank may be the one that decides.
            Timebox().run(lambda: record.add("hang", seconds=life.pace.current_s))
        if failure and failure.node and life.job:
            retries.note_faulty_node(life.job, failure.node)
        with self._requeueing:
            if self.requeued_early is not None:
                return dataclasses.replace(
                    self.requeued_early, context=context, progress=progress, detail=detail
                )
        return query_and_decide(life.job, context, progress, detail)

    def requeue_early(self) -> None:
        """Requeue now, with no use of the disk, because Slurm is about to kill the job."""
        outcome = self.decide(self._lifecycle.notice)
        with self._requeueing:
            if self.requeued_early is None and not self.has_begun:
                outcome = _requeue_if_decided(self._lifecycle.job, outcome)
                self.requeued_early = outcome if outcome.comes_back else None

    def finalize(self, decided: Callable[[], Outcome]) -> Outcome:
        life, run = self._lifecycle, self._folder.agreed

        def unless_requeued() -> Outcome:
            outcome = decided()
            with self._requeueing:
                self.has_begun = True
                if self.requeued_early is not None:
                    return dataclasses.replace(outcome, to_requeue=False, comes_back=True)
            return outcome

        if run is not None:
            marker: Path | None = ending_marker(Path(run.dir), run.attempt)
        else:
            marker = run_dir.requeue_marker(life.job, "ranks") if life.job and life.stops else None
        return finalize(life.job, marker, unless_requeued, supervised=bool(life.channel), config=life.config)

    def publish(self, outcome: Outcome, *, forced: bool) -> None:
        """Tell those who wait for this rank's end: commands, the supervisor and observers."""
        life, progress = self._lifecycle, outcome.progress
        if life.channel is not None:
            life.channel.report(outcome)
            life.channel.leave()
        if (held := self._folder.held) is not None:
            held.mailbox.answer_all(
                step=progress.step, checkpoint=progress.checkpoint, ending=outcome.to_json()
            )
        failure = life.event(Failure)
        for observer in life.observers:
            if failure and failure.kind is FailureKind.FAILED and failure.rank == life.rank:
                observer.on_own_failure()
            observer.on_exit(outcome, forced=forced)
