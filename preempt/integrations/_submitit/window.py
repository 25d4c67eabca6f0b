"""Signals in `managed` mode while no guard is open, when it is not yet known whether one will be."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from submitit.helpers import DelayedSubmission

from preempt._lifecycle import catcher
from preempt._log import log
from preempt._waits import waits
from preempt.config import Config, signal_number


class Window:
    """Sits in front of submitit's handlers. Whatever arrives is kept for the next guard.

    A job that has never had a guard gets submitit's answer to the warning: at once if that is a requeue,
    and after a short wait for a guard if it would end the job. One that has had a guard waits for the
    next, and then calls `come_back`.
    """

    def __init__(
        self, config: Config, delayed: DelayedSubmission, *, leads: bool, come_back: Callable[[int], None]
    ) -> None:
        self._lead_s = config.lead_s
        self._warning = signal_number(config.signal)
        self._delayed = delayed
        self._leads = leads
        self._come_back = come_back
        self._pid = os.getpid()
        self._timer: threading.Timer | None = None
        self._due = False
        self.guarded = False
        self.closed = False
        self._submitits: dict[int, Any] = {
            signum: signal.signal(signum, self._on_signal) for signum in {self._warning, signal.SIGTERM}
        }

    def guard_opened(self) -> None:
        self.guarded = True
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._due = None, False

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        if self.closed or os.getpid() != self._pid:  # submitit's would save a DataLoader worker's state.
            return
        catcher.carry(signum)
        if signum != self._warning or not self._leads:
            self._submitits[signum](signum, frame)  # It only logs.
        elif not self.guarded and (self._due or self._submitit_requeues()):
            self._submitits[signum](signum, frame)
        elif self._due:
            self._come_back(signum)
        elif self._timer is None:
            patience_s = self._lead_s / 2 if self.guarded else min(self._lead_s / 2, waits.first_guard_s)
            self._timer = threading.Timer(patience_s, self._expire)
            self._timer.daemon = True
            self._timer.start()
            log.info("%s came outside a guard; waiting %g s for one", self._warning.name, patience_s)

    def _expire(self) -> None:
        self._due = True
        signal.pthread_kill(threading.main_thread().ident or 0, self._warning)

    def _submitit_requeues(self) -> bool:
        if not self._submitits[self._warning].__self__.has_timed_out():
            return self._delayed._timeout_countdown >= 0
        return hasattr(self._delayed.function, "checkpoint") and self._delayed._timeout_countdown > 0
