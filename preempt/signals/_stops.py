"""What each signal means to a job, and what a process does with signals before and after its guard.

A signal that arrives while no guard is open is *deferred*: the process keeps it, and its next guard acts on
it. After a requeue, Slurm sends a SIGTERM that must not replace the exit code, so that one is *absorbed*.

Guards, supervisors and adapters all use this module, so that they agree on these rules.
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
"""The signals that wait for this process's next guard, each with the time at which it first arrived."""


def meanings(warning: str) -> dict[int, Cause | None]:
    """Return the signals that a job acts on, each with the cause of its stop. None asks only for a save.

    `warning` names the warning signal. If it is one of the usual four, it loses its usual meaning.
    """
    return {
        int(signal.SIGUSR1): None,
        int(signal.SIGUSR2): None,
        int(signal.SIGTERM): Cause.TERMINATED,
        int(signal.SIGINT): Cause.INTERRUPTED,
        signal_number(warning): Cause.WARNING,
    }


def notice_for(signum: int, cause: Cause | None, at: float | None = None) -> Notice:
    """Make the notice for a signal that has arrived at the time `at`, or else just now."""
    what = "Ctrl-C" if cause is Cause.INTERRUPTED else _registry.name(signum)
    return Notice(cause, what, at or _wakeup.earliest_arrival())


def defer(signum: int, _frame: FrameType | None = None, *, at: float | None = None) -> None:
    """Keep a signal for this process's next guard. This function can serve as a signal handler."""
    _deferred.setdefault(signum, at or _wakeup.earliest_arrival())


def deferred() -> dict[int, float]:
    """Return the signals that wait for a guard, each with the time at which it first arrived."""
    return dict(_deferred)


def take_deferred() -> dict[int, float]:
    """Return the deferred signals, and forget them. The caller must now act on them."""
    # One by one, since `clear` would lose a signal that another thread has deferred meanwhile.
    return {signum: _deferred.pop(signum) for signum in list(_deferred)}


def describe_owners(warning: str, otherwise: str = "nobody") -> str:
    """Say who holds each signal that stops a job: "SIGUSR2 preempt, SIGTERM preempt, SIGINT preempt".

    `otherwise` is the name to show for the warning and for SIGTERM if they have no handler now.
    """
    defaults = {signal_number(warning): otherwise, signal.SIGTERM: otherwise}
    defaults.setdefault(signal.SIGINT, "nobody")
    owners = registry.owners()
    return ", ".join(f"{signum.name} {owners.get(signum, default)}" for signum, default in defaults.items())


class CtrlCCounter:
    """Counts how often the user has pressed Ctrl-C.

    Counting SIGINTs would not do. One key press can reach a process three times: from the terminal, from a
    launcher such as torchrun, and from a supervisor. The job would then abort without its save.
    """

    def __init__(self) -> None:
        self._direct = 0
        self._forwarded = 0
        self._last_direct_at = -waits.same_press_s

    @property
    def count(self) -> int:
        return max(self._direct, self._forwarded)

    def add(self, *, forwarded: bool) -> int:
        """Note a SIGINT, or one that a supervisor has `forwarded`. Return the number of presses so far."""
        if forwarded:  # The supervisor has told the presses apart already.
            self._forwarded += 1
        elif time.monotonic() - self._last_direct_at >= waits.same_press_s:
            self._direct += 1
            self._last_direct_at = time.monotonic()
        return self.count


def run_without_exit(handler: Callable[..., object], signum: int) -> None:
    """Run a signal handler that was written to end the process, but do not let it change the exit code.

    Such a handler calls `sys.exit` or `os._exit`, or it resets its signal and sends it again. A profile
    function lets us see the last two, on this thread only. We could run the handler in a fork instead, but
    that would lose whatever it does to this process.
    """
    pid = os.getpid()
    earlier_profiler = sys.getprofile()

    def on_call(_frame: FrameType, event: str, function: Any) -> None:
        # A child that the handler has forked may exit as it likes.
        if event == "c_call" and function is os._exit and os.getpid() == pid:
            raise SystemExit
        if event == "c_return" and function.__name__ == "signal":
            registry.reclaim(warn=False)  # Now the signal cannot kill us when the handler sends it again.

    sys.setprofile(on_call)
    try:
        handler(signum, None)
    except (SystemExit, KeyboardInterrupt):
        pass
    except Exception:
        log.exception("%s failed", _registry.describe(handler))
    finally:
        sys.setprofile(earlier_profiler if callable(earlier_profiler) else None)


def absorb_sigterm() -> Callable[[], object]:
    """Make SIGTERM do nothing whenever nobody claims it. Return a function that undoes this.

    Off the main thread, where Python cannot set handlers, this has no effect.
    """
    if not _registry.on_main_thread():
        return lambda: None
    previous = registry.replace_previous(signal.SIGTERM, _absorb)
    ignore_at_exit(signal.SIGTERM)
    return lambda: registry.replace_previous(signal.SIGTERM, previous)


def _absorb(_signum: int, _frame: FrameType | None) -> None:
    """Do nothing. SIG_IGN would do the same, but every program that we start would inherit it."""


def ignore_at_exit(*signums: int) -> None:
    """Ignore these signals once Python begins to exit.

    Python drops its handlers before it unloads torch. A signal in that time would kill the process, and so
    replace our exit code.
    """
    for signum in signums:
        atexit.register(signal.signal, signum, signal.SIG_IGN)


def _reset_in_child() -> None:
    """A forked child has had none of its parent's signals, and SIGTERM must be able to end it."""
    _deferred.clear()
    if signal.getsignal(signal.SIGTERM) is _absorb:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_in_child)
