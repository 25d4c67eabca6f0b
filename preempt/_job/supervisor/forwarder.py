"""What every supervisor does with signals: pass them down, and see that the job is requeued in time.

A signal goes to the hub, where a guard reads it, even one that opens later. While no guard is open, it also
goes to any program that has a handler of its own for it. A SIGTERM that no guard comes for is in the end sent
to all processes, and followed by SIGKILL.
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
from preempt._job.supervisor.job_end import Exit, JobEnd
from preempt._job.supervisor.server import Hub
from preempt.config import Config
from preempt.signals._stops import CtrlCCounter, meanings, notice_for


class SignalForwarder:
    """Call `on_signal` for each signal, and `tick` several times a second, from one thread."""

    def __init__(
        self, config: Config, hub: Hub, below: Callable[[], list[psutil.Process]], *, is_command: bool
    ) -> None:
        self._config, self.hub, self._below = config, hub, below
        self._meanings = meanings(config.signal)
        self._job = job = current_job()
        self._helper = job.prepare() if job else None
        self._above = Channel.inherited()
        self._asked_above_at = -math.inf
        self.end = JobEnd(config, hub, is_outermost=self.is_outermost, is_command=is_command)
        self._presses = CtrlCCounter()
        self.notices: dict[int, Notice] = {}
        self._undelivered: dict[int, set[psutil.Process]] = {}
        """The signals that no guard has read, each with the processes that it has been sent to."""
        self._unread: set[int] = set()
        self._terminate_at: float | None = None
        self._kill_at: float | None = None
        self._end_time_passed_on = False
        self._watch_is_over = threading.Event()
        hub.start()
        if self._above is not None:
            self._above.arrive()

    @property
    def is_outermost(self) -> bool:
        return self._above is None

    def below(self) -> list[psutil.Process]:
        """The job's processes."""
        ours = {self._helper, *(each.pid for each in process_tree.descendants(*filter(None, [self._helper])))}
        return [process for process in self._below() if process.pid not in ours]

    def stops(self) -> Stops:
        return {notice.cause: notice for notice in list(self.notices.values()) if notice.cause}

    def _watch_the_deadline(self) -> None:
        """In task 0, after each stop signal: requeue just before Slurm kills what is still running."""
        self._watch_is_over.set()
        is_over = self._watch_is_over = threading.Event()

        def watch() -> None:
            is_over.wait(1)  # Most stops are over by then, and need no further query.
            deadline = Deadline(self._job, self._config.lead_s, Reserve.SUPERVISOR)
            if deadline.wait_for_the_kill(self.stops, lambda: not is_over.is_set()):
                self.end.requeue_now(merge(self.stops().values()))

        threads.start("deadline", watch)

    def on_signal(
        self,
        signum: int,
        at: float | None = None,
        *,
        forwarded: bool = False,
        from_terminal: bool = False,
        sent_to_all: bool = False,
    ) -> None:
        """After `sent_to_all`, the handlers below have had the signal, and must not be entered again."""
        cause = self._meanings.get(signum)
        if cause is Cause.INTERRUPTED:
            before = self._presses.count
            if self._presses.add(forwarded=forwarded) == before:
                return
            if before:
                self._kill_at = time.monotonic() + 1  # The guards exit by themselves sooner.
        notice = notice_for(signum, cause, at)
        self.notices.setdefault(signum, notice)
        if self._job is not None and this_rank.task() == 0 and cause in (Cause.WARNING, Cause.TERMINATED):
            self._watch_the_deadline()
        self.hub.send(signum, notice.at)
        if self.hub.has_listener():
            return
        if cause is not None:
            self._unread.add(signum)
        if cause is not Cause.INTERRUPTED:
            self._undelivered.setdefault(signum, set())
            if sent_to_all:
                self._take_willing(signum, self.below())
        elif not from_terminal and not forwarded:
            process_tree.send(self.below(), signum)
        if signum == signal.SIGTERM and self._terminate_at is None:
            self._deliver_without_a_guard()  # First, since the controller may be slow to tell its KillWait.
            began = time.monotonic()
            self._terminate_at = began + min(waits.guard_after_sigterm_s, self._kill_wait_s() / 2)

    def _kill_wait_s(self) -> float:
        if self._job is None:
            return math.inf
        return USUAL_KILL_WAIT_S if this_rank.task() else self._job.kill_wait_s()  # Only task 0 calls Slurm.

    def tick(self) -> None:
        if self._above is not None and self._may_ask(self._above):
            for signum, at in self._above.receive():
                self.on_signal(signum, at, forwarded=True)
            wanted = self._job and not self._end_time_passed_on and this_rank.task() == 0
            if wanted and (end_time := self._above.end_time()):
                self.hub.set_end_time(end_time)
                self._end_time_passed_on = True
        if self._undelivered and self.hub.has_listener():
            self._undelivered, self._unread, self._terminate_at = {}, set(), None
        if self._undelivered:
            self._deliver_without_a_guard()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            process_tree.send(self.below(), signal.SIGKILL)

    def _may_ask(self, above: Channel) -> bool:
        """Through the shared disk, the first task asks often, and all the others together as often again."""
        tasks = int(os.environ.get("SLURM_NTASKS", 1)) if this_rank.task() else 1
        if not above.is_local and time.monotonic() - self._asked_above_at < 0.5 * tasks:
            return False
        self._asked_above_at = time.monotonic()
        return True

    def finalize(self, code: int, reaper: int) -> Outcome | None:
        """Once all processes are gone: the stop that ends the job, or None if their `code` says it all."""
        self._watch_is_over.set()
        outcome = self.end.finalize(Exit(code, set(self.notices), self.stops(), bool(self._unread), reaper))
        is_a_stop = outcome is not None and outcome.is_a_stop
        if outcome is not None:
            self.report(outcome)
        return outcome if is_a_stop else None

    def give_up_retry(self, outcome: Outcome | None) -> Outcome | None:
        """How the job ends if the command is not started again."""
        if outcome is not None and is_retried(outcome):
            outcome = self.end.give_up_retry(outcome, self.stops().values())
            self.report(outcome)
        return outcome

    def report(self, outcome: Outcome) -> None:
        if self._above is not None:
            self._above.report(outcome)

    def close(self) -> None:
        self._watch_is_over.set()
        if self._above is not None:
            self._above.leave()
        self.hub.close()

    def _take_willing(self, signum: int, below: list[psutil.Process]) -> list[psutil.Process]:
        """The programs that handle `signum` and have not had it. From now on they count as having had it."""
        given = self._undelivered[signum]
        willing = process_tree.where(set(below) - given, lambda each: process_tree.handles(each, signum))
        has_waited = time.time() - self.notices[signum].at > waits.guard_after_sigterm_s
        if not has_waited and process_tree.where(below, process_tree.may_enter_a_guard):
            unclear = process_tree.where(willing, process_tree.catches_every_signal)
            willing = [process for process in willing if process not in unclear]
        given.update(willing)
        return willing

    def _deliver_without_a_guard(self) -> None:
        """Give each signal to programs that handle it themselves, and in the end let SIGTERM through."""
        below = self.below()
        for signum in list(self._undelivered):
            process_tree.send(self._take_willing(signum, below), signum)
            if signum != signal.SIGTERM and time.time() - self.notices[signum].at > self._config.lead_s:
                del self._undelivered[signum]
        if self._terminate_at is None:
            return
        if time.monotonic() >= self._terminate_at or not process_tree.where(
            below, process_tree.may_enter_a_guard
        ):
            handling = self._undelivered.pop(signal.SIGTERM)
            process_tree.send(set(below) - handling, signal.SIGTERM)
            self._terminate_at = None
            self._kill_at = time.monotonic() + (self._config.lead_s if handling else waits.term_to_kill_s)
