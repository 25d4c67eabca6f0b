"""What a batch job's process does with Slurm's signals while no guard is open, once it has made one.

The script may be preparing data, or evaluating what it has trained. The warning and SIGTERM are kept for its
next guard, and it goes on. If it ends in time, all is well. If Slurm is about to kill it, or it fails because
the signal has killed a child, the job is requeued. A SIGTERM that is not Slurm's ends it, as it always would.

The cover only listens, so the script's own handlers still run. It leaves a claimed signal to its owner.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from typing import Any, NoReturn

from preempt import _process
from preempt._lifecycle import passing_faults, stacks
from preempt._lifecycle.backstop import Backstop, context_outside_guard, is_being_ended
from preempt._lifecycle.finalize import finalize, query_and_decide
from preempt._lifecycle.forced_exit import force_exit
from preempt._outcome import AttemptProgress, Outcome
from preempt._run import retries, run_dir
from preempt._run.channel import Channel
from preempt._run.job import current_job
from preempt._scheduler import Job, JobState
from preempt.config import Config, signal_number
from preempt.notice import Cause, FailureKind, Notice, merge
from preempt.signals import _registry, _stops
from preempt.signals._registry import registry

_cover: _Cover | None = None


def start(config: Config, *, for_lightning: bool = False) -> None:
    """Cover this process with these options, if it is a batch job's and the mode is `managed`.

    `for_lightning` asks for it in the modes that give Lightning the signals too, if there is no supervisor.
    """
    global _cover
    if channel := Channel.inherited():
        channel.tell_options(config)
    # A daemon is a loader's or a pool's worker, whose owner ends it with SIGTERM.
    if not _registry.on_main_thread() or multiprocessing.current_process().daemon:
        return
    for_lightning = channel is None and (for_lightning or (_cover is not None and not _cover.is_managed))
    if config.mode != "managed" and not (for_lightning and config.mode != "submitit"):
        stop()
    elif _cover is not None:
        _cover.configure(config)
    elif (job := current_job()) is not None and job.is_batch():
        _cover = _Cover(job, config, channel)


def stop() -> None:
    global _cover
    if _cover is not None and _registry.on_main_thread():
        cover, _cover = _cover, None
        cover.close()


def take_over(outcome: Outcome | None) -> None:
    """A guard has closed. After a stop, the job's fate is settled, and the script may clean up in peace."""
    if outcome is not None and outcome.is_a_stop:
        stop()
    elif _cover is not None:
        _cover.take_over(outcome)


@atexit.register
def at_exit() -> None:
    if _cover is not None:
        _cover.at_exit()


class _Cover:
    def __init__(self, job: Job, config: Config, channel: Channel | None) -> None:
        self._job, self._config, self._channel = job, config, channel
        self._progress, self._progressed = AttemptProgress(), False
        self._terminated = self._handled = self._exit_failed = False
        self._listening: set[int] = set()
        self._undo = contextlib.ExitStack()
        self._backstop = Backstop(
            job, config.lead_s, self._stops, self._time_is_up, self._let_sigterm_through
        )
        job.prepare()
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config = config
        for signum in {signal_number(config.signal), signal.SIGTERM} - self._listening:
            # The programs that the script starts would no longer inherit a launcher's SIG_IGN.
            if registry.unclaimed_handler(signum) is not signal.SIG_IGN:
                self._undo.enter_context(registry.subscribe(signum, self._on_signal, urgent=True))
                self._listening.add(signum)

    @property
    def is_managed(self) -> bool:
        return self._config.mode == "managed"

    def close(self) -> None:
        self._backstop.close()
        self._undo.close()

    def take_over(self, outcome: Outcome | None) -> None:
        self._terminated = self._handled = False
        if outcome is not None:
            self._progress = outcome.progress
            self._progressed |= outcome.progress.progressed
        if self._stops():
            self._watch()

    def _stops(self) -> dict[Cause, Notice]:
        meanings = _stops.meanings(self._config.signal)
        causes = ((signum, meanings.get(signum), at) for signum, at in _stops.deferred().items())
        return {cause: _stops.notice_for(signum, cause, at) for signum, cause, at in causes if cause}

    def _on_signal(self, signum: int) -> None:
        if registry.is_claimed(signum):
            return
        handler = registry.unclaimed_handler(signum)
        self._terminated |= signum == signal.SIGTERM and handler is signal.SIG_DFL
        self._handled |= callable(handler) and not _registry.describe(handler).startswith("preempt.")
        _stops.defer(signum)
        self._watch()

    def _watch(self) -> None:
        if self._channel is None and sys.exit != self._exit:
            # An exit handler is not told the exit code, and Hydra turns every error into a sys.exit(1).
            self._undo.callback(setattr, sys, "exit", sys.exit)
            self._plain_exit, sys.exit = sys.exit, self._exit
        self._backstop.wake()

    def _exit(self, status: Any = None, /) -> NoReturn:
        self._exit_failed = bool(status)
        self._plain_exit(status)

    def _time_is_up(self) -> None:
        outcome = self._finalize(None)
        if not self._handled:  # Else the script's handler may be saving, and has until Slurm's SIGKILL.
            force_exit(outcome.code)

    def _let_sigterm_through(self, state: JobState) -> None:
        is_warning = self._config.signal == "TERM" and state is JobState.RUNNING
        if self._terminated and state is JobState.REQUEUED:
            self._time_is_up()
        elif self._terminated and not is_warning:
            # Python sets handlers on the main thread only, and that one may be in native code.
            ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
            os.kill(os.getpid(), signal.SIGTERM)

    def at_exit(self) -> None:
        registry.flush()
        error, stops = getattr(sys, "last_value", None), self._stops()
        failed, outcome = error is not None or self._exit_failed, None
        if self._channel is not None:  # The supervisor sees the exit code, and decides.
            if not (failed or self._handled):
                self._channel.tell_complete()
        elif error is not None and (fault := passing_faults.behind(error)):
            if fault == passing_faults.OF_THE_NODE:
                retries.note_faulty_node(self._job, _process.host())
            outcome = self._finalize(FailureKind.LOST, f"{stacks.summary(error)}; {fault}")
        elif stops and failed:
            outcome = self._finalize(FailureKind.FAILED, stacks.summary(error) if error else "")
        elif stops and self._handled and is_being_ended(self._job, stops):
            outcome = self._finalize(None)
        if outcome is not None and outcome.is_a_stop:
            force_exit(outcome.code)
        self._backstop.close()
        # Python drops its handlers before it unloads torch, and a signal then would replace the exit code.
        for signum in self._listening if _registry.on_main_thread() else ():
            signal.signal(signum, signal.SIG_IGN)

    def _finalize(self, failure: FailureKind | None, detail: str = "") -> Outcome:
        job, notice = self._job, merge(self._stops().values())

        def decide() -> Outcome:
            stalled = self.is_managed and not self._progressed  # Others save in ways that we do not see.
            context = context_outside_guard(job, self._config, notice, failure, stalled=stalled)
            return query_and_decide(
                job, context, self._progress, detail or "the script was outside its guard"
            )

        marker = run_dir.requeue_marker(job, f"covers-{job.step}") if job.step else None
        outcome = finalize(job, marker, decide, supervised=bool(self._channel), config=self._config)
        if self._channel is not None:
            self._channel.report(outcome)
        return outcome


def _forget_in_child() -> None:
    global _cover
    _cover = None


os.register_at_fork(after_in_child=_forget_in_child)
