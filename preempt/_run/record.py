"""The run's record: `record.jsonl`, one JSON object a line, only ever appended to.

Every event has `format`, `event`, `at` (Unix time) and `attempt` (from 0). docs/status.md lists the rest.
If the user has a file of that name, ours gets a prefix.
"""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any

from preempt._base import storage_errors
from preempt._base.log import log
from preempt._base.own_files import PREFIX
from preempt.errors import PreemptError

FORMAT = 1
FILE = "record.jsonl"
_FIRST_BYTES = b'{"format": 1, "event": "'


def read(run_dir: Path) -> list[dict[str, Any]]:
    """The run's events, oldest first. A line that a kill cut short is passed over."""
    return [event for name in (FILE, PREFIX + FILE) for event in _read_file(run_dir / name)]


def _read_file(path: Path) -> list[dict[str, Any]]:
    try:
        lines = storage_errors.retry(path.read_bytes).splitlines()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return []
    except OSError as error:
        raise PreemptError(f"{path} cannot be read: {error.strerror}.") from None
    events = []
    for line in lines:
        try:
            event = json.loads(line)
        except ValueError:
            continue
        if not isinstance(event, dict) or not isinstance(event.get("format"), int):
            continue
        if event["format"] > FORMAT:
            raise PreemptError(
                f"{path} has format {event['format']}, but this preempt reads up to {FORMAT}. "
                "Upgrade preempt-slurm."
            )
        if event.keys() >= {"event", "at", "attempt"}:
            events.append(event)
    return events


def _path_to_append(run_dir: Path) -> Path:
    plain, prefixed = run_dir / FILE, run_dir / (PREFIX + FILE)
    if prefixed.exists() or plain.is_dir():
        return prefixed
    try:
        with plain.open("rb") as file:
            first = file.read(len(_FIRST_BYTES))
    except FileNotFoundError:
        return plain
    return plain if _FIRST_BYTES.startswith(first) else prefixed


class Record:
    """Appends one attempt's events."""

    def __init__(self, run_dir: Path, attempt: int) -> None:
        self._dir = run_dir
        self._attempt = attempt
        self._warned = False

    def add(self, event: str, **fields: Any) -> None:
        """Append an event. A full disk costs the line, and must not cost the requeue."""
        line = json.dumps(
            {"format": FORMAT, "event": event, "at": time.time(), "attempt": self._attempt, **fields}
        )
        try:
            with _path_to_append(self._dir).open("a+b") as file:
                size = file.seek(0, os.SEEK_END)
                torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" * torn + line.encode() + b"\n")
        except OSError as error:
            if not self._warned:
                path = self._dir / FILE
                log.warning("%s cannot be written (%s), so the record has gaps", path, error.strerror)
            self._warned = True
