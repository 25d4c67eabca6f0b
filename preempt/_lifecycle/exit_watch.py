"""Bounds what a process does over a failure once its guard has closed.

On NCCL, `destroy_process_group()` waits for good behind a collective that a dead rank will never join.
Scripts call it in a `finally`, and Lightning in an exit hook. One that catches the error and goes on is left
alone, until it makes that call.
"""

from __future__ import annotations

import atexit
import math
import os
import signal
import threading
import time

from preempt import _threads
from preempt._lifecycle import stacks
from preempt._lifecycle.forced_exit import force_exit
from preempt._log import log
from preempt.sync import group

_TICK_S = 0.1
_RECOVERED_S = 2.0
_watch: _ExitWatch | None = None


def start(error: BaseException, code: int, bound_s: float) -> None:
    """`error` is leaving the guard, on the main thread."""
    global _watch
    stop()
    _watch = _ExitWatch(error, code, bound_s)


def stop() -> None:
    global _watch
    watch, _watch = _watch, None
    if watch is not None:
        watch.stop()


class _ExitWatch:
    def __init__(self, error: BaseException, code: int, bound_s: float) -> None:
        # Not the error itself, whose frames hold a model that may have run out of memory.
        self._error_id, self._is_an_exit = id(error), isinstance(error, SystemExit)
        self._code, self._bound_s, self._pid = code, bound_s, os.getpid()
        self._stopped = threading.Event()
        self._has_recovered = False
        atexit.register(self._at_exit)  # The last to be registered runs first.
        self._thread = _threads.start("exit", self._run)

    def stop(self) -> None:
        atexit.unregister(self._at_exit)
        self._stopped.set()
        _threads.join(self._thread)

    def _run(self) -> None:
        place: object = None
        since = time.monotonic()
        while not self._stopped.wait(_TICK_S):
            now, found = time.monotonic(), self._place()
            if found != place:
                place, since = found, now
            elif place is None and now - since > _RECOVERED_S:
                self._has_recovered = True
                if not group.is_up():
                    return
            elif place is not None and now - since > self._bound_s:
                force_exit(self._code, self._explain, within_s=2.0)

    def _place(self) -> object:
        """Where the main thread is, if it must move on from there in time."""
        frames = stacks.main_frames()
        names = {name for name, _ in frames}
        if self._has_recovered:
            return "exiting" if "destroy_process_group" in names else None
        if names & {"destroy_process_group", "_shutdown"} or not threading.main_thread().is_alive():
            return "exiting"
        if not any(id(error) == self._error_id for error in stacks.errors_in_flight()):
            return None
        # An `except` clause may do real work, such as training again with smaller batches.
        return "exiting" if self._is_an_exit else frames

    def _explain(self) -> None:
        text = "clean-up after the failure has taken peer_timeout_s=%g, so this rank is ended. It is at:\n%s"
        log.error(text, self._bound_s, stacks.dump())

    def _at_exit(self) -> None:
        """Our thread needs the GIL, and does not outlive Python. NCCL's destructors come after that."""
        if os.getpid() == self._pid and not self._has_recovered:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(math.ceil(self._bound_s) + 5)
