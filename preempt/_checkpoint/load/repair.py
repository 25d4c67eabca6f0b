"""Repairs a damaged file of frozen weights, from the weights that the resumed script has built.

All checkpoints of a run may share that file through hard links, so an older checkpoint is no help. But a
script usually loads its frozen weights by itself before it calls `resume()`. If those weights have the
checksum that the manifest lists, they are exactly the bytes that were lost, and we write the file again.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from preempt._base.log import log
from preempt._checkpoint.disk import trust
from preempt._checkpoint.disk.files import checksum_of_parts, write_parts
from preempt._checkpoint.disk.manifest import Damaged, Manifest
from preempt._checkpoint.formats.archive import FileContents
from preempt._checkpoint.save.capture import Capture
from preempt._checkpoint.tracking.tracked import Tracked
from preempt.errors import CheckpointError


def repair(path: Path, tracked: Tracked, rank: int) -> bool:
    """Repair those files of the checkpoint at `path` that this rank can, and return whether there were any.

    This is a collective if the `state_dict` of any object is one.
    """
    files = _files_of_frozen_weights(tracked, rank)
    has_repaired = False
    with contextlib.suppress(CheckpointError, OSError):  # The checkpoint then stays damaged.
        manifest = Manifest.read(path)
        for file in files:
            checksum = checksum_of_parts(file.parts())
            # Several files can have the same bytes, if the script has a frozen copy of a frozen model.
            names = [name for name, expected in manifest.files.items() if expected == checksum]
            for name in names:
                if not _is_intact(manifest, path, name):
                    write_parts(file.parts(), path / name)
                    trust.protect(path / name)
                    log.warning("%s was damaged, and has been written again from this script", path / name)
                    has_repaired = True
    return has_repaired


def _files_of_frozen_weights(tracked: Tracked, rank: int) -> list[FileContents]:
    """Return the linkable files that this rank would write if it saved now."""
    capture = Capture(tracked, None, trial=True)
    files = capture.own_archive(rank, {}).linkable_files
    if rank == 0:
        files += capture.shared_archive().linkable_files
    return files


def _is_intact(manifest: Manifest, path: Path, name: str) -> bool:
    if not (path / name).exists():  # `verify` would wait for a missing file to appear.
        return False
    try:
        manifest.verify(path, name)
    except Damaged:
        return False
    return True
