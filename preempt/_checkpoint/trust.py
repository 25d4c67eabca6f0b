"""The one rule for loading a pickle without restrictions, which can run any code that the file names.

Such a file, and each folder of its checkpoint, must belong to this user or to root, and nobody else may be
allowed to write to it. The group's bits of a file with an ACL are its mask, so the rule covers ACLs too.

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
from preempt._checkpoint.manifest import MANIFEST, Manifest
from preempt.errors import CheckpointError

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def _parts(path: Path) -> list[Path]:
    """`path` and all that is in it. Files that were added to one of our checkpoints are never loaded."""
    if not (path / MANIFEST).is_file():
        return [path, *path.rglob("*")]
    files = [Path(name) for name in (MANIFEST, *Manifest.read(path).files)]
    inner_folders = {folder for file in files for folder in file.parents}
    return [storage_errors.require_name(path / name) for name in (*sorted(inner_folders), *files)]


def protect(path: Path) -> None:
    """Take the others' write permission from a checkpoint that we have just written."""
    for part in _parts(path):
        # Some file systems have no permissions. That matters only if a pickle is to be loaded.
        with contextlib.suppress(OSError):
            status = part.lstat()
            # A hook may have linked to a file of the user's, whose permissions are not ours to change.
            is_link = stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1)
            if status.st_mode & _WRITABLE_BY_OTHERS and not is_link:
                part.chmod(stat.S_IMODE(status.st_mode) & ~_WRITABLE_BY_OTHERS)


def objection(path: Path) -> str | None:
    """Why a checkpoint must not be loaded without restrictions, and how to mend that. None if it may be."""
    for part in _parts(path):
        status = part.stat()
        if status.st_uid not in (os.geteuid(), 0):
            return f"{part} belongs to another user. If you trust it, resume from a copy that you have made."
        if status.st_mode & _WRITABLE_BY_OTHERS:
            return (
                f"other users can write to {part}. If you trust that nobody has changed it, run: "
                f"chmod -R go-w {shlex.quote(str(path))}"
            )
    return None


def require(path: Path, what: str) -> None:
    """Call this before `what` is loaded from the checkpoint at `path` without restrictions."""
    reason = storage_errors.retry(lambda: objection(path))
    if reason is not None:
        raise CheckpointError(f"loading {what} can run code, and {reason}")
