"""Writes a damaged file of frozen weights again, from the weights that the resumed script has built.

All checkpoints of a run may share that file, so an older one is no help. But a script usually loads its
frozen weights by itself before it resumes. If those have the checksum that the manifest names, they are the
very bytes that were lost.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from preempt._base.log import log
from preempt._checkpoint import trust
from preempt._checkpoint.files import checksum_of_parts, write_parts
from preempt._checkpoint.manifest import Damaged, Manifest
from preempt._checkpoint.state import Capture, Tracked
from preempt.errors import CheckpointError


def mend(path: Path, tracked: Tracked, rank: int) -> bool:
    """Returns whether this rank has mended any of its files. Collective if a `state_dict` is."""
    capture = Capture(tracked, None, trial=True)
    archives = [capture.own_archive(rank, {}), *([capture.shared_archive()] if rank == 0 else [])]
    ours = [file for archive in archives for file in archive.shared_files]
    is_mended = False
    with contextlib.suppress(CheckpointError, OSError):  # The checkpoint then stays damaged.
        manifest = Manifest.read(path)
        for file in ours:
            checksum = checksum_of_parts(file.parts())
            # A frozen copy of a frozen model has files with the same bytes.
            for name in (name for name, listed in manifest.files.items() if listed == checksum):
                if not _is_whole(manifest, path, name):
                    write_parts(file.parts(), path / name)
                    trust.protect(path / name)
                    log.warning("%s was damaged, and has been written again from this script", path / name)
                    is_mended = True
    return is_mended


def _is_whole(manifest: Manifest, path: Path, name: str) -> bool:
    if not (path / name).exists():
        return False
    try:
        manifest.verify(path, name)
    except Damaged:
        return False
    return True
