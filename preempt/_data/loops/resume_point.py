"""Records of the script's loops, and the rules that lead a resumed script back into them.

A resumed script runs again from its first line, so it meets loops that were over before the stop. Python
cannot jump over those loops, so we make them empty. To know which ones, a checkpoint holds a `ResumePoint`.
It has the position at which the script stopped, and it says how many loops of each name had ended before
that. For each `batches` loop that the resumed script starts, `ResumePoint.meet` then decides whether it is
a loop that was over, the interrupted loop, or only a look at a batch before training.

Nothing here touches a loader or a random generator. `progress` acts on the answers.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace

from preempt._data.rng import State

OWN_LOOP = "a loop of the script's own"
"""Stands in place of a loader's name if the script stopped in a loop such as `for step in range(n)`.

The package `_script` leads the script back into such a loop. Checkpoints hold this text, so it cannot change.
"""


@dataclass
class EpochLoop:
    """Where a loop over `guard.epochs()` stands. Each epoch gets a new record.

    A step is "tracked" if the script takes it inside a `batches` loop. A resumed script can go on in the
    middle of an epoch only after such steps, so we count them apart from the others.

    Attributes:
        ordinal: Which of the script's `epochs` loops this is, counted from 0. It is -1 before the first.
        epoch: The epoch that is in progress, or else the next one.
        in_progress: Whether the body of `epoch` has begun.
        left_by_break: Whether the script has left the loop with `break` or `return`.
        began_at: The step count when this epoch began.
        tracked_steps: The steps of this epoch that were taken inside a `batches` loop.
        untracked_before: The steps of the previous epoch that were taken outside any, if there was one.
        ended_loops: For each loader's name, how many of its loops have ended in this epoch.
    """

    ordinal: int = -1
    epoch: int = 0
    in_progress: bool = False
    left_by_break: bool = False
    began_at: int = 0
    tracked_steps: int = 0
    untracked_before: int | None = None
    ended_loops: dict[str, int] = field(default_factory=dict)

    def begin(self, steps: int) -> None:
        """Note that the body of this epoch begins, at the step count `steps`."""
        self.in_progress = True
        self.began_at = steps
        self.tracked_steps = 0

    def add_tracked_steps(self, count: int) -> None:
        self.tracked_steps += count

    def count_ended(self, name: str) -> None:
        """Note that a loop over the loader `name` has ended in this epoch."""
        self.ended_loops[name] = self.ended_loops.get(name, 0) + 1

    def untracked_steps(self, steps: int) -> int:
        """Return how many steps of this epoch were taken outside any `batches` loop, up to `steps`."""
        if not self.in_progress:
            return 0
        return steps - self.began_at - self.tracked_steps

    def following(self, steps: int, *, left_by_break: bool = False) -> EpochLoop:
        """Return the record of the next epoch, given that this one ends at the step count `steps`."""
        untracked = self.untracked_steps(steps)
        return EpochLoop(
            self.ordinal, self.epoch + 1, left_by_break=left_by_break, untracked_before=untracked
        )


@dataclass(frozen=True, eq=False)
class BatchLoop:
    """A loop over `guard.batches()` that is running.

    Attributes:
        name: The name of its loader.
        until_step: The step at which it ends, or None if it makes one pass over the loader.
        epoch: The epoch in whose body it began, if any.
        began_at: The step count when it began, or -1 if it goes on in a pass that had begun earlier.
    """

    name: str
    until_step: int | None
    epoch: EpochLoop | None
    began_at: int


@dataclass(frozen=True)
class LoopPosition:
    """A place in the script, either inside a loop or straight after one.

    Attributes:
        steps: The step count at that place.
        rng: The state of the global random generators there.
        name: The name of the loop's loader, or `OWN_LOOP`, or None for an `epochs` loop.
        until_step: The loop's `until_step`.
        after_loop: Whether the place is straight after the loop, and not inside it.
        consumed: If the script has left the loop with `break`, the batches of the pass that led to a step.
    """

    steps: int
    rng: State
    name: str | None = None
    until_step: int | None = None
    after_loop: bool = True
    consumed: int | None = None


class LoopAction(enum.Enum):
    """What becomes of a `batches` loop that a resumed script starts on its way to its resume point."""

    SKIP = "The loop was over, so it is empty. A later loop needs the loader's saved state."
    SKIP_AND_LOAD = "The loop was over, so it is empty. Its loader gets the saved state now."
    SKIP_AND_FINISH = "As SKIP_AND_LOAD, and the script had stopped straight after this loop."
    PEEK = "The script only looks at a batch before training. The loader starts as in a new run."
    RUN = "This is the interrupted loop, or it runs together with that one."


@dataclass
class ResumePoint:
    """The position that a resumed script must come back to, and the loops that it must skip on its way.

    Attributes:
        position: Where the script stopped.
        ended_outside: For each loader's name, how many loops are left to skip outside any epoch.
        ended_inside: The same for the loops in the interrupted epoch.
    """

    position: LoopPosition
    ended_outside: dict[str, int]
    ended_inside: dict[str, int]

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
        """Make the resume point for a checkpoint that is saved at `position`.

        Args:
            position: Where the script is.
            epochs: Its `epochs` loop.
            ended: For each loader's name, how many loops have ended outside any epoch.
            final: This is the run's last checkpoint, from which a longer run may go on.
            replays: A resumed script will run the earlier rounds of the loop around the batches again.
            passes: How many passes over the position's loader a resumed script will meet, the last one
                included, if the script's source shows that. This number then counts, and not `ended`.
        """
        outside = dict(ended)
        name = position.name
        skips_earlier_rounds = not epochs.in_progress and not replays
        if name is not None and passes is not None and not final:
            # If the script is inside the last of these passes, that one has not ended.
            outside[name] = passes if position.after_loop else passes - 1
        elif name is not None and position.until_step is None and skips_earlier_rounds:
            # The earlier loops of this name were in earlier rounds of a `while` loop. A resumed script does
            # not repeat those rounds, so it will not meet these loops.
            rounds = outside.pop(name, 0)
            if final and position.after_loop:
                # A longer run goes on with the next round. So it must not skip the other loops that ran in
                # every round either.
                outside = {other: count for other, count in outside.items() if count < rounds}
            elif position.after_loop:
                outside[name] = 1
        if final and not epochs.in_progress:
            # A longer run goes on in the loop, and not below it.
            position = replace(position, after_loop=False, consumed=None)
        return cls(position, outside, dict(epochs.ended_loops))

    def state_dict(self) -> State:
        return {**vars(self), "position": dict(vars(self.position))}

    @classmethod
    def from_state(cls, state: State) -> ResumePoint:
        """Undo `state_dict`. The counts are copied, since `meet` changes them."""
        position = LoopPosition(**state["position"])
        return cls(position, dict(state["ended_outside"]), dict(state["ended_inside"]))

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
        """Decide what becomes of a `batches` loop that the resumed script starts.

        If the loop was over before the stop, this also takes it off the count of loops to skip.

        Args:
            name: The name of the loop's loader.
            until_step: The loop's `until_step`.
            epochs: The saved `epochs` loop.
            epoch_loops_met: How many `epochs` loops the script has started in this attempt.
            in_epoch: The script is in the body of an epoch.
            mid_pass: This loop's loader was saved in the middle of a pass.
            zipped_with_empty: The script has started an empty loop, and has not asked it for a batch yet.
        """
        goal = self.position
        # The script is early if the goal lies in or after an `epochs` loop that it has not started yet.
        is_early = epoch_loops_met <= epochs.ordinal
        is_like_goal = name == goal.name and not is_early and in_epoch == epochs.in_progress

        if until_step is not None and until_step <= goal.steps:  # The run has reached this loop's last step.
            reaches_goal = goal.until_step is not None and until_step >= goal.until_step
            if is_like_goal and reaches_goal:
                return LoopAction.SKIP_AND_FINISH
            return LoopAction.SKIP

        left_to_skip = self.ended_inside if in_epoch else self.ended_outside
        if until_step is None and left_to_skip.get(name):
            left_to_skip[name] -= 1
            is_last_before_goal = goal.after_loop and left_to_skip[name] == 0
            if is_like_goal and is_last_before_goal:
                return LoopAction.SKIP_AND_FINISH
            state_is_for_a_later_loop = is_early or mid_pass or is_like_goal
            return LoopAction.SKIP if state_is_for_a_later_loop else LoopAction.SKIP_AND_LOAD

        if zipped_with_empty and not mid_pass:
            return LoopAction.SKIP_AND_LOAD

        if name == goal.name:
            # If the run trains with `until_step`, a loop without it cannot be the interrupted one.
            lacks_until_step = until_step is None and goal.until_step is not None
            only_looks = is_early or lacks_until_step
        else:
            only_looks = is_early and not mid_pass
        return LoopAction.PEEK if only_looks else LoopAction.RUN
