"""What the drill tells the probes of one run: where to send signals, and where to end the run.

The drill writes the instructions to a file in the run's folder before it starts the command. An environment
variable tells the probes where that folder is.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

STOP_KINDS = ("warning", "SIGTERM", "SIGKILL")
"""The ways to stop a run, in the order in which the drill uses them."""
FOLDER_VARIABLE = "_PREEMPT_DRILL"
"""The environment variable that names the folder of the current run."""
JOB_FOLDER = "job"
"""This folder, inside a run's folder, takes the place of a batch job's folder. The checkpoints go there."""
_FILE = "orders.json"


@dataclasses.dataclass(frozen=True)
class PlannedStop:
    """A signal that one rank sends to itself at one step."""

    kind: str
    """One of `STOP_KINDS`."""
    training: str
    """The name of the training's folder. A command may run several trainings, one after the other."""
    step: int
    rank: int


@dataclasses.dataclass(frozen=True)
class ProbeInstructions:
    """The instructions for one run, which hold for all its starts and ranks.

    The first run has no `limits`, so the probes decide where it ends. Later runs get limits that make them
    end at the same steps.
    """

    steps: int
    """The number of steps after which a run with no `limits` is ended."""
    limits: dict[str, int] | None = None
    """The last step of each training, by the name of its folder."""
    stops: tuple[PlannedStop, ...] = ()
    may_go_on: bool = False
    """Whether a run with no `limits` goes on beyond `steps`, until its `TrainingCoverage` is enough."""

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> ProbeInstructions:
        data = json.loads((folder / _FILE).read_text())
        stops = tuple(PlannedStop(**stop) for stop in data["stops"])
        return cls(data["steps"], data["limits"], stops, data["may_go_on"])


def fired_marker(folder: Path, index: int) -> Path:
    """Return the path of the file that tells later starts that the stop with this index has been made."""
    return folder / f"fired-{index}"
