"""What a batch job's process does with Slurm's signals while no guard is open, once it has made one.

A supervisor would end the job. With plain `srun python` there is none, so the process listens itself. It
keeps the warning for the next guard, and on SIGTERM a thread asks Slurm. If Slurm is ending the job, the
thread requeues it at once, and otherwise it lets the signal end the process. The thread is no daemon, so
Python waits for it even if the script is already on its way out.

We only listen here, so the script's own handlers still run. A claimed signal is left to its owner.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable

from preempt._base import this_rank
from preempt._base.launch_context import RunContext
from preempt._base.notice import merge
from preempt._base.outcome import AttemptProgress, Outcome
from preempt._base.scheduler import BEING_ENDED, Job, JobState
from preempt._job.ending.deadline import Deadline, Stops
from preempt._job.ending.finalize import context_outside_guard, state_after
from preempt._job.ending.forced_exit import force_exit
from preempt._job.ending.requeue import end_from_inside
from preempt._job.state.channel import Channel
from preempt._job.state.job import current_job
from preempt.config import Config, signal_number
from preempt.signals import _registry, _stops
from preempt.signals._registry import registry
from preempt.signals._workers import shield_new_workers

_listener: _Listener | None = None


def start(config: Config, *, for_lightning: bool = False) -> None:
    """Listen with these options, if this process is a batch job's and the mode is `managed`.

    `for_lightning` asks for it in the modes that give Lightning the signals too.
    """
    global _listener
    if channel := Channel.inherited():
        channel.tell_options(config)
    if current_job() is not None:  # Slurm may signal the job's workers until the process ends.
        shield_new_workers([signal_number(config.signal)])
    # A daemon is a loader's or a pool's worker, whose owner ends it with SIGTERM.
    if not _registry.on_main_thread() or multiprocessing.current_process().daemon:
        return
    was_for_lightning = _listener is not None and _listener.config.mode != "managed"
    for_lightning = (for_lightning or was_for_lightning) and config.mode != "submitit"
    if config.mode != "managed" and not for_lightning:
        stop()
    elif _listener is not None:
        _listener.configure(config)
    elif (job := current_job()) is not None and job.is_batch():
        is_supervised = channel is not None and RunContext.current().step == job.step
        _listener = None if is_supervised else _Listener(job, config)
    if channel is not None:
        atexit.unregister(_tell_of_the_exit)
        atexit.register(_tell_of_the_exit)


def _tell_of_the_exit() -> None:
    """A native library may crash as Python unloads it. That is no reason to run the script again."""
    if channel := Channel.inherited():
        channel.tell_exiting()


def stop() -> None:
    global _listener
    if _listener is not None and _registry.on_main_thread():
        listener, _listener = _listener, None
        listener.close()


def take_over(outcome: Outcome | None) -> None:
    """A guard has closed. After a stop, the job's fate is settled, and the script may clean up in peace."""
    if outcome is not None and outcome.is_a_stop:
        stop()
    elif _listener is not None:
        _listener.take_over(outcome)


class _Listener:
    def __init__(self, job: Job, config: Config) -> None:
        self._job = job
        self._progress, self._has_progressed = AttemptProgress(), False
        self._listening: set[int] = set()
        self._undo = contextlib.ExitStack()
        self._answering = threading.Lock()
        self._is_closed = False
        self._threads: list[threading.Thread] = []
        job.prepare()
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        for signum in {signal_number(config.signal), signal.SIGTERM} - self._listening:
            if registry.unclaimed_handler(signum) is not signal.SIG_IGN:
                self._undo.enter_context(registry.subscribe(signum, self._on_signal, urgent=True))
                self._listening.add(signum)
                _stops.ignore_at_exit(signum)
                atexit.register(self._wait_for_the_answer)  # It runs first, and still sees the handlers.

    def close(self) -> None:
        self._is_closed = True
        self._undo.close()

    def take_over(self, outcome: Outcome | None) -> None:
        if outcome is not None:
            self._progress = outcome.progress
            self._has_progressed |= outcome.progress.progressed
        if self._stops():  # The guard has finished its training in spite of them.
            self._in_a_thread(self._requeue_if_unfinished, has_a_handler=False)

    def _on_signal(self, signum: int) -> None:
        if registry.is_claimed(signum):
            return
        _stops.defer(signum)
        handler = registry.unclaimed_handler(signum)
        if signum == signal.SIGTERM and handler is signal.SIG_DFL:
            self._in_a_thread(self._answer_sigterm)
        else:  # Some sites announce a preemption with the warning, and send SIGTERM only when it is too late.
            is_the_scripts = callable(handler) and not _registry.describe(handler).startswith("preempt.")
            self._in_a_thread(self._requeue_if_unfinished, has_a_handler=is_the_scripts)

    def _in_a_thread(self, work: Callable[..., None], **arguments: bool) -> None:
        thread = threading.Thread(target=work, kwargs=arguments, name="preempt-listener", daemon=False)
        thread.start()
        self._threads.append(thread)

    def _wait_for_the_answer(self) -> None:
        """A handler's `sys.exit` can be so quick that Python has found no thread of ours to wait for."""
        if self is _listener:
            registry.flush()
            for thread in self._threads:
                thread.join()

    def _stops(self) -> Stops:
        """Empty once a guard has taken the signals, and will answer them."""
        meanings = _stops.meanings(self.config.signal)
        causes = ((signum, meanings.get(signum), at) for signum, at in _stops.deferred().items())
        stops = {cause: _stops.notice_for(signum, cause, at) for signum, cause, at in causes if cause}
        return {} if self._is_closed else stops

    def _answer_sigterm(self) -> None:
        with self._answering:  # Slurm often sends a second SIGTERM, and so does our own requeue.
            state = state_after(self._job, stops) if (stops := self._stops()) else None
            if not self._stops():
                return
            if state in BEING_ENDED:
                force_exit(self._end_the_job(stops).code)
            is_the_warning = self.config.signal == "TERM" and state is JobState.RUNNING
            if not is_the_warning:
                # Python sets handlers on the main thread only, and that one may be in native code.
                ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
                os.kill(os.getpid(), signal.SIGTERM)

    def _requeue_if_unfinished(self, *, has_a_handler: bool) -> None:
        """The script may be saving by itself, or writing its results. It gets the time that is left."""
        script, is_up = threading.main_thread(), False
        if this_rank.likely_rank() == 0:
            is_up = Deadline(self._job, self.config.lead_s).wait_for_the_kill(self._stops, script.is_alive)
        else:
            while script.is_alive() and self._stops():  # Task 0 may have left, so we have a turn at the end.
                script.join(0.1)
        has_raised = getattr(sys, "last_value", None) is not None
        was_cut_short = not script.is_alive() and (has_a_handler or has_raised)
        with self._answering:
            stops = self._stops()
            if stops and (is_up or was_cut_short) and state_after(self._job, stops) in BEING_ENDED:
                self._end_the_job(stops)

    def _end_the_job(self, stops: Stops) -> Outcome:
        # In the other modes, the script saves in ways that we do not see.
        stalled = self.config.mode == "managed" and not self._has_progressed
        context = context_outside_guard(self._job, self.config, merge(stops.values()), None, stalled=stalled)
        detail = "the script was outside its guard"
        outcome = end_from_inside(self._job, self.config, context, self._progress, detail)
        if channel := Channel.inherited():  # A supervisor in the batch script, outside this step.
            channel.report(outcome)
        return outcome


def _forget_in_child() -> None:
    global _listener
    _listener = None


os.register_at_fork(after_in_child=_forget_in_child)
