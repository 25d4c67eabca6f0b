"""Carries signals to a thread, so that they get through while the main thread sits in native code."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from preempt._base import threads

_TICK_S = 0.5
_LATE_S = 5.0
_last_look: float | None = None


def earliest_arrival() -> float:
    """When a signal that is delivered now may have come: long ago, if native code has kept the GIL."""
    now, last_look = time.time(), _last_look
    return last_look if last_look is not None and now - last_look > _LATE_S else now


class Wakeup:
    """Holds Python's one wake-up descriptor, and passes its bytes on to whoever held it before.

    Create, `retake` and `close` it on the main thread.
    """

    def __init__(self, deliver: Callable[[int], None], tick: Callable[[], None]) -> None:
        self._deliver = deliver
        self._tick = tick
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        self._other: tuple[int, tuple[int, int] | None] = (-1, None)
        self._lock = threading.RLock()
        self._closed = False
        self.retake()
        self._thread = threads.start("signals", self._run)

    def retake(self) -> bool:
        """Make the descriptor ours, and return whether someone else, such as asyncio, had taken it."""
        previous = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        if previous != self._write:
            self._other = (previous, _identity(previous))
        return previous != self._write

    def catch_up(self, signum: int) -> None:
        """In a handler: if this signal's byte went to someone else's descriptor, add it to ours."""
        if not self._closed and self.retake():
            with contextlib.suppress(BlockingIOError):
                os.write(self._write, bytes([signum | 0x80]))  # The high bit: they have it already.

    def drain(self) -> None:
        """Deliver all that has arrived, on the calling thread."""
        with self._lock, contextlib.suppress(BlockingIOError):
            for byte in os.read(self._read, 4096):
                if 0 < byte < 0x80 and (other := self._other_fd()) != -1:
                    with contextlib.suppress(OSError):
                        os.write(other, bytes([byte]))
                self._deliver(byte & 0x7F)

    def close(self) -> None:
        self._give_back()
        os.write(self._write, b"\0")
        threads.join(self._thread)
        self.drain()
        os.close(self._read)
        os.close(self._write)

    def forget(self) -> None:
        """In a forked child, whose signals must not reach the parent's pipe."""
        global _last_look
        self._closed, _last_look = True, None
        signal.set_wakeup_fd(-1)
        os.close(self._read)
        os.close(self._write)

    def _give_back(self) -> None:
        self._closed = True
        self.retake()
        signal.set_wakeup_fd(self._other_fd())

    def _other_fd(self) -> int:
        # An event loop may have closed its descriptor since, and the number may now be a user's file.
        fd, identity = self._other
        return fd if identity is not None and _identity(fd) == identity else -1

    def _run(self) -> None:
        global _last_look
        readable = select.poll()  # select() fails on descriptors above 1023.
        readable.register(self._read, select.POLLIN)
        _last_look = time.time()
        while not self._closed:
            began = time.time()
            _take_pending_signals()
            if readable.poll(_TICK_S * 1000):
                self.drain()
            _last_look = began
            self._tick()
        _last_look = None


def _take_pending_signals() -> None:
    """The kernel gives a signal to one thread, and it stays pending while that one waits for a stalled disk.

    A thread whose mask changes looks at the pending signals anew, and takes them. A main thread in any other
    state must get its signal itself, or it would sleep on, and its Python handler would not run.
    """
    with contextlib.suppress(OSError):
        if b"\nState:\tD" in Path("/proc/self/status").read_bytes():
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _identity(fd: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino
