"""Makes the system calls that Python's `os` module lacks, through the C library."""

from __future__ import annotations

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_Argument = int | str | bytes | os.PathLike[str] | None


def call(function: str, *args: _Argument) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    result: int = getattr(_libc, function)(*map(_to_c, args))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def _to_c(argument: _Argument) -> ctypes.c_long | bytes:
    """Convert an argument for ctypes. None becomes a null pointer."""
    if argument is None:
        return ctypes.c_long(0)
    if isinstance(argument, int):
        return ctypes.c_long(argument)  # ctypes would pass a C int, but `syscall` and `prctl` read a long.
    return os.fsencode(argument)
