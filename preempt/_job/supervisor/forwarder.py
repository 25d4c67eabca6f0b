"""Passes a supervisor's signals on to the processes below it, and sees that the job is requeued in time.

Sending each signal to all processes would kill shells, launchers, and any Python that is still importing.
So a signal takes up to three ways:

1. It always goes into the channel. A guard reads it there, even a guard that opens much later.
2. While no guard is open, it is also sent to each program that has a handler of its own for it.
3. If it is SIGTERM and no guard comes for it, it is finally sent to all processes, and SIGKILL follows.

Ctrl-C is simpler. With no guard open it reaches all processes at once, and a second one kills them.
"""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable

import psutil

from preempt._base import this_rank, threads
from preempt._base.notice import Cause, Notice, merge
from preempt._base.outcome import Outcome
from preempt._base.scheduler import USUAL_KILL_WAIT_S
from preempt._base.waits import waits
from preempt._job.ending.deadline import Deadline, Reserve, Stops
from preempt._job.ending.decision import is_retried
from preempt._job.state.channel import Channel
from preempt._job.state.job import current_job
from preempt._job.supervisor import process_tree
from preempt._job.supervisor.job_end import JobEnd, SupervisedExit
from preempt._job.supervisor.server import ChannelServer
from preempt.config import Config
from preempt.signals._stops import CtrlCCounter, meanings, notice_for


