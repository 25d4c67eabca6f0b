"""Looking at, and ending, the processes below this one."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from preempt._base.process_info import catches, in_mask
from preempt._job.supervisor.site.launchers import is_launcher


def descendants(*pids: int) -> list[psutil.Process]:
    """The live processes below `pids`."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found += psutil.Process(pid).children(recursive=True)
    return alive(found)


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    return where(processes, lambda process: process.is_running() and process.status() != psutil.STATUS_ZOMBIE)


def where(
    processes: Iterable[psutil.Process], test: Callable[[psutil.Process], object]
) -> list[psutil.Process]:
    """Those that pass a test which may find them gone."""
    passed = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if test(process):
                passed.append(process)
    return passed


def send(processes: Iterable[psutil.Process], signum: int) -> None:
    where(processes, lambda process: process.send_signal(signum))


def end(find: Callable[[], list[psutil.Process]], patience_s: float) -> None:
    """SIGTERM, and SIGKILL for what `find` still finds after `patience_s`, or has forked since."""
    began = time.monotonic()
    if patience_s:
        send(find(), signal.SIGTERM)
    # The further bound is for a process stuck in the kernel, which nothing can end.
    while (left := find()) and time.monotonic() - began < patience_s + 10:
        if time.monotonic() - began >= patience_s:
            send(left, signal.SIGKILL)
        time.sleep(0.02)


def may_enter_a_guard(process: psutil.Process) -> bool:
    return process.name() == "srun" or _is_python(process)


def handles(process: psutil.Process, signum: int) -> bool:
    """Whether a program, rather than a launcher or a forked worker, has a handler of its own for `signum`."""
    if not catches(process.pid, signum) or is_launcher(process.cmdline()):
        return False
    if signum == signal.SIGTERM and not _is_python(process):
        return False  # A shell or srun would pass it on to ranks that are still importing.
    parent = process.parent()
    return parent is None or parent.cmdline() != process.cmdline()


def catches_every_signal(process: psutil.Process) -> bool:
    """Bash does if it has a trap on EXIT, and then still dies of a signal that has no trap of its own."""
    return catches(process.pid, signal.SIGVTALRM) and not _is_python(process)


def is_frozen(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_STOPPED


def _is_python(process: psutil.Process) -> bool:
    return Path(process.exe()).name.startswith("python")


def is_pending(pid: int, signum: int) -> bool:
    """Whether a process that blocks `signum` has been sent it."""
    with contextlib.suppress(OSError):
        return in_mask(pid, "ShdPnd", signum)
    return False


def names(processes: Iterable[psutil.Process]) -> str:
    found: list[str] = []
    where(processes, lambda process: found.append(f"{process.name()} (pid {process.pid})"))
    return ", ".join(found)
