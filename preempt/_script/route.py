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
import torch

from preempt._script import loops, scopes, source
from preempt._script.loops import Count, Loop
from preempt._script.objects import is_a

_DRAWS = {"shuffle", "permutation", "randperm", "sample", "choice", "random_split"}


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


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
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
        lines, index = source.read(frame.f_code.co_filename).lines, (frame.f_lineno or 0) - 1
        text = "".join(lines[index : index + 1])
        found.append((text, lines[:index].count(text)))
    return tuple(found)


def stages_of(stack: list[FrameType], roles: Mapping[Loop, Role]) -> list[Stage]:
    return [
        Stage(frame, loop, roles.get(loop, Role.OWN), caller_texts(stack[:depth]))
        for depth, frame in enumerate(stack)
        for loop in loops.function_of(frame.f_code).loops_at(frame.f_lineno or 0)
    ]


class Route:
    def __init__(self, stack: list[FrameType], roles: Mapping[Loop, Role]) -> None:
        """`stack` has the user's frames from the guard's `with` down."""
        self.stack = stack
        self.lines = [frame.f_lineno or 0 for frame in stack]
        self.stages = stages_of(stack, roles)
        self.resumable = self.stages[: self._count_resumable()]
        self.target = self.resumable[-1] if self.resumable else None
        """The loop at whose head a resumed script goes on."""

    def _count_resumable(self) -> int:
        roles = [stage.role for stage in self.stages]
        if Role.BATCHES in roles:
            return roles.index(Role.BATCHES) + 1
        for index, stage in enumerate(self.stages):
            loop = stage.loop
            leads_to_epochs = Role.EPOCHS in roles[index:]
            finds_its_place = index == 0 and loop.finds_its_place
            if not (leads_to_epochs or loop.is_while or loop.only_counts or finds_its_place):
                return index
        return len(roles)

    def is_replayed(self, stage: Stage, *, around_batches: bool) -> bool:
        """Whether a resumed script runs the loop's earlier rounds again, with empty loops of the guard's."""
        index, roles = self.stages.index(stage), [each.role for each in self.stages]
        if stage.role is not Role.OWN:
            return False
        if Role.EPOCHS in roles[index:]:
            return True
        if not (around_batches or Role.BATCHES in roles[index:]):
            return False
        can_skip = stage.loop.is_while or stage.loop.only_counts or stage.loop.finds_its_place
        return Role.EPOCHS in roles or not can_skip

    def own_loops_around_target(self) -> list[Stage]:
        """Those at whose heads a script can stop once it has left the target. `guard.epochs` has its own."""
        found: list[Stage] = []
        for stage in reversed(self.resumable[:-1]):
            if stage.role is not Role.OWN or self.is_replayed(stage, around_batches=False):
                break
            found.insert(0, stage)
        return found

    def has_lines_below(self) -> bool:
        """Whether anything in the target's body runs after the current call."""
        if self.target is None:
            return False
        depth = self.stack.index(self.target.frame)
        bodies = [self.target.loop.node.body]
        bodies += [loops.function_of(frame.f_code).body for frame in self.stack[depth + 1 :]]
        return not all(map(loops.is_last_call, bodies, self.lines[depth:]))

    def comes_after(self, other: Route) -> bool:
        """Whether this line is further down than the other's, in the innermost function that they share."""
        pairs = zip(self.stack, other.stack, strict=False)
        shared = sum(mine.f_code is theirs.f_code for mine, theirs in pairs)
        return self.lines[:shared] >= other.lines[:shared]

    def refusal(self) -> str | None:
        """Why a script that stops here would end with other results, and the corrected line."""
        for stage in self.stages:
            if stage in self.resumable and stage.role is Role.BATCHES:
                return _of_partners(stage)
            loaders = [node for node, _ in stage.loop.parts if _is_loader(node, stage.frame)]
            if loaders:
                return _of_loader(stage.loop, loaders[0])
        if self.stages and not self.resumable:
            return _of_unknown_loop(self.stages[0].loop)
        return None


