"""Guesses which paths a command will use, so that the copy-on-write view can prepare them.

No file's safety depends on these guesses. If we miss a path, the command may only fail to read or write
there.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from preempt._tools.drill.protection.working_copy import SMALL_FILE_BYTES, first_entries

_ENTRIES_TO_SEARCH = 300
_SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")
_ABSOLUTE_PATH = re.compile(r"""(?<=[\s"'=])/\w[\w./-]+""")


def likely_paths(command: Sequence[str]) -> list[Path]:
    """Return the working folder, and the paths that the command, the environment and nearby code name.

    For a path that does not exist yet, the list has its nearest parent that does. Looking at a path also
    makes an automounter mount it. That cannot happen later, inside the view.
    """
    names = ["."]
    names += [word.rpartition("=")[2] for word in command]  # This takes the path out of `--out=PATH`.
    for value in os.environ.values():
        if value.startswith("/") and os.pathsep not in value:
            names.append(value)

    for path in {*map(Path, names), *nearest_entries(Path.cwd())}:
        with contextlib.suppress(OSError):
            if path.is_symlink():  # It may lead to another file system.
                names.append(str(path))
            if _is_small_source_file(path):
                names += _ABSOLUTE_PATH.findall(path.read_text(errors="replace"))

    paths = {Path(os.path.realpath(name)) for name in set(names)}
    return list({_nearest_existing(path) for path in paths})


def _is_small_source_file(path: Path) -> bool:
    if path.suffix not in _SOURCE_SUFFIXES:
        return False
    return path.is_file() and path.stat().st_size <= SMALL_FILE_BYTES


def _nearest_existing(path: Path) -> Path:
    """Return an absolute path itself if it exists, or else the nearest of its parents that does."""
    while not os.path.exists(path):
        path = path.parent
    return path


def nearest_entries(start: Path) -> list[Path]:
    """Return `start` and the first few hundred files and folders below it, level by level."""
    found = [start]
    to_list = collections.deque([start])
    while to_list and len(found) < _ENTRIES_TO_SEARCH:
        with contextlib.suppress(OSError):  # The entry may be a file, or a folder that we may not list.
            entries = first_entries(to_list.popleft(), _ENTRIES_TO_SEARCH)
            found += entries
            to_list += [path for path in entries if not path.is_symlink()]
    return found
