"""Naming the programs that died of a signal to the whole job, when the job then fails to save.

We cannot shield a program without taking `terminate()` from its owner, who has usually collected its exit
status by the time that the job fails. So we note when each child ends, and compare that with the signal.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from preempt import _process
from preempt.signals import _workers
from preempt.signals._registry import name

SAME_SIGNAL_S = 1.0
"""Slurm signals a job's processes one after another, so ours may come a moment after a child's."""
_HARMLESS = ("wandb-core", "squeue", "scontrol", "sacct")
_EXITING = 4  # The kernel's PF_EXITING.


class _Child(NamedTuple):
    label: str
    code: int | None
    """None while it runs."""


class _End(NamedTuple):
    label: str
    seen_alive_at: float
    at: float
    code: int | None
    """None if the owner was the first to collect it."""


class Casualties:
    def __init__(self, stop_signals: Iterable[int], last_seen: Mapping[int, float]) -> None:
        self._stop_signals, self._last_seen = set(stop_signals), last_seen
        self._children: dict[int, _Child] = {}
        self._looked_at = 0.0
        self._looking = threading.RLock()
        self._ends: collections.deque[_End] = collections.deque(maxlen=256)
        self._first_seen: dict[int, float] = {}

    def look(self) -> None:
        """Call it several times a second. It reads no disk."""
        with self._looking:
            before, looked_at, self._looked_at = self._children, self._looked_at, time.monotonic()
            self._children = now = {pid: child for pid in _children() if (child := _read(pid))}
            self._first_seen = {**self._last_seen, **self._first_seen}
            ended = {pid: now.get(pid, before[pid]) for pid in _running(before) - _running(now)}
            # The whole life of these lay between two looks.
            ended |= {pid: child for pid, child in now.items() if pid not in before and child.code}
            for pid, child in ended.items():
                # A worker passes for any other child until its `start()` has returned.
                if not child.label.startswith(_HARMLESS) and not _workers.is_worker(pid):
                    self._ends.append(_End(child.label, looked_at, self._looked_at, child.code))

    def await_signal(self, error: BaseException | None) -> None:
        """If a child has just died of one of the job's signals, give ours the time to arrive."""
        self.look()
        deadline = time.monotonic() + SAME_SIGNAL_S
        codes = [end.code for end in list(self._ends) if end.at > deadline - 2 * SAME_SIGNAL_S]
        awaited = {-(code or 0) for code in (*codes, *(code for _, code in _programs(error)))}
        while (awaited & self._stop_signals) - self._last_seen.keys() and time.monotonic() < deadline:
            time.sleep(0.01)

    def explain(self, error: BaseException | None) -> str | None:
        """The cause and the fix, if a child has ended with a signal that this process has had too."""
        self.look()
        for signum, at in [*self._first_seen.items(), *dict(self._last_seen).items()]:
            labels = [label for label, code in _programs(error) if code == -signum] or [
                end.label
                for end in list(self._ends)
                if end.seen_alive_at - SAME_SIGNAL_S < at < end.at + SAME_SIGNAL_S
                and end.code in (None, -signum, 128 + signum, 0)
            ]
            if labels:
                return (
                    f"{name(signum)} went to the job's children too, and {', '.join(labels[:4])} ended with "
                    "it, which may be what cost the save. Make pools after `import preempt`, and call "
                    "preempt.shield_worker() in a multiprocessing.Process. Have any other program ignore "
                    f"{name(signum)} and end it with kill(), or catch its error and go on to guard.step()."
                )
        return None


def _children() -> list[int]:
    """Those of the main thread. To find all, psutil would read the status of each process on the node."""
    with contextlib.suppress(OSError):
        return [int(pid) for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()]
    return []


def _read(pid: int) -> _Child | None:
    """A dying child closes its pipes before `waitid` knows of its end, so this reads /proc."""
    if _workers.is_worker(pid):
        return None
    try:
        fields = _process.stat(pid)
    except OSError:
        return None
    code = os.waitstatus_to_exitcode(int(fields[51])) if int(fields[8]) & _EXITING else None
    return _Child(f"{fields[1]} (pid {pid})", code)


def _running(children: Mapping[int, _Child]) -> set[int]:
    return {pid for pid, child in children.items() if child.code is None}


def peek_exit_code(pid: int) -> int | None:
    """A child's exit code, which its owner can still collect. None while it runs."""
    status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if status is None:
        return None
    return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


def _programs(error: BaseException | None) -> Iterator[tuple[str, int]]:
    """The name and exit code in each `CalledProcessError` behind `error`, as if no shell were between."""
    for _ in range(20):
        if error is None:
            return
        code, command = getattr(error, "returncode", None), getattr(error, "cmd", None)
        if isinstance(code, int) and command:
            first = command[0] if isinstance(command, list | tuple) else str(command).partition(" ")[0]
            yield os.path.basename(str(first)), 128 - code if code > 128 else code
        error = error.__cause__ or error.__context__
