"""Carries signals to a thread, so that they get through while the main thread is in native code.

Python runs its signal handlers on the main thread only, and only between two bytecodes. A rank that waits in
a collective would thus learn of a SIGTERM much too late. But Python's C handler runs at once, and writes the
signal's number as one byte to the descriptor that was given to `signal.set_wakeup_fd`. We give it a pipe,
and read that pipe on a thread.

A process has only one such descriptor, and asyncio wants it too. So we copy each byte to whoever had the
descriptor before us, and we take the descriptor back if someone takes it from us.
"""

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
"""If the thread has not run for this long, something has held it up."""
_ALREADY_PASSED_ON = 0x80
"""This bit of a byte in the pipe says that the other holder of the descriptor has had the signal."""

_last_look: float | None = None
"""When the thread began its last finished look into the pipe. None while there is no thread."""


def earliest_arrival() -> float:
    """Return the earliest time at which a signal that is delivered now may have arrived.

    That is usually now. But native code that keeps the GIL holds up our thread too, and Slurm's time to the
    kill has been running since the signal was sent.
    """
    now = time.time()
    last_look = _last_look
    if last_look is not None and now - last_look > _LATE_S:
        return last_look
    return now


class Wakeup:
    """Holds Python's wake-up descriptor, and reads its pipe on the thread `preempt-signals`.

    The constructor, `retake` and `close` must be called on the main thread.
    """

    def __init__(self, deliver: Callable[[int], None], tick: Callable[[], None]) -> None:
        """The thread calls `deliver` for each signal, and `tick` at least twice a second."""
        self._deliver = deliver
        self._tick = tick
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        self._other: tuple[int, tuple[int, int] | None] = (-1, None)
        """The other holder's descriptor and its `_identity`. One value, so that a thread sees a true pair."""
        self._lock = threading.RLock()
        self._closed = False
        self.retake()
        self._thread = threads.start("signals", self._run)

    def retake(self) -> bool:
        """Make our pipe the wake-up descriptor. Return whether it was not, as after asyncio took over."""
        previous = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        if previous == self._write:
            return False
        self._other = (previous, _identity(previous))
        return True

    def catch_up(self, signum: int) -> None:
        """If this signal's byte has gone to someone else's descriptor, add it to our pipe. For a handler."""
        if not self._closed and self.retake():
            with contextlib.suppress(BlockingIOError):
                os.write(self._write, bytes([signum | _ALREADY_PASSED_ON]))

    def drain(self) -> None:
        """Deliver all signals that are in the pipe, on the calling thread."""
        with self._lock, contextlib.suppress(BlockingIOError):
            for byte in os.read(self._read, 4096):
                if 0 < byte < _ALREADY_PASSED_ON:
                    self._pass_on(byte)
                self._deliver(byte & ~_ALREADY_PASSED_ON)

    def close(self) -> None:
        """Give the descriptor back to its other holder, end the thread, and deliver the last signals."""
        self._closed = True
        self.retake()  # This finds out who the other holder is by now.
        signal.set_wakeup_fd(self._other_fd())
        os.write(self._write, b"\0")  # Wakes the thread. No signal has the number 0.
        threads.join(self._thread)
        self.drain()
        os.close(self._read)
        os.close(self._write)

    def forget(self) -> None:
        """Close the pipe in a forked child, whose signals must not reach the parent."""
        global _last_look
        self._closed = True
        _last_look = None
        signal.set_wakeup_fd(-1)
        os.close(self._read)
        os.close(self._write)

    def _pass_on(self, signum: int) -> None:
        other = self._other_fd()
        if other != -1:
            with contextlib.suppress(OSError):
                os.write(other, bytes([signum]))

    def _other_fd(self) -> int:
        """Return the descriptor of the other holder, or -1 if there is none any more."""
        fd, identity = self._other
        # An event loop may have closed its descriptor, and the number may now belong to a user's file.
        if identity is None or _identity(fd) != identity:
            return -1
        return fd

    def _run(self) -> None:
        global _last_look
        readable = select.poll()  # `select.select` fails on descriptors above 1023.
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
    """Receive, on this thread, the signals that are stuck because the main thread waits for a stalled disk.

    The kernel picks one thread for a signal. If that thread is in uninterruptible sleep (state D), the signal
    stays pending. A thread that changes its mask makes the kernel look at the pending signals again, and
    receives them. We do this in state D only. In any other state the main thread must get the signal itself,
    or it would sleep on, and its Python handler would not run.
    """
    with contextlib.suppress(OSError):
        if b"\nState:\tD" in Path("/proc/self/status").read_bytes():
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _identity(fd: int) -> tuple[int, int] | None:
    """Return the device and the inode behind a descriptor, or None if it is not open."""
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino
