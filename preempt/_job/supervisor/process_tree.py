"""Finds, inspects, signals and ends the processes below a supervisor.

Any process may end while we look at it. So the tests at the end of this file may raise, and are meant to be
called through `where`, which leaves such a process out.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from preempt._base.process_info import catches, in_mask
from preempt._job.supervisor.site.launchers import is_launcher

_GIVE_UP_AFTER_KILL_S = 10.0
"""A process that SIGKILL has not ended in this time is stuck in the kernel, and nothing can end it."""


def descendants(*pids: int) -> list[psutil.Process]:
    """Return the live processes below `pids`, at any depth."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found += psutil.Process(pid).children(recursive=True)
    return alive(found)


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return those processes that still exist, and are not zombies."""
    return where(processes, lambda process: process.is_running() and process.status() != psutil.STATUS_ZOMBIE)


def where(
    processes: Iterable[psutil.Process], test: Callable[[psutil.Process], object]
) -> list[psutil.Process]:
    """Return the processes that pass `test`. One that is gone, or that we may not inspect, does not pass."""
    passed = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if test(process):
                passed.append(process)
    return passed


def names(processes: Iterable[psutil.Process]) -> str:
    """Return a list for the log, such as "python (pid 41), sleep (pid 42)"."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            found.append(f"{process.name()} (pid {process.pid})")
    return ", ".join(found)


def send(processes: Iterable[psutil.Process], signum: int) -> None:
    """Send a signal to each of the processes that is still there."""
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            process.send_signal(signum)


def end(find: Callable[[], list[psutil.Process]], patience_s: float) -> None:
    """End all processes that `find` returns: by SIGTERM, and after `patience_s` by SIGKILL.

    `find` is called again and again, so that the children that they fork meanwhile are ended too.
    """
    began = time.monotonic()
    if patience_s:
        send(find(), signal.SIGTERM)
    while True:
        left = find()
        waited_s = time.monotonic() - began
        if not left or waited_s >= patience_s + _GIVE_UP_AFTER_KILL_S:
            return
        if waited_s >= patience_s:
            send(left, signal.SIGKILL)
        time.sleep(0.02)


def is_pending(pid: int, signum: int) -> bool:
    """Whether `signum` has been sent to a process that blocks it. False if the process is gone."""
    with contextlib.suppress(OSError):
        return in_mask(pid, "ShdPnd", signum)
    return False


# Tests for `where`


def may_enter_a_guard(process: psutil.Process) -> bool:
    """Whether a guard may yet open in this process, or in the tasks that it has started."""
    return process.name() == "srun" or _is_python(process)


def handles(process: psutil.Process, signum: int) -> bool:
    """Whether a process is a program with its own handler for `signum`, and so wants to get that signal."""
    if not catches(process.pid, signum):
        return False
    if is_launcher(process.cmdline()):
        return False  # The handler of torchrun would end its workers.
    if signum == signal.SIGTERM and not _is_python(process):
        return False  # A shell or srun would pass it on to ranks that are still importing.
    # A forked worker has its parent's command line, and has only inherited the handler.
    parent = process.parent()
    return parent is None or parent.cmdline() != process.cmdline()


def catches_every_signal(process: psutil.Process) -> bool:
    """Whether a process has handlers for all signals, so that they do not show which ones it wants.

    Bash does that if a script has a trap on EXIT. It still dies of a signal that has no trap of its own.
    """
    return catches(process.pid, signal.SIGVTALRM) and not _is_python(process)  # No script traps this one.


def is_frozen(process: psutil.Process) -> bool:
    """Whether a process is suspended, as by SIGSTOP."""
    return process.status() == psutil.STATUS_STOPPED


def _is_python(process: psutil.Process) -> bool:
    return Path(process.exe()).name.startswith("python")
