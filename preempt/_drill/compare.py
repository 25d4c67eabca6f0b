"""Finds the first step at which a run differs from the undisturbed one. Pure functions over traces.

A trace has one row for each step of each rank, and a row has the digests of the objects at that step (its
`parts`). `Reference` holds the undisturbed run's rows by training, rank and step. Another run's rows are
grouped by attempt and compared with those in order. A difference in a tracked object always counts. One in
an untracked object counts only in a step that updates the object. Hints never count: `diagnose` reads them.
"""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Iterator, Sequence

from preempt._drill.trace import Event, Part, by_name, only


@dataclasses.dataclass(frozen=True)
class Change:
    part: Part
    key: str
    expected: str | None
    found: str | None


@dataclasses.dataclass(frozen=True)
class TracedAttempt:
    """The steps of one attempt at one training, in order, with all ranks of a step together."""

    rows: list[Event]

    @property
    def training(self) -> str:
        return str(self.rows[0]["training"])

    @property
    def number(self) -> int:
        return int(self.rows[0]["attempt"])

    @property
    def resumed_at(self) -> int:
        return int(self.rows[0]["step"]) - 1

    def first(self, rank: int) -> Event:
        return next(row for row in self.rows if row["rank"] == rank)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    attempt: TracedAttempt
    row: Event
    changes: list[Change]
    """The significant changes. Empty if the undisturbed run has no such step."""


class Reference:
    """The undisturbed run."""

    def __init__(self, events: list[Event], ignore: Sequence[str]) -> None:
        self._ignore = ignore
        self.rows = {_row_key(row): row for row in events if row["event"] in ("step", "final")}
        self.shapes: dict[str, tuple[int, int]] = {}
        """The steps and ranks of each training."""
        for row in only("step", events):
            steps = max(row["step"], self.shapes.get(row["training"], (0, 0))[0])
            self.shapes[row["training"]] = steps, row["size"]
        self.first_steps = {row["training"]: row for row in only("step", events) if "style" in row}
        self.cut_short = {event["training"] for event in only("limit", events)}
        """The trainings that the drill ended at its step limit, before they had finished."""

    def saves_itself(self, training: str) -> bool:
        return bool(self.first_steps.get(training, {}).get("style") == "self")

    def parts(self, row: Event, step: int | None = None) -> list[Part]:
        """The undisturbed run's parts for the training and rank of `row`, at its step or at `step`."""
        key = _row_key(row) if step is None else (row["training"], row["rank"], "step", step)
        parts: list[Part] = self.rows.get(key, {}).get("parts", [])
        return parts

    def attempts(self, events: list[Event]) -> list[TracedAttempt]:
        grouped: dict[tuple[str, int], list[Event]] = {}
        for row in events:
            if row["event"] in ("step", "final"):
                grouped.setdefault((row["training"], row["attempt"]), []).append(row)
        order = (
            sorted(rows, key=lambda r: (r["step"], r["event"] == "final", r["rank"]))
            for rows in grouped.values()
        )
        return [self._renumbered(TracedAttempt(rows)) for rows in order]

    def first_mismatch(self, attempts: list[TracedAttempt]) -> Mismatch | None:
        for attempt in attempts:
            for row in attempt.rows:
                if _row_key(row) not in self.rows:
                    if row["event"] == "step" and attempt.training not in self.cut_short:
                        return Mismatch(attempt, row, [])
                elif changes := self.significant_changes(row):
                    return Mismatch(attempt, row, changes)
        return None

    def changes(self, row: Event) -> list[Change]:
        """Every difference between `row` and the undisturbed run, except those that `--ignore` names."""
        ignored = self._ignore
        return [
            change
            for change in differences(self.parts(row), row["parts"])
            if not any(_matches(change, pattern) for pattern in ignored)
        ]

    def significant_changes(self, row: Event) -> list[Change]:
        """The changes that make the run inexact."""
        earlier = by_name(self.parts(row, row["step"] - 1))

        def counts(change: Change) -> bool:
            role, name = change.part["role"], change.part["name"]
            if role != "loose":
                return role == "tracked"
            # An untracked object may be a copy that the script fills anew before each use, and then it may
            # differ between uses. So it counts only if the undisturbed run has updated it in this step.
            before = earlier[role, name]["values"].get(change.key) if (role, name) in earlier else None
            return before != change.expected

        return [change for change in self.changes(row) if counts(change)]

    def _renumbered(self, attempt: TracedAttempt) -> TracedAttempt:
        """Renumber the steps of a script that saves by itself, to match the undisturbed run's.

        It may resume from a later step than the guard knows of, and the trace has the guard's count.
        """
        if not (attempt.number and self.saves_itself(attempt.training)):
            return attempt
        first = attempt.rows[0]
        steps = range(first["step"], self.shapes[attempt.training][0] + 1)
        step = next((n for n in steps if not self.significant_changes({**first, "step": n})), first["step"])
        return TracedAttempt([{**row, "step": row["step"] + step - first["step"]} for row in attempt.rows])


def differences(expected: list[Part], found: list[Part]) -> Iterator[Change]:
    ours, theirs = by_name(expected), by_name(found)
    for key, part in (ours | theirs).items():
        if part["role"] != "tracked" and not (key in ours and key in theirs):
            continue  # A variable that one of the runs has not assigned yet.
        left, right = (side[key]["values"] if key in side else {} for side in (ours, theirs))
        for name in left | right:
            if left.get(name) != right.get(name):
                yield Change(part, name, left.get(name), right.get(name))


def _matches(change: Change, pattern: str) -> bool:
    # Brackets are part of every key, so only * and ? are special.
    pattern = pattern.replace("[", "[[]")
    return any(fnmatch.fnmatchcase(change.key, each) for each in (pattern, f"{pattern}[[]*"))


def _row_key(row: Event) -> tuple[str, int, str, int]:
    return row["training"], row["rank"], row["event"], row["step"]
