"""The guard's signal handlers: which signals it owns, and what each one means.

The handler itself only closes the gate. The registry's thread then calls `on_signal`, which turns the
signal into a notice, so that it gets out while the main thread sits in a collective. A handler of the
user's that ours has displaced is remembered, and runs once the job is saved and requeued.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from preempt._log import log
from preempt._outcome import Outcome
from preempt._waits import waits
from preempt.config import signal_number
from preempt.notice import Cause, Notice
from preempt.signals import _registry
from preempt.signals._registry import registry

if TYPE_CHECKING:
    from preempt._lifecycle.lifecycle import Lifecycle

OWNER = "preempt"
# Their handlers checkpoint and requeue, which is ours to do while we manage.
_NEVER_RUN = ("submitit.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "preempt.")
_INTERRUPT = int(signal.SIGRTMAX) - 2 if hasattr(signal, "SIGRTMAX") else None
_ROUTINE = (signal.SIGPROF, signal.SIGVTALRM, signal.SIGWINCH)
_deferred: list[int] = []


def meanings(warning: str) -> dict[int, Cause | None]:
    """The signals that matter, and the stop that each one asks for. None asks only for a save."""
    usual = {
        signal.SIGUSR1: None,
        signal.SIGUSR2: None,
        signal.SIGTERM: Cause.TERMINATED,
        signal.SIGINT: Cause.INTERRUPTED,
    }
    return {**{int(signum): cause for signum, cause in usual.items()}, signal_number(warning): Cause.WARNING}


def notice_for(signum: int, cause: Cause | None) -> Notice:
    return Notice(cause, "Ctrl-C" if cause is Cause.INTERRUPTED else _registry.name(signum), time.time())


def defer(signum: int, _frame: FrameType | None = None) -> None:
    """Keep a signal for this process's next guard. It can serve as a handler."""
    _deferred.append(signum)


def take_deferred() -> list[int]:
    return [_deferred.pop() for _ in range(len(_deferred))]


def describe_owners(warning: str, otherwise: str = "nobody") -> str:
    """Who holds each signal that stops a job: "SIGUSR2 preempt, SIGTERM preempt, SIGINT preempt"."""
    owners = {signal_number(warning): otherwise, signal.SIGTERM: otherwise}
    owners.setdefault(signal.SIGINT, "nobody")
    held = registry.owners()
    return ", ".join(f"{signum.name} {held.get(signum, owner)}" for signum, owner in owners.items())


class CtrlCCounter:
    """One key press may reach a process from the terminal, from a launcher and from a supervisor."""

    def __init__(self) -> None:
        self._direct = self._forwarded = 0
        self._last_at = -waits.same_press_s

    @property
    def count(self) -> int:
        return max(self._direct, self._forwarded)

    def add(self, *, forwarded: bool) -> int:
        if forwarded:  # A supervisor has told the presses apart already.
            self._forwarded += 1
        elif time.monotonic() - self._last_at >= waits.same_press_s:
            self._direct, self._last_at = self._direct + 1, time.monotonic()
        return self.count


