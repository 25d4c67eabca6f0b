"""The doctor's report, as plain values. Most of their fields are keys that `--json` prints."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]
"""An error would lose work or logs.

A warning is a risk that something else covers, or that we cannot check.
"""
EVENT_LABELS = {"preemption": "On preemption", "time_limit": "At the time limit", "scancel": "On scancel"}
"""The three events whose outcomes the doctor predicts, each with its label in the printed report."""
_CODES_OF_DOUBT = (
    "not-followed", "no-launch", "no-guard", "signal-unverified", "option-unread", "container",
    "unknown-partition",
)  # fmt: skip
"""A warning or an error with one of these codes means that we cannot call the script safe."""


@dataclasses.dataclass(frozen=True, order=True)
class TextChange:
    """New text for the characters from the offset `start` up to `end`, which must be on one line."""

    start: int
    end: int
    new: str
    adds_line: bool = False
    """If this is set, `new` is a whole line, and goes before the line that begins at `start`."""


@dataclasses.dataclass(frozen=True)
class Edit:
    """A whole line to change. If `old` is None, the new line goes before the line with this number."""

    line: int
    old: str | None
    new: str


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem in a script, with the changes that would solve it if we know them."""

    severity: Severity
    code: str
    """The kind of problem, such as "no-signal". docs/doctor.md lists the codes."""
    message: str
    line: int | None = None
    changes: tuple[TextChange, ...] = ()
    edits: tuple[Edit, ...] = ()
    """The `changes` as the user sees them.

    They are filled in last, since several findings may change one line.
    """


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What an event does to the job. A field is None if it is unknown or does not apply."""

    text: str
    seconds: float | None = None
    """How long the job has to finish its step and save."""
    saves: bool | None = None
    comes_back: bool | None = None


@dataclasses.dataclass(frozen=True)
class DoctorReport:
    """All that the doctor has to say about one script."""

    script: Path | None
    facts: dict[str, str]
    """What the doctor has read or assumed, by label."""
    outcomes: dict[str, Prediction]
    """One prediction for each key of `EVENT_LABELS`."""
    findings: list[Finding]

    @property
    def followed(self) -> bool:
        """Whether the doctor could follow the script far enough to judge it."""
        return serious_codes(self.findings).isdisjoint(_CODES_OF_DOUBT)

    def count(self, severity: Severity) -> int:
        return len([finding for finding in self.findings if finding.severity == severity])


def serious_codes(findings: list[Finding]) -> set[str]:
    """Return the codes of the errors and warnings."""
    return {finding.code for finding in findings if finding.severity != "note"}
