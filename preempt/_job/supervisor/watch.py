"""The loop of `preempt run` while its command is running.

The loop takes each signal, and gives it to the `SignalForwarder`. Between signals, about ten times a second,
it looks after the processes. It ends when none is left, or when those that are left have no reason to go on.

The end of the command itself is not enough. Slurm's SIGTERM often kills a wrapper script, while the ranks
below that script are still saving.
"""

from __future__ import annotations

import logging
import os
import signal
import time
from typing import NamedTuple

import psutil

from preempt._base import this_rank, threads
from preempt._base.outcome import Outcome
from preempt._base.waits import waits
from preempt._job.ending.finalize import log_in_time
from preempt._job.state import channel
from preempt._job.state.job import current_job
from preempt._job.supervisor import process_tree
from preempt._job.supervisor.forwarder import SignalForwarder
from preempt._job.supervisor.retry import RetryRound
from preempt._job.supervisor.server import ChannelServer
from preempt._job.supervisor.subreaper import Subreaper
from preempt.config import Config

_TICK_S = 0.1
_SAME_SENDING_S = 0.02
"""If Slurm signals all processes of a job, they get the signal within this time of one another."""
_FROZEN_CHECK_S = 3.0
_FIRST_TRAINER_S = 900.0
"""`--auto` warns if no trainer has begun to train after this time."""
_LINGER_AFTER_FAILURE_S = 2.0
"""How long the processes that a failed command has left behind may go on, if no guard has reported."""
_SI_KERNEL = 0x80
"""The `si_code` of a signal that comes from the kernel, as Ctrl-C in a terminal does."""


class WatchResult(NamedTuple):
    """How one run of the command has ended."""

    code: int
    """The job's exit code."""
    stop: Outcome | None
    """The stop that has ended the command. None if it has simply finished or failed."""
    has_trained: bool
    """A guard has reported that it has finished."""
    is_retried: bool
    """`--retry` is to start the command again."""


