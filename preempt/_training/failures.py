"""Ends the job after an exception, a dead rank, a hang or a second Ctrl-C.

The ranks cannot stop and save together then. Each must still exit soon, and with the true reason. Only the
job's first failure counts, because the later ones are usually its effects. The event log tells all ranks
which one that was.

The training thread may be stuck in a collective, so each rank handles the failure on a thread of its own.
That thread first finalizes the attempt, which requeues the job if the cluster was at fault. Then it gets the
training thread out of the guard's block, in up to three steps:

1. It waits a moment, in case the training thread leaves by itself.
2. It raises an exception in the training thread, so that the script's `finally` clauses run.
3. If the guard is still open after that, it ends the process by force.

Two more timers cover what is left. The thread `last-resort` ends the process if the first thread hangs, and
an alarm ends it if it hangs after the guard has closed.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from preempt._base import faults, stacks, this_rank, threads
from preempt._base.faults import Fault
from preempt._base.log import log
from preempt._base.notice import Cause, Failure, FailureKind, Notice, Origin, merge
from preempt._base.outcome import AGAIN, FAILED, INTERRUPTED, Outcome
from preempt._base.waits import waits
from preempt._job.ending.forced_exit import force_exit
from preempt._job.state import identity
from preempt._ranks import group
from preempt._ranks.event_log import WaitAborted
from preempt._ranks.peers import OutOfStep
from preempt._training.coordinator import RankCoordinator
from preempt._training.phases import Closed, Finalized
from preempt._training.reporting import OutcomeReporter
from preempt._training.requeuer import Requeuer
from preempt._training.saver import Saver
from preempt._training.signal_handlers import SignalHandlers
from preempt._training.state import AttemptState
from preempt._training.watched_processes import WatchedProcesses
from preempt.errors import Aborted, ChildFailed, Preempted, PreemptError, preempted_from
from preempt.signals._registry import on_main_thread

_ASKING_SLURM_S = 80.0
"""The longest time that asking Slurm can take, with all timeouts and retries."""


class FailureHandler:
    """Handles the job's first failure on this rank. It is the `FailureListener` of the attempt's state."""

    def __init__(
        self,
        state: AttemptState,
        signals: SignalHandlers,
        children: WatchedProcesses,
        coordinator: RankCoordinator,
        reporter: OutcomeReporter,
        saver: Saver,
        requeuer: Requeuer,
    ) -> None:
        self._state = state
        self._signals = signals
        self._children = children
        self._coordinator = coordinator
        self._reporter = reporter
        self._saver = saver
        self._requeuer = requeuer
        self._failed_at = 0.0
        """When this rank learned of the failure, on the monotonic clock."""
        self._training_thread_is_leaving = False
        self._abort_lock = threading.Lock()
        """Is taken by the first abort, and never released."""
        self._timebox = threads.Timebox()
        """Limits the time for logging. The log, and the sources that a stack shows, may be on a hung disk."""
        self._threads: list[threading.Thread] = []

    # The two calls from `AttemptState`. They come on any thread, and do not block.

    def on_first_failure(self, failure: Failure) -> None:
        """Start the threads that end this rank."""
        self._failed_at = time.monotonic()
        self._threads = [threads.start("failure", lambda: self._handle_failure(failure))]
        if self._state.is_managed:
            self._threads.append(threads.start("last-resort", lambda: self._exit_if_still_open(failure)))

    def on_second_ctrl_c(self) -> None:
        """Exit within a second, with no save. The Ctrl-C may have come to this rank or to another."""
        if self._abort_lock.acquire(blocking=False):
            threads.start("abort", lambda: force_exit(INTERRUPTED, self._finalize_abort, within_s=1.0))

    # On the training thread.

    @contextlib.contextmanager
    def waiting_for_ranks(self) -> Iterator[None]:
        """Wrap anything that waits for other ranks. A failure ends such a wait, and we raise its error."""
        try:
            yield
        except WaitAborted:
            raise self._error_to_raise() from None
        except PreemptError as error:
            # Training cannot go on after these two. If the script catches one, the run is not finished.
            if isinstance(error, OutOfStep) or error is self._saver.error:
                self._state.remember_fatal_error(error)
            raise

    def spare_training_thread(self) -> None:
        """Note that the training thread is on its way out. Another exception would spoil its clean-up."""
        self._training_thread_is_leaving = True

    def leave_block(self, error: BaseException | None) -> BaseException:
        """Leave the guard's block after a failure, and return the exception to raise.

        `error` is the exception that is leaving the block. It is None if the failure happened elsewhere.
        """
        self._coordinator.check_children()
        # Before the ranks have met, we cannot tell a rank that raised from one that vanished.
        is_broken_collective = self._state.size > 1 and group.is_broken_collective(error)
        if error is not None and not self._state.has_seen(Failure):
            self._wait_for_a_signal()
            self._report_exception(error, is_broken_collective=is_broken_collective)
        to_raise = self._choose_exception(error, is_broken_collective=is_broken_collective)
        if self._exit_could_hang():
            _limit_exit_time(to_raise, self._state.config.peer_timeout_s)
        return to_raise

    def _wait_for_a_signal(self) -> None:
        """Wait briefly. Slurm signals children first, so the error may only be a sign of a stop to come."""
        state = self._state
        if state.job is None:
            return
        until = time.monotonic() + waits.same_signal_s
        while time.monotonic() < until:
            if state.stops or state.has_seen(Failure):
                return
            time.sleep(0.01)

    def _report_exception(self, error: BaseException, *, is_broken_collective: bool) -> None:
        """Tell all ranks of an exception on this one. Only the script's own errors end the job for good."""
        state = self._state
        if is_broken_collective:
            text = f"a collective failed on {state.rank_name}: {stacks.summary(error)}"
            self._coordinator.report_failure(None, text)
            return
        fault = faults.of_error(error)
        kind = FailureKind.FAILED
        text = f"{state.rank_name} failed: {stacks.summary(error)}"
        if isinstance(error, SystemExit) and error.code == AGAIN:
            state.remember(Notice(Cause.REQUESTED, "exit code 75", time.time()))
            text = f"{state.rank_name} exited with 75, which saves nothing. To save first, use request_stop()"
        elif fault.blames_the_cluster and identity.job_folder(state.job) is not None:
            # The job gets another try. Without a job's folder, nothing would start it again.
            kind = FailureKind.LOST
            text = fault.explain(text)
        origin = Origin.NOTICED if _is_ours(error) else Origin.RAISED
        self._coordinator.report_failure(kind, text, origin, is_a_nodes_fault=fault is Fault.NODE)

    def _choose_exception(self, error: BaseException | None, *, is_broken_collective: bool) -> BaseException:
        """Wait for the outcome, and return the exception with which this rank leaves the block."""
        state = self._state
        outcome = self._wait_for_outcome()
        if error is None:
            self._give_the_failed_rank_a_head_start()
            return self._error_to_raise()
        if _is_ours(error):
            self._give_the_failed_rank_a_head_start()
            return error
        if is_broken_collective or self._own_origin() is Origin.CHILD:
            # This exception is only an effect of the real failure, so we raise one that names the cause.
            self._give_the_failed_rank_a_head_start()
            return self._error_to_raise()

        # This is the script's own exception. Python will show it, and exit with code 1.
        if outcome.code == FAILED or not state.is_managed:
            return error
        # The job needs another exit code than this exception would give. So we show it, and raise ours.
        if not isinstance(error, SystemExit):
            when = " while the job was stopping" if outcome.context.notice else ""
            log.error("%s failed%s", state.rank_name, when, exc_info=error)
        return self._error_to_raise()

    def _give_the_failed_rank_a_head_start(self) -> None:
        """A launcher kills all ranks when the first one exits, which could cut off the real traceback."""
        if self._state.size > 1 and self._some_rank_shows_a_traceback():
            time.sleep(max(self._failed_at + waits.head_start_s - time.monotonic(), 0))

    def _error_to_raise(self) -> BaseException:
        """Wait until the outcome is final, and return our exception for it."""
        self.spare_training_thread()
        outcome = self._wait_for_outcome()
        if outcome.code == FAILED and self._own_origin() is Origin.CHILD:
            return ChildFailed(outcome.detail)
        is_a_plain_stop = outcome.context.failure is None and self._had_nothing_to_save()
        if is_a_plain_stop:
            stop = outcome.context.notice
            if stop is not None and stop.cause is not None:
                return preempted_from(outcome, outcome.progress.step, stop.cause)
        return Aborted(outcome.code, outcome.detail)

    def _wait_for_outcome(self) -> Outcome:
        finalized = self._state.wait_for(Finalized)  # The thread `last-resort` limits this wait.
        assert finalized is not None
        return finalized.outcome

    def _exit_could_hang(self) -> bool:
        """Whether a process group could hold up the rest of this process's exit."""
        if not self._state.is_managed:
            return False
        if self._state.size > 1:
            return True
        return this_rank.is_up() and group.device_kind() != "cpu"

    def join_threads(self) -> None:
        """Wait briefly for the threads `failure` and `last-resort`. They end once the guard has closed."""
        for thread in self._threads:
            threads.join(thread)

    # What kind of failure it was.

    def _had_nothing_to_save(self) -> bool:
        """Whether this is only a stop that needed no safe point, and no real failure."""
        failure = self._state.event(Failure)
        return failure is not None and failure.kind is FailureKind.NOTHING_TO_SAVE

    def _some_rank_shows_a_traceback(self) -> bool:
        """Whether the failure began with an exception on some rank, which that rank is about to print."""
        failure = self._state.event(Failure)
        if failure is None:
            return True
        return failure.kind is FailureKind.FAILED or failure.origin is not Origin.NOTICED

    def _own_origin(self) -> Origin:
        """Return how this rank came to know of the first failure. Another rank's failure is only NOTICED."""
        failure = self._state.event(Failure)
        if failure is None or failure.rank != self._state.rank:
            return Origin.NOTICED
        return failure.origin

    # On the thread `failure`.

    def _handle_failure(self, failure: Failure) -> None:
        """Finalize the attempt, say why it ends, and get the training thread out of the guard's block."""
        state = self._state
        if failure.kind is FailureKind.ABORTED:
            self.on_second_ctrl_c()
            return
        try:
            outcome = self._finalize(failure)
        except BaseException:
            log.exception("%s; and then the guard itself failed", failure.text)
            force_exit(FAILED)
        if not outcome.detail:  # A stop may have been finalized just before the failure.
            outcome = dataclasses.replace(outcome, detail=failure.text)
        self._log_reason(failure, outcome)
        state.post(Finalized(outcome))
        # In the other modes, a signal handler of the user's may be at work, and we must not interrupt it.
        if state.is_managed or self._own_origin() is Origin.CHILD:
            self._get_training_thread_out(outcome)

    def _finalize(self, failure: Failure) -> Outcome:
        """See that the job is requeued if it should be, and return the outcome that all ranks share."""
        state = self._state
        if failure.kind in (FailureKind.HUNG, FailureKind.LATE):
            self._timebox.run(lambda: log.error("%s is at:\n%s", state.rank_name, stacks.dump()))
        stops = [failure.notice]
        # After an error, only the stops that came before it count. A launcher answers the error with a
        # SIGTERM for the other ranks, and that is no preemption.
        if failure.kind is not FailureKind.FAILED:
            stops.append(state.strongest_stop)
        stop = merge(stops)
        real_failure = None if self._had_nothing_to_save() else failure
        return self._requeuer.finalize_after_failure(lambda: self._requeuer.decide(stop, real_failure))

    def _log_reason(self, failure: Failure, outcome: Outcome) -> None:
        state = self._state
        if self._had_nothing_to_save():
            if state.rank == 0:
                self._timebox.run(lambda: log.info("%s, so there was nothing new to save", failure.text))
        elif self._own_origin() is Origin.NOTICED:  # Otherwise this rank's traceback will give the reason.
            seen_by = f" [seen by rank {state.rank}]" if state.size > 1 else ""
            self._timebox.run(lambda: log.error("%s%s", outcome.detail, seen_by))

    def _get_training_thread_out(self, outcome: Outcome) -> None:
        """Take the three steps of the module's docstring, until the guard has closed."""
        state = self._state
        child_died = self._own_origin() is Origin.CHILD
        awaits_traceback = self._some_rank_shows_a_traceback() and not child_died
        if state.wait_for(Closed, waits.head_start_s if awaits_traceback else 0):
            return

        self._signals.raise_on_main_thread(self._error_unless_leaving)
        if state.wait_for(Closed, waits.forced_exit_s - waits.head_start_s):
            return
        # Nobody waits for a lone rank. So once it has left its loop, its clean-up may take a while.
        may_take_its_time = state.size == 1 and self._training_thread_is_leaving
        if may_take_its_time and state.wait_for(Closed, state.config.peer_timeout_s):
            return

        self._log_the_error_that_a_forced_exit_hides(outcome)
        force_exit(outcome.code, lambda: self._clean_up_before_forced_exit(outcome), within_s=10.0)

    def _error_unless_leaving(self) -> BaseException | None:
        """In a signal handler on the training thread: return what to raise there, if anything."""
        current_error = sys.exc_info()[1]
        if self._training_thread_is_leaving:
            return None
        # If an exception is on its way to the guard already, ours would only hide it.
        if self._coordinator.describe_own_error() or group.is_broken_collective(current_error):
            return None
        # An exception that leaves a loop closes the loop's generator. There, Python would only print ours.
        if isinstance(current_error, GeneratorExit):
            return None
        return self._error_to_raise()

    def _log_the_error_that_a_forced_exit_hides(self, outcome: Outcome) -> None:
        """Python prints no traceback on a forced exit, so we log the reason ourselves."""
        if self._own_origin() is Origin.CHILD:
            log.error("%s", outcome.detail)
            return
        error = group.error_in_flight()
        if error:
            log.error("%s was still handling an error", self._state.rank_name, exc_info=error)

    def _clean_up_before_forced_exit(self, outcome: Outcome) -> None:
        """Do what Python and the guard would have done on a normal exit: report, and end the children."""
        self._reporter.publish(outcome, forced=True)
        for child in multiprocessing.active_children():
            if child.daemon:
                child.terminate()
        self._children.end()

    # On the thread `last-resort`.

    def _exit_if_still_open(self, failure: Failure) -> None:
        """End the process by force if the thread `failure` has not got the guard closed in time."""
        state = self._state
        if state.job is not None:
            # Another rank may be finalizing for all, and may have to wait a long time for Slurm to answer.
            state.wait_for(Finalized, waits.controller_s)
        if not state.wait_for(Closed, _ASKING_SLURM_S + state.config.peer_timeout_s):
            force_exit(FAILED if failure.kind is FailureKind.FAILED else AGAIN)

    # On the thread `abort`.

    def _finalize_abort(self) -> None:
        """Tell the other ranks of a second Ctrl-C, and record the end, as far as one second allows."""
        state = self._state
        failure = Failure(FailureKind.ABORTED, "a second Ctrl-C")
        if not state.has_seen(Failure):
            self._coordinator.report_failure(failure.kind, failure.text)
        outcome = self._requeuer.decide(state.strongest_stop, failure)
        if state.rank == 0 and not self._requeuer.has_begun_to_finalize:
            self._requeuer.finalize_after_failure(lambda: outcome)
            if state.size > 1:
                time.sleep(0.1)  # The other ranks have yet to read the failure from the store, which we hold.
        self._clean_up_before_forced_exit(outcome)


