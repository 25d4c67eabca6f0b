"""Keeps a second live job out of a run's folder. The lock file also says where its holder has got to.

The lock is an flock, which ends with its holder. Some file systems have none, or one that does not span the
nodes, so the holder also rewrites the file every few seconds, and a newcomer waits to see whether it changes.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from preempt import _process
from preempt._run.files import read_json
from preempt._waits import waits
from preempt.errors import PreemptError

FILE = "lock"
_SIZE = 1024  # Padded, so that one write in place replaces all of it.
_open_fds: set[int] = set()


class Lock:
    def __init__(self, run_dir: Path, job: str | None, restart: int) -> None:
        self._path = run_dir / FILE
        self._me = {**_process.identity(), "host": socket.gethostname(), "job": job, "restart": restart}
        self.predecessor = read_json(self._path) or {}
        """The last heartbeat of the attempt before."""
        before = self.predecessor
        # Slurm restarts a job once it is over, though a lost node may still seem to hold the lock.
        requeued = job is not None and before.get("job") == job and before.get("restart", restart) < restart
        self._fd = self._open()
        taken = self._take()
        if taken is False:
            self._close()
            if not (requeued and before.get("host") != self._me["host"]):
                raise self._refusal()
            self._path.unlink()
            self._fd = self._open()
            self._take()
        elif (
            not requeued and (taken is None or before.get("host") != self._me["host"]) and is_beating(run_dir)
        ):
            self._close()
            raise self._refusal()

    def beat(self, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(
                self._fd, json.dumps({**self._me, **fields, "at": time.time()}).ljust(_SIZE).encode(), 0
            )
            os.fdatasync(self._fd)  # NFS would keep the write to itself for half a minute.

    def release(self, **fields: Any) -> None:
        self.beat(**fields, released=True)
        self._close()

    def _open(self) -> int:
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        _open_fds.add(fd)
        return fd

    def _close(self) -> None:
        fd, self._fd = self._fd, -1
        _open_fds.discard(fd)
        os.close(fd)

    def _take(self) -> bool | None:
        """Whether the flock is ours. None on a file system that has none, such as Lustre by default."""
        deadline = time.monotonic() + 2  # A predecessor may be dying at this moment.
        while True:
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
            except OSError:
                return None
            else:
                return True

    def _refusal(self) -> PreemptError:
        holder = read_json(self._path) or self.predecessor
        job = f"job {holder['job']}, " if holder.get("job") else ""
        return PreemptError(
            f"{self._path.parent} is in use by a live run ({job}pid {holder.get('pid')} on "
            f"{holder.get('host')}), and two would overwrite each other's checkpoints. "
            "Stop that one, or set another dir or name."
        )


def is_beating(run_dir: Path) -> bool:
    """Whether a holder is writing heartbeats. Waits for one, so the nodes' clocks may differ a little."""
    first = read_json(run_dir / FILE)
    if not first or first.get("released") or time.time() - first.get("at", 0) > 120:
        return False
    if "namespace" in first and _process.state(first) in _process.GONE:
        return False
    deadline = time.monotonic() + 3 * waits.lock_beat_s
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if (later := read_json(run_dir / FILE)) and later != first:
            return not later.get("released")
    return False


def _drop_in_child() -> None:
    # A DataLoader worker that outlived its parent would hold the lock for it.
    while _open_fds:
        os.close(_open_fds.pop())


os.register_at_fork(after_in_child=_drop_in_child)
