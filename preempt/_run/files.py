"""Small JSON files that processes on different nodes share."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt import _threads
from preempt._waits import waits
from preempt.checkpoint import storage

_STALE_S = 3600


def read_json(path: Path, *, strict: bool = False) -> dict[str, Any] | None:
    """The file's object, or None if it is missing or unreadable.

    If `strict`, a passing fault of the file system is raised: it says nothing of what the file holds.
    """
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        if strict and storage.may_pass(error):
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


def once(
    marker: Path | None, work: Callable[[], dict[str, Any]], *, unmarked_delay_s: float = 0.0
) -> dict[str, Any]:
    """Of all the processes that call this, on any node, one does `work`, and all return its result.

    It needs no store, so it serves when rank 0 is gone. If the one at work dies, another takes over. Each
    does the work itself, after `unmarked_delay_s`, if no marker can be made: twice is better than never.
    """
    if marker is None:
        return work()
    disk = _threads.Timebox()
    ours = disk.run(lambda: _claim(marker))
    if ours is None:
        time.sleep(unmarked_delay_s)
        return work()
    if not ours:
        return _await_result(marker) or once(marker.with_name(f"{marker.name}+"), work)
    heartbeat = _threads.Ticker("once", waits.marker_silence_s / 10, lambda: _show_life(marker))
    try:
        result = work()
    finally:
        heartbeat.stop()
    disk.run(lambda: write_json(marker, result))
    return result


def _claim(marker: Path) -> bool | None:
    """Whether this process has made the marker. None if nobody can."""
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if time.time() - marker.stat().st_mtime > _STALE_S:  # Slurm's job ids come round again.
                marker.unlink()
        marker.touch(exist_ok=False)
    except OSError as error:
        return False if isinstance(error, FileExistsError) and marker.is_file() else None
    return True


def _show_life(marker: Path) -> None:
    """The waiting processes see the marker grow, and so know that its maker is still at work."""
    with contextlib.suppress(OSError), marker.open("ab") as file:
        file.write(b" ")


def _await_result(marker: Path) -> dict[str, Any] | None:
    began = changed_at = time.monotonic()
    seen = b""
    while time.monotonic() - changed_at < waits.marker_silence_s:
        if (result := read_json(marker)) is not None:
            return result
        with contextlib.suppress(OSError):
            if (content := marker.read_bytes()) != seen:
                seen, changed_at = content, time.monotonic()
        time.sleep(min(0.01 + (time.monotonic() - began) / 10, 0.5))
    return None
