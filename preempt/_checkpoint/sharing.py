"""Lets a checkpoint share a file with the one before it, by a hard link, if the contents are the same.

Only contents count. We hash the bytes that we would write, and link to the earlier file if it had that
checksum. Before the commit we also read the linked file, since it may have been damaged after it was written.
With a hard link each checkpoint has the file under a name of its own, so it stays whole when it is copied, or
when the other one is deleted.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict


class Checksum(TypedDict):
    bytes: int
    xxh3_128: str


class EarlierCheckpoint:
    """What one rank knows of the files of the newest checkpoint."""

    def __init__(self) -> None:
        self._folder = Path()
        self._sums: Mapping[str, Checksum] = {}
        self._changing: set[str] = set()
        """These were different in the last two checkpoints, so hashing them beforehand would be in vain."""
        self.shared_bytes = 0
        """What the last save has shared. The next one is likely to need no memory for a copy of that."""

    def replace_by(self, folder: Path, sums: Mapping[str, Checksum], shared_bytes: int = 0) -> None:
        self.shared_bytes = shared_bytes
        self._changing = {name for name, now in sums.items() if self._sums.get(name, now) != now}
        self._folder, self._sums = folder, sums

    def link(self, name: str, target: Path, checksum: Callable[[], Checksum]) -> Checksum | None:
        """Make `target` a link to the earlier file of this name, if that had the same `checksum`.

        Returns None if the file has to be written, as on a file system that has no hard links.
        """
        if name not in self._sums or name in self._changing:
            return None
        try:
            status = (self._folder / name).stat()
            # A link has the owner and the permissions of the earlier file. See `trust`.
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            os.link(self._folder / name, target)
        except OSError:
            return None
        if checksum() == self._sums[name]:
            return self._sums[name]
        target.unlink()
        return None
