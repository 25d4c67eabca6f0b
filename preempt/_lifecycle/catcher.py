"""The guard's hold on the signals: which ones it owns, and what each one means."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from preempt._log import log
from preempt._waits import waits
from preempt.config import signal_number
from preempt.notice import Cause, Notice
from preempt.signals import _registry
from preempt.signals._registry import registry

OWNER = "preempt"
# Their handlers checkpoint and requeue, which is ours to do while we manage.
_KEPT_OUT = ("submitit.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "preempt.")
_NUDGE = int(signal.SIGRTMAX) - 2 if hasattr(signal, "SIGRTMAX") else None
_carried: list[int] = []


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


def carry(signum: int) -> None:
    """Keep a signal for the next guard."""
    _carried.append(signum)


def take_carried() -> list[int]:
    return [_carried.pop() for _ in range(len(_carried))]


def describe_owners(warning: str) -> str:
    """Who holds each signal that stops a job: "SIGUSR2 preempt, SIGTERM preempt, SIGINT preempt"."""
    owners = registry.owners()
    stopping = dict.fromkeys((signal_number(warning), signal.SIGTERM, signal.SIGINT))
    return ", ".join(f"{signum.name} {owners.get(signum, 'nobody')}" for signum in stopping)


class Presses:
    """Counts Ctrl-C, which may reach a process from the terminal, from a launcher and from a supervisor."""

    def __init__(self) -> None:
        self._direct = self._relayed = 0
        self._last_at = -waits.same_press_s

    @property
    def count(self) -> int:
        return max(self._direct, self._relayed)

    def add(self, *, relayed: bool) -> int:
        if relayed:  # A supervisor has told the presses apart already.
            self._relayed += 1
        elif time.monotonic() - self._last_at >= waits.same_press_s:
            self._direct, self._last_at = self._direct + 1, time.monotonic()
        return self.count


class Catcher:
    """Turns signals into notices, from the registry or from a supervisor."""

    def __init__(
        self,
        warning: str,
        hold: Callable[[], object],
        notify: Callable[[Notice], None],
        abort: Callable[[], None],
    ) -> None:
        self._meanings = meanings(warning)
        self._hold = hold
        self._notify = notify
        self._abort = abort
        self._presses = Presses()
        self._displaced: dict[int, list[Any]] = {}
        self._undo = contextlib.ExitStack()
        self._error: Callable[[], BaseException | None] | None = None
        self._installed = False
        self.last_seen: dict[int, float] = {}
        """When each signal last arrived, on the monotonic clock."""

    @property
    def signals(self) -> list[int]:
        return list(self._meanings)

    def install(self) -> None:
        if not _registry.on_main_thread():
            log.warning(
                "this guard was entered on the thread %s, where it cannot catch %s: Python sets "
                "handlers on the main thread only. Its deadline timer and request_stop() still work.",
                threading.current_thread().name,
                ", ".join(_registry.name(signum) for signum, cause in self._meanings.items() if cause),
            )
            return
        taken = registry.owners()
        with contextlib.ExitStack() as undo:
            for signum, cause in self._meanings.items():
                if cause is not None or signum not in taken:
                    # The listener first, so that no signal finds an owner and nobody to hear it.
                    undo.enter_context(registry.subscribe(signum, self._on_signal, urgent=True))
                    undo.enter_context(registry.claim(signum, self._record, owner=OWNER, weak=cause is None))
            if _NUDGE is not None:
                undo.enter_context(registry.claim(_NUDGE, self._raise, owner=OWNER, weak=True))
            # A launcher may have blocked them, to keep one that arrives during imports for us.
            blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, self._meanings) & self._meanings.keys()
            undo.callback(signal.pthread_sigmask, signal.SIG_BLOCK, blocked)
            self._undo = undo.pop_all()
        registry.on_theft, self._installed = self._hold, True
        for signum in take_carried():
            self.hear(signum)

    def hear(self, signum: int, *, relayed: bool = False) -> None:
        """Act on a signal, which a supervisor has `relayed` or this process has had itself."""
        if signum not in self._meanings:
            return
        self.last_seen[signum] = time.monotonic()
        cause = self._meanings[signum]
        if cause is Cause.INTERRUPTED and self._presses.add(relayed=relayed) > 1:
            self._abort()
        self._notify(notice_for(signum, cause))

    def interrupt(self, error: Callable[[], BaseException | None]) -> None:
        """Raise `error()`, unless it is None, on the main thread, even out of a blocking system call."""
        main = threading.main_thread().ident
        if _NUDGE is not None and main is not None and registry.holds(_NUDGE, self._raise):
            self._error = error
            signal.pthread_kill(main, _NUDGE)

    def run_displaced(self) -> None:
        """Run the user's handlers for the signals that arrived. They cannot end the process."""
        for signum, handlers in list(self._displaced.items()):
            for handler in handlers:
                try:
                    with _no_way_out():
                        handler(signum, None)
                except (SystemExit, KeyboardInterrupt):
                    pass
                except Exception:
                    log.exception("%s failed", _registry.describe(handler))
        self._displaced.clear()

    def uninstall(self, *, absorb: bool, carry: bool) -> None:
        """Restore the handlers. `absorb` keeps SIGTERM harmless; `carry` keeps a stop for the next guard."""
        if not self._installed:
            return
        self._installed, registry.on_theft = False, None
        if absorb:
            absorb_sigterm()
        self._undo.close()
        stops = [
            signum for signum in self.last_seen if self._meanings[signum] in (Cause.WARNING, Cause.TERMINATED)
        ]
        _carried.extend(stops if carry else ())
        if absorb or carry:
            _outlast_finalization(*self._meanings.keys() - {signal.SIGINT})

    def _record(self, _signum: int, _frame: FrameType | None) -> None:
        self._hold()  # The listener may lag by a thread switch, in which short steps would run on.

    def _on_signal(self, signum: int) -> None:
        ours = registry.holds(signum, self._record)
        if ours and self._meanings[signum] is not None:
            handlers = registry.displaced(signum)
            self._displaced[signum] = [
                each for each in handlers if not _registry.describe(each).startswith(_KEPT_OUT)
            ]
        if ours or self._meanings[signum] is not None:
            self.hear(signum)

    def _raise(self, _signum: int, _frame: FrameType | None) -> None:
        if self._error is not None and (error := self._error()) is not None:
            raise error


