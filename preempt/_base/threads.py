"""Starts our background threads.

All of them are daemons, so that one that hangs cannot keep the process from exiting. Their names begin with
"preempt-", and each is ended when its owner closes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from preempt._base.log import log
from preempt._base.waits import waits

_T = TypeVar("_T")


def start(name: str, work: Callable[[], None]) -> threading.Thread:
    """Run `work` on a new daemon thread, which is called "preempt-<name>"."""
    thread = threading.Thread(target=work, name=f"preempt-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread | None, timeout_s: float = 2.0) -> None:
    """Wait up to `timeout_s` for a thread to end. This does nothing for None, or for the calling thread."""
    if thread is not None and thread is not threading.current_thread():
        thread.join(timeout_s)


class Ticker:
    """Calls `tick` at an interval, on a thread of its own, until it is stopped.

    An error in `tick` does not end the ticking. Only the first one is logged.
    """

    def __init__(self, name: str, interval_s: float, tick: Callable[[], None]) -> None:
        self._interval_s = interval_s
        self._tick = tick
        self._stopped = threading.Event()
        self._thread = start(name, self._run)

    def _run(self) -> None:
        has_logged_an_error = False
        while not self._stopped.wait(self._interval_s):
            try:
                self._tick()
            except Exception:
                if not has_logged_an_error:
                    log.exception("%s failed, and goes on", threading.current_thread().name)
                has_logged_an_error = True

    def stop(self) -> None:
        self._stopped.set()
        join(self._thread)


class Timebox:
    """Runs small file operations with a timeout, so that a full or stalled disk cannot hold up the job.

    A call that blocks in a stalled file system cannot be interrupted. So each operation runs on a thread,
    which we leave behind after the timeout. While that thread still hangs, later operations are not even
    tried.
    """

    def __init__(self, timeout_s: float | None = None) -> None:
        """Without `timeout_s`, each operation may take `waits.disk_s`."""
        self._timeout_s = timeout_s
        self._stuck: threading.Thread | None = None

    def run(self, work: Callable[[], _T]) -> _T | None:
        """Return the result of `work()`, or None if it raises an `OSError` or takes too long."""
        if self._stuck is not None and self._stuck.is_alive():
            return None
        results: list[_T] = []

        def collect_result() -> None:
            with contextlib.suppress(OSError):
                results.append(work())

        thread = start("disk", collect_result)
        thread.join(self._timeout_s or waits.disk_s)
        if thread.is_alive():
            self._stuck = thread
        return results[0] if results else None
