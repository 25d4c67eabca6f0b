"""A signal handler that is told who sent the signal. Only a worker that shields itself late needs it.

Such a worker may have threads already, and the kernel may give a signal to any thread that does not block it.
A thread can change only its own mask, so `sigtimedwait` in ours would miss those signals. `signal.signal`
would catch them, but without the sender: the worker would then either die of Slurm's SIGTERM, or ignore its
parent's and hang the parent's exit. Only `sigaction` with `SA_SIGINFO` gives the sender, and Python does not
offer it. The structures below are those of Linux.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable

_SA_SIGINFO, _SA_RESTART = 4, 0x10000000
_callbacks: list[object] = []  # C holds pointers to these.


class _SigInfo(ctypes.Structure):
    _fields_ = (("head", ctypes.c_int * 3), ("align", ctypes.c_void_p * 0), ("pid", ctypes.c_int))


class _SigAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def handle_with_sender(signums: Iterable[int], handler: Callable[[int, int], None]) -> None:
    """Call `handler(signum, sender_pid)` on whichever thread gets one of the signals."""
    kind = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SigInfo), ctypes.c_void_p)
    callback = kind(lambda signum, info, _: handler(signum, info.contents.pid))
    _callbacks.append(callback)
    action = _SigAction(handler=ctypes.cast(callback, ctypes.c_void_p), flags=_SA_SIGINFO | _SA_RESTART)
    for signum in signums:
        ctypes.CDLL(None).sigaction(int(signum), ctypes.byref(action), None)
