"""What a drill has found. `--json` prints these fields."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from preempt._tools.drill.diagnose import Diagnosis
from preempt._tools.drill.reach import NotReached

EXIT_CODES = {"exact": 0, "resumes_badly": 1, "not_repeatable": 3, "not_drilled": 4}


@dataclasses.dataclass
class Disturbance:
    kind: str
    signal: str
    training: str
    step: int
    rank: int
    saved_step: int | None = None
    signal_to_saved_s: float | None = None
    exit_code: int | None = None
    resumed_at: int | None = None


@dataclasses.dataclass(frozen=True)
class Difference:
    training: str
    step: int
    rank: int
    key: str
    keys: list[str]
    """All keys that differ at that step."""
    expected: str | None
    found: str | None


@dataclasses.dataclass
class DrillReport:
    verdict: str = "not_drilled"
    message: str = ""
    seed: int = 0
    steps: int = 0
    ranks: int = 0
    compared: list[str] = dataclasses.field(default_factory=list)
    not_reached: list[NotReached] = dataclasses.field(default_factory=list)
    stops: list[Disturbance] = dataclasses.field(default_factory=list)
    difference: Difference | None = None
    cause: Diagnosis | None = None
    longest_step_s: float | None = None
    signal_to_saved_s: float | None = None
    lead_s: int | None = None
    configured_lead_s: float | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    output: str | None = None
    """The end of what the command wrote, where that explains the verdict."""
    scratch: Path | None = None
