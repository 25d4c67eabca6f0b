"""The manifest, which lists a checkpoint's files with their checksums, and the names of our other files.

The manifest is the last file that a save writes. It also has a checksum of its own fields, so damage to any
part of a checkpoint is found before anything is loaded.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from preempt._base import storage_errors
from preempt._checkpoint.disk.files import Writer, checksum
from preempt._checkpoint.disk.hard_links import Checksum
from preempt.errors import CheckpointError

FORMAT = 2
"""The checkpoint format that we write. We also read the earlier one."""

# The names of files, relative to a checkpoint's folder.
MANIFEST = "preempt-manifest.json"
OURS = "preempt"
"""The subfolder for our files. A user's hook could well choose a name such as `state.bin` for its own."""
STATE = f"{OURS}/state.bin"
SHARD_INDEX = f"{OURS}/shards.json"
KEEP = f"{OURS}/keep"
"""A checkpoint with this file is never moved or pruned, because the user has been given its path."""

# The keys of a manifest's `info`.
NON_FINITE = "non_finite"
"""Its value is the name of a weight that was NaN or infinite."""
MILESTONE = "milestone"
"""The checkpoint is one of `keep_every_steps`, so it is never pruned."""
FINAL = "final"
"""A job's training has ended with this checkpoint, so it is never pruned."""


def rank_file(rank: int) -> str:
    """Return the name of the file with that rank's own state."""
    return f"{OURS}/rank-{rank}.bin"


class Damaged(CheckpointError):
    """A checkpoint's files are not what was written. A resume may load an older checkpoint instead."""


@dataclass(frozen=True)
class Manifest:
    """The contents of `preempt-manifest.json`. The names of the fields are the stored keys."""

    step: int
    world_size: int
    objects: list[str]
    """The names of the tracked objects."""
    info: dict[str, Any]
    """What else is known about the checkpoint, such as `FINAL` or `NON_FINITE`."""
    files: dict[str, Checksum]
    """All regular files that the save has written, except the manifest, by their relative names."""
    links: list[str]
    """The symbolic links and other special files that hooks have made. They have no checksums."""
    format: int = FORMAT

    def write(self, folder: Path) -> None:
        # The fields go through JSON first, so that we hash what a reader will see.
        fields = json.loads(json.dumps(asdict(self)))
        text = json.dumps({**fields, "xxh3_128": _hash_of_fields(fields)}, indent=1)
        Writer(folder).write(MANIFEST, [f"{text}\n".encode()])

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Return the manifest of the checkpoint in `folder`.

        Raises:
            Damaged: If the manifest is missing or has changed.
            CheckpointError: If it cannot be read, or if a newer release has written it.
        """
        path = folder / MANIFEST
        try:
            if not storage_errors.exists(path):
                raise Damaged(f"{path} is missing")
            fields = json.loads(path.read_bytes())
            version = fields["format"]
            if version > FORMAT:
                raise CheckpointError(
                    f"{folder} has checkpoint format {version}, and this version of preempt reads up to "
                    f"format {FORMAT}. Upgrade preempt-slurm."
                )
        except (FileNotFoundError, IsADirectoryError):
            raise Damaged(f"{path} is missing") from None
        except (ValueError, LookupError, TypeError):
            raise Damaged(f"{path} is garbled") from None
        except OSError as error:
            raise _unreadable(path, error) from error
        stored_hash = fields.pop("xxh3_128", None)
        if stored_hash != _hash_of_fields(fields):
            raise Damaged(f"{path} does not match its checksum")
        return cls(**fields)

    def share(self, rank: int, size: int) -> list[str]:
        """Return the files that `rank` verifies. The `size` ranks get about the same number of bytes each."""
        largest_first = sorted(self.files, key=lambda name: (-self.files[name]["bytes"], name))
        return largest_first[rank::size]

    def check_names(self, folder: Path) -> None:
        """Raise `Damaged` if a file is missing.

        One rank calls this before the ranks verify the files. If another rank then does not see a file, it
        knows that its node is only late to see it, and that it should wait.
        """
        for name in self.files:
            if not storage_errors.exists(folder / name):
                raise Damaged(f"{folder / name} is missing")

    def verify(self, folder: Path, name: str) -> None:
        """Read one file, and raise `Damaged` if it does not have its checksum."""
        path = folder / name
        expected = self.files[name]
        try:
            found = checksum(storage_errors.require_visible(path))
        except IsADirectoryError:
            raise Damaged(f"{path} is missing") from None
        except OSError as error:
            raise _unreadable(path, error) from error
        if found["bytes"] != expected["bytes"]:
            raise Damaged(f"{path} has {found['bytes']} bytes instead of {expected['bytes']}")
        if found != expected:
            raise Damaged(f"{path} does not match its checksum")


def _hash_of_fields(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    # This is not `Damaged`. The file may be fine, and loading an older checkpoint would hide the problem and
    # lose work.
    return CheckpointError(f"{path} cannot be read: {error.strerror}")
