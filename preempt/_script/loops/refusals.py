"""Finds the loops that would give other results after a stop, and writes the error for each.

Each function whose name begins with `of_` returns the text of an error. The text includes the line that the
user should write instead. Those that may return None also decide whether there is anything to refuse.
"""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator, Mapping
from types import FrameType

import numpy as np
import torch

from preempt._script.introspection import source, syntax
from preempt._script.introspection.objects import is_a
from preempt._script.introspection.syntax import Count, Loop
from preempt._script.loops.route import Role, Route, RunningLoop

_RANDOM_CALLS = {"shuffle", "permutation", "randperm", "sample", "choice", "random_split"}


def of_route(here: Route) -> str | None:
    """Why a script that stops here would end with other results, or None if it would not."""
    for running in here.loops:
        if running is here.target and running.role is Role.BATCHES:
            return _of_zipped_parts(running)
        for node, _ in running.loop.parts:
            if _is_loader(node, running.frame):
                return _of_bare_loader(running.loop, node)
    if here.loops and not here.resumable:
        return _of_unknown_loop(here.loops[0].loop)
    return None


def of_unreadable_loops(first_lines: Mapping[FrameType, int], *, has_guards_loop: bool) -> str | None:
    """Why a script whose source we cannot read would resume wrongly.

    Its bytecode still shows the plainest loops that would count from 0 again. `first_lines` is from
    `Position.first_lines`.
    """
    for frame, first_line in first_lines.items():
        code = frame.f_code
        if source.of_frame(frame).lines:
            continue
        if "steps" in code.co_names:  # The script probably counts from `guard.steps` by itself.
            continue
        for head in _heads_of_running_loops(frame, first_line):
            count = _count_from_zero(head, has_guards_loop=has_guards_loop)
            if count is not None:
                return (
                    f"we cannot read the source of {code.co_name} in {code.co_filename}, so its "
                    f"`{count}` would count from 0 again after a stop. Run "
                    "the script from a file that stays as it is, or write `range(guard.steps, n)` and "
                    "`guard.batches(loader).enumerate()`. If the count does not matter, set "
                    "on_change='continue'."
                )
    return None


