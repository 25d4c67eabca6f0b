"""Lets a checkpoint share a file with the checkpoint before it, by a hard link, if the contents are the same.

This is how frozen weights are written only once. We hash the bytes that we would write, and link to the
earlier file if it had that checksum. So a change is found however it was made. Before the commit, the
`Writer` also reads the linked file, since that may have been damaged after it was written.

With a hard link, each checkpoint has the file under a name of its own. So a checkpoint stays complete when it
is copied, or when the other one is deleted.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict


class Checksum(TypedDict):
    """The size and the hash of a file, as the manifest stores them."""

    bytes: int
    xxh3_128: str


class EarlierCheckpoint:
    """What one rank knows about the files of the newest checkpoint, which the next save may link to."""

    def __init__(self) -> None:
        self._folder = Path()
        self._checksums: Mapping[str, Checksum] = {}
        self._changing: set[str] = set()
        """The files that differed between the last two checkpoints. Hashing them first would waste time."""
        self.shared_bytes = 0
        """The bytes that the last save has linked. The next save will probably need no copy of as many."""

    def replace_by(self, folder: Path, sums: Mapping[str, Checksum], shared_bytes: int = 0) -> None:
        """Note that the checkpoint in `folder`, with files of these checksums, is now the newest one."""
        self._changing = {
            name for name, new in sums.items() if name in self._checksums and self._checksums[name] != new
        }
        self._folder = folder
        self._checksums = sums
        self.shared_bytes = shared_bytes

    def link(self, name: str, target: Path, checksum: Callable[[], Checksum]) -> Checksum | None:
        """Make `target` a link to the earlier file of this name, if that has the same contents.

        `checksum` hashes the contents that we would write. That is slow, so we call it only once we know that
        a link can be made.

        Returns the checksum if there is a link now. Returns None if the caller has to write the file, as on a
        file system that has no hard links.
        """
        if name not in self._checksums or name in self._changing:
            return None
        earlier_file = self._folder / name
        try:
            if not _is_private(earlier_file):
                return None
            os.link(earlier_file, target)
        except OSError:
            return None
        if checksum() == self._checksums[name]:
            return self._checksums[name]
        target.unlink()
        return None


def _is_private(path: Path) -> bool:
    """Return whether the file belongs to this user, and nobody else may write to it.

    A link has the owner and the permissions of the earlier file, and the new checkpoint must pass `trust`.
    """
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
