"""Reads and writes small JSON files that processes on different nodes share."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from preempt._base import storage_errors


def read_json(path: Path, *, strict: bool = False) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if the file is missing or holds anything else.

    With `strict`, a temporary fault of the file system is raised. Use that where it would do harm to take
    such a fault for a missing file.
    """
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        if strict and storage_errors.is_temporary_fault(error):
            raise
        return None
    return data if isinstance(data, dict) else None


def write_json(path: Path, data: dict[str, Any], *, durable: bool = False) -> None:
    """Replace the file by a rename, so that no reader ever sees only a part of it.

    With `durable`, the contents are on the disk before the file gets its name.
    """
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with temporary.open("w") as file:
            json.dump(data, file)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
