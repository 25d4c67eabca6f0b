"""What every supervisor does: pass signals down to the guards, and work out how the job has ended."""

from __future__ import annotations

import dataclasses
import functools
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from preempt._lifecycle import decision
from preempt._lifecycle.catcher import Presses, meanings, notice_for
from preempt._lifecycle.decision import Case
from preempt._lifecycle.ending import Ending, Progress, conclude, settle
from preempt._run import run_dir
from preempt._run.channel import Channel
from preempt._waits import waits
from preempt.config import Config
from preempt.launch import process_tree
from preempt.notice import Cause, FailureKind, Notice, merge
from preempt.slurm.client import kill_wait_s
from preempt.slurm.job import Job


class SignalForwarder:
    """Call `hear` for each signal, and `tick` several times a second, from one thread."""

    def __init__(self, config: Config, folder: Path, below: Callable[[], list[psutil.Process]]) -> None:
        self._config = config
        self.below = below
        self._meanings = meanings(config.signal)
        self._job = Job.current()
        self.channel = Channel(folder)
        self._above = Channel.inherited()
        self._presses = Presses()
        self._notices: dict[int, Notice] = {}
        self._unheard: dict[int, set[psutil.Process]] = {}
        """Signals that no guard has been there for, and the processes that have been given them."""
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

    def hear(self, signum: int, *, relayed: bool = False, from_terminal: bool = False) -> None:
        cause = self._meanings.get(signum)
        if cause is Cause.INTERRUPTED:
            before = self._presses.count
            if self._presses.add(relayed=relayed) == before:
                return
            if before:
                self._kill_at = time.monotonic() + 1  # The guards exit by themselves sooner.
        self._notices.setdefault(signum, notice_for(signum, cause))
        self.channel.send(signum)
        if self.channel.has_listener():
            return
        if cause is not Cause.INTERRUPTED:
            self._unheard.setdefault(signum, set())
        elif not from_terminal and not relayed:
            process_tree.send(self.below(), signum)
        if signum == signal.SIGTERM and self._terminate_at is None:
            patience_s = (
                min(waits.guard_after_sigterm_s, kill_wait_s() / 2)
                if self._job
                else waits.guard_after_sigterm_s
            )
            self._terminate_at = time.monotonic() + patience_s

    def tick(self) -> None:
        if self._above is not None:
            for signum in self._above.receive():
                self.hear(signum, relayed=True)
            if self._job and not self._end_time_passed_on and (end_time := self._above.end_time()):
                self.channel.set_end_time(end_time)
                self._end_time_passed_on = True
        if self._unheard and self.channel.has_listener():
            self._unheard, self._terminate_at = {}, None
        if self._unheard:
            self._do_without_a_guard()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            process_tree.send(self.below(), signal.SIGKILL)

    def ending(self) -> Ending | None:
        """What the guards have reported."""
        reported = self.channel.ending()
        return Ending.from_json(reported) if reported else None

    def conclude(self, code: int) -> Ending | None:
        """Once all processes are gone: how the job ends, or None if their exit `code` says it all.

        Requeues for a job that could not.
        """
        ending = self.ending()
        if ending is None or ending.code == 0:
            ending = self._from_exit_code(code) or ending
        if ending is not None and self._above is not None:
            self._above.report(ending.to_json(), is_a_stop=ending.is_a_stop)
        elif ending is not None and ending.unsettled:
            job, first = self._job, ending
            marker = run_dir.requeue_marker(job, "launchers") if job else None
            ending = settle(
                job, marker, lambda: conclude(job, first.case, first.progress, first.detail), supervised=False
            )
        return ending if ending is not None and ending.is_a_stop else None

    def close(self) -> None:
        if self._above is not None:
            self._above.leave()
        self.channel.remove()

    def _from_exit_code(self, code: int) -> Ending | None:
        """The ending of a job that no guard has stopped: one that died importing, or has none."""
        notice = self.notice
        if code == decision.AGAIN:
            notice = merge([notice, Notice(Cause.REQUESTED, "exit code 75", time.time())])
        if code == 0 or notice is None:
            return None
        obeyed = code == decision.AGAIN or code - 128 in (*self._notices, signal.SIGKILL)
        if not obeyed and self._job is None:
            return None
        config, trouble = self._config, None if obeyed else FailureKind.FAILED
        case = Case(notice, trouble, config.requeue, config.max_requeues, run_dir.restart_number(self._job))
        return dataclasses.replace(conclude(None, case, Progress()), unsettled=True)

    def _do_without_a_guard(self) -> None:
        """Give each signal to programs that handle it themselves, and in the end let SIGTERM through."""
        below = self.below()
        for signum, given in list(self._unheard.items()):
            willing = process_tree.where(
                set(below) - given, functools.partial(process_tree.handles, signum=signum)
            )
            process_tree.send(willing, signum)
            given.update(willing)
            if signum != signal.SIGTERM and time.time() - self._notices[signum].at > self._config.lead_s:
                del self._unheard[signum]
        if self._terminate_at is None:
            return
        if time.monotonic() >= self._terminate_at or not process_tree.where(
            below, process_tree.may_enter_a_guard
        ):
            handling = self._unheard.pop(signal.SIGTERM)
            process_tree.send(set(below) - handling, signal.SIGTERM)
            self._terminate_at = None
            self._kill_at = time.monotonic() + (self._config.lead_s if handling else waits.term_to_kill_s)
