"""How far a drill goes, where its stops are placed, and what it has not reached. These are pure functions.

A stop can lose state that nothing uses until later: a replay buffer before learning starts, or a sum before
the epoch ends. So the undisturbed run goes on until it has passed two milestones, the first change of the
weights and the first end of an epoch. The stops then come both before and after them.
"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Mapping, Sequence

from preempt._tools.drill.orders import KINDS, PlannedStop
from preempt._tools.drill.trace import Event

# The bounds of a drill without `--steps`. docs/drill.md and the command's help state them.
FEWEST_STEPS = 40
MOST_STEPS = 2000
MOST_SECONDS = 120
_STEPS_AFTER = 20  # After the later milestone, so that there is room for stops.


@dataclasses.dataclass
class Reach:
    """How far one training has come."""

    steps: int = 0
    ranks: int = 1
    has_weights: bool = False
    has_epochs: bool = False
    first_change: int | None = None
    """The first step that has changed a weight."""
    last_change: int | None = None
    second_epoch: int | None = None
    """The first step after the end of an epoch."""
    is_finished: bool = False

    def add(self, row: Event) -> None:
        """Take in a step of any rank. The steps come in order."""
        step = row["step"]
        self.steps, self.ranks = max(self.steps, step), row["size"]
        self.has_weights |= row["has_weights"]
        self.has_epochs |= row["epochs"] > 0
        if row["has_learned"]:
            self.first_change = self.first_change or step
            self.last_change = max(self.last_change or 0, step)
        if row["epochs"] > 1:
            self.second_epoch = self.second_epoch or step

    @property
    def milestone(self) -> int:
        """The step of the later milestone that it has passed, or else 0."""
        return max(self.first_change or 0, self.second_epoch or 0)

    @property
    def is_enough(self) -> bool:
        """Whether the run may end here. Its last step must change weights, to show what a stop has lost."""
        awaits_epoch = self.has_epochs and self.second_epoch is None
        has_just_learned = self.has_weights and self.last_change == self.steps
        return has_just_learned and not awaits_epoch and self.steps >= self.milestone + _STEPS_AFTER


@dataclasses.dataclass(frozen=True)
class NotReached:
    what: str
    """One of weight_change, stop, epoch_end, stop_after_epoch_end and training_end."""
    text: str


def place_stops(trainings: Mapping[str, Reach], count: int, seed: int) -> tuple[PlannedStop, ...]:
    """Up to `count` stops, in order. A third of them come before the milestones, and the others after."""
    places = [(name, step) for name, reach in trainings.items() for step in _steps_for_stops(reach)]
    count = min(count, (len(places) + 1) // 2)
    passed = (index for index, (name, step) in enumerate(places) if step == trainings[name].milestone)
    border = next(passed, 0)
    if border < 2:  # The weights have changed from the start, so there is no early stretch to test.
        border = 0
    # Two steps for each stop, since the ranks may agree on the step after the signal's.
    room_before, room_after = border // 2, (len(places) - border + 1) // 2
    before = min(max((count + 1) // 3, count - room_after), room_before)
    stretches = _split(places[:border], before) + _split(places[border:], count - before)
    chance, stops = random.Random(seed), []
    for index, stretch in enumerate(stretches):
        name, step = chance.choice(stretch[1:] or stretch)
        rank = chance.randrange(trainings[name].ranks)
        stops.append(PlannedStop(KINDS[index % len(KINDS)], name, step, rank))
    return tuple(stops)


def _steps_for_stops(reach: Reach) -> range:
    """The ranks may agree on the step after the signal's, and a change of the weights must follow that."""
    last_change = reach.last_change or 0
    return range(1, (last_change if last_change > 2 else reach.steps) - 1)


def _split(places: list[tuple[str, int]], count: int) -> list[list[tuple[str, int]]]:
    return [places[len(places) * n // count : len(places) * (n + 1) // count] for n in range(count)]


def not_reached(trainings: Mapping[str, Reach], resumed_at: Mapping[str, Sequence[int]]) -> list[NotReached]:
    """`resumed_at` has, for each training, the steps of the checkpoints that it has gone on from."""
    found = []
    for name, reach in trainings.items():
        where = f" in {name}" if len(trainings) > 1 else ""
        for what, text in _gaps(reach, resumed_at.get(name, ())).items():
            found.append(NotReached(what, text.replace("{where}", where)))
    return found


def _gaps(reach: Reach, resumed_at: Sequence[int]) -> dict[str, str]:
    gaps = {}
    if not reach.has_weights:
        gaps["weight_change"] = "A change of the weights{where}: the drill found no PyTorch weights to watch."
    elif reach.first_change is None:
        gaps["weight_change"] = "A change of the weights{where}, so what only learning uses is not tested."
    if not resumed_at:
        gaps["stop"] = "A resume{where}: no stop came there. Raise --stops."
    if reach.second_epoch is not None:
        if resumed_at and max(resumed_at) < reach.second_epoch - 1:
            gaps["stop_after_epoch_end"] = (
                "A stop after an epoch's end{where}, so what changes only there may be lost unnoticed."
            )
    elif reach.has_epochs and not reach.is_finished:
        gaps["epoch_end"] = "An epoch's end{where}, so what the script does there is not tested."
    elif not reach.is_finished:
        gaps["epoch_end"] = (
            "An epoch's end{where}, as far as the drill can tell: it sees only those of guard.epochs(), "
            "guard.batches() and the trainers."
        )
    if not reach.is_finished:
        gaps["training_end"] = f"The end of training{{where}}: the drill ended it after step {reach.steps}."
    return gaps
