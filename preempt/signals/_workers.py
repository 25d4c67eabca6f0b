"""DataLoader workers that outlive the signals meant for their job.

Slurm signals every process of a step. A worker that dies of it makes its parent raise at any point, in the
middle of a save too. Ignoring SIGTERM would hang the parent's exit, which ends workers with that signal. So
a worker blocks the signals, and one thread takes them and looks at who sent each.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from preempt.config import Config, signal_number

_ALWAYS = frozenset({signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT})
_POLL_S = 0.5
_SA_SIGINFO, _SA_RESTART = 4, 0x10000000

_shielded_pid: int | None = None
_callbacks: list[object] = []  # C holds pointers to these.
_starting = threading.RLock()


def shield_worker(worker_id: int = 0) -> None:
    """A `worker_init_fn` that lets a DataLoader worker outlive the signals that Slurm sends to its job.

    The worker still obeys its parent's `terminate()`, and ends when its parent does. Loaders that start
    while a guard is up need no such thing. Call it from your own `worker_init_fn` if you have one.
    """
    if multiprocessing.parent_process() is not None:
        _shield(_ALWAYS | {signal_number(Config().signal)})


def _shield(signums: frozenset[int]) -> None:
    global _shielded_pid
    parent = multiprocessing.parent_process()
    if parent is None or _shielded_pid == os.getpid():
        return
    _shielded_pid = os.getpid()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    if not signums <= before and len(os.listdir("/proc/self/task")) > 1:
        _catch_in_other_threads(signums, parent.pid)
    threading.Thread(target=_watch, args=(signums, parent), name="preempt-shield", daemon=True).start()
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, signums))


def _obey(signum: int, sender: int, parent: int | None) -> None:
    if signum == signal.SIGTERM and sender == parent:
        os._exit(0)  # As torch's own handler does: any other status makes the parent raise.


def _watch(signums: frozenset[int], parent: BaseProcess) -> None:
    # Siblings inherit the pipe behind `is_alive()` and hold it open, so it is only for a fork server's child.
    direct = os.getppid() == parent.pid
    while os.getppid() == parent.pid if direct else parent.is_alive():
        if (info := signal.sigtimedwait(signums, _POLL_S)) is not None:
            _obey(info.si_signo, info.si_pid, parent.pid)
    os._exit(0)


class _SigInfo(ctypes.Structure):
    _fields_ = (("head", ctypes.c_int * 3), ("align", ctypes.c_void_p * 0), ("pid", ctypes.c_int))


class _SigAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _catch_in_other_threads(signums: frozenset[int], parent: int | None) -> None:
    """Threads from before the block, such as a spawned worker's BLAS pool, can still be given a signal.

    Nothing can change their masks, and a handler set through `signal.signal` is not told the sender.
    """
    kind = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SigInfo), ctypes.c_void_p)
    callback = kind(lambda signum, info, _: _obey(signum, info.contents.pid, parent))
    _callbacks.append(callback)
    action = _SigAction(handler=ctypes.cast(callback, ctypes.c_void_p), flags=_SA_SIGINFO | _SA_RESTART)
    for signum in signums:
        ctypes.CDLL(None).sigaction(int(signum), ctypes.byref(action), None)


def _run_shielded(signums: frozenset[int], target: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    _shield(signums)
    target(*args, **kwargs)


def _is_worker(target: object) -> bool:
    module = getattr(target, "__module__", None) or ""
    return getattr(target, "__name__", None) == "_worker_loop" and module.startswith(("torch.", "torchdata."))


@functools.cache
def _fork_server(pid: int, signums: frozenset[int]) -> Any:
    from multiprocessing.forkserver import ForkServer

    return ForkServer()


@contextlib.contextmanager
def _inherited_block(method: str, signums: frozenset[int]) -> Iterator[None]:
    """A process started in the block has the signals blocked from the start, across `exec` too."""
    with _starting, contextlib.ExitStack() as undo:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        if method != "fork":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # Starting it unblocks SIGTERM and SIGINT in this thread.
            signal.pthread_sigmask(signal.SIG_BLOCK, signums)
        if method == "forkserver":
            # Workers end with their fork server, so it must outlive the signals too. They get one of their
            # own: the children of the shared one would all inherit its mask.
            module: Any = importlib.import_module("multiprocessing.forkserver")
            server = _fork_server(os.getpid(), signums)
            server.set_forkserver_preload(module._forkserver._preload_modules)
            undo.callback(setattr, module, "connect_to_new_process", module.connect_to_new_process)
            module.connect_to_new_process = server.connect_to_new_process
        yield


@contextlib.contextmanager
def shielding(signums: Iterable[int]) -> Iterator[None]:
    """Shield every DataLoader worker that starts in the block. Other child processes stay as they are."""
    blocked = _ALWAYS | frozenset(map(int, signums))
    original = BaseProcess.start

    # A fork hook cannot tell a worker from any other child, and never runs for a spawned one.
    @functools.wraps(original)
    def start(process: Any) -> None:
        if not _is_worker(getattr(process, "_target", None)):
            return original(process)
        process._target = functools.partial(_run_shielded, blocked, process._target)
        with _inherited_block(process._start_method or multiprocessing.get_start_method(), blocked):
            return original(process)

    kind: Any = BaseProcess
    kind.start = start
    try:
        yield
    finally:
        if kind.start is start:
            kind.start = original