def numbers_of(stage: Stage, done: int | None) -> dict[str, tuple[str, int]]:
    """For each count of a loop, by its text: the number of this round, or else how many rounds are `done`."""
    found = {}
    for count in stage.loop.counts:
        number = source.value_of(count.target, stage.frame) if count.target else None
        if number is not None and is_a(number, (int, np.integer)):
            found[ast.unparse(count.call)] = "at", int(number)
        elif done is not None:
            found[ast.unparse(count.call)] = "done", done
    return found


def lost_count(counts: list[Count], location: str) -> str | None:
    """For the counts around a loader whose position tells nothing of them."""
    unreadable = [count for count in counts if count.target is None]
    if not unreadable:
        return None
    return (
        f"{location}: `{ast.unparse(unreadable[0].call)}` would count from 0 again after a stop, so a "
        "resumed run would train on other batches. Write `guard.batches(loader, until_step=n)` without it, "
        "and count with guard.steps."
    )


def draws_at_the_top(route: Route) -> bool:
    """Whether the lines that lead from the head of the script's own loop to here shuffle something."""
    outer = route.stages[0]
    depth = route.stack.index(outer.frame)
    blocks = [
        outer.loop.node.body,
        *(loops.function_of(each.f_code).body for each in route.stack[depth + 1 :]),
    ]
    for block, line in zip(blocks, route.lines[depth:], strict=True):
        above = (call for call in source.calls(block) if call.lineno <= line)
        if _DRAWS.intersection(map(source.last_name, above)):
            return True
    return False


def of_random_rounds(loop: Loop) -> str:
    return (
        f"{loop.location}: each round of `{loop.text}` makes its batches from random numbers, which a resumed "
        "run could not draw again. Write `for epoch in guard.epochs(n):` in its place."
    )


def _is_loader(node: ast.expr, frame: FrameType) -> bool:
    value = source.value_of(node, frame)
    return is_a(value, torch.utils.data.DataLoader) or type(value).__name__.startswith("DataLoader")


def _of_partners(stage: Stage) -> str | None:
    """What is zipped with the guard's batches, or repeats them, would begin again."""
    for node, _ in stage.loop.parts:
        is_cycle = source.last_name(node) == "cycle" and isinstance(node, ast.Call)
        if is_cycle and not isinstance(getattr(node, "args", [None])[0], ast.List | ast.Tuple):
            return of_cycle(stage.loop.location, node)
        value = source.value_of(node, stage.frame)
        if _is_loader(node, stage.frame) or is_a(value, (list, tuple, torch.Tensor, np.ndarray)):
            return _of_loader(stage.loop, node, name=f", name={source.last_name(node)!r}")
    return None


def of_cycle(location: str, call: ast.expr) -> str:
    return (
        f"{location}: `{ast.unparse(call)}` repeats only what it has seen since the last stop, so a resumed "
        "run would train on other batches. Write `guard.batches(loader, until_step=n)` in its place."
    )


def _of_loader(loop: Loop, loader: ast.expr, name: str = "") -> str:
    text = ast.unparse(loader)
    wrapped = f"guard.batches({text}{name})"
    before, found, after = loop.text.rpartition(text)
    fix = f"`{before}{wrapped}{after}`" if found and " in " in before + " " else f"`{wrapped}`"
    return (
        f"{loop.location}: the loop over `{text}` would begin with its first batch again after a stop, so a "
        f"resumed run would repeat samples. Write {fix}"
    )


def _of_unknown_loop(loop: Loop) -> str:
    problem = (
        f"{loop.location}: `{loop.text}` would begin again after a stop, so a resumed run would train on"
    )
    if loop.counts and all(count.kind in loops.RANGES for count in loop.counts):
        return (
            f"{problem} for too long. We could go on in it if the loop's body did not assign "
            f"`{loop.target_text}`. Give the loop a variable of its own: `for round_number in "
            f"{ast.unparse(loop.head)}:`"
        )
    return (
        f"{problem} for too long. Write `for {loop.target_text} in guard.batches({ast.unparse(loop.head)}):`"
    )
