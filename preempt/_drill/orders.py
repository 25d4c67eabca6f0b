"""What the drill tells the probes of one run."""

from __future__ import annotations

import dataclasses
import json
import random
from collections.abc import Mapping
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

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Orders:
        data = json.loads((folder / _FILE).read_text())
        return cls(data["steps"], data["limits"], tuple(PlannedStop(**stop) for stop in data["stops"]))


def fired_marker(folder: Path, index: int) -> Path:
    return folder / f"fired-{index}"


def place_stops(shapes: Mapping[str, tuple[int, int]], count: int, seed: int) -> tuple[PlannedStop, ...]:
    """Up to `count` stops, one in each equal stretch of the trainings, which have these (steps, ranks)."""
    # The ranks may agree on the step after the signal's, and one more must follow to be compared.
    places = [(name, step) for name, (steps, _) in shapes.items() for step in range(1, steps - 1)]
    chance, count = random.Random(seed), min(count, (len(places) + 1) // 2)
    stops = []
    for index in range(count):
        stretch = places[len(places) * index // count : len(places) * (index + 1) // count]
        name, step = chance.choice(stretch[1:] or stretch)
        stops.append(PlannedStop(KINDS[index % len(KINDS)], name, step, chance.randrange(shapes[name][1])))
    return tuple(stops)
