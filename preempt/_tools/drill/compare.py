"""Finds the first step at which a run differs from the undisturbed one. It works on traces alone.

A trace has one row for each step of each rank, and a row has the digests of the objects at that step, which
are its `parts`. `ReferenceRun` holds the undisturbed run's rows by training, rank and step. The rows of
another run are grouped by attempt, and compared with the reference in order.

Not every difference makes a run inexact. A difference in a tracked object always does. One in an untracked
object counts only in a step that updates the object. One in a hint never counts, but `diagnose` reads it.

A plain variable may hold a duration or the like, which differs between any two runs. So once a variable has
differed with no stop before it, we call it unrepeatable and no longer compare it.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from preempt._tools.drill.coverage import TrainingCoverage
from preempt._tools.drill.trace import Event, Part, by_name, of_kind

_ROW_KINDS = ("step", "final")


@dataclasses.dataclass(frozen=True)
class DigestChange:
    """One key whose digest differs between two rows. A digest is None if that row lacks the key."""

    part: Part
    key: str
    expected: str | None
    found: str | None

    @property
    def kind(self) -> str:
        return self.part["kind"]

    @property
    def is_variable(self) -> bool:
        return self.part["kind"] == "variable"


@dataclasses.dataclass(frozen=True)
class TracedAttempt:
    """The rows of one attempt at one training. They are sorted by step, and within a step by rank."""

    rows: list[Event]

    @property
    def training(self) -> str:
        return str(self.rows[0]["training"])

    @property
    def number(self) -> int:
        """The attempt's number in its run. It is 0 unless a stop came before the attempt."""
        return int(self.rows[0]["attempt"])

    @property
    def resumed_at(self) -> int:
        """The number of steps that were done when the attempt began."""
        return int(self.rows[0]["step"]) - 1

    def first_row(self, rank: int) -> Event:
        """Return a rank's first row, which also has the facts about the attempt."""
        return next(row for row in self.rows if row["rank"] == rank)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """The first row of a run that does not agree with the undisturbed run."""

    attempt: TracedAttempt
    row: Event
    changes: list[DigestChange]
    """The changes that make the run inexact. The list is empty if the undisturbed run has no such step."""


class _RowKey(NamedTuple):
    training: str
    rank: int
    event: str
    step: int


def _key_of(row: Event) -> _RowKey:
    return _RowKey(row["training"], row["rank"], row["event"], row["step"])


