"""Keeps a second live job out of a run's folder, where the two would overwrite each other's checkpoints.

A plain lock file would stay behind after a kill, and the user would have to remove it. So the lock has three
parts:

1. The holder has an flock on the file. The kernel releases it when the holder dies.
2. Some file systems have no flock, or one that does not span the nodes. So the holder also rewrites the file
   every few seconds. A newcomer waits to see whether such a *heartbeat* comes.
3. A holder that is paused looks dead, so a newcomer may take the folder of a live job. The newcomer makes a
   new file, with a random *token* of its own. The old holder looks for its token at each heartbeat, and
   before each change to the checkpoints. It fails as soon as it finds another token.

None of this compares the clocks of two nodes. A heartbeat also has the holder's step, for `preempt status`.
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
_FALLBACK_FILE = ".preempt-lock"
"""The lock's name in a folder in which the user has a file named `lock`."""
_HEARTBEAT = re.compile(rb'\{"host": ".*"job": .*"restart": \d')
"""Tells our file from one of the user's. It relies on the order of the keys in `Lock._holder`."""
_SIZE = 1024
"""Each heartbeat is padded to this size, so that one write in place replaces all of the one before."""
_NO_FILE = -1

_open_fds: set[int] = set()
"""The descriptors of all open lock files, which a forked child has to close."""
_held: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()
"""This process's locks, by folder. A strong reference would keep the guard alive, and so its model."""


def path(run_dir: Path) -> Path:
    """Return the path of the run's lock file, which need not exist."""
    fallback = run_dir / _FALLBACK_FILE
    return fallback if os.path.lexists(fallback) else run_dir / FILE


def held(run_dir: Path) -> Lock:
    """Return the lock that this process holds on a folder."""
    return _held[os.path.abspath(run_dir)]


def is_beating(run_dir: Path) -> bool:
    """Whether a holder is writing heartbeats. This may wait for a few seconds.

    It is meant for reports. To answer quickly for old runs, it trusts the nodes' clocks to within two
    minutes.
    """
    file = path(run_dir)
    heartbeat = read_json(file) or {}
    is_recent = time.time() - heartbeat.get("at", 0) <= 120
    return is_recent and _changes(file, heartbeat)


class Lock:
    """This process's lock on one run's folder."""

    def __init__(self, run_dir: Path, job: str | None, start: str) -> None:
        """Take the lock, or raise `PreemptError` if a live run has it.

        `job` names this job, and `start` is the number of its start, as in `_job/state/start.py`.
        """
        self._dir = run_dir
        self._token = os.urandom(8).hex()
        self._fd = _NO_FILE
        self._holder = {
            **process_info.identity(),
            "host": socket.gethostname(),
            "job": job,
            "restart": slurm_count(start),
            "start": start,
            "token": self._token,
        }
        """The part of each heartbeat that says who we are."""
        self._checking = threading.Lock()
        self._on_loss: Callable[[CheckpointError], None] = lambda _: None
        self.loss: CheckpointError | None = None
        """The error to raise, once another job has taken the folder."""
        self.predecessor: dict[str, Any] = {}
        """The last heartbeat of the holder before us."""
        while not storage_errors.retry(self._try_to_acquire):
            pass  # Another job has come in between. The next try finds out whether that one is alive.
        _held[os.path.abspath(run_dir)] = self

    def on_loss(self, tell: Callable[[CheckpointError], None]) -> None:
        """Call `tell` once another job has taken the folder, on the thread that finds out."""
        self._on_loss = tell

    def check(self) -> None:
        """Raise `CheckpointError` unless this job still holds the folder."""
        with self._checking:
            if self._fd == _NO_FILE:
                raise CheckpointError(f"this job has let go of {self._dir}")
            while self.loss is None:
                file, content = _find(self._dir)
                if content is None:  # The script may have removed the file, so we make it again.
                    if self._create(file):
                        return
                elif self._token.encode() in content:
                    return
                else:
                    self.loss = CheckpointError(
                        f"another run ({_describe_holder(file)}) has taken {self._dir}, perhaps while this "
                        "one was paused, so this one ends and saves nothing more. Give each run its own dir "
                        "or name."
                    )
                    self._on_loss(self.loss)
            raise self.loss

    def beat(self, **fields: Any) -> None:
        """Write a heartbeat with `fields` in it, if we still hold the folder. This raises no disk errors."""
        with contextlib.suppress(OSError, CheckpointError):
            self.check()
            self._write_heartbeat(self._fd, **fields)

    def release(self, **fields: Any) -> None:
        """Let go of the folder. The file stays, and its last heartbeat spares the next holder the wait."""
        self.beat(**fields, released=True)
        self._switch_to(_NO_FILE)

    # Taking the lock.

    def _try_to_acquire(self) -> bool:
        """Return whether we have the lock now. False means that the file has changed, so try again."""
        file, content = _find(self._dir)
        if file.name == _FALLBACK_FILE and content is None:
            # `lock` looks like the user's file. But if it is empty, another job may have just made it, and be
            # about to write its first heartbeat.
            if _read_beginning(self._dir / FILE) == b"":
                time.sleep(0.5)
            file, content = _find(self._dir)
        if content is None:
            return self._create(file)
        if self._token.encode() in content:  # An earlier try has made the file, though it reported an error.
            file.unlink()
            return False
        is_blank = not content.strip(b"\0 ")
        if not is_blank and not _HEARTBEAT.match(content):
            raise PreemptError(
                f"{file} is not a run's lock, and we need its name. Rename it, or set another dir."
            )
        return self._take_over(file, content)

    def _take_over(self, file: Path, content: bytes) -> bool:
        """Take the lock from an earlier holder, whose last heartbeat is `content`, unless it is alive."""
        self._switch_to(_open(file))
        try:
            self.predecessor = read_json(file, strict=True) or {}
            if self._is_predecessor_alive(file):
                raise PreemptError(
                    f"{self._dir} is in use by a live run ({_describe_holder(file)}), and two would "
                    "overwrite each other's checkpoints. Stop that one, or set another dir or name."
                )
            if _read_beginning(file) != content:
                self._switch_to(_NO_FILE)
                return False
            self._replace(file)
            return True
        except BaseException:
            self._switch_to(_NO_FILE)
            raise

    def _is_predecessor_alive(self, file: Path) -> bool:
        """Judge by the flock where we can trust it, and otherwise wait for a heartbeat."""
        is_on_this_host = self.predecessor.get("host") == self._holder["host"]
        is_our_earlier_start = self._is_predecessor_our_earlier_start()
        got_flock = _flock(self._fd)
        if is_our_earlier_start:
            # Slurm restarts a job only once it is over, though a lost node may still seem to hold the flock.
            return got_flock is False and is_on_this_host
        if got_flock is False:
            return True
        if got_flock and is_on_this_host:
            return False
        # The file system has no flock, or its flock may not span the nodes.
        return _changes(file, self.predecessor)

    def _is_predecessor_our_earlier_start(self) -> bool:
        job = self._holder["job"]
        if job is None or self.predecessor.get("job") != job:
            return False
        return repeats(self._holder["start"], self.predecessor.get("start", ""))

    def _create(self, file: Path) -> bool:
        """Make the lock file, and return whether we were the first to do so."""
        try:
            self._switch_to(self._new_file(file))
        except FileExistsError:
            storage_errors.require_visible(file)  # Otherwise NFS could go on hiding the other job's file.
            return False
        return True

    def _replace(self, file: Path) -> None:
        """Put a new file in the place of the old one, so that the old holder's heartbeats go nowhere."""
        try:
            fd = self._new_file(file.with_name(f"{_FALLBACK_FILE}-{self._token}"), rename_to=file)
        except OSError as error:
            if storage_errors.is_temporary_fault(error):
                raise
            # The disk is probably full, so we reuse the old file. We do not give up, because this attempt may
            # yet make room by removing what a killed save has left.
            self._write_heartbeat(self._fd)
        else:
            self._switch_to(fd)

    def _new_file(self, file: Path, rename_to: Path | None = None) -> int:
        """Make a file with our flock and our first heartbeat, and return its descriptor."""
        fd = _open(file, os.O_CREAT | os.O_EXCL)
        try:
            _flock(fd)
            self._write_heartbeat(fd)
            if rename_to is not None:
                file.replace(rename_to)
        except OSError:
            _close(fd)
            file.unlink(missing_ok=True)
            raise
        return fd

    def _write_heartbeat(self, fd: int, **fields: Any) -> None:
        heartbeat = json.dumps({**self._holder, **fields, "at": time.time()})
        os.pwrite(fd, heartbeat.ljust(_SIZE).encode(), 0)
        os.fdatasync(fd)  # Otherwise NFS would keep the write to itself for half a minute.

    def _switch_to(self, fd: int) -> None:
        """Keep `fd` as our file from now on, and close the one before, which releases its flock."""
        old_fd = self._fd
        self._fd = fd
        if old_fd != _NO_FILE:
            _close(old_fd)


