"""Inside a worker of a DataLoader, a pool or a manager: outlive the signals that are meant for the job.

Slurm may signal every process of a step. A worker that dies of that makes its parent raise or hang before it
has saved. So the worker handles the signals, and does nothing. Blocking or ignoring them would be simpler,
but every program that the worker starts would inherit that, and could not be terminated.

A handler is not told who sent a signal, so the owner's SIGTERM comes as `TERMINATE`: see `_workers`. A worker
whose native code keeps the GIL cannot act on that, and dies of `FORCE`, which follows it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt import _process, _threads
from preempt.signals import _native, _stops
from preempt.signals._registry import registry

TERMINATE, FORCE = (int(getattr(signal, "SIGRTMAX", 0)) - offset for offset in (3, 4))
_POLL_S = 0.5

_shielded_pid: int | None = None
_insisting_pid: int | None = None


def is_shielded() -> bool:
    return _shielded_pid == os.getpid()


def insist() -> None:
    """Outlive the signals also while the parent has no guard, as a caller of `shield_worker` expects."""
    global _insisting_pid
    _insisting_pid = os.getpid()


def run_worker(
    signums: frozenset[int],
    parent: int,
    loads: bool,
    target: Callable[..., object],
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The target of a process that has started with `signums` and `TERMINATE` blocked."""
    global _shielded_pid
    _shielded_pid = os.getpid()
    _Shield(signums, parent, loads).start()
    target(*args, **kwargs)


class _Shield:
    def __init__(self, signums: frozenset[int], parent: int, loads: bool) -> None:
        """`loads` is true in a DataLoader's worker."""
        self._signums, self._parent, self._loads = signums, parent, loads
        self._inherited: dict[int, Any] = {}
        self._terminated = False

    def start(self) -> None:
        signal.signal(FORCE, signal.SIG_DFL)
        registry.subscribe(TERMINATE, lambda _: self._terminate(), urgent=True)
        _threads.start("shield", self._watch_parent)
        if self._loads:
            self._handle_signals_after_torch()
        else:
            self._handle_signals()
        atexit.register(self._remove_handlers)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [TERMINATE])

    def _remove_handlers(self) -> None:
        """Python prints a traceback for a signal that it catches just as it clears its handlers, at exit.

        A pool terminates its workers while they exit. `signal.signal` has the same race, so it is not used.
        """
        _native.set_handler(TERMINATE, signal.SIG_DFL)
        for signum in self._signums:
            if registry.holds(signum, self._outlive):
                _native.set_handler(signum, signal.SIG_IGN)

    def _handle_signals_after_torch(self) -> None:
        """torch sets its own SIGTERM handler, and then the worker's info, before the user's code runs."""
        from torch.utils.data import get_worker_info

        profiler = sys.getprofile()

        def on_call(_frame: FrameType, _event: str, _arg: object) -> None:
            if get_worker_info() is not inherited:
                sys.setprofile(profiler if callable(profiler) else None)
                self._handle_signals()

        inherited = get_worker_info()
        sys.setprofile(on_call)

    def _handle_signals(self) -> None:
        for signum in self._signums:
            inherited = self._inherited[signum] = signal.getsignal(signum)
            if signum == signal.SIGTERM and (self._loads or not callable(inherited)):
                self._inherited[signum] = inherited = signal.SIG_DFL
                signal.signal(signum, inherited)  # A weak claim would give way to a native handler.
            if inherited != signal.SIG_IGN:
                registry.claim(signum, self._outlive, owner="", weak=True)
            if not callable(inherited):
                signal.siginterrupt(signum, False)  # Native code may not expect EINTR.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._signums)

    def _outlive(self, signum: int, frame: FrameType | None) -> None:
        inherited = self._inherited[signum]
        is_needed = _insisting_pid == os.getpid() or self._parent_has_guard()
        if callable(inherited) and (self._terminated or not is_needed):
            inherited(signum, frame)  # So Ctrl-C outside a guard is a KeyboardInterrupt, as ever.
        elif signum != signal.SIGINT:
            _stops.defer(signum)  # The worker's task may be a training with a guard of its own.

    def _terminate(self) -> None:
        """Do what SIGTERM would do with no shield. On a thread, as the main one may be in native code."""
        if self._loads:
            os._exit(0)  # As torch's own handler does: any other status makes the parent raise.
        self._terminated = True
        if not registry.holds(signal.SIGTERM, self._outlive):
            _native.set_handler(FORCE, signal.SIG_IGN)  # The task's handler may take long.
        elif not callable(self._inherited[signal.SIGTERM]):
            _native.set_handler(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    def _watch_parent(self) -> None:
        while os.getppid() == self._parent or is_alive(self._parent):  # A fork server's child has another.
            time.sleep(_POLL_S)
        if registry.is_claimed(TERMINATE):  # A guard of the worker's own, which must get to save.
            os.kill(os.getpid(), signal.SIGTERM)
        while registry.is_claimed(TERMINATE):
            time.sleep(_POLL_S)
        os._exit(0)

    def _parent_has_guard(self) -> bool:
        """A guard claims `TERMINATE`, which Linux shows to other processes."""
        with contextlib.suppress(OSError):
            return _process.in_mask(self._parent, "SigCgt", TERMINATE)
        return False


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        return _process.status(pid, "State") != "Z"
    return True