def _count_from_zero(head: list[dis.Instruction], *, has_guards_loop: bool) -> str | None:
    """`range` or `enumerate`, if the bytecode of a loop's head counts the steps with it from 0."""
    names = {each.argval for each in head if each.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    # The instruction for a call is `CALL_FUNCTION` in Python 3.10, and `CALL` in later versions.
    has_one_argument = all(each.arg == 1 for each in head if each.opname in ("CALL", "CALL_FUNCTION"))
    if names & {"range", "trange"} and has_one_argument and not has_guards_loop:
        return "range"
    if "enumerate" in names and any(each.argval == "batches" for each in head):
        return "enumerate"
    return None


def _heads_of_running_loops(frame: FrameType, first_line: int) -> Iterator[list[dis.Instruction]]:
    """For each `for` loop that the frame is in: the instructions that make the loop's iterator.

    A loop that begins above `first_line` is around the guard, and is left out.
    """
    line_at: dict[int, int] = {}
    for start, end, line in frame.f_code.co_lines():
        line_at |= dict.fromkeys(range(start, end), line or 0)

    instructions = list(dis.get_instructions(frame.f_code))
    for index, loop in enumerate(instructions):
        # The argument of `FOR_ITER` is the offset at which the code goes on after the loop.
        is_running = loop.opname == "FOR_ITER" and loop.offset < frame.f_lasti < loop.argval
        if is_running and line_at[loop.offset] > first_line:
            yield [each for each in instructions[:index] if line_at[each.offset] == line_at[loop.offset]]


def of_lost_count(counts: list[Count], location: str) -> str | None:
    """Why counts around `guard.batches(loader, until_step=n)` cannot be resumed.

    That loop goes on over several passes, so the loader's position does not tell how far a count has come.
    Only the count's variable can tell.
    """
    for count in counts:
        if count.target is None:
            return (
                f"{location}: `{ast.unparse(count.call)}` would count from 0 again after a stop, so a "
                "resumed run would train on other batches. Write `guard.batches(loader, until_step=n)` "
                "without it, and count with guard.steps."
            )
    return None


def draws_at_the_top(here: Route) -> bool:
    """Whether a line between the head of the outermost loop and here shuffles or samples something."""
    for block, line in here.blocks_in(here.loops[0]):
        for call in source.calls(block):
            if call.lineno <= line and source.last_name(call) in _RANDOM_CALLS:
                return True
    return False


def of_random_rounds(loop: Loop) -> str:
    """The error for one of the script's own loops that draws its batches anew in each round."""
    rounds = "epoch in guard.epochs(n)"
    for count in loop.counts:
        if count.kind in syntax.RANGES and len(count.call.args) == 1:
            rounds = f"{loop.target_text} in guard.epochs({ast.unparse(count.call.args[0])})"
            break
    return (
        f"{loop.location}: each round of `{loop.text}` makes its batches from random numbers, which a "
        f"resumed run could not draw again. Write `for {rounds}:` in its place."
    )


def _is_loader(node: ast.expr, frame: FrameType) -> bool:
    value = source.value_of(node, frame)
    return is_a(value, torch.utils.data.DataLoader) or type(value).__name__.startswith("DataLoader")


def _of_zipped_parts(running: RunningLoop) -> str | None:
    """Why a loop over `guard.batches` cannot be resumed: what is zipped with it would begin again."""
    for node, _ in running.loop.parts:
        if isinstance(node, ast.Call) and source.last_name(node) == "cycle":
            cycles_a_literal = isinstance(node.args[0], ast.List | ast.Tuple)
            if not cycles_a_literal:
                return of_cycle(running.loop.location, node)
        value = source.value_of(node, running.frame)
        if _is_loader(node, running.frame) or is_a(value, (list, tuple, torch.Tensor, np.ndarray)):
            # A second loader needs a name, which tells it from the first.
            return _of_bare_loader(running.loop, node, more_arguments=f", name={source.last_name(node)!r}")
    return None


def of_cycle(location: str, call: ast.expr) -> str:
    """The error for `itertools.cycle` around batches."""
    return (
        f"{location}: `{ast.unparse(call)}` repeats only what it has seen since the last stop, so a resumed "
        "run would train on other batches. Write `guard.batches(loader, until_step=n)` in its place."
    )


def _of_bare_loader(loop: Loop, loader: ast.expr, more_arguments: str = "") -> str:
    """The error for a loop over a loader that is not wrapped in `guard.batches`."""
    for node, _ in loop.parts:
        is_a_cycle = isinstance(node, ast.Call) and source.last_name(node) == "cycle"
        if is_a_cycle and loader in ast.walk(node):
            return of_cycle(loop.location, node)  # `guard.batches` inside the cycle would be refused too.
    text = ast.unparse(loader)
    fix = f"guard.batches({text}{more_arguments})"
    before, found, after = loop.text.rpartition(text)
    is_in_head = bool(found) and " in " in before + " "
    if is_in_head:  # Then we can show the whole corrected line.
        fix = f"{before}{fix}{after}"
    return (
        f"{loop.location}: the loop over `{text}` would begin with its first batch again after a stop, so a "
        f"resumed run would repeat samples. Write `{fix}`"
    )


def _of_unknown_loop(loop: Loop) -> str:
    """The error for an outermost loop that we cannot come back into."""
    problem = f"{loop.location}: `{loop.text}` would begin again after a stop, and train for too long."
    head = ast.unparse(loop.head)
    if loop.counts and all(count.kind in syntax.RANGES for count in loop.counts):
        return (
            f"{problem} We could go on in it if its body did not assign `{loop.target_text}`. Give the loop "
            f"a variable of its own: `for round_number in {head}:`"
        )
    return f"{problem} Write `for {loop.target_text} in guard.batches({head}):`"
