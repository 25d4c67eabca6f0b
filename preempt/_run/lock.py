"""Keeps a second live job out of a run's folder. The lock file also says where its holder has got to.

The lock is an flock, which ends with its holder. Some file systems have none, or one that does not span the
nodes, so the holder also rewrites the file every few seconds, and a newcomer waits to see whether it changes.

A holder that is paused looks dead, so a newcomer may take a live job's folder. It does so with a new file,
which has a token of its own. The old holder looks for its token before each change to the checkpoints and
at each heartbeat, and fails once it finds another. No clock has a say in that.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt._base import process_info, storage_errors
from preempt._base.json_files import read_json
from preempt._base.waits import waits
from preempt._job.state.start import repeats, slurm_count
from preempt.errors import CheckpointError, PreemptError

FILE = "lock"
_SPARE = ".preempt-lock"  # Where the user has a file named `lock`.
_HEARTBEAT = re.compile(rb'\{"host": ".*"job": .*"restart": \d')
_SIZE = 1024  # Padded, so that one write in place replaces all of it.
_open_fds: set[int] = set()
_held: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()
"""Weak, since a lock leads to its guard, and so to the model of a training that may be over."""


def _read(file: Path) -> bytes | None:
    """The start of a lock file. None if there is none, and empty for a link, a folder or the like."""
    try:
        fd = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return os.read(fd, _SIZE)
        finally:
            os.close(fd)
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EISDIR, errno.ENXIO):
            return b""
        raise


def _find(run_dir: Path) -> tuple[Path, bytes | None]:
    if (spare := _read(run_dir / _SPARE)) is None:
        content = _read(run_dir / FILE)
        if content is None or _HEARTBEAT.match(content):
            return run_dir / FILE, content
    return run_dir / _SPARE, spare


def path(run_dir: Path) -> Path:
    """The run's lock file, which need not exist."""
    return run_dir / (_SPARE if os.path.lexists(run_dir / _SPARE) else FILE)


def held(run_dir: Path) -> Lock:
    """The lock that this process holds on a folder."""
    return _held[os.path.abspath(run_dir)]


