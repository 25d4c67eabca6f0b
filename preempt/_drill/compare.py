"""Finds the first step at which a run leaves the undisturbed one. Pure functions over traces."""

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
class Leg:
    """The steps of one attempt at one training, in order, with all ranks of a step together."""

    rows: list[Event]

    @property
    def training(self) -> str:
        return str(self.rows[0]["training"])

    @property
    def attempt(self) -> int:
        return int(self.rows[0]["attempt"])

    @property
    def resumed_at(self) -> int:
        return int(self.rows[0]["step"]) - 1

    def first(self, rank: int) -> Event:
        return next(row for row in self.rows if row["rank"] == rank)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    leg: Leg
    row: Event
    changes: list[Change]
    """Those that count. None means that the undisturbed run has no such step."""


class Reference:
    """The undisturbed run."""

    def __init__(self, events: list[Event], ignore: Sequence[str]) -> None:
        self._ignore = ignore
        self.rows = {_place(row): row for row in events if row["event"] in ("step", "final")}
        self.shapes: dict[str, tuple[int, int]] = {}
        """The steps and ranks of each training."""
        for row in only("step", events):
            steps = max(row["step"], self.shapes.get(row["training"], (0, 0))[0])
            self.shapes[row["training"]] = steps, row["size"]
        self.firsts = {row["training"]: row for row in only("step", events) if "style" in row}
        self.cut_short = {event["training"] for event in only("limit", events)}

    def saves_itself(self, training: str) -> bool:
        return bool(self.firsts.get(training, {}).get("style") == "self")

    def parts(self, row: Event, step: int | None = None) -> list[Part]:
        """The undisturbed run's parts at the place of `row`, or on its rank at another step."""
        place = _place(row) if step is None else (row["training"], row["rank"], "step", step)
        parts: list[Part] = self.rows.get(place, {}).get("parts", [])
        return parts

    def legs(self, events: list[Event]) -> list[Leg]:
        grouped: dict[tuple[str, int], list[Event]] = {}
        for row in events:
            if row["event"] in ("step", "final"):
                grouped.setdefault((row["training"], row["attempt"]), []).append(row)
        order = (
            sorted(rows, key=lambda r: (r["step"], r["event"] == "final", r["rank"]))
            for rows in grouped.values()
        )
        return [self._aligned(Leg(rows)) for rows in order]

    def first_mismatch(self, legs: list[Leg]) -> Mismatch | None:
        for leg in legs:
            for row in leg.rows:
                if _place(row) not in self.rows:
                    if row["event"] == "step" and leg.training not in self.cut_short:
                        return Mismatch(leg, row, [])
                elif changes := self.decisive(row):
                    return Mismatch(leg, row, changes)
        return None

    def changes(self, row: Event) -> list[Change]:
        """All that differs in `row`, whether it counts or not."""
        ignored = self._ignore
        return [
            change
            for change in differences(self.parts(row), row["parts"])
            if not any(_matches(change, pattern) for pattern in ignored)
        ]

    def decisive(self, row: Event) -> list[Change]:
        earlier = by_name(self.parts(row, row["step"] - 1))

        def counts(change: Change) -> bool:
            role, name = change.part["role"], change.part["name"]
            if role != "loose":
                return role == "tracked"
            # A copy that is filled afresh before each use may differ in between. What is lost differs
            # even when it has just been updated.
            before = earlier[role, name]["values"].get(change.key) if (role, name) in earlier else None
            return before != change.expected

        return [change for change in self.changes(row) if counts(change)]

    def _aligned(self, leg: Leg) -> Leg:
        """A script that saves by itself may go on from a later step than the guard has been told of."""
        if not (leg.attempt and self.saves_itself(leg.training)):
            return leg
        first = leg.rows[0]
        steps = range(first["step"], self.shapes[leg.training][0] + 1)
        step = next((n for n in steps if not self.decisive({**first, "step": n})), first["step"])
        return Leg([{**row, "step": row["step"] + step - first["step"]} for row in leg.rows])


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


def _place(row: Event) -> tuple[str, int, str, int]:
    return row["training"], row["rank"], row["event"], row["step"]
