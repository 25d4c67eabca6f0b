"""The results of a selftest. The fields of these classes are the keys that `--json` prints."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal

Result = Literal["passed", "failed", "skipped", "unfinished"]


@dataclasses.dataclass(frozen=True)
class Check:
    """One row of the report. `detail` says what happened, in words for the user."""

    name: str
    result: Result
    detail: str


@dataclasses.dataclass
class SelftestReport:
    """The checks, the measurements, and the facts about the cluster that a bug report needs."""

    where: str
    """Where the selftest ran, which is "slurm" or "local"."""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    jobs: dict[str, str] = dataclasses.field(default_factory=dict)
    """Slurm's id for each of the jobs."""
    checks: list[Check] = dataclasses.field(default_factory=list)
    save_bytes_per_s: float | None = None
    signal_to_saved_s: float | None = None
    requeue_delay_s: float | None = None
    """The shortest time from the end of a stopped attempt to the start of the next one."""
    output: dict[str, str] = dataclasses.field(default_factory=dict)
    """The last lines of output of each job that has not passed."""
    scratch: Path | None = None
    """The scratch folder, if the user has asked to keep it."""

    @property
    def exit_code(self) -> int:
        """The exit code of `preempt selftest`. A failed check counts for more than an unfinished one."""
        results = {check.result for check in self.checks}
        if "failed" in results:
            return 1
        if "unfinished" in results:
            return 3
        return 0
