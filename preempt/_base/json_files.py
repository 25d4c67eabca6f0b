"""Small JSON files that processes on different nodes share."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from preempt._base import storage_errors


def read_json(path: Path, *, strict: bool = False) -> dict[str, Any] | None:
    """The file's object, or None if it is missing or unreadable.

    If `strict`, a passing fault of the file system is raised: it says nothing of what the file holds.
    """
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        if strict and storage_errors.may_pass(error):
            raise
        return None
    return data if isinstance(data, dict) else None


def write_json(path: Path, data: dict[str, Any], *, durable: bool = False) -> None:
    """Replace the file in one step, so that no reader sees a part of it."""
    staged = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with staged.open("w") as file:
            json.dump(data, file)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
