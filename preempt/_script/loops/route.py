"""The loops around a safe point, and which of them a resumed script can come back into.

We can come back into the guard's loops, into a `while` loop, and into a `for` loop that only counts. Any
other loop, such as one over the parts of a batch, is treated as part of the body of the loop around it, and
a save waits until it has ended. A script with no resumable loop around its steps is refused.

For example, the route of this step has three loops. The first two are resumable, and the second is the
*target*, at whose head a resumed script goes on::

    for epoch in range(10):
        for batch in guard.batches(loader):
            for part in batch.chunk(4):
                guard.step()
"""

from __future__ import annotations

import ast
import dataclasses
import enum
from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from preempt._script.introspection import frames, scopes, source, syntax
from preempt._script.introspection.objects import is_a
from preempt._script.introspection.syntax import Loop


class Role(enum.Enum):
    """What a loop has to do with the guard."""

    EPOCHS = "It runs over guard.epochs()."
    BATCHES = "It runs over guard.batches()."
    OWN = "It is the script's own loop. The guard has no part in it."


class Round:
    """In which round (iteration) of a loop a resumed script goes on. The values are stored in checkpoints."""

    SAME = "same"  # In the round that it was in.
    NEXT = "next"  # In the round after that.
    OVER = "over"  # Below the loop.
    REPLAYED = "replayed"  # It runs the earlier rounds again, and the guard's loops are empty in them.


OVER = {"round": Round.OVER, "numbers": {}, "is_own": True, "is_epochs": False, "is_goal": False}
"""The `Place` of a loop that has ended."""


@dataclasses.dataclass(frozen=True, eq=False)
class RunningLoop:
    """A loop statement, together with the frame that is running it."""

    frame: FrameType
    loop: Loop
    role: Role
    callers: tuple[tuple[str, int], ...]
    """The lines that have led to its function, from `caller_texts`. They tell two calls of it apart."""

    def identity(self) -> dict[str, Any]:
        """How a checkpoint names this loop. It has no line number, since the script may be edited."""
        function = self.loop.function
        return {
            "function": scopes.function_name(self.frame),
            "text": self.loop.text,
            "number": function.loops.index(self.loop),
            "of": len(function.loops),
            "callers": self.callers,
        }


def caller_texts(stack: list[FrameType]) -> tuple[tuple[str, int], ...]:
    """For each frame: the text of its current line, and how often the same text stands above that line."""
    found = []
    for frame in stack:
        lines = source.of_frame(frame).lines
        index = frames.line_of(frame) - 1
        text = "".join(lines[index : index + 1])  # Empty if there is no source.
        found.append((text, lines[:index].count(text)))
    return tuple(found)


def running_loops(stack: list[FrameType], roles: Mapping[Loop, Role]) -> list[RunningLoop]:
    """The loops around the current line of each frame, outermost first."""
    found = []
    for depth, frame in enumerate(stack):
        for loop in syntax.function_of(frame).loops_at(frames.line_of(frame)):
            role = roles.get(loop, Role.OWN)
            found.append(RunningLoop(frame, loop, role, caller_texts(stack[:depth])))
    return found


class Route:
    """The frames and the loops that lead from the guard's `with` to the line that the script is at."""

    def __init__(self, stack: list[FrameType], running: list[RunningLoop]) -> None:
        self.stack = stack
        """The user's frames, outermost first."""
        self.lines = [frames.line_of(frame) for frame in stack]
        self.loops = running
        """All running loops, outermost first."""
        self.resumable = self.loops[: self._count_resumable()]
        """The first few of the loops, which a resumed script can come back into."""
        self.target = self.resumable[-1] if self.resumable else None
        """The loop at whose head a resumed script goes on."""

    def _count_resumable(self) -> int:
        """How many of the loops, counted from the outermost, a resumed script can come back into.

        Any loop around one of the guard's loops is resumable, since we can run its earlier rounds again.
        """
        roles = [running.role for running in self.loops]
        if Role.BATCHES in roles:
            return roles.index(Role.BATCHES) + 1
        for index, running in enumerate(self.loops):
            leads_to_epochs = Role.EPOCHS in roles[index:]
            if leads_to_epochs or running.loop.can_skip_rounds:
                continue
            if index == 0 and running.loop.finds_its_place:
                continue
            return index
        return len(roles)

    def is_replayed(self, running: RunningLoop, *, around_batches: bool) -> bool:
        """Whether a resumed script runs this loop's earlier rounds again, with the guard's loops empty.

        Set `around_batches` if the loop's body has a loop over `guard.batches` that is not running now.
        """
        index = self.loops.index(running)
        roles = [each.role for each in self.loops]
        if running.role is not Role.OWN:
            return False
        if Role.EPOCHS in roles[index:]:
            return True
        if not around_batches and Role.BATCHES not in roles[index:]:
            return False
        # We cannot tell the rounds of a replayed loop apart, so all loops inside one are replayed too.
        if Role.EPOCHS in roles:
            return True
        around = [each.loop for each in self.loops[: index + 1]]
        return not all(loop.can_skip_rounds or loop.finds_its_place for loop in around)

    def own_loops_around_target(self) -> list[RunningLoop]:
        """The script's own loops at whose heads it can stop if it leaves the target, outermost first.

        The list does not reach past `guard.epochs`, which has a safe point of its own.
        """
        found: list[RunningLoop] = []
        for running in reversed(self.resumable[:-1]):
            if running.role is not Role.OWN or self.is_replayed(running, around_batches=False):
                break
            found.insert(0, running)
        return found

    def has_lines_below(self) -> bool:
        """Whether anything in the target's body will run after the current call has returned."""
        if self.target is None:
            return False
        return not all(syntax.is_last_call(block, line) for block, line in self.blocks_in(self.target))

    def blocks_in(self, running: RunningLoop) -> list[tuple[list[ast.stmt], int]]:
        """The loop's body and the bodies of the functions that it is calling, each with its current line."""
        depth = self.stack.index(running.frame)
        blocks = [running.loop.node.body]
        blocks += [syntax.function_of(frame).body for frame in self.stack[depth + 1 :]]
        return list(zip(blocks, self.lines[depth:], strict=True))

    def is_in_a_body(self) -> bool:
        """Whether the script is in the body of a loop, and not just at the head of its first one."""
        for running in self.loops:
            is_at_head = running.frame is self.stack[-1] and running.loop.head_has(self.lines[-1])
            if not is_at_head:
                return True
        return False


def numbers_of(running: RunningLoop, done: int | None) -> dict[str, tuple[str, int]]:
    """How far each count in a loop's head has come, by the text of its call. This is stored in checkpoints.

    A value is `("at", n)` if the count's variable holds the number `n`. If no variable tells, it is
    `("done", done)`, where `done` is the number of finished rounds, if the caller knows that.
    """
    found = {}
    for count in running.loop.counts:
        number = source.value_of(count.target, running.frame)
        if is_a(number, (int, np.integer)):
            found[ast.unparse(count.call)] = "at", int(number)
        elif done is not None:
            found[ast.unparse(count.call)] = "done", done
    return found