class ReferenceRun:
    """The undisturbed run, with which the others are compared. `ignore` has the patterns of `--ignore`."""

    def __init__(self, events: list[Event], ignore: Sequence[str]) -> None:
        self._ignore = ignore
        self._rows = {_key_of(row): row for row in events if row["event"] in _ROW_KINDS}
        self._cut_short = {event["training"] for event in of_kind("limit", events)}
        """The trainings that the drill ended at its step limit, before they had finished."""
        steps = of_kind("step", events)
        self.first_steps = {row["training"]: row for row in steps if "style" in row}
        """One rank's first row of each training. Only such a row has the facts about the attempt."""
        self.trainings: dict[str, TrainingCoverage] = {}
        """How far each training came, in the order in which they began."""
        for row in sorted(steps, key=lambda row: row["at"]):
            self.trainings.setdefault(row["training"], TrainingCoverage()).add(row)
        for name, training in self.trainings.items():
            training.is_finished = name not in self._cut_short
        self.unrepeatable_keys: set[str] = set()
        """The keys of the variables that differ even with no stop."""

    @functools.cached_property
    def changing_keys(self) -> set[str]:
        """The keys of the untracked objects whose values the undisturbed run changes at some step."""
        first_values: dict[tuple[str, int, str], str] = {}
        changing = set()
        for row in self._rows.values():
            for key, value in _untracked_values(row["parts"]).items():
                first_value = first_values.setdefault((row["training"], row["rank"], key), value)
                if value != first_value:
                    changing.add(key)
        return changing

    def exclude_unrepeatable_variables(self, attempts: list[TracedAttempt]) -> None:
        """Stop comparing the variables that differ in these attempts. No stop may have come before them."""
        for attempt in attempts:
            for row in attempt.rows:
                self.unrepeatable_keys.update(
                    change.key for change in self.changes(row) if change.is_variable
                )

    def parts(self, row: Event, step: int | None = None) -> list[Part]:
        """Return the undisturbed run's parts for the training and rank of `row`, at its step or at `step`.

        The list is empty if the undisturbed run has no such row.
        """
        key = _key_of(row)
        if step is not None:
            key = key._replace(event="step", step=step)
        parts: list[Part] = self._rows.get(key, {}).get("parts", [])
        return parts

    def attempts(self, events: list[Event]) -> list[TracedAttempt]:
        """Group the rows of another run by attempt, in the order in which the attempts began."""
        grouped: dict[tuple[str, int], list[Event]] = {}
        for row in events:
            if row["event"] in _ROW_KINDS:
                grouped.setdefault((row["training"], row["attempt"]), []).append(row)
        attempts = []
        for rows in grouped.values():
            rows.sort(key=lambda row: (row["step"], row["event"] == "final", row["rank"]))
            attempts.append(self._renumbered(TracedAttempt(rows)))
        return attempts

    def first_mismatch(
        self, attempts: list[TracedAttempt], *, with_variables: bool = False
    ) -> Mismatch | None:
        """Return the first row that makes these attempts inexact. Plain variables count only on request."""
        for attempt in attempts:
            previous_rows: dict[int, Event] = {}
            for row in attempt.rows:
                if _key_of(row) not in self._rows:
                    # A further step is a fault only if the undisturbed training had ended by itself.
                    if row["event"] == "step" and attempt.training not in self._cut_short:
                        return Mismatch(attempt, row, [])
                    continue
                previous = previous_rows.get(row["rank"])
                changes = self._significant_changes(row, previous, with_variables=with_variables)
                if changes:
                    return Mismatch(attempt, row, changes)
                previous_rows[row["rank"]] = row
        return None

    def changes(self, row: Event) -> list[DigestChange]:
        """Return all differences of `row` from the undisturbed run that are not ignored or unrepeatable."""
        found = differences(self.parts(row), row["parts"])
        return [change for change in found if not self._is_left_out(change)]

    def _is_left_out(self, change: DigestChange) -> bool:
        """Return whether the key is unrepeatable, or the user has named it with `--ignore`."""
        if change.is_variable and change.key in self.unrepeatable_keys:
            return True
        return any(_matches(change.key, pattern) for pattern in self._ignore)

    def _significant_changes(
        self, row: Event, previous: Event | None, *, with_variables: bool
    ) -> list[DigestChange]:
        """Return the changes that make the run inexact. `previous` is this rank's last row in the attempt."""
        changes = [change for change in self.changes(row) if change.part["role"] != "hint"]
        if not changes:
            return []
        expected_before = _untracked_values(self.parts(row, row["step"] - 1))
        found_before = _untracked_values(previous["parts"]) if previous else {}

        def is_significant(change: DigestChange) -> bool:
            if change.part["role"] == "tracked":
                return True
            if change.is_variable and not with_variables:
                return False
            # An untracked object may be a copy that the script fills anew before each use, and then it may
            # differ between uses. So it counts only if one of the runs has updated it in this step.
            is_updated_in_reference = expected_before.get(change.key) != change.expected
            is_updated_here = found_before.get(change.key, change.found) != change.found
            return is_updated_in_reference or is_updated_here

        return [change for change in changes if is_significant(change)]

    def _renumbered(self, attempt: TracedAttempt) -> TracedAttempt:
        """Renumber the steps of a resumed script that saves by itself, to match the undisturbed run's.

        The trace has the guard's count of steps, but such a script may resume from a later step than the
        guard knows of. So we look for the first step of the undisturbed run that equals the attempt's first.
        """
        saves_itself = self.first_steps.get(attempt.training, {}).get("style") == "self"
        if attempt.number == 0 or not saves_itself:
            return attempt
        first = attempt.rows[0]
        shift = 0
        for step in range(first["step"], self.trainings[attempt.training].steps + 1):
            if not self._significant_changes({**first, "step": step}, None, with_variables=False):
                shift = step - first["step"]
                break
        return TracedAttempt([{**row, "step": row["step"] + shift} for row in attempt.rows])


def differences(expected: list[Part], found: list[Part]) -> Iterator[DigestChange]:
    """Yield each key whose digest differs between the parts of two rows.

    A variable that only one of the rows has is no difference. The other run has just not assigned it yet.
    """
    expected_parts = by_name(expected)
    found_parts = by_name(found)
    for name, part in (expected_parts | found_parts).items():
        is_in_both_rows = name in expected_parts and name in found_parts
        if part["role"] != "tracked" and not is_in_both_rows:
            continue
        expected_values = _values_of(expected_parts.get(name))
        found_values = _values_of(found_parts.get(name))
        for key in expected_values | found_values:
            if expected_values.get(key) == found_values.get(key):
                continue
            is_in_both_parts = key in expected_values and key in found_values
            if is_in_both_parts or part["kind"] != "variable":
                yield DigestChange(part, key, expected_values.get(key), found_values.get(key))


def _values_of(part: Part | None) -> dict[str, str]:
    """Return a part's digests. A part that a row lacks has none."""
    if part is None:
        return {}
    return part["values"]


def _matches(key: str, pattern: str) -> bool:
    """Return whether a pattern of `--ignore` matches the key, or an object that contains the key."""
    # Most keys have brackets, so a bracket stands for itself. fnmatch spells that as "[[]".
    pattern = pattern.replace("[", "[[]")
    itself_and_contents = (pattern, f"{pattern}[[]*", f"{pattern}.*")
    return any(fnmatch.fnmatchcase(key, each) for each in itself_and_contents)


def _untracked_values(parts: list[Part]) -> dict[str, str]:
    """Return the digests of all untracked parts, by key."""
    values = {}
    for part in parts:
        if part["role"] != "tracked":
            values.update(part["values"])
    return values
