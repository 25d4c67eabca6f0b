"""The handlers that the kernel has. `signal.getsignal` knows only those that Python has set."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from pathlib import Path

_get = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))
_libc = ctypes.CDLL(None)


def get_handler(signum: int) -> int:
    """An address, which all of Python's handlers share, or the value of SIG_DFL or SIG_IGN."""
    return int(_get(signum))


def set_handler(signum: int, address: int) -> None:
    """Unlike `signal.signal`, this works on any thread."""
    _set(signum, address)


def save(signum: int) -> bytes:
    """The handler with its flags and mask, for `restore`."""
    action = ctypes.create_string_buffer(512)  # Larger than any system's `struct sigaction`.
    _libc.sigaction(int(signum), None, action)
    return action.raw


def restore(signum: int, action: bytes) -> None:
    _libc.sigaction(int(signum), action, None)


def is_function(address: int) -> bool:
    return address not in (signal.SIG_DFL, signal.SIG_IGN)


def describe(address: int) -> str:
    """Such as "native code in libglog.so.1"."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end and "/" in line:
                return f"native code in {os.path.basename(line)}"
    return "native code"
