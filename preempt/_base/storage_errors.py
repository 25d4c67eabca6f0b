"""Waits out the two kinds of temporary trouble that a shared file system has.

First, a call can fail while a server restarts or is overloaded. `retry` makes the call again.

Second, a file that one node has made can stay invisible on another. An NFS client remembers for up to a
minute that a name was missing, and does not ask the server again. `wait_until_visible` and `exists` get
around that.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from preempt._base import faults
from preempt._base.faults import Fault
from preempt._base.log import log
from preempt._base.waits import waits
from preempt.errors import CheckpointError

_T = TypeVar("_T")

PAUSES_S = [0.1, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0]
"""The pauses between the tries of `retry`. They add up to half a minute."""


class StorageError(CheckpointError):
    """A temporary fault of the file system. Another try may succeed."""


def is_temporary_fault(error: BaseException | None) -> bool:
    """Whether a temporary fault of the file system may have caused `error`. A full disk is not temporary."""
    return faults.of_error(error) in (Fault.FILE_SYSTEM, Fault.UNCLEAR_IO)


def retry(work: Callable[[], _T]) -> _T:
    """Return the result of `work()`, and call it again after each temporary fault of the file system.

    Any other error is raised at once, and so is the error of the last try.
    """
    for number, pause_s in enumerate(PAUSES_S):
        try:
            return work()
        except Exception as error:
            if not is_temporary_fault(error):
                raise
            if number == 0:
                log.warning("trying again after a fault of the file system: %s", error)
        time.sleep(pause_s)
    return work()


def is_visible(path: Path) -> bool:
    """Whether this node sees `path` now. Unlike `Path.exists`, this raises if the file system fails."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def wait_until_visible(path: Path) -> bool:
    """Wait for a path that is known to exist, and return whether this node has come to see it."""
    deadline = time.monotonic() + waits.shared_folder_s
    while not is_visible(path):
        if time.monotonic() > deadline:
            return False
        _list_nearest_parent(path)
        time.sleep(0.1)
    return True


def _list_nearest_parent(path: Path) -> None:
    """Listing a folder makes NFS ask whether it has changed, and then forget which names it lacked."""
    for parent in path.parents:
        if parent.is_dir():
            os.listdir(parent)
            return


def require_visible(path: Path) -> Path:
    """Like `wait_until_visible`, but return `path`, and raise `CheckpointError` if it does not appear."""
    if not wait_until_visible(path):
        raise CheckpointError(f"{path} exists, but has not shown on this node in {waits.shared_folder_s:g} s")
    return path


def exists(path: Path) -> bool:
    """Whether `path` exists, even if another node has only just made it. If so, it is visible afterwards.

    This goes by the folder's listing, which has a new name even while a look-up says that it is missing.
    """
    if is_visible(path):
        return True
    if not exists(path.parent) or not path.parent.is_dir():
        return False
    if path.name not in os.listdir(path.parent):
        return False
    require_visible(path)
    return True
