"""The guard's signal handlers: which signals it owns, and what each one means.

The handler itself only closes the gate. The registry's thread then calls `on_signal`, which turns the
signal into a notice, so that it gets out while the main thread sits in a collective. A handler of the
user's that ours has displaced is remembered, and runs once the job is saved and requeued.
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
from typing import Any

from preempt._base import stacks
from preempt._base.log import log
from preempt._base.notice import Cause
from preempt._base.outcome import Outcome
from preempt._training.lifecycle import Lifecycle
from preempt.signals import _registry, _stops
from preempt.signals._registry import registry

OWNER = "preempt"
# Their handlers checkpoint and requeue, which is ours to do while we manage.
_NEVER_RUN = ("submitit.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "preempt.")
_INTERRUPT = int(signal.SIGRTMAX) - 2 if hasattr(signal, "SIGRTMAX") else None
# Their handlers hear of each worker that ends, or of SIGCONT, and never exit with 0.
_HARMLESS = ("torch.", "submitit.")


class SignalHandlers:
    def __init__(self, lifecycle: Lifecycle, on_second_ctrl_c: Callable[[], None]) -> None:
        self._lifecycle, self._on_second_ctrl_c = lifecycle, on_second_ctrl_c
        self.meanings = _stops.meanings(lifecycle.config.signal)
        self.last_seen: dict[int, float] = {}
        """When each of those signals last arrived, on the monotonic clock."""
        self._presses = _stops.CtrlCCounter()
        self._displaced: dict[int, list[Any]] = {}
        self._foreign: tuple[int, Any, int] | None = None
        """The latest signal that went to someone else's handler, that one, and the safe point before it."""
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
        for signum, at in _stops.take_deferred().items():
            self.on_signal(signum, at=at)

    def uninstall(self, outcome: Outcome | None) -> None:
        """Restore the handlers. After a success, a stop that came too late is kept for the next guard."""
        if self._undo is None:
            return
        life, absorb = self._lifecycle, outcome is not None and self._expects_sigterm(outcome)
        if absorb:
            _stops.absorb_sigterm()
        self._undo.close()
        keep = outcome is not None and outcome.code == 0 and bool(life.job or life.channel)
        for signum in self.last_seen if keep else ():
            if (cause := self.meanings[signum]) in (Cause.WARNING, Cause.TERMINATED):
                _stops.defer(signum, at=life.stops[cause].at)
        if absorb or keep:
            _stops.ignore_at_exit(*self.meanings.keys() - {signal.SIGINT})

    def on_signal(self, signum: int, *, forwarded: bool = False, at: float | None = None) -> None:
        """Act on a signal, which a supervisor has `forwarded` or this process has had itself."""
        if signum in self.meanings:
            self.last_seen[signum], cause = time.monotonic(), self.meanings[signum]
            if cause is Cause.INTERRUPTED and self._presses.add(forwarded=forwarded) > 1:
                self._on_second_ctrl_c()
            self._lifecycle.notify(_stops.notice_for(signum, cause, at))

    def signal_behind(self, error: BaseException) -> str | None:
        """The name of a signal since the last safe point whose handler may have raised `error`."""
        signum, handler, point = self._foreign or (0, None, -1)
        if point == self._lifecycle.gate.point and stacks.may_come_from_handler(error, handler):
            return _registry.name(signum)
        return None

    def others_had_a_stop(self) -> bool:
        """Outside `managed`: whether the script's own handler may have ended its loop. A supervisor knows."""
        life = self._lifecycle
        sent = life.channel.receive() if life.channel is not None and not life.managed else []
        return any(self.meanings.get(signum) in (Cause.WARNING, Cause.TERMINATED) for signum, _ in sent)

    def raise_on_main_thread(self, error: Callable[[], BaseException | None]) -> None:
        """Raise `error()`, unless it is None, even out of a blocking system call."""
        if _INTERRUPT is not None and registry.holds(_INTERRUPT, self._raise):
            self._error = error
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def run_displaced(self) -> None:
        for signum, handlers in list(self._displaced.items()):
            for handler in handlers:
                _stops.run_without_exit(handler, signum)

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
        elif not ours and not _registry.describe(signal.getsignal(signum)).startswith(_HARMLESS):
            self._foreign = signum, signal.getsignal(signum), self._lifecycle.gate.point
        if ours or stops:
            self.on_signal(signum)

    def _expects_sigterm(self, outcome: Outcome) -> bool:
        """Whether a SIGTERM is on its way that would only replace the true exit code."""
        if outcome.comes_back or (self._lifecycle.job is not None and signal.SIGTERM in self.last_seen):
            return True
        launched = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process() is not None
        return launched and outcome.code != 0 and self._lifecycle.size > 1
