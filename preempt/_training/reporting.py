"""How much of an attempt's work is saved, and who must be told of that.

A process can be killed at any moment. Its supervisor must then end the attempt for it: decide whether to
requeue, and write the record. So the guard keeps the supervisor up to date while it trains.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from preempt._base import process_info
from preempt._base.notice import Cause, Failure, FailureKind, Notice
from preempt._base.outcome import AGAIN, AttemptProgress, ExitContext, Outcome
from preempt._checkpoint.manager import Restored, Saved
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._job.state import identity
from preempt._job.state.journal import Journal
from preempt._run.folder import RunFolder
from preempt._run.lock import Lock
from preempt._training.coordinator import RankCoordinator
from preempt._training.phases import Resumed, StopAgreed
from preempt._training.state import AttemptState


class SavedWork:
    """How far this attempt's saves have got. The `Saver` keeps it up to date, and any thread may read it."""

    def __init__(self, state: AttemptState, folder: RunFolder, coordinator: RankCoordinator) -> None:
        self._state = state
        self._folder = folder
        self._coordinator = coordinator
        self.first_step = 0
        """The step at which this attempt has resumed."""
        self.checkpoint: Path | None = None
        """The newest checkpoint that was loaded or committed."""
        self.saved_step = 0
        """The step of that checkpoint."""
        self.save_s = 0.0
        """How long the last save took, in this attempt or an earlier one."""
        self._own_saved_step = 0
        """The last step that the script has saved by itself, when `save_due` told it to."""
        self._tracked: Tracked | None = None
        self._lock: Lock | None = None
        """The lock of the run's folder, on rank 0."""
        self._background_save: Future[None] | None = None
        """The latest one."""

    # What the `Saver` tells it.

    def on_loading(self, tracked: Tracked, lock: Lock | None, last_save_s: float) -> None:
        """The load begins. `last_save_s` is what an earlier attempt has measured."""
        self._tracked = tracked
        self._lock = lock
        self.save_s = last_save_s

    def on_resumed(self, restored: Restored | None, least_step: int) -> None:
        """The load is over. The run has reached `least_step`, even if `restored` is older or missing."""
        if restored is not None:
            self.checkpoint = restored.path
            self.saved_step = restored.step
        self.first_step = max(self.saved_step, least_step)

    def on_background_save(self, done: Future[None]) -> None:
        """A background save has begun."""
        self._background_save = done

    def on_committed(self, saved: Saved) -> None:
        self.checkpoint = saved.path
        self.saved_step = saved.step
        self.save_s = saved.seconds

    def on_own_save(self, step: int) -> None:
        """The script has written a periodic checkpoint of its own."""
        self._own_saved_step = step

    # What follows from that.

    @property
    def tracks_objects(self) -> bool:
        """Whether the script has resumed, and has given us something to save."""
        if self._tracked is None or not self._state.has_seen(Resumed):
            return False
        return bool(self._tracked.items)

    def progress(self) -> AttemptProgress:
        """Return how far the attempt has got, as plain values that can go to other processes."""
        steps = self._state.gate.steps
        stop = self._state.event(StopAgreed)
        # We cannot see the files of a script that saves by itself, so we trust that it saves at a stop.
        self_saved = stop is not None and stop.self_saved
        saved_step = steps if self_saved else max(self.saved_step, self._own_saved_step)
        progress = AttemptProgress(
            step=steps,
            checkpoint=str(self.checkpoint) if self.checkpoint else None,
            saved_step=saved_step,
            progressed=saved_step > self.first_step or self._another_rank_has_progressed(),
            self_saved=self_saved,
            resume_with=self._folder.how_to_resume(),
        )
        run = self._folder.agreed
        if run is None:  # The ranks have not picked a run yet.
            return progress
        # If another job has taken the folder's lock, our end must not be written in that folder's record.
        has_lost_the_folder = self._lock is not None and self._lock.loss is not None
        folder = None if has_lost_the_folder else run.dir
        return dataclasses.replace(progress, run_dir=folder, attempt=run.attempt, token=run.token)

    def _another_rank_has_progressed(self) -> bool:
        """Whether some independent rank has saved a new step, which counts for the whole job."""
        independent_ranks = self._coordinator.independent_ranks
        return independent_ranks is not None and independent_ranks.any_progress

    def stalls(self) -> int:
        """Return how many attempts in a row, up to this one, have saved no new step."""
        run = self._folder.agreed
        if run is None or self.progress().progressed:
            return 0
        last_attempt_progressed = run.last_resume is not None and self.first_step > run.last_resume
        earlier_stalls = 0 if last_attempt_progressed else run.stalls
        if self._background_save is not None and not self._background_save.done():
            # That save may yet be committed. If it is not, the next attempt counts this one as a stall.
            return earlier_stalls
        return earlier_stalls + 1