class SignalHandlers:
    def __init__(self, lifecycle: Lifecycle, on_second_ctrl_c: Callable[[], None]) -> None:
        self._lifecycle, self._on_second_ctrl_c = lifecycle, on_second_ctrl_c
        self.meanings = meanings(lifecycle.config.signal)
        self.last_seen: dict[int, float] = {}
        """When each of those signals last arrived, on the monotonic clock."""
        self._presses = CtrlCCounter()
        self._displaced: dict[int, list[Any]] = {}
        self._foreign: tuple[int, int] | None = None
        """The latest signal that went to someone else's handler, and the safe point before it."""
        self._error: Callable[[], BaseException | None] = lambda: None
        self._undo: contextlib.ExitStack | None = None

    def install(self) -> None:
        if not _registry.on_main_thread():
            log.warning(
                "this guard was entered on the thread %s, where it cannot catch %s: Python sets "
                "handlers on the main thread only. Its deadline timer and request_stop() still work.",
                threading.current_thread().name,
                ", ".join(_registry.name(signum) for signum, cause in self.meanings.items() if cause),
            )
            return
        taken = registry.owners()
        with contextlib.ExitStack() as undo:
            # The listener first, so that no signal finds an owner and nobody to hear it.
            undo.enter_context(registry.monitor(self._on_any_signal, self._lifecycle.gate.close))
            for signum, cause in self.meanings.items():
                if cause is not None or signum not in taken:
                    undo.enter_context(registry.claim(signum, self._handle, owner=OWNER, weak=cause is None))
            if _INTERRUPT is not None:
                undo.enter_context(registry.claim(_INTERRUPT, self._raise, owner=OWNER, weak=True))
            # A launcher may have blocked them, to keep one that arrives during imports for us.
            blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, self.meanings) & self.meanings.keys()
            undo.callback(signal.pthread_sigmask, signal.SIG_BLOCK, blocked)
            self._undo = undo.pop_all()
        for signum in take_deferred():
            self.on_signal(signum)

    def uninstall(self, outcome: Outcome | None) -> None:
        """Restore the handlers. After a success, a stop that came too late is kept for the next guard."""
        if self._undo is None:
            return
        life, absorb = self._lifecycle, outcome is not None and self._expects_sigterm(outcome)
        if absorb:
            absorb_sigterm()
        self._undo.close()
        keep = outcome is not None and outcome.code == 0 and bool(life.job or life.channel)
        for signum in self.last_seen if keep else ():
            if self.meanings[signum] in (Cause.WARNING, Cause.TERMINATED):
                defer(signum)
        if absorb or keep:
            _ignore_at_exit(*self.meanings.keys() - {signal.SIGINT})

    def on_signal(self, signum: int, *, forwarded: bool = False) -> None:
        """Act on a signal, which a supervisor has `forwarded` or this process has had itself."""
        if signum in self.meanings:
            self.last_seen[signum], cause = time.monotonic(), self.meanings[signum]
            if cause is Cause.INTERRUPTED and self._presses.add(forwarded=forwarded) > 1:
                self._on_second_ctrl_c()
            self._lifecycle.notify(notice_for(signum, cause))

    def foreign_signal(self) -> str | None:
        """The name of a signal that has gone to someone else's handler since the last safe point."""
        signum, point = self._foreign or (0, -1)
        return _registry.name(signum) if point == self._lifecycle.gate.point else None

    def raise_on_main_thread(self, error: Callable[[], BaseException | None]) -> None:
        """Raise `error()`, unless it is None, even out of a blocking system call."""
        if _INTERRUPT is not None and registry.holds(_INTERRUPT, self._raise):
            self._error = error
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def run_displaced(self) -> None:
        for signum, handlers in list(self._displaced.items()):
            for handler in handlers:
                _run_without_exit(handler, signum)

    def _handle(self, _signum: int, _frame: FrameType | None) -> None:
        self._lifecycle.gate.close()  # `on_signal` may lag by a thread switch, and short steps run on.

    def _raise(self, _signum: int, _frame: FrameType | None) -> None:
        if (error := self._error()) is not None:
            raise error

    def _on_any_signal(self, signum: int) -> None:
        ours, stops = registry.holds(signum, self._handle), self.meanings.get(signum) is not None
        if ours and stops:
            self._displaced[signum] = [
                each
                for each in registry.displaced(signum)
                if not _registry.describe(each).startswith(_NEVER_RUN)
            ]
        # A DataLoader's handler hears of each worker that ends, and never exits.
        elif not (
            ours or signum in _ROUTINE or _registry.describe(signal.getsignal(signum)).startswith("torch.")
        ):
            self._foreign = signum, self._lifecycle.gate.point
        if ours or stops:
            self.on_signal(signum)

    def _expects_sigterm(self, outcome: Outcome) -> bool:
        """Whether a SIGTERM is on its way that would only replace the true exit code."""
        if outcome.comes_back or (self._lifecycle.job is not None and signal.SIGTERM in self.last_seen):
            return True
        launched = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process() is not None
        return launched and outcome.code != 0 and self._lifecycle.size > 1


def _run_without_exit(handler: Callable[..., object], signum: int) -> None:
    """Run a handler that was written to end the process, and keep the job's exit code.

    Such handlers call `os._exit`, or reset their signal and send it again. A profile function sees those
    calls, on this thread only. Running the handler in a fork would lose what it does to this process.
    """
    pid, profiler = os.getpid(), sys.getprofile()

    def on_call(_frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function is os._exit and os.getpid() == pid:
            raise SystemExit
        if event == "c_return" and function.__name__ == "signal":
            registry.reclaim(warn=False)

    sys.setprofile(on_call)
    try:
        handler(signum, None)
    except (SystemExit, KeyboardInterrupt):
        pass
    except Exception:
        log.exception("%s failed", _registry.describe(handler))
    finally:
        sys.setprofile(profiler if callable(profiler) else None)


def absorb_sigterm() -> Callable[[], object]:
    """Make SIGTERM harmless from now on, whenever nobody claims it. Returns the undo."""
    if not _registry.on_main_thread():
        return lambda: None
    previous = registry.replace_previous(signal.SIGTERM, _absorb)
    _ignore_at_exit(signal.SIGTERM)
    return lambda: registry.replace_previous(signal.SIGTERM, previous)


def _absorb(_signum: int, _frame: FrameType | None) -> None:
    """SIG_IGN would do, except that programs which we start would inherit it."""


def _ignore_at_exit(*signums: int) -> None:
    # Python drops its handlers before it unloads torch, and a signal then would replace our exit code.
    for signum in signums:
        atexit.register(signal.signal, signum, signal.SIG_IGN)


def _reset_in_child() -> None:
    _deferred.clear()
    if signal.getsignal(signal.SIGTERM) is _absorb:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_in_child)
