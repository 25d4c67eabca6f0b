"""How a guard ends its attempt, and what it tells its supervisor in case it cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from preempt._base import process_info
from preempt._base.notice import Cause, Failure, FailureKind, Notice
from preempt._base.outcome import AGAIN, ExitContext, Outcome
from preempt._base.threads import Timebox
from preempt._job.ending.finalize import finalize, query_and_decide, question_of_attempt, requeue_if_decided
from preempt._job.state import run_dir
from preempt._job.state.job import question_of_step
from preempt._job.state.journal import Journal
from preempt._run.folder import RunFolder
from preempt._run.record import Record
from preempt._training.lifecycle import Lifecycle
from preempt._training.observers import Observer
from preempt._training.phases import Finished, Resumed
from preempt._training.saver import Saver


class Finalizer(Observer):
    """Gives the functions above what a guard knows. Any thread may call it."""

    def __init__(self, lifecycle: Lifecycle, folder: RunFolder, saver: Saver) -> None:
        self._lifecycle, self._folder, self._saver = lifecycle, folder, saver
        self._requeueing, self._finalizing = threading.Lock(), threading.Lock()
        self._final: Outcome | None = None
        self.requeued_early: Outcome | None = None
        self.has_begun = False
        """Whether this process is the one that finalizes, and has decided."""

    def success(self) -> Outcome:
        return Outcome(ExitContext(None), self._saver.progress(), 0, "finished")

    @contextlib.contextmanager
    def announced(self) -> Iterator[None]:
        """On rank 0: in this block, the requeue of another training in the job waits for this one's save."""
        journal, run = Journal(self._lifecycle.job), self._folder.info()
        journal.add(
            "training", token=run.token, dir=run.dir, attempt=run.attempt, process=process_info.identity()
        )
        try:
            yield
        finally:
            journal.add("training left", token=run.token)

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
        is_a_nodes_fault = failure is not None and failure.is_a_nodes_fault
        context = dataclasses.replace(self._context(notice, kind), is_a_nodes_fault=is_a_nodes_fault)
        if kind is FailureKind.HUNG and progress.run_dir is not None:
            record = Record(Path(progress.run_dir), progress.attempt)  # Any rank may be the one that decides.
            Timebox().run(lambda: record.add("hang", seconds=life.pace.current_s))
        if failure and failure.node and life.job:
            Journal(life.job).add("faulty node" if is_a_nodes_fault else "silent node", node=failure.node)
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
                outcome = requeue_if_decided(self._lifecycle.job, outcome)
                self.requeued_early = outcome if outcome.comes_back else None

    def finalize(self, decided: Callable[[], Outcome], *, for_all_ranks: bool = False) -> Outcome:
        """`for_all_ranks` if the others wait to be told by this one. After a failure, they all call this."""
        life, run = self._lifecycle, self._folder.agreed

        def unless_requeued() -> Outcome:
            outcome = decided()
            with self._requeueing:
                self.has_begun = True
                if self.requeued_early is not None:
                    return dataclasses.replace(outcome, to_requeue=False, comes_back=True)
            return outcome

        # The journal is for a rank that fails meanwhile too, but that one could only record the end twice.
        is_harmless_twice = for_all_ranks and (life.job is None or not decided().code)
        if run is not None:
            question = None if is_harmless_twice else question_of_attempt(self._saver.progress())
        else:
            question = question_of_step(life.job, "how the ranks end") if life.job and life.stops else None
        with self._finalizing:
            self._final = self._final or finalize(
                life.job,
                life.config,
                unless_requeued,
                question=question,
                supervised=life.channel is not None,
                turn=0 if run is not None and life.rank == 0 else None,
                run_folder=run.dir if run else None,
            )
            return self._final

    def publish(self, outcome: Outcome, *, forced: bool) -> None:
        """Tell those who wait for this rank's end: commands, the supervisor and observers."""
        life, progress = self._lifecycle, outcome.progress
        if life.channel is not None:
            life.channel.report(outcome)
            life.channel.leave()
        if (held := self._folder.held) is not None:
            held.mailbox.answer_all(
                step=progress.step, checkpoint=progress.checkpoint, outcome=outcome.to_json()
            )
        failure = life.event(Failure)
        for observer in life.observers:
            if failure and failure.kind is FailureKind.FAILED and failure.rank == life.rank:
                observer.on_own_failure()
            observer.on_exit(outcome, forced=forced)
