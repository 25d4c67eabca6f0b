"""The trace, in which the probes tell the drill what has happened.

Each guard of each process appends JSON lines to a file of its own, so no lock is needed. Every event has its
kind in `event` and its time in `at`. All but "open" also have `training`, `attempt`, `rank` and `size`.

    open     A guard was entered.
    step     A step has ended. It has `step`, `parts`, `seconds`, `has_weights`, `has_learned` (whether the
             step has changed a weight) and `epochs` (how many have begun). The first step of an attempt also
             has the fields of `Probe._facts_of_attempt`.
    final    Training has finished. It has `step`, and the tracked state in `parts`.
    fired    The probe is sending the signal of a planned stop. It has `index`, `step` and `signal`.
    limit    The probe is ending the run, because it has gone far enough.
    beyond   The run has taken a step beyond its limit, because something has started it again.
    error    The guard has ended the script with the error in `message`.
    blind    The probe could not read the tracked state, because of `error`.

The events "step" and "final" are also called rows, since they are what the drill compares.
"""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any, TypedDict

Event = dict[str, Any]


class Part(TypedDict):
    """The digests of one object at one step, such as those of the model or of a loader's batches."""

    name: str
    role: str
    """How a difference in this part counts.

    A "tracked" part was given to `resume()` or is a batch, and must always be equal. A "loose" part is
    another object of the script, and must be equal in the steps that update it. A "hint" may differ, and only
    helps to explain a difference in another part.
    """
    kind: str
    """What the object is, such as "state", "batches", "rng", "model", "scheduler" or "variable"."""
    values: dict[str, str]
    """A digest for each key. It is a short value as Python writes it, or else "#" and a hash."""
    is_ignored: bool
    """Whether the script has marked the object with `preempt.ignore`."""


def make_part(name: str, role: str, kind: str, values: dict[str, str], *, is_ignored: bool = False) -> Part:
    return Part(name=name, role=role, kind=kind, values=values, is_ignored=is_ignored)


def by_name(parts: list[Part]) -> dict[tuple[str, str], Part]:
    """Index the parts by their role and name."""
    return {(part["role"], part["name"]): part for part in parts}


def of_kind(kind: str, events: list[Event]) -> list[Event]:
    """Return the events of one kind, such as "step"."""
    return [event for event in events if event["event"] == kind]


class TraceWriter:
    """Appends events to a new trace file in a run's folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"trace-{os.urandom(6).hex()}.jsonl"

    def add(self, event: str, **fields: Any) -> None:
        # The file is closed each time, so that the line survives a SIGKILL and is seen on other nodes.
        with self._path.open("a") as file:
            file.write(json.dumps({"event": event, "at": time.time(), **fields}) + "\n")


class TraceReader:
    """Reads all trace files in a run's folder, while they are still being written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes_read: dict[Path, int] = {}

    def poll(self) -> list[Event]:
        """Return the events that are new since the last call, in order of time."""
        events: list[Event] = []
        for path in self._folder.glob("trace-*.jsonl"):
            start = self._bytes_read.get(path, 0)
            with path.open("rb") as file:
                file.seek(start)
                # A line with no newline yet is still being written. The next call reads it.
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            self._bytes_read[path] = start + len(whole_lines) + len(newline)
            events += map(json.loads, whole_lines.splitlines())
        return sorted(events, key=lambda event: event["at"])
