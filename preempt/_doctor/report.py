"""What the doctor says, as plain values."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]
"""An error would lose work or logs. A warning is a risk that something else covers, or an unchecked one."""
WHEN = {"preemption": "On preemption", "time_limit": "At the time limit", "scancel": "On scancel"}
DOUBTS = ("signal-unverified", "no-launch", "option-unread", "container", "unknown-partition")


@dataclasses.dataclass(frozen=True, order=True)
class TextChange:
    """Text to put in place of a stretch of the script. At one offset, the lowest `rank` comes first."""

    start: int
    rank: int
    end: int
    new: str
    adds_line: bool = False

    @classmethod
    def replace(cls, start: int, end: int, new: str) -> TextChange:
        return cls(start, 9, end, new)

    @classmethod
    def insert(cls, at: int, new: str, rank: int = 5) -> TextChange:
        return cls(at, rank, at, new)

    @classmethod
    def line(cls, at: int, new: str) -> TextChange:
        """A line of its own, before the one that starts at the offset `at`."""
        return cls(at, -2 if new.startswith("#!") else -1, at, new, adds_line=True)


@dataclasses.dataclass(frozen=True)
class Edit:
    """Whole lines to change, from line number `line`. No `old` inserts, and no `new` deletes."""

    line: int
    old: str | None
    new: str | None


@dataclasses.dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    message: str
    line: int | None = None
    changes: tuple[TextChange, ...] = ()
    edits: tuple[Edit, ...] = ()
    """The `changes` as the user sees them, filled in once those of all findings are known."""


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What an event does to the job. None is "unknown" or "does not apply"."""

    text: str
    seconds: float | None = None
    saves: bool | None = None
    comes_back: bool | None = None


@dataclasses.dataclass(frozen=True)
class Report:
    script: Path | None
    facts: dict[str, str]
    outcomes: dict[str, Prediction]
    findings: list[Finding]

    @property
    def followed(self) -> bool:
        """Whether the doctor could follow the script far enough to judge it."""
        return not any(finding.code in DOUBTS for finding in self.findings)

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)
