"""`shield_worker`, for a child that did not start behind a shield, and whose parent ends it with a SIGTERM.

Ignoring that signal would hang the parent's exit. So the worker blocks the signals, and one thread takes each
and looks at who sent it. Only a SIGTERM from the parent ends the worker.

The worker may have threads already, and the kernel may give a signal to any thread that does not block it.
A thread can change only its own mask, so `sigtimedwait` in ours would miss those signals. `signal.signal`
would catch them, but without the sender. Only `sigaction` with `SA_SIGINFO` gives the sender, and Python does
not offer it. The structures below are those of Linux.
"""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess

from preempt import _threads

_SA_SIGINFO, _SA_RESTART = 4, 0x10000000
_POLL_S = 0.5
_obeying_pid: int | None = None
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


def obey_only_the_parent(signums: frozenset[int]) -> None:
    global _obeying_pid
    parent = multiprocessing.parent_process()
    if parent is None or _obeying_pid == os.getpid():
        return
    _obeying_pid = os.getpid()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    if not signums <= before and len(os.listdir("/proc/self/task")) > 1:
        # Threads that exist already, such as a spawned worker's BLAS pool, do not block the signals.
        _handle_with_sender(signums, functools.partial(_on_signal, parent.pid))
    _threads.start("shield", functools.partial(_watch, signums, parent))
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, signums))


def _on_signal(parent: int | None, signum: int, sender: int) -> None:
    if signum == signal.SIGTERM and sender == parent:
        os._exit(0)  # As torch's own handler does: any other status makes the parent raise.


def _watch(signums: frozenset[int], parent: BaseProcess) -> None:
    # `is_alive()` watches a pipe, which forked siblings inherit and hold open. So we use it only for a fork
    # server's child, whose `getppid()` is the server.
    direct = os.getppid() == parent.pid
    while os.getppid() == parent.pid if direct else parent.is_alive():
        if (info := signal.sigtimedwait(signums, _POLL_S)) is not None:
            _on_signal(parent.pid, info.si_signo, info.si_pid)
    os._exit(0)


def _handle_with_sender(signums: Iterable[int], handler: Callable[[int, int], None]) -> None:
    """Call `handler(signum, sender_pid)` on whichever thread gets one of the signals."""
    kind = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SigInfo), ctypes.c_void_p)
    callback = kind(lambda signum, info, _: handler(signum, info.contents.pid))
    _callbacks.append(callback)
    action = _SigAction(handler=ctypes.cast(callback, ctypes.c_void_p), flags=_SA_SIGINFO | _SA_RESTART)
    for signum in signums:
        ctypes.CDLL(None).sigaction(int(signum), ctypes.byref(action), None)