class SignalForwarder:
    """The part of a supervisor that `preempt run` and `preempt.spawn` share.

    From one thread, call `on_signal` for each signal and `tick` several times a second. Once the processes
    are gone, call `finalize` and then `close`.
    """

    def __init__(
        self,
        config: Config,
        server: ChannelServer,
        below: Callable[[], list[psutil.Process]],
        *,
        is_command: bool,
    ) -> None:
        """Start `server`. `below` finds the supervised processes. `is_command` is true for `preempt run`."""
        self._config = config
        self.server = server
        self._find_below = below
        self._meanings = meanings(config.signal)
        self._job = current_job()
        self._runner_pid = self._job.prepare() if self._job else None
        """The child that runs Slurm's commands for us."""

        self._above = Channel.inherited()
        """The channel to the supervisor above this one, if there is one."""
        self._asked_above_at = -math.inf
        self._end_time_passed_on = False
        self.end = JobEnd(config, server, is_outermost=self.is_outermost, is_command=is_command)

        self._presses = CtrlCCounter()
        self.notices: dict[int, Notice] = {}
        """The signals that have arrived, each with the notice of its first arrival."""
        self._undelivered: dict[int, set[psutil.Process]] = {}
        """The signals that we still offer to programs with a handler, each with those that have had it."""
        self._unread_stops: set[int] = set()
        """The signals that ask for a stop, and that no guard has read."""
        self._terminate_at: float | None = None
        """When to stop waiting for a guard, and send SIGTERM to all processes."""
        self._kill_at: float | None = None
        self._deadline_watch_is_over = threading.Event()

        server.start()
        if self._above is not None:
            self._above.arrive()

    @property
    def is_outermost(self) -> bool:
        """Whether there is no other supervisor above this one."""
        return self._above is None

    def below(self) -> list[psutil.Process]:
        """Return the processes below this supervisor, except those that run Slurm's commands for us."""
        our_pids = set()
        if self._runner_pid:
            our_pids.add(self._runner_pid)
            our_pids.update(command.pid for command in process_tree.descendants(self._runner_pid))
        return [process for process in self._find_below() if process.pid not in our_pids]

    def stops(self) -> Stops:
        """Return the notices of those signals that ask for a stop. Any thread may call this."""
        return {notice.cause: notice for notice in list(self.notices.values()) if notice.cause}

    # Taking a signal

    def on_signal(
        self,
        signum: int,
        at: float | None = None,
        *,
        forwarded: bool = False,
        from_terminal: bool = False,
        sent_to_all: bool = False,
    ) -> None:
        """Act on a signal that has arrived at the time `at`, or else just now.

        Args:
            signum: The signal.
            at: When it arrived, if that was earlier.
            forwarded: It comes from the supervisor above this one.
            from_terminal: It is a key press, which the terminal has sent to the processes below us too.
            sent_to_all: Slurm has sent it to the processes below us too. Their handlers must not run twice.
        """
        cause = self._meanings.get(signum)
        if cause is Cause.INTERRUPTED and not self._count_ctrl_c(forwarded=forwarded):
            return
        notice = notice_for(signum, cause, at)
        self.notices.setdefault(signum, notice)
        may_come_from_slurm = self._job is not None and cause in (Cause.WARNING, Cause.TERMINATED)
        if may_come_from_slurm and this_rank.task() == 0:
            self._watch_the_deadline()

        self.server.send(signum, notice.at)
        if self.server.has_signal_reader():
            return

        # No guard is open.
        if cause is not None:
            self._unread_stops.add(signum)
        if cause is Cause.INTERRUPTED:
            if not from_terminal and not forwarded:
                process_tree.send(self.below(), signum)
        else:
            self._undelivered.setdefault(signum, set())
            if sent_to_all:
                self._take_new_receivers(signum, self.below())  # They have had it, so we send nothing.
        if signum == signal.SIGTERM and self._terminate_at is None:
            self._deliver_without_a_guard()  # This comes first, as Slurm may be slow to tell its KillWait.
            began = time.monotonic()
            self._terminate_at = began + min(waits.guard_after_sigterm_s, self._kill_wait_s() / 2)

    def _count_ctrl_c(self, *, forwarded: bool) -> bool:
        """Count a SIGINT, and return whether it is a new key press. A second press leads to SIGKILL."""
        earlier_presses = self._presses.count
        if self._presses.add(forwarded=forwarded) == earlier_presses:
            return False
        if earlier_presses > 0:
            self._kill_at = time.monotonic() + 1  # The guards exit by themselves before that.
        return True

    def _kill_wait_s(self) -> float:
        if self._job is None:
            return math.inf
        if this_rank.task() != 0:
            return USUAL_KILL_WAIT_S  # Only task 0 calls Slurm.
        return self._job.kill_wait_s()

    def _watch_the_deadline(self) -> None:
        """Start a thread that requeues the job just before Slurm's kill, should it still be running then."""
        self._deadline_watch_is_over.set()  # The new thread replaces that of an earlier signal.
        is_over = threading.Event()
        self._deadline_watch_is_over = is_over

        def watch() -> None:
            is_over.wait(1)  # Most stops are over by then, and need no further call to Slurm.
            deadline = Deadline(self._job, self._config.lead_s, Reserve.SUPERVISOR)
            if deadline.wait_for_the_kill(self.stops, lambda: not is_over.is_set()):
                self.end.requeue_now(merge(self.stops().values()))

        threads.start("deadline", watch)

    # Between signals

    def tick(self) -> None:
        """Take signals from the supervisor above, and send the signals whose time has come."""
        if self._above is not None and self._may_ask(self._above):
            self._read_from(self._above)
        if self._undelivered and self.server.has_signal_reader():
            # A guard has opened, and has read the signals from the channel.
            self._undelivered = {}
            self._unread_stops = set()
            self._terminate_at = None
        if self._undelivered:
            self._deliver_without_a_guard()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            process_tree.send(self.below(), signal.SIGKILL)

    def _may_ask(self, above: Channel) -> bool:
        """Whether to read the channel above now. If it uses the shared disk, we limit the load on that.

        Task 0 then reads twice a second, and so do all the other tasks together.
        """
        sharing_tasks = 1 if this_rank.task() == 0 else int(os.environ.get("SLURM_NTASKS", 1))
        if not above.is_local and time.monotonic() - self._asked_above_at < 0.5 * sharing_tasks:
            return False
        self._asked_above_at = time.monotonic()
        return True

    def _read_from(self, above: Channel) -> None:
        """Pass on the signals and the job's end time that the supervisor above has for us."""
        for signum, at in above.receive():
            self.on_signal(signum, at, forwarded=True)
        if self._job is None or self._end_time_passed_on:
            return
        if this_rank.task() != 0:
            return  # Only rank 0 watches the time limit.
        end_time = above.end_time()
        if end_time:
            self.server.set_end_time(end_time)
            self._end_time_passed_on = True

    def _deliver_without_a_guard(self) -> None:
        """Send each signal to the programs that handle it themselves, and in the end let SIGTERM through."""
        below = self.below()
        for signum in list(self._undelivered):
            process_tree.send(self._take_new_receivers(signum, below), signum)
            is_outdated = time.time() - self.notices[signum].at > self._config.lead_s
            if is_outdated and signum != signal.SIGTERM:
                del self._undelivered[signum]

        if self._terminate_at is None:
            return
        has_time_left = time.monotonic() < self._terminate_at
        if has_time_left and process_tree.where(below, process_tree.may_enter_a_guard):
            return
        handling_it = self._undelivered.pop(signal.SIGTERM)
        process_tree.send(set(below) - handling_it, signal.SIGTERM)
        self._terminate_at = None
        # A program that has its own handler may be saving, so it gets more time.
        patience_s = self._config.lead_s if handling_it else waits.term_to_kill_s
        self._kill_at = time.monotonic() + patience_s

    def _take_new_receivers(self, signum: int, below: list[psutil.Process]) -> list[psutil.Process]:
        """Return the programs that handle `signum` and have not had it. They now count as having had it."""
        have_had_it = self._undelivered[signum]
        receivers = process_tree.where(
            set(below) - have_had_it, lambda each: process_tree.handles(each, signum)
        )

        # A shell may seem to handle the signal, and still die of it. So we spare it while a guard may come.
        still_waiting = time.time() - self.notices[signum].at <= waits.guard_after_sigterm_s
        if still_waiting and process_tree.where(below, process_tree.may_enter_a_guard):
            might_die = process_tree.where(receivers, process_tree.catches_every_signal)
            receivers = [process for process in receivers if process not in might_die]
        have_had_it.update(receivers)
        return receivers

    # At the end

    def finalize(self, code: int, reaper: int) -> Outcome | None:
        """End the job's start, once all processes are gone. This may requeue the job.

        `code` is the exit code that they have left, and `reaper` is the pid of the process that got it.
        The result is the stop that ends the job, or None if the processes have simply finished or failed.
        """
        self._deadline_watch_is_over.set()
        seen = SupervisedExit(code, set(self.notices), self.stops(), bool(self._unread_stops), reaper)
        outcome = self.end.finalize(seen)
        if outcome is None:
            return None
        self._report_above(outcome)
        return outcome if outcome.is_a_stop else None

    def give_up_retry(self, outcome: Outcome | None) -> Outcome | None:
        """Return how the job ends if the command is not started again. This may requeue the job."""
        if outcome is not None and is_retried(outcome):
            outcome = self.end.give_up_retry(outcome, self.stops().values())
            self._report_above(outcome)
        return outcome

    def _report_above(self, outcome: Outcome) -> None:
        if self._above is not None:
            self._above.report(outcome)

    def close(self) -> None:
        self._deadline_watch_is_over.set()
        if self._above is not None:
            self._above.leave()
        self.server.close()
