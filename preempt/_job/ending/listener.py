"""Handles Slurm's signals outside a guard's block, in a batch job that has no supervisor.

A job can be preempted while it loads its data before the guard's block, or while it evaluates after it. With
`preempt run`, the supervisor then requeues the job. With plain `srun python` there is no supervisor, so the
process listens by itself, from the moment at which it makes its first guard or callback.

The warning signal is kept for the next guard. On SIGTERM, a thread asks Slurm. If Slurm is ending the job,
the thread requeues it at once and exits. Otherwise it lets the signal end the process, as it would without
us. The thread is not a daemon, so Python waits for it even if the script is already on its way out.

We only subscribe to the signals here, so the script's own handlers still run. A signal that someone has
claimed, such as an open guard, is left to its owner.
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
    """Prepare this process for signals outside a guard. Each new guard or callback calls this.

    A supervisor is told the options, and in a Slurm job new workers get the shield. The process listens by
    itself only in a batch job with no supervisor, and only in the mode `managed`. `for_lightning` asks for
    that also in the modes that give the signals to Lightning.
    """
    channel = Channel.inherited()
    if channel is not None:
        channel.tell_options(config)
    if current_job() is not None:  # Slurm may signal the job's workers until the process ends.
        shield_new_workers([signal_number(config.signal)])
    # A daemon process is a worker of a loader or a pool, and its owner ends it with SIGTERM.
    if not _registry.on_main_thread() or multiprocessing.current_process().daemon:
        return

    if not _mode_wants_a_listener(config, for_lightning):
        stop()
    elif _listener is not None:
        _listener.configure(config)
    else:
        _listen_unless_supervised(config, channel)
    if channel is not None:
        atexit.unregister(_tell_of_the_exit)  # So that it is registered only once.
        atexit.register(_tell_of_the_exit)


def _mode_wants_a_listener(config: Config, for_lightning: bool) -> bool:
    if config.mode == "managed":
        return True
    if config.mode == "submitit":
        return False
    is_listening_for_lightning = _listener is not None and _listener.config.mode != "managed"
    return for_lightning or is_listening_for_lightning


def _listen_unless_supervised(config: Config, channel: Channel | None) -> None:
    global _listener
    job = current_job()
    if job is None or not job.is_batch():
        return
    # A supervisor in another step, such as the batch script, does not get the signals of this step.
    is_supervised = channel is not None and RunContext.current().step == job.step
    if not is_supervised:
        _listener = _Listener(job, config)


def _tell_of_the_exit() -> None:
    """A native library may crash as Python unloads it. The supervisor must not take that for a lost rank."""
    channel = Channel.inherited()
    if channel is not None:
        channel.tell_exiting()


def stop() -> None:
    """Stop listening. Off the main thread, where Python cannot set handlers, this does nothing."""
    global _listener
    if _listener is not None and _registry.on_main_thread():
        listener = _listener
        _listener = None
        listener.close()


def take_over(outcome: Outcome | None) -> None:
    """Take the signals back from a guard that has just closed with `outcome`."""
    if outcome is not None and outcome.is_a_stop:
        stop()  # The job's end has been decided, and the script may clean up undisturbed.
    elif _listener is not None:
        _listener.take_over(outcome)


class _Listener:
    """Subscribes to the warning signal and to SIGTERM, and answers each signal on a new thread."""

    def __init__(self, job: Job, config: Config) -> None:
        self._job = job
        self._progress = AttemptProgress()
        """How far the process's latest guard has come."""
        self._has_progressed = False
        """Whether any of its guards has saved a new step."""
        self._subscribed: set[int] = set()
        self._undo = contextlib.ExitStack()
        self._answering = threading.Lock()
        """Lets one thread act at a time. Slurm often sends a second SIGTERM, and our requeue causes one."""
        self._is_closed = False
        self._threads: list[threading.Thread] = []
        job.prepare()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Use the options of the latest guard, which may name another warning signal."""
        self.config = config
        for signum in {signal_number(config.signal), signal.SIGTERM} - self._subscribed:
            if registry.unclaimed_handler(signum) is signal.SIG_IGN:
                continue  # The user wants this signal to be ignored.
            self._undo.enter_context(registry.subscribe(signum, self._on_signal, urgent=True))
            self._subscribed.add(signum)
            _stops.ignore_at_exit(signum)
            # `atexit` runs the last hook first, so this one runs while the handlers are still there.
            atexit.register(self._wait_for_the_answer)

    def close(self) -> None:
        self._is_closed = True
        self._undo.close()

    def take_over(self, outcome: Outcome | None) -> None:
        if outcome is not None:
            self._progress = outcome.progress
            self._has_progressed |= outcome.progress.progressed
        if self._pending_stops():  # The guard has had a signal, but has finished its training all the same.
            self._start_thread(self._requeue_if_unfinished, script_has_a_handler=False)

    def _on_signal(self, signum: int) -> None:
        if registry.is_claimed(signum):
            return
        _stops.defer(signum)
        handler = registry.unclaimed_handler(signum)
        if signum == signal.SIGTERM and handler is signal.SIG_DFL:
            self._start_thread(self._answer_sigterm)
            return
        # This is a SIGTERM that has a handler, or it is the warning. The warning needs a thread too: some
        # sites announce a preemption with it, and send SIGTERM only when it is too late.
        is_the_scripts = callable(handler) and not _registry.describe(handler).startswith("preempt.")
        self._start_thread(self._requeue_if_unfinished, script_has_a_handler=is_the_scripts)

    def _start_thread(self, work: Callable[..., None], **arguments: bool) -> None:
        thread = threading.Thread(target=work, kwargs=arguments, name="preempt-listener", daemon=False)
        thread.start()
        self._threads.append(thread)

    def _wait_for_the_answer(self) -> None:
        """Wait for our threads, as Python exits.

        Python does that by itself, but only for threads that exist by then. A handler's `sys.exit` can be
        quicker than the start of ours.
        """
        if self is _listener:
            registry.flush()
            for thread in self._threads:
                thread.join()

    def _pending_stops(self) -> Stops:
        """Return the stops that nobody has answered. There are none once a guard has taken the signals."""
        meanings = _stops.meanings(self.config.signal)
        stops = {}
        for signum, at in _stops.deferred().items():
            cause = meanings.get(signum)
            if cause is not None:
                stops[cause] = _stops.notice_for(signum, cause, at)
        return {} if self._is_closed else stops

    def _answer_sigterm(self) -> None:
        """End the process for a SIGTERM that has no handler. If it came from Slurm, requeue the job first."""
        with self._answering:
            stops = self._pending_stops()
            state = state_after(self._job, stops) if stops else None
            if not self._pending_stops():
                return  # A guard has opened, perhaps while we asked Slurm, and it will answer the signal.
            if state in BEING_ENDED:
                outcome = self._end_the_job(stops)
                force_exit(outcome.code)
            if self.config.signal == "TERM" and state is JobState.RUNNING:
                return  # This SIGTERM was the warning, which waits for the next guard.
            # `signal.signal` works on the main thread only, and that thread may be in native code.
            ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
            os.kill(os.getpid(), signal.SIGTERM)

    def _requeue_if_unfinished(self, *, script_has_a_handler: bool) -> None:
        """Give the script the time that is left, and requeue the job if the script does not finish in it.

        The script may be saving by itself, or writing its results.
        """
        script = threading.main_thread()
        time_is_up = False
        if this_rank.likely_rank() == 0:
            deadline = Deadline(self._job, self.config.lead_s)
            time_is_up = deadline.wait_for_the_kill(self._pending_stops, script.is_alive)
        else:
            # Only rank 0 watches the time. But it may have left, so we still check when our script ends.
            while script.is_alive() and self._pending_stops():
                script.join(0.1)

        # Python sets `last_value` after an uncaught exception. And if the script has a handler, we cannot
        # tell whether it has ended because its work is done, or because that handler has told it to.
        has_raised = getattr(sys, "last_value", None) is not None
        exit_is_suspect = script_has_a_handler or has_raised
        may_have_ended_early = not script.is_alive() and exit_is_suspect
        is_unfinished = time_is_up or may_have_ended_early
        with self._answering:
            stops = self._pending_stops()
            if not stops or not is_unfinished:
                return
            if state_after(self._job, stops) in BEING_ENDED:
                self._end_the_job(stops)

    def _end_the_job(self, stops: Stops) -> Outcome:
        # In the modes other than `managed`, the script may have saved in a way that we do not see.
        stalled = self.config.mode == "managed" and not self._has_progressed
        context = context_outside_guard(self._job, self.config, merge(stops.values()), None, stalled=stalled)
        detail = "the script was outside its guard"
        outcome = end_from_inside(self._job, self.config, context, self._progress, detail)
        channel = Channel.inherited()
        if channel is not None:  # There is a supervisor in the batch script, outside this step.
            channel.report(outcome)
        return outcome


def _forget_in_child() -> None:
    """A forked child must not end its parent's job."""
    global _listener
    _listener = None


os.register_at_fork(after_in_child=_forget_in_child)