class CommandWatch:
    """Watches one run of the command, which `subreaper` has just started. Call `run` once."""

    def __init__(
        self,
        subreaper: Subreaper,
        config: Config,
        server: ChannelServer,
        awaited: set[signal.Signals],
        *,
        may_retry: bool,
        auto: bool,
    ) -> None:
        """`awaited` are the signals that this process has blocked for the loop."""
        self._subreaper = subreaper
        self._config = config
        self._server = server
        self._awaited = awaited
        self._may_warn_of_no_trainer = auto
        self._retry = RetryRound(current_job()) if may_retry else None
        self._forwarder = SignalForwarder(config, server, self._descendants, is_command=True)
        self._began_at = time.monotonic()
        self._frozen_checked_at = self._began_at
        self._command_alive_at = self._began_at
        """When the command itself was last seen running."""
        self._work_seen_at = self._began_at
        """When the command, or a process that may still save, was last seen running."""

    def run(self) -> WatchResult:
        """Wait for the command's processes, end those that are left over, and end the job's start."""
        try:
            self._tell_end_time()
            self._wait_for_the_processes()
            process_tree.end(self._forwarder.below, patience_s=2.0)
            # Slurm may have signalled the command before us, so that our own signal is still pending.
            while self._take_a_signal(self._awaited - {signal.SIGCHLD}, timeout_s=0):
                pass
            return self._result()
        finally:
            self._forwarder.close()

    def _wait_for_the_processes(self) -> None:
        while True:
            if self._take_a_signal(self._awaited, _TICK_S):
                continue
            self._subreaper.poll()
            if self._subreaper.done:
                return
            self._forwarder.tick()

            now = time.monotonic()
            if now - self._frozen_checked_at > _FROZEN_CHECK_S:
                self._frozen_checked_at = now
                self._kill_frozen_ranks()
            if now - self._began_at > _FIRST_TRAINER_S:
                self._warn_if_no_trainer("yet")
            self._kill_for_a_retry()
            if self._only_leftovers_remain(now):
                self._warn_of_leftovers()
                return

    def _result(self) -> WatchResult:
        """Decide how the job's start ends, now that all processes are gone. This may requeue the job."""
        command_code = self._subreaper.code
        assert command_code is not None
        self._warn_if_no_trainer("at all")
        stop = self._forwarder.finalize(command_code, self._subreaper.pid)
        reported = self._forwarder.end.reported()

        is_retried = False
        if self._retry is not None:
            is_retried = self._retry.agrees(stop, self._forwarder)
            if not is_retried:
                stop = self._forwarder.give_up_retry(stop)
        return WatchResult(
            code=command_code if stop is None else stop.code,
            stop=stop,
            has_trained=reported is not None and reported.code == 0,
            is_retried=is_retried,
        )

    def _descendants(self) -> list[psutil.Process]:
        return [each for each in process_tree.descendants(os.getpid()) if each.pid != self._subreaper.pid]

    def _take_a_signal(self, awaited: set[signal.Signals], timeout_s: float) -> bool:
        """Wait for a signal and forward it. Return False if none has come, or only SIGCHLD."""
        arrived = signal.sigtimedwait(awaited, timeout_s)
        if arrived is None or arrived.si_signo == signal.SIGCHLD:
            return False
        signum = arrived.si_signo
        # Some sites signal every descendant, one after the other. The subreaper blocks all signals, so a
        # pending one there shows that this has happened.
        if not process_tree.is_pending(self._subreaper.pid, signum):
            time.sleep(_SAME_SENDING_S)
        sent_to_all = process_tree.is_pending(self._subreaper.pid, signum)
        self._forwarder.on_signal(
            signum, from_terminal=arrived.si_code == _SI_KERNEL, sent_to_all=sent_to_all
        )
        return True

    def _only_leftovers_remain(self, now: float) -> bool:
        """Whether the command has ended, and the processes that it has left behind have had their time."""
        code = self._subreaper.code
        if code is None:
            self._command_alive_at = now
            self._work_seen_at = now
            return False

        # We cannot see whether a process on another node is alive, or whether a Python will ever open a
        # guard. So we wait for those only for `lead_s`.
        has_just_ended = now - self._command_alive_at < self._config.lead_s
        may_still_save = self._server.has_signal_reader(trust_remote=has_just_ended)
        if not may_still_save and has_just_ended:
            may_still_save = self._ranks_may_yet_save(code)
        if may_still_save:
            self._work_seen_at = now
            return False

        linger_s = _LINGER_AFTER_FAILURE_S
        if code == 0 or self._forwarder.end.reported() is not None:
            linger_s = waits.linger_s
        return now - self._work_seen_at > linger_s

    def _ranks_may_yet_save(self, code: int) -> bool:
        """Whether a signal for the job has killed a shell whose ranks are still on their way to a guard."""
        died_of_our_signal = code - 128 in self._forwarder.notices
        if not died_of_our_signal or self._forwarder.end.reported() is not None:
            return False
        return bool(process_tree.where(self._forwarder.below(), process_tree.may_enter_a_guard))

    def _warn_of_leftovers(self) -> None:
        names = process_tree.names(self._forwarder.below())
        if names:
            log_in_time(
                logging.WARNING, "the command has ended, so what it left running is ended too: %s", names
            )

    def _kill_for_a_retry(self) -> None:
        """Kill the processes if a retry is due, and they have not ended by themselves."""
        if self._retry is None:
            return
        overdue_s = self._retry.overdue_s(self._forwarder.end.reported)
        if overdue_s <= 0:
            return
        process_tree.send(self._forwarder.below(), signal.SIGKILL)
        if overdue_s > waits.retry_meeting_s:  # They are stuck in the kernel, so only a requeue can help.
            self._forwarder.give_up_retry(self._forwarder.end.reported())
            self._retry = None

    def _kill_frozen_ranks(self) -> None:
        """Kill suspended ranks that the other ranks have given up on. A launcher would wait for ever."""
        frozen = process_tree.where(self._forwarder.below(), process_tree.is_frozen)
        if not frozen:
            return
        outcome = self._forwarder.end.reported()
        if outcome is None or outcome.context.failure is None:
            return  # The user, or Slurm, may have suspended them on purpose.
        if outcome.is_a_stop:
            process_tree.send(frozen, signal.SIGKILL)

    def _warn_if_no_trainer(self, when: str) -> None:
        """With `--auto`, warn if no guard has shown up. Only the first call checks that."""
        if not self._may_warn_of_no_trainer:
            return
        self._may_warn_of_no_trainer = False
        if this_rank.task() != 0:
            return
        if self._server.entries(channel.OPEN) or self._forwarder.end.reported() is not None:
            return
        text = "--auto has seen no Lightning or Hugging Face Trainer train %s, so nothing is saved at a stop"
        log_in_time(logging.WARNING, text, when)

    def _tell_end_time(self) -> None:
        """Ask Slurm for the time limit, for guards that cannot ask. One supervisor of the job does this."""
        job = current_job()
        is_the_one_to_ask = self._forwarder.is_outermost and this_rank.task() == 0
        if job is None or not is_the_one_to_ask:
            return

        def ask() -> None:
            end_time = job.query().end_time
            if end_time is not None:
                self._server.set_end_time(end_time)

        threads.start("end-time", ask)  # On a thread, since Slurm may be slow.
