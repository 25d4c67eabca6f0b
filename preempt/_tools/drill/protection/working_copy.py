"""Makes a cheap copy of a folder: its folders and small files are copied, and the rest is linked to.

Landlock judges a write by the file that a link leads to. So a script can read through a link, and can remove
or replace the link, but cannot change the original.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path

SMALL_FILE_BYTES = 1 << 20
"""Only files up to this size are copied."""
# These two limits hold for each folder that is copied, with all below it.
_MAX_BYTES = 256 << 20
_MAX_ENTRIES = 5000
_NEVER_WRITTEN = (".git", "site-packages")
"""Folders with these names are large, and a training does not write there. So they are only linked to."""


def make(folders: list[Path], root: Path, scratch: Path) -> None:
    """Copy each of `folders` to its own path below `root`. The drill's `scratch` folder is not copied.

    The folders above them are filled with links, so that a path such as ../data still leads to its files.
    """
    above = {parent for folder in folders for parent in folder.parents}
    for folder in (*above, *folders):
        path_below(root, folder).mkdir(parents=True, exist_ok=True)
    for folder in folders:
        _copy_nearest_entries(folder, root, scratch)
    for folder in (*above, *folders):
        link_entries(folder, path_below(root, folder))


def path_below(root: Path, path: Path) -> Path:
    """Return where an absolute path lies in a tree whose top is `root`."""
    return root / path.relative_to("/")


def link_entries(folder: Path, copy: Path) -> None:
    """For each entry of `folder` that the folder `copy` lacks, add a symbolic link to the original."""
    with contextlib.suppress(PermissionError, FileNotFoundError):
        for name in set(os.listdir(folder)) - set(os.listdir(copy)):
            (copy / name).symlink_to(folder / name)


def first_entries(folder: Path, count: int) -> list[Path]:
    """Return up to `count` entries of a folder.

    The rest, which may be a dataset's millions of files, is not read.
    """
    with os.scandir(folder) as entries:
        return [Path(entry.path) for entry in itertools.islice(entries, count)]


def _copy_nearest_entries(top: Path, root: Path, scratch: Path) -> None:
    """Copy `top` level by level, until the limits on entries and bytes are reached. Link to all the rest."""
    to_copy = collections.deque([top])
    copied: list[Path] = []
    entries_left = _MAX_ENTRIES
    bytes_left = _MAX_BYTES
    while to_copy:
        folder = to_copy.popleft()
        try:
            entries = first_entries(folder, entries_left + 1)
        except OSError:
            continue
        if len(entries) > entries_left:
            continue  # The folder is too large, so its parent's copy gets one link to the whole of it.
        entries_left -= len(entries)
        path_below(root, folder).mkdir(exist_ok=True)
        copied.append(folder)
        for path in entries:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                status = path.lstat()
                if not stat.S_ISDIR(status.st_mode):
                    bytes_left -= _copy_file_or_link(path, status, path_below(root, path), bytes_left)
                elif path != scratch and path.name not in _NEVER_WRITTEN:
                    to_copy.append(path)
    for folder in copied:
        link_entries(folder, path_below(root, folder))


def _copy_file_or_link(path: Path, status: os.stat_result, copy: Path, bytes_left: int) -> int:
    """Copy a symbolic link, or a file that is small enough. Return the number of bytes that this has used."""
    if os.path.lexists(copy):  # One of the folders that we copy may lie inside another.
        return 0
    if stat.S_ISLNK(status.st_mode):
        copy.symlink_to(os.readlink(path))
        return 0
    if stat.S_ISREG(status.st_mode) and status.st_size <= min(SMALL_FILE_BYTES, bytes_left):
        shutil.copy2(path, copy)
        return status.st_size
    return 0
