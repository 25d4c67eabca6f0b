"""Records of the user's loops, and the rules that lead a resumed script back into them.

A resumed script runs again from its top, so it meets loops that were over before the stop. Python cannot
jump over those, so we make them empty. A checkpoint holds a `ResumePoint`: the position where the script
stopped, and how many loops of each name had ended before it. For each `batches` loop that the script meets,
`ResumePoint.meet` says whether it is one of those, the interrupted loop, or only a look at a batch.

Nothing here touches a loader or a generator: `progress` acts on the answers.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace

from preempt._data.rng import State

OWN_LOOP = "a loop of the script's own"
"""Stored in place of a loader's name, for a position that `_script` leads the script back to."""


@dataclass
class EpochLoop:
    """Where an `epochs` loop stands. Each epoch has a new record."""

    ordinal: int = -1  # Which of the script's `epochs` loops this is, from 0.
    epoch: int = 0  # The one in progress, or else the next.
    in_progress: bool = False
    left_by_break: bool = False
    began_at: int = 0  # The step count when this epoch began.
    tracked_steps: int = 0  # Steps of this epoch that were taken inside a `batches` loop.
    untracked_before: int | None = None  # Steps of the last epoch that were not.
    ended_loops: dict[str, int] = field(default_factory=dict)  # This epoch's `batches` loops, by name.

    def begin(self, steps: int) -> None:
        self.in_progress, self.began_at, self.tracked_steps = True, steps, 0

    def track(self, steps: int) -> None:
        self.tracked_steps += steps

    def count_ended(self, name: str) -> None:
        self.ended_loops[name] = self.ended_loops.get(name, 0) + 1

    def untracked_steps(self, steps: int) -> int:
        """Steps of this epoch that were taken outside any `batches` loop."""
        return steps - self.began_at - self.tracked_steps if self.in_progress else 0

    def following(self, steps: int, *, left_by_break: bool = False) -> EpochLoop:
        untracked = self.untracked_steps(steps)
        return EpochLoop(
            self.ordinal, self.epoch + 1, left_by_break=left_by_break, untracked_before=untracked
        )


@dataclass(frozen=True, eq=False)
class BatchLoop:
    """A `batches` loop that is running."""

    name: str
    until_step: int | None
    epoch: EpochLoop | None  # The epoch that it began in.
    began_at: int  # The step count then, or -1 if it goes on with an earlier pass.


@dataclass(frozen=True)
class LoopPosition:
    """A place in the script, in a loop or straight after it, with the random state there."""

    steps: int
    rng: State
    name: str | None = None  # None for an `epochs` loop.
    until_step: int | None = None
    after_loop: bool = True
    consumed: int | None = None  # After a `break`: the batches that led to a step.


class LoopAction(enum.Enum):
    """What becomes of a `batches` loop that a resumed script meets before its resume point."""

    SKIP = "It was over, and is empty. A later loop needs the loader's saved state."
    SKIP_AND_LOAD = "It was over, and is empty. Its loader gets the saved state now."
    SKIP_AND_FINISH = "As SKIP_AND_LOAD, and the script stopped straight after this loop."
    PEEK = "The script only looks at a batch before training. The loader starts as in a new run."
    RUN = "It is the interrupted loop, or runs together with that one."


@dataclass
class ResumePoint:
    """The position to go back to, and the loops before it that were over, counted by name."""

    position: LoopPosition
    ended_outside: dict[str, int]  # Outside any epoch.
    ended_inside: dict[str, int]  # In the interrupted epoch.

    @classmethod
    def at(
        cls,
        position: LoopPosition,
        epochs: EpochLoop,
        ended: dict[str, int],
        *,
        final: bool,
        replays: bool,
        passes: int | None,
    ) -> ResumePoint:
        """`ended` counts the loops outside any epoch. From a `final` point a longer run may go on.

        A script that `replays` runs the earlier rounds of the loop around the batches again. If its source
        shows how many `passes` of the position's loader it will meet, the last one included, that decides.
        """
        outside = dict(ended)
        if position.name is not None and passes is not None and not final:
            outside[position.name] = passes - (not position.after_loop)
        elif (
            position.name is not None and position.until_step is None and not (epochs.in_progress or replays)
        ):
            # Earlier loops of this name were earlier rounds of a `while`, which the script does not repeat.
            rounds = outside.pop(position.name, 0)
            if final and position.after_loop:
                outside = {name: count for name, count in outside.items() if count < rounds}
            elif position.after_loop:
                outside[position.name] = 1
        if final and not epochs.in_progress:
            position = replace(position, after_loop=False, consumed=None)
        return cls(position, outside, dict(epochs.ended_loops))

    def state_dict(self) -> State:
        return {**vars(self), "position": dict(vars(self.position))}

    @classmethod
    def from_state(cls, state: State) -> ResumePoint:
        return cls(
            LoopPosition(**state["position"]), dict(state["ended_outside"]), dict(state["ended_inside"])
        )

    def meet(
        self,
        name: str,
        until_step: int | None,
        epochs: EpochLoop,
        *,
        epoch_loops_met: int,
        in_epoch: bool,
        mid_pass: bool,
        zipped_with_empty: bool,
    ) -> LoopAction:
        """Decide about a `batches` loop that the script starts. One that was over is counted off.

        Args:
            epochs: The saved `epochs` loop.
            epoch_loops_met: How many `epochs` loops the script has started in this attempt.
            in_epoch: The script is in the body of an epoch.
            mid_pass: This loop's loader was saved in the middle of a pass.
            zipped_with_empty: The script has started an empty loop, and has not asked it for a batch yet.
        """
        goal = self.position
        early = epoch_loops_met <= epochs.ordinal  # The goal is in or after an `epochs` loop still to come.
        at_goal = name == goal.name and not early and in_epoch == epochs.in_progress
        ended = self.ended_inside if in_epoch else self.ended_outside
        if until_step is not None and until_step <= goal.steps:
            last = at_goal and goal.until_step is not None and until_step >= goal.until_step
            return LoopAction.SKIP_AND_FINISH if last else LoopAction.SKIP
        if until_step is None and ended.get(name):
            ended[name] -= 1
            if at_goal and goal.after_loop and not ended[name]:
                return LoopAction.SKIP_AND_FINISH
            return LoopAction.SKIP if early or mid_pass or at_goal else LoopAction.SKIP_AND_LOAD
        if zipped_with_empty and not mid_pass:
            return LoopAction.SKIP_AND_LOAD
        if name == goal.name:
            peek = early or (until_step is None and goal.until_step is not None)
        else:
            peek = early and not mid_pass
        return LoopAction.PEEK if peek else LoopAction.RUN
