"""The faults of a shared file system that pass by themselves, and how to wait them out."""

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
"""Before each further try."""


class StorageError(CheckpointError):
    """A fault of the file system, which another try may not meet."""


def may_pass(error: BaseException | None) -> bool:
    """Whether such a fault is behind `error`."""
    return faults.of_error(error) in (Fault.FILE_SYSTEM, Fault.UNCLEAR_IO)


def retry(work: Callable[[], _T]) -> _T:
    """The result of `work`, which is tried again after each passing fault, for half a minute."""
    for number, pause_s in enumerate(PAUSES_S):
        try:
            return work()
        except Exception as error:
            if not may_pass(error):
                raise
            if number == 0:
                log.warning("trying again after a fault of the file system: %s", error)
        time.sleep(pause_s)
    return work()


def is_visible(path: Path) -> bool:
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def wait_for_name(path: Path) -> bool:
    """Wait for a path that is known to exist, and return whether this node has come to see it.

    An NFS client remembers for up to a minute that a name was missing.
    """
    deadline = time.monotonic() + waits.shared_folder_s
    while not is_visible(path):
        if time.monotonic() > deadline:
            return False
        # Listing a folder makes NFS ask whether it has changed, and then forget the names that it lacked.
        next((os.listdir(parent) for parent in path.parents if parent.is_dir()), None)
        time.sleep(0.1)
    return True


def require_name(path: Path) -> Path:
    if not wait_for_name(path):
        raise CheckpointError(f"{path} exists, but has not shown on this node in {waits.shared_folder_s:g} s")
    return path


def exists(path: Path) -> bool:
    """Goes by the folder's listing, which has a name even while a look-up still says that it is missing."""
    if is_visible(path):
        return True
    if not (exists(path.parent) and path.parent.is_dir() and path.name in os.listdir(path.parent)):
        return False
    require_name(path)
    return True