def absorb_sigterm() -> Callable[[], object]:
    """Make SIGTERM harmless from now on, whenever nobody claims it. Returns the undo."""
    if not _registry.on_main_thread():
        return lambda: None
    previous = registry.replace_previous(signal.SIGTERM, _absorb)
    _outlast_finalization(signal.SIGTERM)
    return lambda: registry.replace_previous(signal.SIGTERM, previous)


def _absorb(_signum: int, _frame: FrameType | None) -> None:
    """SIG_IGN would do, except that programs which we start would inherit it."""


def _outlast_finalization(*signums: int) -> None:
    # Python drops its handlers before it unloads torch, and a signal then would replace our exit code.
    for signum in signums:
        atexit.register(signal.signal, signum, signal.SIG_IGN)


def _release_in_child() -> None:
    _carried.clear()
    if signal.getsignal(signal.SIGTERM) is _absorb:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _no_way_out() -> Iterator[None]:
    """Handlers tend to end in os._exit(), or by resetting their signal and sending it again."""

    def exit_softly(code: int) -> None:
        raise SystemExit(code)

    real = os._exit, signal.signal
    vars(os)["_exit"], vars(signal)["signal"] = exit_softly, lambda signum, _handler: signal.getsignal(signum)
    try:
        yield
    finally:
        vars(os)["_exit"], vars(signal)["signal"] = real


os.register_at_fork(after_in_child=_release_in_child)
