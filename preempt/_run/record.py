"""The run's record, `record.jsonl`. It has one JSON object on each line, and is only ever appended to.

Every event has the keys `format`, `event`, `at` (Unix time) and `attempt` (counted from 0). `docs/status.md`
lists the other keys. If the user has a file of the same name, ours is `preempt-record.jsonl`.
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
"""Our file begins like this, which tells it from a file of the user's."""


def read(run_dir: Path) -> list[dict[str, Any]]:
    """Return the run's events, oldest first. A line that a kill has cut short is skipped.

    Raises `PreemptError` if the record cannot be read, or was written by a newer release.
    """
    return _read_file(run_dir / FILE) + _read_file(run_dir / (PREFIX + FILE))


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
            continue  # The line is not one of ours.
        if event["format"] > FORMAT:
            raise PreemptError(
                f"{path} has format {event['format']}, but this preempt reads up to {FORMAT}. "
                "Upgrade preempt-slurm."
            )
        if event.keys() >= {"event", "at", "attempt"}:
            events.append(event)
    return events


class Record:
    """Appends the events of one attempt to the record."""

    def __init__(self, run_dir: Path, attempt: int) -> None:
        self._dir = run_dir
        self._attempt = attempt
        self._has_warned = False

    def add(self, event: str, **fields: Any) -> None:
        """Append an event. If the disk is full we only warn, since an error here would cost the requeue."""
        entry = {"format": FORMAT, "event": event, "at": time.time(), "attempt": self._attempt, **fields}
        line = json.dumps(entry).encode() + b"\n"
        try:
            _append(_path_to_append(self._dir), line)
        except OSError as error:
            if not self._has_warned:
                path = self._dir / FILE
                log.warning("%s cannot be written (%s), so the record has gaps", path, error.strerror)
            self._has_warned = True


def _path_to_append(run_dir: Path) -> Path:
    """Return the record's path. It has the prefix if the plain name is, or once was, taken by the user."""
    plain = run_dir / FILE
    prefixed = run_dir / (PREFIX + FILE)
    if prefixed.exists() or plain.is_dir():
        return prefixed
    try:
        with plain.open("rb") as file:
            beginning = file.read(len(_FIRST_BYTES))
    except FileNotFoundError:
        return plain
    # A kill may have cut our first line short, so a part of the usual beginning is enough.
    is_ours = _FIRST_BYTES.startswith(beginning)
    return plain if is_ours else prefixed


def _append(path: Path, line: bytes) -> None:
    with path.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        last_line_is_cut_short = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        if last_line_is_cut_short:
            line = b"\n" + line
        file.write(line)
