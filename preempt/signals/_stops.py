"""What the signals mean to a job, and what a process does with them before and after its guard.

Guards, supervisors and adapters all use this.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt._base.log import log
from preempt._base.notice import Cause, Notice
from preempt._base.waits import waits
from preempt.config import signal_number
from preempt.signals import _registry, _wakeup
from preempt.signals._registry import registry

_deferred: dict[int, float] = {}


def meanings(warning: str) -> dict[int, Cause | None]:
    """The signals that matter, and the stop that each one asks for. None asks only for a save."""
    usual = {
        signal.SIGUSR1: None,
        signal.SIGUSR2: None,
        signal.SIGTERM: Cause.TERMINATED,
        signal.SIGINT: Cause.INTERRUPTED,
    }
    return {**{int(signum): cause for signum, cause in usual.items()}, signal_number(warning): Cause.WARNING}


def notice_for(signum: int, cause: Cause | None, at: float | None = None) -> Notice:
    what = "Ctrl-C" if cause is Cause.INTERRUPTED else _registry.name(signum)
    return Notice(cause, what, at or _wakeup.earliest_arrival())


def defer(signum: int, _frame: FrameType | None = None, *, at: float | None = None) -> None:
    """Keep a signal for this process's next guard. It can serve as a handler."""
    _deferred.setdefault(signum, at or _wakeup.earliest_arrival())


def deferred() -> dict[int, float]:
    """The signals that wait for a guard, and when each first came."""
    return dict(_deferred)


def take_deferred() -> dict[int, float]:
    return {signum: _deferred.pop(signum) for signum in list(_deferred)}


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


def run_without_exit(handler: Callable[..., object], signum: int) -> None:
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
    ignore_at_exit(signal.SIGTERM)
    return lambda: registry.replace_previous(signal.SIGTERM, previous)


def _absorb(_signum: int, _frame: FrameType | None) -> None:
    """SIG_IGN would do, except that programs which we start would inherit it."""


def ignore_at_exit(*signums: int) -> None:
    # Python drops its handlers before it unloads torch, and a signal then would replace our exit code.
    for signum in signums:
        atexit.register(signal.signal, signum, signal.SIG_IGN)


def _reset_in_child() -> None:
    _deferred.clear()
    if signal.getsignal(signal.SIGTERM) is _absorb:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_in_child)
