"""The shield, as seen from inside a worker: survive the signals that are meant for the job.

Slurm may signal every process of a job. If a worker of a DataLoader, a pool or a manager dies of that, its
parent raises or hangs before it has saved. So the worker handles the job's signals, and does nothing. It
would be simpler to block or ignore them. But every program that the worker starts would inherit that, and
could then not be terminated.

The parent, which we call the worker's owner, must still be able to end it. A Python handler is not told who
has sent a signal, so the owner cannot use SIGTERM. It sends the real-time signal `TERMINATE` instead, and
the worker then does what SIGTERM would have done. A worker whose native code keeps the GIL cannot act on
that, so `FORCE` follows. `_workers.py` has the owner's side.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

from preempt._base import process_info, threads
from preempt.signals import _native, _stops
from preempt.signals._registry import registry

_LAST_SIGNAL = int(getattr(signal, "SIGRTMAX", 0))
TERMINATE = _LAST_SIGNAL - 3
"""What an owner's `terminate()` sends to a shielded child, in place of SIGTERM."""
FORCE = _LAST_SIGNAL - 4
"""Follows `TERMINATE` if the child is still alive. It has no handler, so the kernel ends the child."""
GUARD_IS_OPEN = _LAST_SIGNAL - 5
"""Nobody sends this signal. An open guard has a handler for it, which other processes can see in /proc."""
OWNER_SENDS_TERMINATE = "preempt_owner_sends_terminate"
"""An attribute that our patch sets on a `Process` object. The child sees it on its copy of that object."""
_POLL_S = 0.5
_MOST_START_S = 10.0  # The owner's `FORCE` comes long before this.

_shields: dict[int, _Shield] = {}
"""This process's shield, under its pid. A forked child inherits the dict, but has no shield of its own."""


def shield_new_worker(signums: frozenset[int], parent: int, is_loader_worker: bool) -> None:
    """Shield a worker that its owner has started with `signums` and `TERMINATE` blocked."""
    shield = _Shield(signums, parent, is_loader_worker)
    if is_loader_worker:
        shield.handle_signals_after_torch()
    else:
        shield.handle_signals()


def shield_this_process(signums: frozenset[int], parent: int, process: object) -> None:
    """Shield a child that has called `shield_worker`. `process` is the child's own `Process` object."""
    if sys.platform != "linux":
        return
    shield = _shields.get(os.getpid())
    if shield is None:
        torch_data = sys.modules.get("torch.utils.data")
        is_loader_worker = torch_data is not None and torch_data.get_worker_info() is not None
        shield = _Shield(signums, parent, is_loader_worker)
        shield.handle_signals()
        if not hasattr(process, OWNER_SENDS_TERMINATE):
            shield.obey_sigterm_outside_guards()
    shield.keep_up_without_a_guard()