def _is_ours(error: BaseException) -> bool:
    """Whether the guard has raised `error` to end this rank, so that it is not the script's own error."""
    return isinstance(error, Aborted | ChildFailed | Preempted)


# The alarm that limits the exit of a rank whose guard has closed after a failure.
#
# On NCCL, `destroy_process_group()` waits forever behind a collective that a dead rank will never join.
# Scripts call it in a `finally` clause, and Lightning in an exit hook. We use SIGALRM with its default
# action, because that ends the process with no need for the GIL or for Python.

_alarm_is_set = False


def _limit_exit_time(error: BaseException, seconds: float) -> None:
    """Give the process `seconds` for its exit. `error` is the exception that is leaving the guard."""
    if isinstance(error, SystemExit):
        _set_alarm(seconds, os.getpid())
    else:
        # The script may catch its own error and go on, so the time runs only once Python exits. The exit hook
        # that was registered last runs first, so ours comes before any that could hang.
        atexit.register(_set_alarm, seconds, os.getpid())


def _set_alarm(seconds: float, pid: int) -> None:
    global _alarm_is_set
    if on_main_thread() and os.getpid() == pid:  # A forked child inherits the exit hook.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds))
        _alarm_is_set = True


def cancel_exit_alarm() -> None:
    """Undo the time limit on the exit, because the script has recovered and opens another guard."""
    global _alarm_is_set
    atexit.unregister(_set_alarm)
    if _alarm_is_set:
        signal.alarm(0)
    _alarm_is_set = False
