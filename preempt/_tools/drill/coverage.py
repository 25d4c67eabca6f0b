"""Decides how far a drill goes and where its stops are placed, and lists what it has not reached.

A stop can lose state that nothing uses until later, such as a replay buffer before learning starts, or a sum
before the epoch ends. A short drill would miss that. So the undisturbed run goes on until it has passed two
milestones: the first change of the weights, and the first end of an epoch. The stops are then placed both
before and after the milestones.

Nothing here reads a file or a clock.
"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from preempt._tools.drill.instructions import STOP_KINDS, PlannedStop
from preempt._tools.drill.trace import Event

# These bound a drill that has no `--steps`. docs/drill.md and the command's help state them too.
DEFAULT_MIN_STEPS = 40
DEFAULT_MAX_STEPS = 2000
DEFAULT_MAX_SECONDS = 120
_STEPS_AFTER_MILESTONE = 20
"""The run goes this far beyond the later milestone, so that there is room for stops."""


@dataclasses.dataclass
class TrainingCoverage:
    """How far one training has come, and which milestones it has passed."""

    steps: int = 0
    ranks: int = 1
    has_weights: bool = False
    """Whether the probe has found PyTorch weights to watch."""
    has_epochs: bool = False
    """Whether the script has a loop whose epochs the probe can see."""
    first_change: int | None = None
    """The first step that has changed a weight."""
    last_change: int | None = None
    """The latest step that has changed a weight."""
    second_epoch: int | None = None
    """The first step after the end of an epoch."""
    is_finished: bool = False
    """Whether the training came to its own end, and was not ended by the drill."""

    def add(self, row: Event) -> None:
        """Take in the event of a step, from any rank. The steps must come in order."""
        step = row["step"]
        self.steps = max(self.steps, step)
        self.ranks = row["size"]
        if row["has_weights"]:
            self.has_weights = True
        if row["epochs"] > 0:
            self.has_epochs = True
        if row["has_learned"]:
            self.first_change = self.first_change or step
            self.last_change = max(self.last_change or 0, step)
        if row["epochs"] > 1:
            self.second_epoch = self.second_epoch or step

    @property
    def milestone(self) -> int:
        """The step of the latest milestone that the training has passed, or 0 if it has passed none."""
        return max(self.first_change or 0, self.second_epoch or 0)

    @property
    def is_enough(self) -> bool:
        """Whether the run may end here."""
        is_in_first_epoch = self.has_epochs and self.second_epoch is None
        if is_in_first_epoch:
            return False
        # The last step must change the weights, because that is where a lost state shows.
        has_just_learned = self.has_weights and self.last_change == self.steps
        return has_just_learned and self.steps >= self.milestone + _STEPS_AFTER_MILESTONE


class _StopCandidate(NamedTuple):
    training: str
    step: int


def place_stops(trainings: Mapping[str, TrainingCoverage], count: int, seed: int) -> tuple[PlannedStop, ...]:
    """Plan up to `count` stops, in order. A third of them come before the milestones, and the others after.

    We cut the possible steps into one stretch for each stop, and draw a random step from each stretch. A stop
    needs room for two steps, because the ranks may agree to stop one step after the signal.
    """
    candidates = []
    for name, training in trainings.items():
        candidates += [_StopCandidate(name, step) for step in _steps_for_stops(training)]
    count = min(count, (len(candidates) + 1) // 2)

    split = _index_of_milestone(candidates, trainings)
    early = candidates[:split]
    late = candidates[split:]
    room_early = len(early) // 2
    room_late = (len(late) + 1) // 2
    wanted_early = max((count + 1) // 3, count - room_late)
    early_count = min(wanted_early, room_early)
    stretches = _cut_evenly(early, early_count) + _cut_evenly(late, count - early_count)

    generator = random.Random(seed)
    stops = []
    for index, stretch in enumerate(stretches):
        # The stop before this one may last until the first step of this stretch, so we avoid that step.
        name, step = generator.choice(stretch[1:] or stretch)
        rank = generator.randrange(trainings[name].ranks)
        stops.append(PlannedStop(STOP_KINDS[index % len(STOP_KINDS)], name, step, rank))
    return tuple(stops)


def _steps_for_stops(training: TrainingCoverage) -> range:
    """Return the steps at which a signal may be sent.

    The ranks may agree to stop one step after the signal, and a change of the weights must follow the stop.
    """
    last_useful_step = training.last_change or 0
    if last_useful_step <= 2:  # The weights never change late enough, so any step is as good as another.
        last_useful_step = training.steps
    return range(1, last_useful_step - 1)


def _index_of_milestone(candidates: list[_StopCandidate], trainings: Mapping[str, TrainingCoverage]) -> int:
    """Return the index of the first candidate that is a milestone, or 0 if no stop fits before it."""
    for index, (name, step) in enumerate(candidates):
        if step == trainings[name].milestone:
            if index < 2:  # The weights have changed from the start, so there is no early stretch to test.
                return 0
            return index
    return 0


def _cut_evenly(candidates: list[_StopCandidate], count: int) -> list[list[_StopCandidate]]:
    """Cut the candidates into `count` stretches of nearly equal length."""
    total = len(candidates)
    return [candidates[total * n // count : total * (n + 1) // count] for n in range(count)]


@dataclasses.dataclass(frozen=True)
class NotReached:
    """Something that the drill has not tested, because its runs did not include it."""

    what: str
    """One of weight_change, stop, epoch_end, stop_after_epoch_end and training_end."""
    text: str


def not_reached(
    trainings: Mapping[str, TrainingCoverage], resumed_at: Mapping[str, Sequence[int]]
) -> list[NotReached]:
    """List what the drill has not tested. `resumed_at` has the steps from which each training has resumed."""
    gaps = []
    for name, training in trainings.items():
        where = f" in {name}" if len(trainings) > 1 else ""
        texts = _gaps_of(training, resumed_at.get(name, ()), where)
        gaps += [NotReached(what, text) for what, text in texts.items()]
    return gaps


def _gaps_of(training: TrainingCoverage, resumed_at: Sequence[int], where: str) -> dict[str, str]:
    """Return the `text` for each `what` that one training has not reached."""
    gaps = {}
    if not training.has_weights:
        gaps["weight_change"] = (
            f"A change of the weights{where}: the drill found no PyTorch weights to watch."
        )
    elif training.first_change is None:
        gaps["weight_change"] = (
            f"A change of the weights{where}, so state that is used only for learning is not tested."
        )
    if not resumed_at:
        gaps["stop"] = f"A resume{where}: no stop came there. Raise --stops."

    if training.second_epoch is not None:
        last_step_of_first_epoch = training.second_epoch - 1
        if resumed_at and max(resumed_at) < last_step_of_first_epoch:
            gaps["stop_after_epoch_end"] = (
                f"A stop after an epoch's end{where}, so state that changes only there is not tested."
            )
    elif not training.is_finished:
        if training.has_epochs:
            gaps["epoch_end"] = f"An epoch's end{where}, so what the script does there is not tested."
        else:
            gaps["epoch_end"] = (
                f"An epoch's end{where}, as far as the drill can tell: it sees only those of guard.epochs(), "
                "guard.batches() and the trainers."
            )

    if not training.is_finished:
        gaps["training_end"] = f"The end of training{where}: the drill ended it after step {training.steps}."
    return gaps
