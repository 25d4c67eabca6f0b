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
_MOST_BYTES = 256 << 20
_MOST_ENTRIES = 5000
_NEVER_WRITTEN = (".git", "site-packages")


def make(folders: list[Path], root: Path, scratch: Path) -> None:
    """Copy each of `folders` to its own path below `root`.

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
    return root / path.relative_to("/")


def link_entries(folder: Path, copy: Path) -> None:
    """Add a link to `copy` for each entry of `folder` that it lacks."""
    with contextlib.suppress(PermissionError, FileNotFoundError):
        for name in set(os.listdir(folder)) - set(os.listdir(copy)):
            (copy / name).symlink_to(folder / name)


def first_entries(folder: Path, count: int) -> list[Path]:
    """It does not list the rest, which may be the millions of files of a dataset."""
    with os.scandir(folder) as entries:
        return [Path(entry.path) for entry in itertools.islice(entries, count)]


def _copy_nearest_entries(top: Path, root: Path, scratch: Path) -> None:
    """Go through `top` level by level, until the bounds on entries and bytes are reached."""
    waiting, entries_left, bytes_left = collections.deque([top]), _MOST_ENTRIES, _MOST_BYTES
    copied: list[Path] = []
    while waiting:
        folder = waiting.popleft()
        try:
            entries = first_entries(folder, entries_left + 1)
        except OSError:
            continue
        if len(entries) > entries_left:
            continue
        entries_left -= len(entries)
        path_below(root, folder).mkdir(exist_ok=True)
        copied.append(folder)
        for path in entries:
            copy = path_below(root, path)
            with contextlib.suppress(PermissionError, FileNotFoundError):
                status = path.lstat()
                if stat.S_ISDIR(status.st_mode):
                    if path != scratch and path.name not in _NEVER_WRITTEN:
                        waiting.append(path)
                elif os.path.lexists(copy):
                    continue
                elif stat.S_ISLNK(status.st_mode):
                    copy.symlink_to(os.readlink(path))
                elif stat.S_ISREG(status.st_mode) and status.st_size <= min(SMALL_FILE_BYTES, bytes_left):
                    shutil.copy2(path, copy)
                    bytes_left -= status.st_size
    for folder in copied:
        link_entries(folder, path_below(root, folder))
