"""What every supervisor does: pass signals down to the guards, and work out how the job has ended.

A signal is written to the channel, where a guard reads it, even one that opens later. While no guard is
open, it also goes to any program that has a handler of its own for it. A SIGTERM that no guard comes for
is in the end sent to all processes, and followed by SIGKILL.
"""

from __future__ import annotations

import dataclasses
import functools
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from preempt._lifecycle.finalize import finalize, query_and_decide
from preempt._outcome import AGAIN, ExitContext, Outcome
from preempt._run import run_dir
from preempt._run.channel import Channel
from preempt._run.job import current_job
from preempt._waits import waits
from preempt.config import Config
from preempt.launch import process_tree
from preempt.notice import Cause, FailureKind, Notice, merge
from preempt.signals._stops import CtrlCCounter, meanings, notice_for


class SignalForwarder:
    """Call `on_signal` for each signal, and `tick` several times a second, from one thread."""

    def __init__(self, config: Config, folder: Path, below: Callable[[], list[psutil.Process]]) -> None:
        self._config = config
        self.below = below
        self._meanings = meanings(config.signal)
        self._job = current_job()
        self.channel = Channel(folder)
        self._above = Channel.inherited()
        self._presses = CtrlCCounter()
        self._notices: dict[int, Notice] = {}
        self._undelivered: dict[int, set[psutil.Process]] = {}
        """The signals that no guard has read, each with the processes that it has been sent to."""
        self._terminate_at: float | None = None
        self._kill_at: float | None = None
        self._end_time_passed_on = False
        if self._above is not None:
            self._above.arrive()

    @property
    def is_outermost(self) -> bool:
        return self._above is None

    @property
    def notice(self) -> Notice | None:
        """The stop that the signals so far ask for."""
        return merge(notice for notice in self._notices.values() if notice.cause)

    def on_signal(self, signum: int, *, forwarded: bool = False, from_terminal: bool = False) -> None:
        cause = self._meanings.get(signum)
        if cause is Cause.INTERRUPTED:
            before = self._presses.count
            if self._presses.add(forwarded=forwarded) == before:
                return
            if before:
                self._kill_at = time.monotonic() + 1  # The guards exit by themselves sooner.
        self._notices.setdefault(signum, notice_for(signum, cause))
        self.channel.send(signum)
        if self.channel.has_listener():
            return
        if cause is not Cause.INTERRUPTED:
            self._undelivered.setdefault(signum, set())
        elif not from_terminal and not forwarded:
            process_tree.send(self.below(), signum)
        if signum == signal.SIGTERM and self._terminate_at is None:
            patience_s = (
                min(waits.guard_after_sigterm_s, self._job.kill_wait_s() / 2)
                if self._job
                else waits.guard_after_sigterm_s
            )
            self._terminate_at = time.monotonic() + patience_s

    def tick(self) -> None:
        if self._above is not None:
            for signum in self._above.receive():
                self.on_signal(signum, forwarded=True)
            if self._job and not self._end_time_passed_on and (end_time := self._above.end_time()):
                self.channel.set_end_time(end_time)
                self._end_time_passed_on = True
        if self._undelivered and self.channel.has_listener():
            self._undelivered, self._terminate_at = {}, None
        if self._undelivered:
            self._deliver_without_a_guard()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            process_tree.send(self.below(), signal.SIGKILL)

    def finalize(self, code: int) -> Outcome | None:
        """Once all processes are gone: how the job ends, or None if their exit `code` says it all.

        Requeues for a job that could not.
        """
        outcome, job = self.channel.outcome(), self._job
        if outcome is None or outcome.code == 0:
            outcome = self._from_exit_code(code) or outcome
        if outcome is not None and self._above is not None:
            self._above.report(outcome)
        elif outcome is not None and outcome.unreachable:
            marker = run_dir.requeue_marker(job, "launchers") if job else None
            decide = functools.partial(
                query_and_decide, job, outcome.context, outcome.progress, outcome.detail
            )
            outcome = finalize(job, marker, decide)
        return outcome if outcome is not None and outcome.is_a_stop else None

    def close(self) -> None:
        if self._above is not None:
            self._above.leave()
        self.channel.remove()

    def _from_exit_code(self, code: int) -> Outcome | None:
        """The outcome of a job that no guard has stopped: one that died importing, or has none."""
        notice = self.notice
        if code == AGAIN:
            notice = merge([notice, Notice(Cause.REQUESTED, "exit code 75", time.time())])
        if code == 0 or notice is None:
            return None
        obeyed = code == AGAIN or code - 128 in (*self._notices, signal.SIGKILL)
        if not obeyed and self._job is None:
            return None
        config, failure = self._config, None if obeyed else FailureKind.FAILED
        context = ExitContext(
            notice, failure, config.requeue, config.max_requeues, run_dir.restart_number(self._job)
        )
        return dataclasses.replace(query_and_decide(None, context), unreachable=True)

    def _deliver_without_a_guard(self) -> None:
        """Give each signal to programs that handle it themselves, and in the end let SIGTERM through."""
        below = self.below()
        for signum, given in list(self._undelivered.items()):
            willing = process_tree.where(
                set(below) - given, functools.partial(process_tree.handles, signum=signum)
            )
            process_tree.send(willing, signum)
            given.update(willing)
            if signum != signal.SIGTERM and time.time() - self._notices[signum].at > self._config.lead_s:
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
