"""Guesses which paths a command will use, so that the copy-on-write view can prepare them.

No file's safety depends on these guesses. Where one is missing, the command may fail to read or write.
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
    """The working folder, and the paths that the command, the environment and the nearby sources name.

    A path that does not exist yet gives its nearest parent that does. Looking at a path also makes an
    automounter mount it, which cannot happen later, inside the view.
    """
    words = [".", *(word.rpartition("=")[2] for word in command)]
    words += [value for value in os.environ.values() if value.startswith("/") and os.pathsep not in value]
    for path in {*map(Path, words), *nearest_entries(Path.cwd())}:
        with contextlib.suppress(OSError):
            if path.is_symlink():
                words.append(str(path))
            if path.suffix in _SOURCE_SUFFIXES and path.is_file() and path.stat().st_size <= SMALL_FILE_BYTES:
                words += _ABSOLUTE_PATH.findall(path.read_text(errors="replace"))
    paths = {Path(os.path.realpath(word)) for word in set(words)}
    return list({next(filter(os.path.exists, (path, *path.parents))) for path in paths})


def nearest_entries(start: Path) -> list[Path]:
    """`start`, and the first few hundred entries below it, level by level."""
    found, waiting = [start], collections.deque([start])
    while waiting and len(found) < _ENTRIES_TO_SEARCH:
        with contextlib.suppress(OSError):
            entries = first_entries(waiting.popleft(), _ENTRIES_TO_SEARCH)
            found += entries
            waiting += [path for path in entries if not path.is_symlink()]
    return found
