"""The loops around a safe point, and which of them a resumed script can come back into.

We can come back into the guard's own loops, into a `while` loop, and into a `for` loop that only counts. Any
other loop, such as one over the parts of a batch, is part of the body of the loop around it, and a save waits
until it has ended. A script with no such loop around its steps is refused.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from preempt._script import loops, scopes, source
from preempt._script.loops import Loop
from preempt._script.objects import is_a


class Role(enum.Enum):
    EPOCHS = "It runs over guard.epochs()."
    BATCHES = "It runs over guard.batches()."
    OWN = "The guard has no part in it."


class Round:
    """Where a resumed script goes on in a loop. The values are stored."""

    SAME = "same"  # In the round that it was in.
    NEXT = "next"
    OVER = "over"  # After the loop.
    REPLAYED = "replayed"  # It runs the earlier rounds again, in which the guard's loops are empty.


OVER = {"round": Round.OVER, "numbers": {}, "is_own": True, "is_epochs": False, "is_goal": False}
"""The place of a loop that the script has left."""


@dataclasses.dataclass(frozen=True, eq=False)
class RunningLoop:
    """A loop that is running."""

    frame: FrameType
    loop: Loop
    role: Role
    callers: tuple[tuple[str, int], ...]
    """The text of the lines that have led to its function. It tells two calls of one function apart."""

    def identity(self) -> dict[str, Any]:
        """How a checkpoint names it. The script may be edited, so there is no line number."""
        function = self.loop.function
        return {
            "function": scopes.function_name(self.frame),
            "text": self.loop.text,
            "number": function.loops.index(self.loop),
            "of": len(function.loops),
            "callers": self.callers,
        }


def caller_texts(stack: list[FrameType]) -> tuple[tuple[str, int], ...]:
    """For each frame: the text of its line, and how often the same text stands above it."""
    found = []
    for frame in stack:
        lines, index = source.read(source.filename_of(frame)).lines, (frame.f_lineno or 0) - 1
        text = "".join(lines[index : index + 1])
        found.append((text, lines[:index].count(text)))
    return tuple(found)


def running_loops(stack: list[FrameType], roles: Mapping[Loop, Role]) -> list[RunningLoop]:
    return [
        RunningLoop(frame, loop, roles.get(loop, Role.OWN), caller_texts(stack[:depth]))
        for depth, frame in enumerate(stack)
        for loop in loops.function_of(frame).loops_at(frame.f_lineno or 0)
    ]


class Route:
    def __init__(self, stack: list[FrameType], running: list[RunningLoop]) -> None:
        """`stack` has the user's frames from the guard's `with` down."""
        self.stack = stack
        self.lines = [frame.f_lineno or 0 for frame in stack]
        self.loops = running
        self.resumable = self.loops[: self._count_resumable()]
        self.target = self.resumable[-1] if self.resumable else None
        """The loop at whose head a resumed script goes on."""

    def _count_resumable(self) -> int:
        roles = [running.role for running in self.loops]
        if Role.BATCHES in roles:
            return roles.index(Role.BATCHES) + 1
        for index, running in enumerate(self.loops):
            loop = running.loop
            leads_to_epochs = Role.EPOCHS in roles[index:]
            finds_its_place = index == 0 and loop.finds_its_place
            if not (leads_to_epochs or loop.can_skip_rounds or finds_its_place):
                return index
        return len(roles)

    def is_replayed(self, running: RunningLoop, *, around_batches: bool) -> bool:
        """Whether a resumed script runs the loop's earlier rounds again, with empty loops of the guard's."""
        index, roles = self.loops.index(running), [each.role for each in self.loops]
        if running.role is not Role.OWN:
            return False
        if Role.EPOCHS in roles[index:]:
            return True
        if not (around_batches or Role.BATCHES in roles[index:]):
            return False
        # We cannot tell the rounds of a replayed loop apart, so all loops inside one are replayed too.
        around = (each.loop for each in self.loops[: index + 1])
        return Role.EPOCHS in roles or not all(
            loop.can_skip_rounds or loop.finds_its_place for loop in around
        )

    def own_loops_around_target(self) -> list[RunningLoop]:
        """Those at whose heads a script can stop once it has left the target. `guard.epochs` has its own."""
        found: list[RunningLoop] = []
        for running in reversed(self.resumable[:-1]):
            if running.role is not Role.OWN or self.is_replayed(running, around_batches=False):
                break
            found.insert(0, running)
        return found

    def has_lines_below(self) -> bool:
        """Whether anything in the target's body runs after the current call."""
        if self.target is None:
            return False
        depth = self.stack.index(self.target.frame)
        bodies = [self.target.loop.node.body]
        bodies += [loops.function_of(frame).body for frame in self.stack[depth + 1 :]]
        return not all(map(loops.is_last_call, bodies, self.lines[depth:]))

    def is_in_a_body(self) -> bool:
        """False if no loop is running, but for one whose head is on the current line."""
        beginning = (each for each in self.loops if each.frame is self.stack[-1])
        return len(self.loops) > sum(each.loop.head_has(self.lines[-1]) for each in beginning)


def numbers_of(running: RunningLoop, done: int | None) -> dict[str, tuple[str, int]]:
    """For each count of a loop, by its text: the number of this round, or else how many rounds are `done`."""
    found = {}
    for count in running.loop.counts:
        number = source.value_of(count.target, running.frame) if count.target else None
        if number is not None and is_a(number, (int, np.integer)):
            found[ast.unparse(count.call)] = "at", int(number)
        elif done is not None:
            found[ast.unparse(count.call)] = "done", done
    return found
