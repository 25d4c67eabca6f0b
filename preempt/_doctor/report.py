"""What the doctor says, as plain values. Their fields are the keys of `--json`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]
"""An error would lose work or logs. A warning is a risk that something else covers, or an unchecked one."""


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
    edits: tuple[Edit, ...] = ()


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

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)
