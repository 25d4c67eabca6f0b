"""Decides how an attempt ends, and requeues the job if it is to come back.

This happens in two steps. `decide` asks Slurm what is happening to the job, and returns an `Outcome` with the
exit code. To *finalize* is to act on that outcome: requeue the job, and write the end in the run's record.
The work of both steps is in `_job/ending/finalize.py`, which supervisors use too. This module supplies what
only a guard knows, and sees that its threads do not requeue the job twice.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path

from preempt._base.notice import Failure, FailureKind, Notice
from preempt._base.outcome import AttemptProgress, ExitContext, Outcome
from preempt._base.threads import Timebox
from preempt._job.ending.finalize import finalize, query_and_decide, question_of_attempt, requeue_if_decided
from preempt._job.state.job import question_of_step
from preempt._job.state.journal import Journal
from preempt._run.folder import RunFolder
from preempt._run.record import Record
from preempt._training.phases import Finished
from preempt._training.reporting import OutcomeReporter, SavedWork
from preempt._training.state import AttemptState


class Requeuer:
    """The guard's way to Slurm at the end of an attempt. Any thread may call it."""

    def __init__(
        self, state: AttemptState, folder: RunFolder, saved_work: SavedWork, reporter: OutcomeReporter
    ) -> None:
        self._state = state
        self._folder = folder
        self._saved_work = saved_work
        self._reporter = reporter
        self.requeued_early: Outcome | None = None
        """The outcome with which `requeue_early` has requeued the job, if it has."""
        self.has_begun_to_finalize = False
        """Whether this process is the one that finalizes, and has decided on the outcome."""
        self._requeue_lock = threading.Lock()
        """Protects the two attributes above, so that only one thread requeues."""
        self._final_outcome: Outcome | None = None
        self._finalize_lock = threading.Lock()

    # Deciding.

    def outcome_of_success(self) -> Outcome:
        """Return the outcome of a training that has finished. Slurm need not be asked for that."""
        return Outcome(ExitContext(None), self._saved_work.progress(), 0, "finished")

    def decide(self, stop: Notice | None, failure: Failure | None = None) -> Outcome:
        """Ask Slurm what is happening to the job, and return the outcome. This does not requeue the job."""
        progress = self._saved_work.progress()
        context = self._exit_context(stop, failure)
        if context.failure is FailureKind.HUNG:
            self._record_hang(progress)
        detail = ""
        if failure is not None:
            detail = failure.text
            self._note_suspect_node(failure)
        with self._requeue_lock:
            early = self.requeued_early
        if early is not None:
            return dataclasses.replace(early, context=context, progress=progress, detail=detail)
        return query_and_decide(self._state.job, context, progress, detail)

    def _exit_context(self, stop: Notice | None, failure: Failure | None) -> ExitContext:
        """Return the facts from which the exit code is decided, apart from what Slurm says."""
        kind = failure.kind if failure else None
        if self._state.has_seen(Finished) and kind is not FailureKind.ABORTED:
            # Training is over, so there is nothing to come back for. Any trouble now is a plain failure.
            stop = None
            kind = FailureKind.FAILED
        is_a_nodes_fault = failure is not None and failure.is_a_nodes_fault
        return dataclasses.replace(self._reporter.exit_context(stop, kind), is_a_nodes_fault=is_a_nodes_fault)

    def _record_hang(self, progress: AttemptProgress) -> None:
        """Write in the run's record how long the job has stood still."""
        if progress.run_dir is None:
            return
        # `RunFolder.record` writes on rank 0 only, but any rank may be the one that decides.
        record = Record(Path(progress.run_dir), progress.attempt)
        Timebox().run(lambda: record.add("hang", seconds=self._state.pace.current_s))

    def _note_suspect_node(self, failure: Failure) -> None:
        """Write in the journal which node may be at fault, so that the requeued job can avoid it."""
        if failure.node and self._state.job is not None:
            entry = "faulty node" if failure.is_a_nodes_fault else "silent node"
            Journal(self._state.job).add(entry, node=failure.node)

    # Acting on the decision.

    def finalize_for_all(self, outcome: Outcome) -> Outcome:
        """On rank 0, at an orderly end: act on `outcome`, while the other ranks wait for the result."""
        # A rank that fails meanwhile would finalize too, and the journal normally prevents that. But with
        # nothing to requeue, it could only record the end a second time. So we skip the journal then.
        has_nothing_to_requeue = self._state.job is None or outcome.code == 0
        return self._finalize(lambda: outcome, is_harmless_twice=has_nothing_to_requeue)

    def finalize_after_failure(self, decide: Callable[[], Outcome]) -> Outcome:
        """On every rank that is left after a failure: see that one of them finalizes, and return its outcome.

        The ranks cannot count on reaching each other, so they take turns through the job's journal. Only the
        rank that does the work calls `decide`.
        """
        return self._finalize(decide, is_harmless_twice=False)

    def _finalize(self, decide: Callable[[], Outcome], *, is_harmless_twice: bool) -> Outcome:
        """Finalize once in this process. Later calls return the first one's outcome."""
        state = self._state
        run = self._folder.agreed
        question = self._journal_question(is_harmless_twice=is_harmless_twice)
        with self._finalize_lock:
            if self._final_outcome is None:
                goes_first = run is not None and state.rank == 0
                self._final_outcome = finalize(
                    state.job,
                    state.config,
                    lambda: self._take_over_requeue(decide()),
                    question=question,
                    supervised=state.channel is not None,
                    turn=0 if goes_first else None,
                    run_folder=run.dir if run else None,
                )
            return self._final_outcome

    def _journal_question(self, *, is_harmless_twice: bool) -> str | None:
        """Return the key under which the job's processes share one outcome. With None, we act alone."""
        state = self._state
        if self._folder.agreed is not None:
            return None if is_harmless_twice else question_of_attempt(self._saved_work.progress())
        # The attempt has no run yet, so the ranks have only their Slurm step in common.
        if state.job is not None and state.stops:
            return question_of_step(state.job, "how the ranks end")
        return None

    def _take_over_requeue(self, outcome: Outcome) -> Outcome:
        """Keep `requeue_early` from acting from now on. If it has acted, return an outcome that says so."""
        with self._requeue_lock:
            self.has_begun_to_finalize = True
            if self.requeued_early is not None:
                return dataclasses.replace(outcome, to_requeue=False, comes_back=True)
        return outcome

    def requeue_early(self) -> None:
        """Requeue the job before the stop is complete, because Slurm is about to kill it.

        This does not use the disk, which may be the very reason why the stop is slow.
        """
        outcome = self.decide(self._state.strongest_stop)
        with self._requeue_lock:
            if self.requeued_early is not None or self.has_begun_to_finalize:
                return
            outcome = requeue_if_decided(self._state.job, outcome)
            if outcome.comes_back:
                self.requeued_early = outcome
