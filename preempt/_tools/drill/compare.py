"""Finds the first step at which a run differs from the undisturbed one. Pure functions over traces.

A trace has one row for each step of each rank, and a row has the digests of the objects at that step (its
`parts`). `Reference` holds the undisturbed run's rows by training, rank and step. Another run's rows are
grouped by attempt and compared with those in order. A difference in a tracked object always counts. One in
an untracked object counts only in a step that updates the object. Hints never count: `diagnose` reads them.

A plain variable may hold a duration or the like, which differs between any two runs. Such a key is called
unsteady, and is left out once it has differed with no stop before it.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections.abc import Iterator, Sequence

from preempt._tools.drill.reach import Reach
from preempt._tools.drill.trace import Event, Part, by_name, only


@dataclasses.dataclass(frozen=True)
class Change:
    part: Part
    key: str
    expected: str | None
    found: str | None

    @property
    def is_variable(self) -> bool:
        return self.part["kind"] == "variable"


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
        self.trainings: dict[str, Reach] = {}
        for row in sorted(only("step", events), key=lambda row: row["at"]):
            self.trainings.setdefault(row["training"], Reach()).add(row)
        self.first_steps = {row["training"]: row for row in only("step", events) if "style" in row}
        self.cut_short = {event["training"] for event in only("limit", events)}
        """The trainings that the drill ended at its step limit, before they had finished."""
        for name, reach in self.trainings.items():
            reach.is_finished = name not in self.cut_short
        self.unsteady: set[str] = set()

    @functools.cached_property
    def changing(self) -> set[str]:
        """The keys whose values the undisturbed run changes at some step."""
        first: dict[tuple[str, int, str], str] = {}
        found = set()
        for row in self.rows.values():
            for key, value in _values(row["parts"]).items():
                if first.setdefault((row["training"], row["rank"], key), value) != value:
                    found.add(key)
        return found

    def note_unsteady(self, attempts: list[TracedAttempt]) -> None:
        """From now on, leave out the variables that differ in these attempts, which no stop came before."""
        for attempt in attempts:
            for row in attempt.rows:
                self.unsteady.update(change.key for change in self.changes(row) if change.is_variable)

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

    def first_mismatch(self, attempts: list[TracedAttempt], *, variables: bool = False) -> Mismatch | None:
        """Plain `variables` count only if that is asked for."""
        for attempt in attempts:
            earlier: dict[int, Event] = {}
            for row in attempt.rows:
                if _row_key(row) not in self.rows:
                    if row["event"] == "step" and attempt.training not in self.cut_short:
                        return Mismatch(attempt, row, [])
                    continue
                changes = self._significant_changes(row, earlier.get(row["rank"]), variables=variables)
                if changes:
                    return Mismatch(attempt, row, changes)
                earlier[row["rank"]] = row
        return None

    def changes(self, row: Event) -> list[Change]:
        """Every difference between `row` and the undisturbed run, unless it is ignored or unsteady."""
        found = differences(self.parts(row), row["parts"])
        return [change for change in found if not self._is_left_out(change)]

    def _is_left_out(self, change: Change) -> bool:
        is_unsteady = change.is_variable and change.key in self.unsteady
        return is_unsteady or any(_matches(change, pattern) for pattern in self._ignore)

    def _significant_changes(self, row: Event, earlier: Event | None, *, variables: bool) -> list[Change]:
        """The changes that make the run inexact. `earlier` is this rank's last step in the same attempt."""
        changes = [change for change in self.changes(row) if change.part["role"] != "hint"]
        if not changes:
            return []
        expected_before = _values(self.parts(row, row["step"] - 1))
        found_before = _values(earlier["parts"]) if earlier else {}

        def counts(change: Change) -> bool:
            if change.part["role"] == "tracked":
                return True
            if change.is_variable and not variables:
                return False
            # An untracked object may be a copy that the script fills anew before each use, and then it may
            # differ between uses. So it counts only if one of the runs has updated it in this step.
            is_updated_there = expected_before.get(change.key) != change.expected
            is_updated_here = found_before.get(change.key, change.found) != change.found
            return is_updated_there or is_updated_here

        return [change for change in changes if counts(change)]

    def _renumbered(self, attempt: TracedAttempt) -> TracedAttempt:
        """Renumber the steps of a script that saves by itself, to match the undisturbed run's.

        It may resume from a later step than the guard knows of, and the trace has the guard's count.
        """
        if not (attempt.number and self.saves_itself(attempt.training)):
            return attempt
        first = attempt.rows[0]
        steps = range(first["step"], self.trainings[attempt.training].steps + 1)
        equal = (
            n for n in steps if not self._significant_changes({**first, "step": n}, None, variables=False)
        )
        step = next(equal, first["step"])
        return TracedAttempt([{**row, "step": row["step"] + step - first["step"]} for row in attempt.rows])


def differences(expected: list[Part], found: list[Part]) -> Iterator[Change]:
    ours, theirs = by_name(expected), by_name(found)
    for key, part in (ours | theirs).items():
        if part["role"] != "tracked" and not (key in ours and key in theirs):
            continue  # A variable that one of the runs has not assigned yet.
        left, right = (side[key]["values"] if key in side else {} for side in (ours, theirs))
        for name in left | right:
            is_unassigned = part["kind"] == "variable" and not (name in left and name in right)
            if left.get(name) != right.get(name) and not is_unassigned:
                yield Change(part, name, left.get(name), right.get(name))


def _matches(change: Change, pattern: str) -> bool:
    # Brackets are part of every key, so only * and ? are special.
    pattern = pattern.replace("[", "[[]")
    return any(fnmatch.fnmatchcase(change.key, each) for each in (pattern, f"{pattern}[[]*", f"{pattern}.*"))


def _values(parts: list[Part]) -> dict[str, str]:
    """Those of the untracked parts, by key."""
    untracked = (part for part in parts if part["role"] != "tracked")
    return {key: value for part in untracked for key, value in part["values"].items()}


def _row_key(row: Event) -> tuple[str, int, str, int]:
    return row["training"], row["rank"], row["event"], row["step"]
