"""Carries out `guard.watch`: it notices when a child process dies, and ends the children when the job ends.

We poll each child by its pid. SIGCHLD would not do, because `DataLoader` sets its own handler for it, and
because several deaths can share one signal. We only look at a child's exit status and do not collect it, so
the object that owns the child still gets it.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing.util
import os
import signal
import time
from collections.abc import Iterable, Mapping
from typing import Any

from preempt._base.waits import waits
from preempt.errors import ConfigError
from preempt.signals import _registry

_TERM_TO_KILL_S = 1.0


class WatchedProcesses:
    """The children that the script has given to `guard.watch`. Any thread may call it."""

    def __init__(self, stop_signals: Iterable[int], last_seen: Mapping[int, float]) -> None:
        """`last_seen` says when this process last got each of the `stop_signals`. It changes over time."""
        self._stop_signals = set(stop_signals)
        self._last_seen = last_seen
        self._watched: dict[int, Any] = {}
        """For each pid: what the script has given us, which is a process object or the pid itself."""
        self._died_at: dict[int, float] = {}
        """For each child that a stop signal has killed: when we first saw that."""

    def add(self, processes: Iterable[Any]) -> None:
        """Watch these children. If one of them cannot be watched, raise `ConfigError` and watch none."""
        checked = {_checked_pid(process): process for process in processes}
        self._watched.update(checked)

    def describe_deaths(self) -> str | None:
        """Name the children that have ended abnormally since the last call. Return None if none has."""
        deaths = []
        for pid, process in list(self._watched.items()):
            code = self._judged_exit_code(pid, process)
            if code is None:
                continue
            # Another thread may have found the same death. The one that removes the child reports it.
            is_ours_to_report = self._watched.pop(pid, None) is not None
            if is_ours_to_report and code != 0:
                deaths.append(f"the watched child {_label(process)}(pid {pid}) {describe_exit(code)}")
        return ", and ".join(deaths) or None

    def _judged_exit_code(self, pid: int, process: Any) -> int | None:
        """Return the child's exit code, or 0 if the job's own stop has killed it, or None if we must wait.

        Slurm sends its signal to every process of the job. A child that dies of it has not failed.
        """
        code = _exit_code(pid, process)
        if code is None or -code not in self._stop_signals:
            return code
        died_at = self._died_at.setdefault(pid, time.monotonic())
        we_got_it_at = self._last_seen.get(-code, -math.inf)
        if we_got_it_at > died_at - 5 * waits.same_signal_s:
            return 0
        if time.monotonic() - died_at < waits.same_signal_s:
            return None  # Slurm signals children first, so ours may still come.
        return code

    def end_at_exit(self) -> None:
        """End the children when Python exits. It would wait for them, and they may be waiting for work."""
        if self._watched:
            multiprocessing.util.Finalize(None, self.end, exitpriority=0)

    def end(self) -> None:
        """Terminate the children, and kill those that are still running a moment later."""
        for pid in self._running_pids():
            with contextlib.suppress(OSError):
                _terminate(pid, self._watched.get(pid))
        deadline = time.monotonic() + _TERM_TO_KILL_S
        while self._running_pids() and time.monotonic() < deadline:
            time.sleep(0.01)
        for pid in self._running_pids():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _running_pids(self) -> list[int]:
        return [pid for pid, process in list(self._watched.items()) if _exit_code(pid, process) is None]


def describe_exit(code: int) -> str:
    """Say how a process has ended. As in `subprocess`, a negative code stands for a signal."""
    if code > 0:
        return f"exited with code {code}"
    return f"was killed by {_registry.name(-code)}"


def _checked_pid(process: Any) -> int:
    """Return the pid of what the script has given to `guard.watch`, if we can watch that."""
    pid = process if isinstance(process, int) else getattr(process, "pid", None)
    if not isinstance(pid, int) or isinstance(pid, bool) or pid <= 0:
        raise ConfigError(
            f"{process!r} cannot be watched. Give started subprocess.Popen or "
            "multiprocessing.Process objects, each as an argument of its own."
        )
    knows_its_exit_code = hasattr(process, "exitcode") or hasattr(process, "returncode")
    if not knows_its_exit_code and not _is_child(pid):
        raise ConfigError(f"process {pid} is no child of this one, so its exit status cannot be seen.")
    return pid


def _is_child(pid: int) -> bool:
    try:
        _peek_exit_code(pid)
    except ChildProcessError:
        return False
    return True


def _exit_code(pid: int, process: Any) -> int | None:
    """Return the child's exit code, or None while it runs."""
    if getattr(process, "returncode", None) is not None:
        return int(process.returncode)
    try:
        return _peek_exit_code(pid)
    except ChildProcessError:  # Its owner has collected its status, or it is the child of a fork server.
        return _exit_code_from_owner(process)


def _peek_exit_code(pid: int) -> int | None:
    """Ask the kernel for a child's exit code, and leave it there for the owner. Return None while it runs."""
    status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if status is None:
        return None
    if status.si_code == os.CLD_EXITED:
        return status.si_status
    return -status.si_status


def _exit_code_from_owner(process: Any) -> int | None:
    """Ask the process object. If the code cannot be known any more, assume that the child has succeeded."""
    try:
        code: int | None = getattr(process, "exitcode", getattr(process, "returncode", 0))
    except ValueError:  # A `multiprocessing.Process` raises this once it is closed.
        return 0
    return code


def _terminate(pid: int, process: Any) -> None:
    if hasattr(process, "terminate"):
        process.terminate()  # Unlike a plain SIGTERM, this also ends a child that has called `shield_worker`.
    else:
        os.kill(pid, signal.SIGTERM)


def _label(process: Any) -> str:
    """Return the child's name or program for a message, with a space after it. It is empty if unknown."""
    label = getattr(process, "name", None) or getattr(process, "args", None)
    if isinstance(label, list | tuple):
        label = label[0]
    if not isinstance(label, str | os.PathLike):
        return ""
    return f"{os.path.basename(str(label))} "
