"""Decides whether a checkpoint's pickles may be loaded without restrictions, which can run any code.

Our own files never need that. But `preempt.pickled` objects and the files of some frameworks do. The rule is
that the checkpoint's files and folders must belong to this user or to root, and that nobody else may write to
them. The rule also covers ACLs, because the group's permission bits of a file with an ACL are its mask.

The folders above the checkpoint do not count, because many clusters make all of them writable for the group.
Someone who may write there can put another checkpoint in the place of ours, but that one has another owner.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import stat
from pathlib import Path

from preempt._base import storage_errors
from preempt._checkpoint.disk.manifest import MANIFEST, Manifest
from preempt.errors import CheckpointError

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def protect(path: Path) -> None:
    """Remove the write permission of the group and of others from what we have just written at `path`."""
    for entry in _entries_to_check(path):
        # Some file systems have no permissions. That matters only if a pickle is to be loaded.
        with contextlib.suppress(OSError):
            status = entry.lstat()
            # A hook may have linked to a file of the user's, whose permissions are not ours to change.
            if status.st_mode & _WRITABLE_BY_OTHERS and not _is_link(status):
                entry.chmod(stat.S_IMODE(status.st_mode) & ~_WRITABLE_BY_OTHERS)


def objection(path: Path) -> str | None:
    """Return why `path` must not be loaded without restrictions and how to fix that, or None if it may be."""
    for entry in _entries_to_check(path):
        status = entry.stat()
        if status.st_uid not in (os.geteuid(), 0):
            return f"{entry} belongs to another user. If you trust it, resume from a copy that you have made."
        if status.st_mode & _WRITABLE_BY_OTHERS:
            return (
                f"other users can write to {entry}. If you trust that nobody has changed it, run: "
                f"chmod -R go-w {shlex.quote(str(path))}"
            )
    return None


def require(path: Path, what: str) -> None:
    """Raise `CheckpointError` unless the checkpoint at `path` may be loaded without restrictions.

    Call this just before such a load. `what` names the things to be loaded, for the message.
    """
    reason = storage_errors.retry(lambda: objection(path))
    if reason is not None:
        raise CheckpointError(f"loading {what} can run code, and {reason}")


def _entries_to_check(path: Path) -> list[Path]:
    """Return `path` and the files and folders in it.

    For one of our checkpoints, these are only the entries in its manifest. We never load files that were
    added later, so their permissions do not matter.
    """
    if not (path / MANIFEST).is_file():
        return [path, *path.rglob("*")]
    files = [Path(name) for name in (MANIFEST, *Manifest.read(path).files)]
    folders = {folder for file in files for folder in file.parents}  # This includes `.` for `path` itself.
    return [storage_errors.require_visible(path / name) for name in (*sorted(folders), *files)]


def _is_link(status: os.stat_result) -> bool:
    """Return whether this is a symbolic link, or a file that has a hard link elsewhere."""
    if stat.S_ISLNK(status.st_mode):
        return True
    return stat.S_ISREG(status.st_mode) and status.st_nlink > 1
