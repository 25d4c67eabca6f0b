"""`guard.watch`: noticing that a child has died, without taking its exit status from its owner."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import signal
import time
from collections.abc import Iterable, Mapping
from typing import Any

from preempt._base.waits import waits
from preempt.errors import ConfigError
from preempt.signals._registry import name

_PATIENCE_S = 1.0


class Children:
    """Polls each child by pid. SIGCHLD would not do: DataLoader takes it, and deaths share one."""

    def __init__(self, stop_signals: Iterable[int], last_seen: Mapping[int, float]) -> None:
        self._stop_signals = set(stop_signals)
        self._last_seen = last_seen
        self._watched: dict[int, Any] = {}
        self._died_at: dict[int, float] = {}

    def add(self, processes: Iterable[Any]) -> None:
        checked = {}
        for process in processes:
            pid = process if isinstance(process, int) else getattr(process, "pid", None)
            if not isinstance(pid, int) or isinstance(pid, bool) or pid <= 0:
                raise ConfigError(
                    f"{process!r} cannot be watched. Give started subprocess.Popen or "
                    "multiprocessing.Process objects, each as an argument of its own."
                )
            if not hasattr(process, "exitcode") and not hasattr(process, "returncode") and not _is_child(pid):
                raise ConfigError(
                    f"process {pid} is no child of this one, so its exit status cannot be seen."
                )
            checked[pid] = process
        self._watched.update(checked)

    def deaths(self) -> str | None:
        """Names the children that have ended abnormally, if any have."""
        dead = []
        for pid, process in list(self._watched.items()):
            code = _exit_code(pid, process)
            if code is None:
                continue
            if -code in self._stop_signals:
                died_at = self._died_at.setdefault(pid, time.monotonic())
                if self._last_seen.get(-code, -1e9) > died_at - 5 * waits.same_signal_s:
                    code = 0
                elif time.monotonic() - died_at < waits.same_signal_s:
                    continue
            if self._watched.pop(pid, None) is not None and code != 0:
                how = f"exited with code {code}" if code > 0 else f"was killed by {name(-code)}"
                dead.append(f"the watched child {_label(process)}(pid {pid}) {how}")
        return ", and ".join(dead) or None

    def end_at_exit(self) -> None:
        """Python waits for its children as it exits, and these may be waiting for work."""
        if self._watched:
            multiprocessing.util.Finalize(None, self.end, exitpriority=0)

    def end(self) -> None:
        for pid in self._alive():
            with contextlib.suppress(OSError):
                _terminate(pid, self._watched.get(pid))
        deadline = time.monotonic() + _PATIENCE_S
        while self._alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        for pid in self._alive():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _alive(self) -> list[int]:
        return [pid for pid, process in list(self._watched.items()) if _exit_code(pid, process) is None]


def _terminate(pid: int, process: Any) -> None:
    if hasattr(process, "terminate"):
        process.terminate()  # It also reaches a child that has called `shield_worker`.
    else:
        os.kill(pid, signal.SIGTERM)


def _exit_code(pid: int, process: Any) -> int | None:
    if getattr(process, "returncode", None) is not None:
        return int(process.returncode)
    try:
        return _peek_exit_code(pid)
    except ChildProcessError:  # Its owner has collected it, or it is a fork server's child.
        try:
            code: int | None = getattr(process, "exitcode", getattr(process, "returncode", 0))
        except ValueError:  # Collected and closed.
            return 0
        return code


def _peek_exit_code(pid: int) -> int | None:
    """A child's exit code, which its owner can still collect. None while it runs."""
    status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if status is None:
        return None
    return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


def _is_child(pid: int) -> bool:
    try:
        _peek_exit_code(pid)
    except ChildProcessError:
        return False
    return True


def _label(process: Any) -> str:
    label = getattr(process, "name", None) or getattr(process, "args", None)
    if isinstance(label, list | tuple):
        label = label[0]
    return f"{os.path.basename(str(label))} " if isinstance(label, str | os.PathLike) else ""
