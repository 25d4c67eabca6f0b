"""The guard's signal handlers. The path of a SIGTERM begins here.

Python runs a signal handler on the main thread, between two bytecodes. While that thread waits in a
collective, the handler does not run at all. So the handler itself, `_close_gate`, does almost nothing. The
real work is done by the signal registry's thread, which learns of each signal through Python's wake-up pipe.
That thread calls `_on_any_signal`, and `on_signal` then turns the signal into a notice for all ranks.

The script may have had a handler of its own for a signal that we take. Such a handler usually exits, which
would prevent the save. So we remember it as *displaced*, and run it after the job is saved and requeued.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from preempt._base import stacks
from preempt._base.log import log
from preempt._base.notice import Cause
from preempt._base.outcome import Outcome
from preempt._training.state import AttemptState
from preempt.signals import _registry, _stops
from preempt.signals._registry import registry

OWNER = "preempt"
"""The name under which the guard claims its signals."""

_REQUEUEING_PACKAGES = ("submitit.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "preempt.")
"""Their handlers save and requeue. The guard does that itself, so it never runs them."""

_HARMLESS_PACKAGES = ("torch.", "submitit.")
"""Their handlers only hear of workers that end, or of SIGCONT. They never exit with code 0."""

_INTERRUPT_SIGNAL = int(signal.SIGRTMAX) - 2 if hasattr(signal, "SIGRTMAX") else None
"""A real-time signal that we send to our own main thread, to raise an exception there after a failure."""

_CAUSES_FROM_SLURM = (Cause.WARNING, Cause.TERMINATED)


class _ForeignSignal(NamedTuple):
    """A signal that went to a handler that is not ours."""

    signum: int
    handler: Any
    point: int
    """The number of the last safe point before the signal."""


class SignalHandlers:
    """Owns the signals while a guard is open, and turns each of them into a notice."""

    def __init__(self, state: AttemptState) -> None:
        self._state = state
        self.meanings = _stops.meanings(state.config.signal)
        """The signals that we handle, and the stop that each asks for. None asks only for a save."""
        self.last_seen: dict[int, float] = {}
        """When each of those signals last arrived, on the monotonic clock."""
        self._ctrl_c_presses = _stops.CtrlCCounter()
        self._displaced: dict[int, list[Any]] = {}
        """For each stop signal that has arrived: the script's handlers that would have run without us."""
        self._last_foreign_signal: _ForeignSignal | None = None
        self._make_error: Callable[[], BaseException | None] = lambda: None
        """What `raise_on_main_thread` was last given."""
        self._undo: contextlib.ExitStack | None = None
        """Restores the earlier handlers. It is None if ours were never installed."""

    # Taking the signals.

    def install(self) -> None:
        """Take the signals, and act on those that arrived before the guard was entered."""
        if not _registry.on_main_thread():
            stop_signals = [_registry.name(signum) for signum, cause in self.meanings.items() if cause]
            log.warning(
                "this guard was entered on the thread %s, where it cannot catch %s: Python sets "
                "handlers on the main thread only. Its deadline timer and request_stop() still work.",
                threading.current_thread().name,
                ", ".join(stop_signals),
            )
            return
        self._undo = self._claim_signals()
        for signum, at in _stops.take_deferred().items():
            self.on_signal(signum, at=at)

    def _claim_signals(self) -> contextlib.ExitStack:
        """Set our handlers, and return what undoes that. After an error, none of them stays set."""
        owned_by_others = registry.owners()
        with contextlib.ExitStack() as undo:
            # Listen before claiming. Otherwise a signal could find our handler, and nobody to act on it.
            undo.enter_context(registry.monitor(self._on_any_signal, self._state.gate.close))
            for signum, cause in self.meanings.items():
                # A signal that only asks for a save is not essential, so others may keep it or take it.
                only_saves = cause is None
                if only_saves and signum in owned_by_others:
                    continue
                undo.enter_context(registry.claim(signum, self._close_gate, owner=OWNER, weak=only_saves))
            if _INTERRUPT_SIGNAL is not None:
                undo.enter_context(registry.claim(_INTERRUPT_SIGNAL, self._raise, owner=OWNER, weak=True))
            # A launcher may have blocked the signals, to keep one that arrives during the imports.
            old_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, self.meanings)
            undo.callback(signal.pthread_sigmask, signal.SIG_BLOCK, old_mask & self.meanings.keys())
            return undo.pop_all()

    # A signal arrives.

    def _close_gate(self, _signum: int, _frame: FrameType | None) -> None:
        """The signal handler. It makes the next `guard.step()` look for a notice."""
        # `on_signal` closes the gate too, but only after a thread switch, and short steps would run on.
        self._state.gate.close()

    def _on_any_signal(self, signum: int) -> None:
        """The registry calls this for every signal that has a Python handler, whoever has set that."""
        is_ours = registry.holds(signum, self._close_gate)
        asks_for_a_stop = self.meanings.get(signum) is not None
        if is_ours and asks_for_a_stop:
            handlers = registry.displaced(signum)
            self._displaced[signum] = [each for each in handlers if not _is_from(each, _REQUEUEING_PACKAGES)]
        if not is_ours:
            handler = signal.getsignal(signum)
            if not _is_from(handler, _HARMLESS_PACKAGES):
                self._last_foreign_signal = _ForeignSignal(signum, handler, self._state.gate.point)
        # A stop counts even if someone has replaced our handler since we set it.
        if is_ours or asks_for_a_stop:
            self.on_signal(signum)

    def take_forwarded_signals(self) -> None:
        """Act on the signals that the supervisor has received and passed on to this process."""
        state = self._state
        if state.channel is not None and state.is_managed:
            for signum, at in state.channel.receive():
                self.on_signal(signum, forwarded=True, at=at)

    def on_signal(self, signum: int, *, forwarded: bool = False, at: float | None = None) -> None:
        """Turn a signal into a notice. It came to this process, or a supervisor has `forwarded` it."""
        if signum not in self.meanings:
            return
        self.last_seen[signum] = time.monotonic()
        cause = self.meanings[signum]
        if cause is Cause.INTERRUPTED:
            presses = self._ctrl_c_presses.add(forwarded=forwarded)
            if presses > 1:
                self._state.report_second_ctrl_c()
        self._state.notify(_stops.notice_for(signum, cause, at))

    # Handlers that are not ours.

    def signal_that_raised(self, error: BaseException) -> str | None:
        """Return the name of a signal since the last safe point whose handler may have raised `error`."""
        foreign = self._last_foreign_signal
        if foreign is None or foreign.point != self._state.gate.point:
            return None
        if not stacks.may_come_from_handler(error, foreign.handler):
            return None
        return _registry.name(foreign.signum)

    def stop_went_to_another_handler(self) -> bool:
        """Whether a stop signal came while the guard did not own the signals.

        The script's own handler may then have ended the loop early. Only a supervisor can tell us of that.
        """
        state = self._state
        if state.channel is None or state.is_managed:
            return False
        return any(self.meanings.get(signum) in _CAUSES_FROM_SLURM for signum, _ in state.channel.receive())

    def run_displaced(self) -> None:
        """Run the script's own handlers for the stop signals that came. They cannot change the exit code."""
        for signum, handlers in list(self._displaced.items()):
            for handler in handlers:
                _stops.run_without_exit(handler, signum)

    # Interrupting the main thread.

    def raise_on_main_thread(self, make_error: Callable[[], BaseException | None]) -> None:
        """Have the main thread call `make_error`, and raise the result unless it is None.

        We use a signal for this, because a signal also ends a blocking system call.
        """
        if _INTERRUPT_SIGNAL is not None and registry.holds(_INTERRUPT_SIGNAL, self._raise):
            self._make_error = make_error
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT_SIGNAL)

    def _raise(self, _signum: int, _frame: FrameType | None) -> None:
        """The handler of the signal that `raise_on_main_thread` sends."""
        error = self._make_error()
        if error is not None:
            raise error

    # Giving the signals back.

    def uninstall(self, outcome: Outcome | None) -> None:
        """Restore the earlier handlers, in such a way that a late signal cannot change the exit code."""
        if self._undo is None:
            return
        if outcome is None:  # The guard has failed at its start.
            self._undo.close()
            return
        expects_sigterm = self._expects_sigterm(outcome)
        if expects_sigterm:
            _stops.absorb_sigterm()
        self._undo.close()

        can_be_started_again = self._state.job is not None or self._state.channel is not None
        keeps_stops = outcome.code == 0 and can_be_started_again
        if keeps_stops:
            self._keep_stops_for_the_next_guard()
        if expects_sigterm or keeps_stops:
            _stops.ignore_at_exit(*self.meanings.keys() - {signal.SIGINT})

    def _keep_stops_for_the_next_guard(self) -> None:
        """A stop that came too late for this training must still stop the script's next one."""
        for signum in self.last_seen:
            cause = self.meanings[signum]
            if cause in _CAUSES_FROM_SLURM:
                _stops.defer(signum, at=self._state.stops[cause].at)

    def _expects_sigterm(self, outcome: Outcome) -> bool:
        """Whether a SIGTERM is on its way that would only replace the true exit code."""
        state = self._state
        if outcome.comes_back:  # Slurm sends one when it requeues a job.
            return True
        if state.job is not None and signal.SIGTERM in self.last_seen:
            return True
        if outcome.code == 0 or state.size == 1:
            return False
        # A launcher sends one to all of its workers as soon as the first of them exits with an error code.
        return "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process() is not None


def _is_from(handler: Any, packages: tuple[str, ...]) -> bool:
    return _registry.describe(handler).startswith(packages)
