"""DataLoader workers that outlive the signals meant for their job.

Slurm signals every process of a step. A worker that dies of it makes its parent raise at any point, in the
middle of a save too. Ignoring SIGTERM would hang the parent's exit, which ends its workers with that signal
and then waits for them. So a worker blocks the signals, and one thread takes each and looks at who sent it.
Only a SIGTERM from the parent ends the worker.

Under a guard, the parent blocks the signals while it starts a worker. The worker and all its threads inherit
that, so it is safe from its first instruction on. `shield_worker` is for workers that start without a guard.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakSet

from preempt import _torch_private as private
from preempt.config import Config, signal_number

_ALWAYS = frozenset({signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT})
_LOADER_PACKAGES = ("torch.utils.data.", "torchdata.stateful_dataloader.")
_POLL_S = 0.5

_shielded_pid: int | None = None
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
        from preempt.signals._sender import handle_with_sender

        # Threads that exist already, such as a spawned worker's BLAS pool, do not block the signals.
        handle_with_sender(signums, functools.partial(_on_signal, parent.pid))
    threading.Thread(target=_watch, args=(signums, parent), name="preempt-shield", daemon=True).start()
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


def _run_shielded(signums: frozenset[int], target: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    _shield(signums)
    target(*args, **kwargs)


def _start_method(process: BaseProcess) -> str | None:
    for method in multiprocessing.get_all_start_methods():
        context: Any = multiprocessing.get_context(method)
        if isinstance(process, context.Process):
            return method
    return multiprocessing.get_start_method()


@contextlib.contextmanager
def _inherited_block(method: str | None, signums: frozenset[int]) -> Iterator[None]:
    """A process started in the block has the signals blocked from the start, across `exec` too."""
    with _starting, contextlib.ExitStack() as undo:
        if method == "forkserver":
            # Workers count as dead once their fork server is, so it must block the signals too. They get a
            # server of their own: all other children of the shared one would inherit its blocked signals.
            if not private.FORK_SERVER.available():
                yield
                return
            undo.enter_context(private.own_fork_server((os.getpid(), signums)))
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        if method != "fork":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # Starting it unblocks SIGTERM and SIGINT in this thread.
            signal.pthread_sigmask(signal.SIG_BLOCK, signums)
        yield


@contextlib.contextmanager
def shielding(signums: Iterable[int]) -> Iterator[None]:
    """Shield every DataLoader worker that starts in the block. Other child processes stay as they are.

    A worker is a `Process` whose target comes from a loader's package. A fork hook would need no patch, but
    it cannot tell a worker from any other child, and never runs for a spawned one.
    """
    blocked = _ALWAYS | frozenset(map(int, signums))
    workers: WeakSet[BaseProcess] = WeakSet()
    originals: dict[str, Any] = {"__init__": BaseProcess.__init__, "start": BaseProcess.start}

    def init(process: BaseProcess, group: None = None, target: Any = None, *args: Any, **kwargs: Any) -> None:
        if str(getattr(target, "__module__", None)).startswith(_LOADER_PACKAGES):
            target = functools.partial(_run_shielded, blocked, target)
            workers.add(process)
        originals["__init__"](process, group, target, *args, **kwargs)

    def start(process: BaseProcess) -> None:
        with contextlib.ExitStack() as undo:
            if process in workers:
                undo.enter_context(_inherited_block(_start_method(process), blocked))
            originals["start"](process)

    patches: dict[str, Any] = {"__init__": init, "start": start}
    for name, patch in patches.items():
        setattr(BaseProcess, name, functools.wraps(originals[name])(patch))
    try:
        yield
    finally:
        for name, patch in patches.items():
            if getattr(BaseProcess, name) is patch:
                setattr(BaseProcess, name, originals[name])
