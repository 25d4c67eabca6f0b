"""Our background threads. All are daemons, named "preempt-...", and ended when their owner closes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from preempt._base.log import log
from preempt._base.waits import waits

_T = TypeVar("_T")


def start(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"preempt-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread | None, timeout_s: float = 2.0) -> None:
    if thread is not None and thread is not threading.current_thread():
        thread.join(timeout_s)


class Ticker:
    """Calls `tick` at an interval. An error is logged once, and does not end the ticking."""

    def __init__(self, name: str, interval_s: float, tick: Callable[[], None]) -> None:
        self._interval_s = interval_s
        self._tick = tick
        self._stopped = threading.Event()
        self._thread = start(name, self._run)

    def _run(self) -> None:
        complained = False
        while not self._stopped.wait(self._interval_s):
            try:
                self._tick()
            except Exception:
                if not complained:
                    log.exception("%s failed, and goes on", threading.current_thread().name)
                complained = True

    def stop(self) -> None:
        self._stopped.set()
        join(self._thread)


class Timebox:
    """Runs small file operations, none of which may hold the job up if the file system is full or stalled.

    Each runs on a thread. While an earlier one still hangs, the next is not even tried.
    """

    def __init__(self, timeout_s: float | None = None) -> None:
        self._timeout_s = timeout_s
        self._stuck: threading.Thread | None = None

    def run(self, work: Callable[[], _T]) -> _T | None:
        """The result of `work`, or None after an `OSError` or the timeout, by default `waits.disk_s`."""
        if self._stuck is not None and self._stuck.is_alive():
            return None
        results: list[_T] = []

        def attempt() -> None:
            with contextlib.suppress(OSError):
                results.append(work())

        thread = start("disk", attempt)
        thread.join(self._timeout_s or waits.disk_s)
        if thread.is_alive():
            self._stuck = thread
        return results[0] if results else None