# Reading a lock file.


def _find(run_dir: Path) -> tuple[Path, bytes | None]:
    """Return the lock file to use in a folder, and its contents, which are None if it does not exist yet."""
    fallback_content = _read_beginning(run_dir / _FALLBACK_FILE)
    if fallback_content is None:
        content = _read_beginning(run_dir / FILE)
        if content is None or _HEARTBEAT.match(content):
            return run_dir / FILE, content
    return run_dir / _FALLBACK_FILE, fallback_content


def _read_beginning(file: Path) -> bytes | None:
    """Return the first bytes of a file, or None if it is missing. A link or a folder counts as empty."""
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


def _changes(file: Path, first: dict[str, Any]) -> bool:
    """Wait for the heartbeat after `first`, and return whether one comes from a holder that goes on.

    This does not wait if the writer of `first` is known to have ended.
    """
    if not first or first.get("released"):
        return False
    if "namespace" in first and process_info.state(first) in process_info.GONE:
        return False
    deadline = time.monotonic() + 3 * waits.lock_beat_s
    while time.monotonic() < deadline:
        time.sleep(0.1)
        later = read_json(file)
        if later and later != first:
            return not later.get("released")
    return False


def _describe_holder(file: Path) -> str:
    holder = read_json(file) or {}
    process = f"pid {holder.get('pid')} on {holder.get('host')}"
    if holder.get("job"):
        return f"job {holder['job']}, {process}"
    return process


# Descriptors and flocks.


def _open(file: Path, flags: int = 0) -> int:
    fd = os.open(file, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
    _open_fds.add(fd)
    return fd


def _close(fd: int) -> None:
    _open_fds.discard(fd)
    with contextlib.suppress(OSError):
        os.close(fd)


def _flock(fd: int) -> bool | None:
    """Try to get the flock, and return whether we have it.

    The result is None on a file system that has no flock, such as Lustre by default.
    """
    deadline = time.monotonic() + 2  # The holder before us may be dying at this very moment.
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


def _close_in_child() -> None:
    """A forked child shares its parent's flocks. A DataLoader worker could then hold one for a dead job."""
    while _open_fds:
        os.close(_open_fds.pop())


os.register_at_fork(after_in_child=_close_in_child)
