"""What the drill tells the probes of one run."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

KINDS = ("warning", "SIGTERM", "SIGKILL")
ENV = "_PREEMPT_DRILL"
"""Names the folder of the run under way, which holds its orders."""
JOB = "job"
"""In a run's folder: stands in for the batch job's."""
_FILE = "orders.json"


@dataclasses.dataclass(frozen=True)
class PlannedStop:
    kind: str
    training: str
    step: int
    rank: int


@dataclasses.dataclass(frozen=True)
class Orders:
    steps: int
    """Where a run with no `limits` is ended."""
    limits: dict[str, int] | None = None
    """The last step of each training, by the name of its folder."""
    stops: tuple[PlannedStop, ...] = ()
    may_go_on: bool = False
    """Whether a run with no `limits` goes on beyond `steps`, until its `Reach` is enough."""

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Orders:
        data = json.loads((folder / _FILE).read_text())
        stops = tuple(PlannedStop(**stop) for stop in data["stops"])
        return cls(data["steps"], data["limits"], stops, data["may_go_on"])


def fired_marker(folder: Path, index: int) -> Path:
    return folder / f"fired-{index}"
