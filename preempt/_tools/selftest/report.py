"""What a selftest has found. `--json` prints these fields."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal

Result = Literal["passed", "failed", "skipped", "unfinished"]


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    result: Result
    detail: str


@dataclasses.dataclass
class SelftestReport:
    where: str
    """slurm or local."""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    jobs: dict[str, str] = dataclasses.field(default_factory=dict)
    checks: list[Check] = dataclasses.field(default_factory=list)
    save_bytes_per_s: float | None = None
    signal_to_saved_s: float | None = None
    requeue_delay_s: float | None = None
    output: dict[str, str] = dataclasses.field(default_factory=dict)
    """The end of what each job wrote that has not passed."""
    scratch: Path | None = None

    @property
    def exit_code(self) -> int:
        results = {check.result for check in self.checks}
        return 1 if "failed" in results else 3 if "unfinished" in results else 0
