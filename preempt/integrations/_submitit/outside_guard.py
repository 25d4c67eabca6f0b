"""Signals in `managed` mode while no guard is open, when it is not yet known whether one will be."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from submitit.helpers import DelayedSubmission

from preempt._log import log
from preempt._waits import waits
from preempt.config import Config, signal_number
from preempt.integrations._submitit import private
from preempt.signals import _stops


class OutsideGuard:
    """Sits in front of submitit's handlers. Whatever arrives is kept for the next guard.

    A job that has never had a guard gets submitit's answer to the warning: at once if that is a requeue,
    and after a short wait for a guard if it would end the job. If that is only for want of a `checkpoint()`,
    a supervisor answers instead. One that has had a guard waits for the next, and then calls
    `requeue_and_exit`.
    """

    def __init__(
        self,
        config: Config,
        delayed: DelayedSubmission,
        *,
        is_task_0: bool,
        guarded: bool,
        supervised: bool,
        requeue_and_exit: Callable[[int], None],
    ) -> None:
        self._lead_s = config.lead_s
        self._warning = signal_number(config.signal)
        self._delayed = delayed
        self._is_task_0 = is_task_0
        self._requeue_and_exit = requeue_and_exit
        self._left_to_supervisor = supervised and not hasattr(delayed.function, "checkpoint")
        self._pid = os.getpid()
        self._timer: threading.Timer | None = None
        self._due = False
        self.guarded = guarded
        """Whether this job has had a guard, in this attempt or an earlier one."""
        self._closed = False
        self._submitits: dict[int, Any] = {
            signum: signal.signal(signum, self._on_signal) for signum in {self._warning, signal.SIGTERM}
        }

    def guard_opened(self) -> None:
        self.guarded = True
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._due = None, False

    def close(self) -> None:
        self._closed = True

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        if self._closed or os.getpid() != self._pid:  # submitit's would save a DataLoader worker's state.
            return
        _stops.defer(signum)
        if signum != self._warning or not self._is_task_0:
            self._submitits[signum](signum, frame)  # It only logs.
        elif not self.guarded and (
            self._due or private.would_requeue(self._submitits[signum], self._delayed)
        ):
            self._submitits[signum](signum, frame)
        elif self._due:
            self._requeue_and_exit(signum)
        elif self._timer is None and (self.guarded or not self._left_to_supervisor):
            patience_s = self._lead_s / 2 if self.guarded else min(self._lead_s / 2, waits.first_guard_s)
            self._timer = threading.Timer(patience_s, self._expire)
            self._timer.daemon = True
            self._timer.start()
            log.info("%s came outside a guard; waiting %g s for one", self._warning.name, patience_s)

    def _expire(self) -> None:
        self._due = True
        signal.pthread_kill(threading.main_thread().ident or 0, self._warning)
