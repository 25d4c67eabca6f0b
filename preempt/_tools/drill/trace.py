"""What the probes tell the drill: a file of JSON lines for each guard of each process.

    open     a guard was entered
    step     step, parts, seconds, has_weights, has_learned (the step has changed a weight), epochs (how many
             have begun); an attempt's first has `before`, the tracked parts ahead of its first batch
    final    step, parts: the tracked state once training has finished
    fired    index, step, signal
    limit    the probe is ending the run
    beyond   the run has been started again after that
    error    message: the guard has ended the script with this error
    blind    error: the probe could not read the state

All but the first have training, attempt, rank and size. A part is one object's digests.
"""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any, TypedDict

Event = dict[str, Any]


class Part(TypedDict):
    name: str
    role: str
    """tracked: must be equal. loose: found beside them, and counts once it is in use. hint: only explains."""
    kind: str
    values: dict[str, str]
    """By key: a short value as Python writes it, or else "#" and a digest."""
    is_ignored: bool
    """The script has marked it with `preempt.ignore`."""


def make_part(name: str, role: str, kind: str, values: dict[str, str], *, is_ignored: bool = False) -> Part:
    return Part(name=name, role=role, kind=kind, values=values, is_ignored=is_ignored)


def by_name(parts: list[Part]) -> dict[tuple[str, str], Part]:
    return {(part["role"], part["name"]): part for part in parts}


class TraceWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"trace-{os.urandom(6).hex()}.jsonl"

    def add(self, event: str, **fields: Any) -> None:
        # Closed each time, so that the line outlives a SIGKILL and shows on other nodes.
        with self._path.open("a") as file:
            file.write(json.dumps({"event": event, "at": time.time(), **fields}) + "\n")


class TraceReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}

    def poll(self) -> list[Event]:
        """The whole lines that are new."""
        events: list[Event] = []
        for path in self._folder.glob("trace-*.jsonl"):
            with path.open("rb") as file:
                start = file.seek(self._read.get(path, 0))
                lines, newline, _ = file.read().rpartition(b"\n")
            self._read[path] = start + len(lines) + len(newline)
            events += map(json.loads, lines.splitlines())
        return sorted(events, key=lambda event: event["at"])


def only(kind: str, events: list[Event]) -> list[Event]:
    return [event for event in events if event["event"] == kind]
