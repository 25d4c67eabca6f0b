"""Reads and sets signal handlers at the level of the kernel.

`signal.getsignal` knows only the handlers that Python itself has set. A C library or `faulthandler` can
replace the real handler, and Python does not notice. Here a handler is the address of a C function, or the
value of SIG_DFL or SIG_IGN. All Python handlers share one address, since one C function serves them all.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from pathlib import Path

_getsig = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_setsig = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))
_libc = ctypes.CDLL(None)

_SIGACTION_BYTES = 512  # Larger than `struct sigaction` on any system.


def get_handler(signum: int) -> int:
    """Return the address of the handler that the kernel would run."""
    return int(_getsig(signum))


def set_handler(signum: int, address: int) -> None:
    """Set the kernel's handler. Unlike `signal.signal`, this works on any thread."""
    _setsig(signum, address)


def save(signum: int) -> bytes:
    """Return the handler together with its flags and mask, in the form that `restore` takes."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(int(signum), None, action)
    return action.raw


def restore(signum: int, action: bytes) -> None:
    """Put back what `save` has returned."""
    _libc.sigaction(int(signum), action, None)


def is_function(address: int) -> bool:
    return address not in (signal.SIG_DFL, signal.SIG_IGN)


def describe(address: int) -> str:
    """Name the library that a handler belongs to, as in "native code in libglog.so.1"."""
    with contextlib.suppress(OSError):
        # A line begins with a range of addresses, and ends with a path if a file is mapped there.
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            start, end = line.split()[0].split("-")
            if int(start, 16) <= address < int(end, 16) and "/" in line:
                return f"native code in {os.path.basename(line)}"
    return "native code"
