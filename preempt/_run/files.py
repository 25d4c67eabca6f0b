"""Small JSON files that processes on different nodes share."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_STALE_S = 3600


def read_json(path: Path) -> dict[str, Any] | None:
    """The file's object, or None if it is missing or unreadable."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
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


def once(marker: Path | None, work: Callable[[], dict[str, Any]], patience_s: float = 75.0) -> dict[str, Any]:
    """Of all the processes that call this, on any node, one does `work`, and all return its result.

    It needs no store, so it serves when rank 0 is gone. Each does the work itself if the marker cannot
    be made, or if the one that made it dies: doing it twice is better than never.
    """
    if marker is None:
        return work()
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if time.time() - marker.stat().st_mtime > _STALE_S:  # Slurm's job ids come round again.
                marker.unlink()
        marker.touch(exist_ok=False)
    except FileExistsError:
        began = time.monotonic()
        while (waited := time.monotonic() - began) < patience_s:
            if (result := read_json(marker)) is not None:
                return result
            time.sleep(min(0.01 + waited / 10, 0.5))
    except OSError:
        return work()
    result = work()
    with contextlib.suppress(OSError):
        write_json(marker, result)
    return result
