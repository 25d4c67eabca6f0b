"""The results of a drill. The fields of these classes are the keys that `--json` prints."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from preempt._tools.drill.coverage import NotReached
from preempt._tools.drill.diagnose import Diagnosis

EXIT_CODES = {"exact": 0, "resumes_badly": 1, "not_repeatable": 3, "not_drilled": 4}
"""The exit code of each verdict. The code 2 stands for bad input, as in all our commands."""


@dataclasses.dataclass
class DrillStop:
    """One stop that the drill has made, and what came of it."""

    kind: str
    signal: str
    """The name of the signal, or "request_stop()" if that was used in its place."""
    training: str
    step: int
    rank: int
    saved_step: int | None = None
    """The step that was saved in answer to the signal. It is None if nothing was, as after SIGKILL."""
    signal_to_saved_s: float | None = None
    exit_code: int | None = None
    resumed_at: int | None = None
    """The step from which the next attempt went on."""


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first place at which a run differs from the undisturbed one."""

    training: str
    step: int
    rank: int
    key: str
    """The key that is most likely to be the cause. `expected` and `found` are its digests in the two runs."""
    keys: list[str]
    """All keys that differ at that step."""
    expected: str | None
    found: str | None


@dataclasses.dataclass
class DrillReport:
    """The verdict of a drill, with all that explains it. The drill fills this in as it goes."""

    verdict: str = "not_drilled"
    """One of the keys of `EXIT_CODES`."""
    message: str = ""
    seed: int = 0
    steps: int = 0
    """The steps of the undisturbed run, summed over its trainings."""
    ranks: int = 0
    compared: list[str] = dataclasses.field(default_factory=list)
    """The names of the objects that were compared."""
    not_reached: list[NotReached] = dataclasses.field(default_factory=list)
    stops: list[DrillStop] = dataclasses.field(default_factory=list)
    difference: Difference | None = None
    cause: Diagnosis | None = None
    longest_step_s: float | None = None
    signal_to_saved_s: float | None = None
    """The longest time that a stop has taken."""
    lead_s: int | None = None
    """The `lead_s` that we recommend for these times."""
    configured_lead_s: float | None = None
    """The `lead_s` that the script has."""
    notes: list[str] = dataclasses.field(default_factory=list)
    output: str | None = None
    """The last lines that the command wrote, if they help to explain the verdict."""
    scratch: Path | None = None
    """The scratch folder, if the user has asked to keep it."""