class Lock:
    def __init__(self, run_dir: Path, job: str | None, start: str) -> None:
        """`start` is the number of the job's start, as in `start.py`."""
        self._dir, self._token, self._fd = run_dir, os.urandom(8).hex(), -1
        self._me = {
            **process_info.identity(),
            "host": socket.gethostname(),
            "job": job,
            "restart": slurm_count(start),
        }
        self._me |= {"start": start, "token": self._token}
        self._checking = threading.Lock()
        self._on_loss: Callable[[CheckpointError], None] = lambda _: None
        self.loss: CheckpointError | None = None
        """Set once another job has taken the folder."""
        self.predecessor: dict[str, Any] = {}
        """The last heartbeat of the attempt before."""
        while not storage_errors.retry(self._acquire):
            pass  # Another job has come in between, and is judged in its turn.
        _held[os.path.abspath(run_dir)] = self

    def on_loss(self, tell: Callable[[CheckpointError], None]) -> None:
        """Call `tell` once the folder is lost, on the thread that finds out."""
        self._on_loss = tell

    def check(self) -> None:
        """Raise unless this job still holds the folder."""
        with self._checking:
            if self._fd < 0:
                raise CheckpointError(f"this job has let go of {self._dir}")
            while self.loss is None:
                file, content = _find(self._dir)
                if content is None and not self._create(file):  # The script may have removed the file.
                    continue
                if content is None or self._token.encode() in content:
                    return
                self.loss = CheckpointError(
                    f"another run ({_holder(file)}) has taken {self._dir}, perhaps while this one was "
                    "paused, so this one ends and saves nothing more. Give each run its own dir or name."
                )
                self._on_loss(self.loss)
            raise self.loss

    def beat(self, **fields: Any) -> None:
        with contextlib.suppress(OSError, CheckpointError):
            self.check()
            self._write(self._fd, **fields)

    def release(self, **fields: Any) -> None:
        self.beat(**fields, released=True)
        self._hold(-1)

    def _acquire(self) -> bool:
        file, content = _find(self._dir)
        if file.name == _SPARE and content is None:
            # `lock` looks like the user's file, but a job that has just made it may be about to write to it.
            if _read(self._dir / FILE) == b"":
                time.sleep(0.5)
            file, content = _find(self._dir)
        if content is None:
            return self._create(file)
        if self._token.encode() in content:  # An earlier try has worked, though it reported an error.
            file.unlink()
            return False
        if not _HEARTBEAT.match(content) and content.strip(b"\0 "):
            raise PreemptError(
                f"{file} is not a run's lock, and we need its name. Rename it, or set another dir."
            )
        self._hold(_open(file))
        try:
            self._refuse_if_live(file)
            if _read(file) != content:
                self._hold(-1)
                return False
            self._replace(file)
            return True
        except BaseException:
            self._hold(-1)
            raise

    def _refuse_if_live(self, file: Path) -> None:
        before = self.predecessor = read_json(file, strict=True) or {}
        job, elsewhere = self._me["job"], before.get("host") != self._me["host"]
        # Slurm restarts a job once it is over, though a lost node may still seem to hold the lock.
        is_same_job = job is not None and before.get("job") == job
        requeued = is_same_job and repeats(self._me["start"], before.get("start", ""))
        taken = _flock(self._fd)
        if taken is False and not (requeued and elsewhere):
            live = True
        else:
            live = not requeued and (taken is None or elsewhere) and _changes(file, before)
        if live:
            raise PreemptError(
                f"{self._dir} is in use by a live run ({_holder(file)}), and two would overwrite each "
                "other's checkpoints. Stop that one, or set another dir or name."
            )

    def _create(self, file: Path) -> bool:
        try:
            self._hold(self._new_file(file))
        except FileExistsError:
            storage_errors.require_name(file)
            return False
        return True

    def _replace(self, file: Path) -> None:
        """With a new file, so that the heartbeats of the holder before go nowhere."""
        try:
            fd = self._new_file(file.with_name(f"{_SPARE}-{self._token}"), rename_to=file)
        except OSError as error:
            if storage_errors.may_pass(error):
                raise
            self._write(self._fd)  # On a full disk, the start may yet make room by removing a killed save.
        else:
            self._hold(fd)

    def _new_file(self, file: Path, rename_to: Path | None = None) -> int:
        fd = _open(file, os.O_CREAT | os.O_EXCL)
        try:
            _flock(fd)
            self._write(fd)
            if rename_to is not None:
                file.replace(rename_to)
        except OSError:
            _close(fd)
            file.unlink(missing_ok=True)
            raise
        return fd

    def _write(self, fd: int, **fields: Any) -> None:
        os.pwrite(fd, json.dumps({**self._me, **fields, "at": time.time()}).ljust(_SIZE).encode(), 0)
        os.fdatasync(fd)  # NFS would keep the write to itself for half a minute.

    def _hold(self, fd: int) -> None:
        old, self._fd = self._fd, fd
        if old >= 0:
            _close(old)


def _open(file: Path, flags: int = 0) -> int:
    fd = os.open(file, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
    _open_fds.add(fd)
    return fd


def _close(fd: int) -> None:
    _open_fds.discard(fd)
    with contextlib.suppress(OSError):
        os.close(fd)


def _flock(fd: int) -> bool | None:
    """Whether the flock is ours. None on a file system that has none, such as Lustre by default."""
    deadline = time.monotonic() + 2  # A predecessor may be dying at this moment.
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        except OSError:
            return None
        else:
            return True


def _holder(file: Path) -> str:
    holder = read_json(file) or {}
    job = f"job {holder['job']}, " if holder.get("job") else ""
    return f"{job}pid {holder.get('pid')} on {holder.get('host')}"


def is_beating(run_dir: Path) -> bool:
    """Whether a holder is writing heartbeats. For reports: to be quick, it trusts the clocks to 2 minutes."""
    first = read_json(file := path(run_dir)) or {}
    return time.time() - first.get("at", 0) <= 120 and _changes(file, first)


def _changes(file: Path, first: dict[str, Any]) -> bool:
    """Waits for a heartbeat after `first`, unless its writer is known to have ended."""
    if not first or first.get("released"):
        return False
    if "namespace" in first and process_info.state(first) in process_info.GONE:
        return False
    deadline = time.monotonic() + 3 * waits.lock_beat_s
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if (later := read_json(file)) and later != first:
            return not later.get("released")
    return False


def _drop_in_child() -> None:
    # A DataLoader worker that outlived its parent would hold the lock for it.
    while _open_fds:
        os.close(_open_fds.pop())


os.register_at_fork(after_in_child=_drop_in_child)
