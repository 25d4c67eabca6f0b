"""The file that says what a checkpoint holds, and the names of the others."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from preempt._base import storage_errors
from preempt._checkpoint.files import Writer, checksum
from preempt._checkpoint.sharing import Checksum
from preempt.errors import CheckpointError

FORMAT = 2

MANIFEST = "preempt-manifest.json"
# A folder of our own, since `state` is just what a user's hook would call its file.
OURS = "preempt"
STATE = f"{OURS}/state.bin"
SHARD_INDEX = f"{OURS}/shards.json"
KEEP = f"{OURS}/keep"
"""A checkpoint with this file is never moved or pruned, because the user has been given its path."""


NON_FINITE = "non_finite"
"""In a manifest's `info`: the name of a weight that was NaN or infinite."""
MILESTONE = "milestone"
"""In a manifest's `info`: the checkpoint is never pruned."""
FINAL = "final"
"""In a manifest's `info`: a job's training has ended with this checkpoint. It is never pruned either."""


def rank_file(rank: int) -> str:
    return f"{OURS}/rank-{rank}.bin"


class Damaged(CheckpointError):
    """A checkpoint is not what was written. An older one may be loaded instead."""


def _digest(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    objects: list[str]
    info: dict[str, Any]
    files: dict[str, Checksum]
    links: list[str]
    format: int = FORMAT

    def write(self, folder: Path) -> None:
        # Through JSON first, so that the digest is of what a reader will see.
        fields = json.loads(json.dumps(asdict(self)))
        text = json.dumps({**fields, "xxh3_128": _digest(fields)}, indent=1)
        Writer(folder).write(MANIFEST, [f"{text}\n".encode()])

    @classmethod
    def read(cls, folder: Path) -> Manifest:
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
        if fields.pop("xxh3_128", None) != _digest(fields):
            raise Damaged(f"{path} does not match its checksum")
        return cls(**fields)

    def share(self, rank: int, size: int) -> list[str]:
        """The files that one of `size` ranks verifies, shared out by size."""
        return sorted(self.files, key=lambda name: (-self.files[name]["bytes"], name))[rank::size]

    def check_names(self, folder: Path) -> None:
        """For one rank to call. Another that does not find a file then knows that it only has to wait."""
        for name in self.files:
            if not storage_errors.exists(folder / name):
                raise Damaged(f"{folder / name} is missing")

    def verify(self, folder: Path, name: str) -> None:
        path, expected = folder / name, self.files[name]
        try:
            found = checksum(storage_errors.require_name(path))
        except IsADirectoryError:
            raise Damaged(f"{path} is missing") from None
        except OSError as error:
            raise _unreadable(path, error) from error
        if found["bytes"] != expected["bytes"]:
            raise Damaged(f"{path} has {found['bytes']} bytes instead of {expected['bytes']}")
        if found != expected:
            raise Damaged(f"{path} does not match its checksum")


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    # That is no damage. Loading an older checkpoint would hide the problem and lose work.
    return CheckpointError(f"{path} cannot be read: {error.strerror}")
