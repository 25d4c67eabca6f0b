"""The way out when the ranks cannot reach an agreed end: every rank exits, promptly, with the true reason.

The training thread may be stuck, so each rank handles the job's first failure on a thread. That thread
finalizes the attempt, and then gets the training thread out in up to three steps. It waits a moment for
it to leave by itself; then it raises an exception in it, so that its `finally` clauses run; and if the
guard is still open after that, it ends the process by force.
"""

from __future__ import annotations

import dataclasses
import multiprocessing
import sys
import threading
import time
from pathlib import Path

from preempt._base import faults, stacks, this_rank, threads
from preempt._base.faults import Fault
from preempt._base.log import log
from preempt._base.notice import Cause, Failure, FailureKind, Notice, Origin, merge
from preempt._base.outcome import AGAIN, FAILED, INTERRUPTED, Outcome
from preempt._base.waits import waits
from preempt._job.ending.forced_exit import force_exit
from preempt._job.state import run_dir
from preempt._ranks import group
from preempt._training import hung_exit
from preempt._training.coordinator import Coordinator
from preempt._training.finalizer import Finalizer
from preempt._training.lifecycle import Lifecycle
from preempt._training.phases import Closed, Finalized
from preempt._training.signal_handlers import SignalHandlers
from preempt._training.watched_processes import Children
from preempt.errors import Aborted, ChildFailed, Preempted

_ASKING_SLURM_S = 80.0  # All its timeouts and retries together.


