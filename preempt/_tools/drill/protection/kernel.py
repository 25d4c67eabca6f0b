"""System calls that Python's `os` module lacks."""

from __future__ import annotations

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: int | str | bytes | os.PathLike[str] | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    converted = [
        ctypes.c_long(arg or 0) if arg is None or isinstance(arg, int) else os.fsencode(arg) for arg in args
    ]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result
