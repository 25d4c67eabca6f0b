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
from types import FrameType
from typing import Any

from preempt._base import process_info, threads
from preempt.signals import _native, _stops
from preempt.signals._registry import registry

_LAST_SIGNAL = int(getattr(signal, "SIGRTMAX", 0))
TERMINATE = _LAST_SIGNAL - 3
FORCE = _LAST_SIGNAL - 4
GUARD_IS_OPEN = _LAST_SIGNAL - 5
"""Nobody sends this signal. An open guard has a handler for it, which Linux shows to other processes."""
OWNER_SENDS_TERMINATE = "preempt_owner_sends_terminate"
"""An attribute of the `Process` object, which the child gets a copy of."""
_POLL_S = 0.5

_shields: dict[int, _Shield] = {}
"""By pid, since a forked child inherits this dict but no shield."""


def shield_new_worker(signums: frozenset[int], parent: int, loads: bool) -> None:
    """For a process that has started with `signums` and `TERMINATE` blocked."""
    shield = _Shield(signums, parent, loads)
    if loads:
        shield.handle_signals_after_torch()
    else:
        shield.handle_signals()


def shield_this_process(signums: frozenset[int], parent: int, process: object) -> None:
    """For `shield_worker`. `process` is the `Process` object of the child that calls this."""
    if sys.platform != "linux":
        return
    shield = _shields.get(os.getpid())
    if shield is None:
        data = sys.modules.get("torch.utils.data")
        loads = data is not None and data.get_worker_info() is not None
        shield = _Shield(signums, parent, loads)
        shield.handle_signals()
        if not hasattr(process, OWNER_SENDS_TERMINATE):
            shield.obey_sigterm_outside_guards()
    shield.insist()


class _Shield:
    def __init__(self, signums: frozenset[int], parent: int, loads: bool) -> None:
        """From now on the process obeys `TERMINATE`. `loads` is true in a DataLoader's worker."""
        self._signums, self._parent, self._loads = signums, parent, loads
        self._inherited: dict[int, Any] = {}
        self._insists = False
        self._terminated = False
        _shields[os.getpid()] = self
        signal.signal(FORCE, signal.SIG_DFL)
        registry.subscribe(TERMINATE, lambda _: self._terminate(), urgent=True)
        threads.start("shield", self._watch_parent)
        atexit.register(self._remove_handlers)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [TERMINATE])

    def insist(self) -> None:
        """Outlive Ctrl-C also while the parent has no guard, as a caller of `shield_worker` expects."""
        self._insists = True

    def obey_sigterm_outside_guards(self) -> None:
        """For a child that started before the owner's patch, whose `terminate()` may still send SIGTERM.

        A guard changes that method for all children as it opens.
        """

        def on_sigterm(_signum: int) -> None:
            if not self._terminated and not self._owner_has_a_guard():
                self._terminate()

        registry.subscribe(signal.SIGTERM, on_sigterm, urgent=True)

    def _remove_handlers(self) -> None:
        """Python prints a traceback for a signal that it catches just as it clears its handlers, at exit.

        A pool terminates its workers while they exit. `signal.signal` has the same race, so it is not used.
        """
        _native.set_handler(TERMINATE, signal.SIG_DFL)
        for signum in self._signums:
            if registry.holds(signum, self._outlive):
                _native.set_handler(signum, signal.SIG_IGN)

    def handle_signals_after_torch(self) -> None:
        """torch sets its own SIGTERM handler, and then the worker's info, before the user's code runs."""
        from torch.utils.data import get_worker_info

        profiler = sys.getprofile()

        def on_call(_frame: FrameType, _event: str, _arg: object) -> None:
            if get_worker_info() is not inherited:
                sys.setprofile(profiler if callable(profiler) else None)
                self.handle_signals()

        inherited = get_worker_info()
        sys.setprofile(on_call)

    def handle_signals(self) -> None:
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
        is_needed = self._insists or self._owner_has_a_guard()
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
        if registry.is_claimed(GUARD_IS_OPEN):  # A guard of the worker's own, which must get to save.
            os.kill(os.getpid(), signal.SIGTERM)
        while registry.is_claimed(GUARD_IS_OPEN):
            time.sleep(_POLL_S)
        os._exit(0)

    def _owner_has_a_guard(self) -> bool:
        """A worker may have workers of its own, so we look up through all shielded ancestors."""
        owner = self._parent
        with contextlib.suppress(OSError):
            while not process_info.catches(owner, GUARD_IS_OPEN) and has_a_shield(owner):
                owner = int(process_info.status(owner, "PPid") or 0)
        return process_info.catches(owner, GUARD_IS_OPEN)


def has_a_shield(pid: int) -> bool:
    """A process that has a handler for `FORCE` too has simply set one for every signal."""
    return process_info.catches(pid, TERMINATE) and not process_info.catches(pid, FORCE)


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        return process_info.status(pid, "State") != "Z"
    return True