class FailureHandler:
    def __init__(
        self,
        lifecycle: Lifecycle,
        coordinator: Coordinator,
        finalizer: Finalizer,
        handlers: SignalHandlers,
        children: Children,
    ) -> None:
        self._lifecycle, self._coordinator, self._finalizer = lifecycle, coordinator, finalizer
        self._handlers, self._children = handlers, children
        self._failed_at = 0.0
        self._unwinding = False
        self._aborting = threading.Lock()
        self._disk = threads.Timebox()
        """The log, and the source files that a stack shows, may be on the very disk that hangs."""
        self._threads: list[threading.Thread] = []

    def start(self, failure: Failure) -> None:
        """The `Lifecycle` calls this once, with the job's first failure. It does not block."""
        self._failed_at = time.monotonic()
        self._threads = [threads.start("failure", lambda: self._handle_failure(failure))]
        if self._lifecycle.managed:
            self._threads.append(threads.start("last-resort", lambda: self._last_resort(failure)))

    def abort(self) -> None:
        """A second Ctrl-C, on this rank or another: exit within a second."""
        if self._aborting.acquire(blocking=False):
            threads.start("abort", lambda: force_exit(INTERRUPTED, self._finalize_abort, within_s=1.0))

    def join(self) -> None:
        for thread in self._threads:
            threads.join(thread)

    # On the training thread.

    def spare_training_thread(self) -> None:
        """It is on its way out, where a further exception would only cut the script's teardown short."""
        self._unwinding = True

    def error(self) -> BaseException:
        """What to raise over the failure. Waits until the outcome is final."""
        self.spare_training_thread()
        outcome = self._outcome()
        if outcome.code == FAILED and self._origin() is Origin.CHILD:
            return ChildFailed(outcome.detail)
        notice, progress = outcome.context.notice, outcome.progress
        if outcome.context.failure is None and notice and notice.cause and self._is_only_a_stop():
            checkpoint = Path(progress.checkpoint) if progress.checkpoint else None
            return Preempted(outcome.code, progress.step, checkpoint, notice.cause)
        return Aborted(outcome.code, outcome.detail)

    def _is_only_a_stop(self) -> bool:
        failure = self._lifecycle.event(Failure)
        return failure is not None and failure.kind is FailureKind.NOTHING_TO_SAVE

    def exit_over(self, error: BaseException | None) -> BaseException:
        """The block is left over `error`, or over a failure elsewhere. Returns what leaves it in the end."""
        life, coordinator = self._lifecycle, self._coordinator
        coordinator.check_children()
        ours = error is None or isinstance(error, Aborted | ChildFailed | Preempted)
        # Before the ranks have met, a peer that raised cannot be told from one that vanished.
        broken = life.size > 1 and group.is_broken_collective(error)
        if error is not None and life.event(Failure) is None:
            self._await_a_signal()
            if broken:
                coordinator.report(None, f"a collective failed on {life.name}: {stacks.summary(error)}")
            else:
                self._report(error, Origin.NOTICED if ours else Origin.RAISED)
        outcome = self._outcome()
        if error is not None and not ours and not broken and self._origin() is not Origin.CHILD:
            if outcome.code == FAILED or not life.managed:
                return error
            if not isinstance(error, SystemExit):
                when = " while the job was stopping" if outcome.context.notice else ""
                log.error("%s failed%s", life.name, when, exc_info=error)
        elif life.size > 1 and self._has_a_traceback():
            time.sleep(max(self._failed_at + waits.head_start_s - time.monotonic(), 0))
        return error if error is not None and ours else self.error()

    def watch_exit(self, error: BaseException) -> BaseException:
        """Bound the rest of this process's exit over `error`, if a process group could hold it up."""
        life = self._lifecycle
        if life.managed and (life.size > 1 or (this_rank.is_up() and group.device_kind() != "cpu")):
            hung_exit.bound(error, life.config.peer_timeout_s)
        return error

    def _await_a_signal(self) -> None:
        """The error may come of a child that Slurm's signal has killed, just before ours arrives."""
        life, until = self._lifecycle, time.monotonic() + waits.same_signal_s
        while life.job and not (life.stops or life.event(Failure)) and time.monotonic() < until:
            time.sleep(0.01)

    def _report(self, error: BaseException, origin: Origin) -> None:
        """Only the script's own errors end the job for good."""
        life, fault = self._lifecycle, faults.of_error(error)
        kind, text = FailureKind.FAILED, f"{life.name} failed: {stacks.summary(error)}"
        if isinstance(error, SystemExit) and error.code == AGAIN:
            life.remember(Notice(Cause.REQUESTED, "exit code 75", time.time()))
            text = f"{life.name} exited with 75, which saves nothing: request_stop() does"
        elif fault.is_the_clusters and run_dir.job_folder(life.job):  # Else nothing would start it again.
            kind, text = FailureKind.LOST, fault.explain(text)
        self._coordinator.report(kind, text, origin, is_a_nodes_fault=fault is Fault.NODE)

    def _has_a_traceback(self) -> bool:
        """Whether some rank is about to show one, which a launcher must not cut off."""
        failure = self._lifecycle.event(Failure)
        return failure is None or failure.kind is FailureKind.FAILED or failure.origin is not Origin.NOTICED

    def _outcome(self) -> Outcome:
        finalized = self._lifecycle.wait_for(Finalized)  # `_last_resort` bounds this wait.
        assert finalized is not None
        return finalized.outcome

    def _origin(self) -> Origin:
        """How the job's first failure came about on this rank. Another rank's was only noticed."""
        failure = self._lifecycle.event(Failure)
        return failure.origin if failure and failure.rank == self._lifecycle.rank else Origin.NOTICED

    # On threads of their own.

    def _handle_failure(self, failure: Failure) -> None:
        life = self._lifecycle
        if failure.kind is FailureKind.ABORTED:
            return self.abort()
        try:
            if failure.kind in (FailureKind.HUNG, FailureKind.LATE):
                self._disk.run(lambda: log.error("%s is at:\n%s", life.name, stacks.dump()))
            # An error counts with the stops known before it. A launcher's SIGTERM after it is no preemption.
            notice = merge([failure.notice, None if failure.kind is FailureKind.FAILED else life.notice])
            trouble = None if self._is_only_a_stop() else failure
            outcome = self._finalizer.finalize(lambda: self._finalizer.decide(notice, trouble))
        except BaseException:
            log.exception("%s; and then the guard itself failed", failure.text)
            force_exit(FAILED)
        # A stop may have been finalized just before the failure, and its outcome names none.
        outcome = dataclasses.replace(outcome, detail=outcome.detail or failure.text)
        if self._is_only_a_stop():
            if life.rank == 0:
                self._disk.run(lambda: log.info("%s, so there was nothing new to save", failure.text))
        elif self._origin() is Origin.NOTICED:  # Else a traceback will say it.
            seen_by = f" [seen by rank {life.rank}]" if life.size > 1 else ""
            self._disk.run(lambda: log.error("%s%s", outcome.detail, seen_by))
        life.post(Finalized(outcome))
        if life.managed or self._origin() is Origin.CHILD:  # Else a handler of the user's may be at work.
            self._interrupt_main_thread(outcome)

    def _interrupt_main_thread(self, outcome: Outcome) -> None:
        life, child_died = self._lifecycle, self._origin() is Origin.CHILD
        if life.wait_for(Closed, waits.head_start_s if self._has_a_traceback() and not child_died else 0):
            return
        self._handlers.raise_on_main_thread(lambda: None if self._is_unwinding() else self.error())
        if life.wait_for(Closed, waits.forced_exit_s - waits.head_start_s):
            return
        # Nobody waits for a lone rank, so once it has left its loop its teardown may take a while.
        if life.size == 1 and self._unwinding and life.wait_for(Closed, life.config.peer_timeout_s):
            return
        if child_died:
            log.error("%s", outcome.detail)
        elif error := group.error_in_flight():
            log.error("%s was still handling an error", life.name, exc_info=error)
        force_exit(outcome.code, lambda: self._clean_up(outcome), within_s=10.0)

    def _is_unwinding(self) -> bool:
        """Runs on the training thread, in a signal handler."""
        error = sys.exc_info()[1]
        own_error = self._coordinator.own_failure() or group.is_broken_collective(error)
        # An error that leaves a loop drops its generator, in which Python would only print ours.
        return self._unwinding or bool(own_error) or isinstance(error, GeneratorExit)

    def _last_resort(self, failure: Failure) -> None:
        """Another rank may be finalizing for all, and may wait for Slurm for a long time."""
        life = self._lifecycle
        if life.job is not None:
            life.wait_for(Finalized, waits.controller_s)
        if not life.wait_for(Closed, _ASKING_SLURM_S + life.config.peer_timeout_s):
            force_exit(FAILED if failure.kind is FailureKind.FAILED else AGAIN)

    def _finalize_abort(self) -> None:
        life, failure = self._lifecycle, Failure(FailureKind.ABORTED, "a second Ctrl-C")
        if life.event(Failure) is None:
            self._coordinator.report(failure.kind, failure.text)
        outcome = self._finalizer.decide(life.notice, failure)
        if life.rank == 0 and not self._finalizer.has_begun:
            self._finalizer.finalize(lambda: outcome)
            time.sleep(0.1 if life.size > 1 else 0)  # The others have yet to read the failure in our store.
        self._clean_up(outcome)

    def _clean_up(self, outcome: Outcome) -> None:
        self._finalizer.publish(outcome, forced=True)
        for child in multiprocessing.active_children():
            if child.daemon:
                child.terminate()
        self._children.end()