class _Shield:
    """The handlers and the thread that shield this process."""

    def __init__(self, signums: frozenset[int], parent: int, is_loader_worker: bool) -> None:
        """Obey `TERMINATE`, and exit when `parent` does. `handle_signals` then takes on `signums`."""
        self._signums = signums
        self._parent = parent
        self._is_loader_worker = is_loader_worker
        self._inherited: dict[int, Any] = {}
        """The handler that each signal would have without the shield."""
        self._is_always_up = False
        self._terminated = False
        """Whether the owner has asked this process to end."""
        self._has_handlers = threading.Event()
        _shields[os.getpid()] = self
        signal.signal(FORCE, signal.SIG_DFL)
        registry.subscribe(TERMINATE, lambda _: self._terminate(), urgent=True)
        threads.start("shield", self._exit_with_parent)
        atexit.register(self._remove_handlers)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [TERMINATE])

    def handle_signals(self) -> None:
        """Install the handlers that make the job's signals harmless, and then unblock those signals."""
        for signum in self._signums:
            inherited = signal.getsignal(signum)
            self._inherited[signum] = inherited
            has_no_handler_to_keep = self._is_loader_worker or not callable(inherited)
            if signum == signal.SIGTERM and has_no_handler_to_keep:
                # torch has set a native handler in a loader's worker, and our weak claim would give way.
                inherited = signal.SIG_DFL
                self._inherited[signum] = inherited
                signal.signal(signum, inherited)
            if inherited != signal.SIG_IGN:
                # The claim is weak so that the worker's task can still set a handler, or open a guard.
                registry.claim(signum, self._survive, owner="", weak=True)
            if not callable(inherited):
                signal.siginterrupt(signum, False)  # Native code may not expect EINTR.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._signums)
        self._has_handlers.set()

    def handle_signals_after_torch(self) -> None:
        """Call `handle_signals` as soon as torch has set up this DataLoader worker.

        torch sets its own SIGTERM handler, which would replace ours. After that, and before any code of the
        user's runs, it sets the worker's info. We watch for that moment with a profile function.
        """
        from torch.utils.data import get_worker_info

        earlier_profiler = sys.getprofile()
        inherited_info = get_worker_info()

        def on_call(_frame: FrameType, _event: str, _arg: object) -> None:
            if get_worker_info() is not inherited_info:
                sys.setprofile(earlier_profiler if callable(earlier_profiler) else None)
                self.handle_signals()

        sys.setprofile(on_call)

    def keep_up_without_a_guard(self) -> None:
        """Survive Ctrl-C even while the owner has no guard, as a caller of `shield_worker` expects."""
        self._is_always_up = True

    def obey_sigterm_outside_guards(self) -> None:
        """Treat SIGTERM as `TERMINATE` while the owner has no guard.

        This is for a child that was started before the owner had our patch, so that its `terminate()` may
        still send SIGTERM. A guard patches that method for all children as it opens.
        """

        def on_sigterm(_signum: int) -> None:
            if not self._terminated and not self._owner_has_a_guard():
                self._terminate()

        registry.subscribe(signal.SIGTERM, on_sigterm, urgent=True)

    def _survive(self, signum: int, frame: FrameType | None) -> None:
        """The handler of the job's signals."""
        inherited = self._inherited[signum]
        shield_is_needed = self._is_always_up or self._owner_has_a_guard()
        lets_it_through = self._terminated or not shield_is_needed
        if lets_it_through and callable(inherited):
            inherited(signum, frame)  # Thus Ctrl-C outside a guard raises KeyboardInterrupt as usual.
        elif signum != signal.SIGINT:
            _stops.defer(signum)  # The worker's task may be a training with a guard of its own.

    def _terminate(self) -> None:
        """Do what SIGTERM would do without a shield.

        This runs on a background thread, because the main thread may be in native code.
        """
        if self._is_loader_worker:
            os._exit(0)  # torch's own handler does the same. Any other status makes the parent raise.
        self._terminated = True
        # A worker that is still starting would set its handler after our SIGTERM, and so survive it.
        self._has_handlers.wait(_MOST_START_S)
        if not registry.holds(signal.SIGTERM, self._survive):
            # The worker's task has its own handler, which may take long. `FORCE` must not interrupt it.
            _native.set_handler(FORCE, signal.SIG_IGN)
        elif not callable(self._inherited[signal.SIGTERM]):
            _native.set_handler(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    def _exit_with_parent(self) -> None:
        """Wait until the owner is gone, and then exit. Nobody else would end a shielded worker."""
        # The second test is for a child of a fork server, whose parent process is not its owner.
        while os.getppid() == self._parent or is_alive(self._parent):
            time.sleep(_POLL_S)
        # If the worker has a guard of its own, that guard must get the time to save.
        if registry.is_claimed(GUARD_IS_OPEN):
            os.kill(os.getpid(), signal.SIGTERM)
        while registry.is_claimed(GUARD_IS_OPEN):
            time.sleep(_POLL_S)
        os._exit(0)

    def _owner_has_a_guard(self) -> bool:
        """Whether a guard is open in the owner. If the owner is a worker too, we look further up."""
        owner = self._parent
        with contextlib.suppress(OSError):
            while not process_info.catches(owner, GUARD_IS_OPEN) and has_a_shield(owner):
                owner = int(process_info.status(owner, "PPid") or 0)
        return process_info.catches(owner, GUARD_IS_OPEN)

    def _remove_handlers(self) -> None:
        """Stop catching signals, as the worker exits.

        Python prints a traceback for a signal that it catches just while it clears its handlers. That does
        happen, since a pool terminates its workers while they exit. `signal.signal` has the same race, so
        we set the kernel's handlers directly.
        """
        _native.set_handler(TERMINATE, signal.SIG_DFL)
        for signum in self._signums:
            if registry.holds(signum, self._survive):
                _native.set_handler(signum, signal.SIG_IGN)


def has_a_shield(pid: int) -> bool:
    """Whether another process is shielded, as its handlers in /proc show."""
    # A process that catches `FORCE` too has simply set a handler for every signal.
    return process_info.catches(pid, TERMINATE) and not process_info.catches(pid, FORCE)


def is_alive(pid: int) -> bool:
    """Whether a process exists, and is not a zombie."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        return process_info.status(pid, "State") != "Z"
    return True
