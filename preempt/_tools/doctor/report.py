"""What the doctor says, as plain values."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]
"""An error would lose work or logs. A warning is a risk that something else covers, or an unchecked one."""
WHEN = {"preemption": "On preemption", "time_limit": "At the time limit", "scancel": "On scancel"}
DOUBTS = (
    "not-followed", "no-launch", "no-guard", "signal-unverified", "option-unread", "container",
    "unknown-partition",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, order=True)
class TextChange:
    """Text to put in place of a stretch of one line, or else a new line to put before the one at `start`."""

    start: int
    end: int
    new: str
    adds_line: bool = False


@dataclasses.dataclass(frozen=True)
class Edit:
    """A whole line to change. With no `old`, the new line goes before the line of that number."""

    line: int
    old: str | None
    new: str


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
        return not any(finding.code in DOUBTS and finding.severity != "note" for finding in self.findings)

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)