class OutcomeReporter:
    """Tells the supervisor, the job's other trainings and the observers how the attempt stands.

    Any thread may call it.
    """

    def __init__(self, state: AttemptState, folder: RunFolder, saved_work: SavedWork) -> None:
        self._state = state
        self._folder = folder
        self._saved_work = saved_work

    @contextlib.contextmanager
    def listed_in_journal(self) -> Iterator[None]:
        """On rank 0: list this training in the job's journal for the length of the block.

        If another training in the same job wants to requeue it, that training waits for our save.
        """
        journal = Journal(self._state.job)
        run = self._folder.info()
        journal.add(
            "training", token=run.token, dir=run.dir, attempt=run.attempt, process=process_info.identity()
        )
        try:
            yield
        finally:
            journal.add("training left", token=run.token)

    def tell_supervisor(self) -> None:
        """Tell the supervisor, if there is one, what it needs to end this attempt should the process die."""
        state = self._state
        if state.channel is None:
            return
        # If no socket reaches the supervisor, the message goes over the shared disk. Only rank 0 sends that.
        if state.channel.is_local or state.rank == 0:
            context = self.exit_context(state.strongest_stop, None)
            state.channel.tell_progress(Outcome(context, self._saved_work.progress(), AGAIN, ""), state.size)

    def exit_context(self, stop: Notice | None, failure_kind: FailureKind | None) -> ExitContext:
        """Return all that the job itself knows about an end with this stop and this failure."""
        state = self._state
        run = self._folder.agreed
        return ExitContext(
            stop,
            failure_kind,
            may_requeue=self._may_requeue(stop),
            max_requeues=state.config.max_requeues,
            requeues=run.requeues if run else identity.restart_number(state.job),
            stalls=self._stalls(stop, failure_kind),
        )

    def _may_requeue(self, stop: Notice | None) -> bool:
        state = self._state
        if not state.config.requeue:
            return False
        if state.is_managed:
            return True
        # In the other modes, the owner of the signals requeues the job. It is up to us only after a stop of
        # our own, or if the job has a supervisor.
        return stop is not None or state.channel is not None

    def _stalls(self, stop: Notice | None, failure_kind: FailureKind | None) -> int:
        was_requested = stop is not None and stop.cause is Cause.REQUESTED
        has_exited_with_75 = was_requested and failure_kind is FailureKind.FAILED
        if has_exited_with_75 and not self._saved_work.tracks_objects:
            return 0  # Such a script has saved in a way of its own, which we cannot see.
        return self._saved_work.stalls()

    def publish(self, outcome: Outcome, *, forced: bool) -> None:
        """Give the final outcome to those who wait for it: the supervisor, commands and the observers.

        `forced` says that the process is about to be ended by force.
        """
        state = self._state
        if state.channel is not None:
            state.channel.report(outcome)
            state.channel.leave()
        held_run = self._folder.held
        if held_run is not None:
            progress = outcome.progress
            held_run.mailbox.answer_all(
                step=progress.step, checkpoint=progress.checkpoint, outcome=outcome.to_json()
            )
        has_failed_first = self._has_failed_first()
        for observer in state.observers:
            if has_failed_first:
                observer.on_own_failure()
            observer.on_exit(outcome, forced=forced)

    def _has_failed_first(self) -> bool:
        """Whether the job's first failure is an error on this rank."""
        failure = self._state.event(Failure)
        if failure is None:
            return False
        return failure.kind is FailureKind.FAILED and failure.rank == self._state.rank
