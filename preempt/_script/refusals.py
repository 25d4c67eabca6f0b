"""The loops that would give other results after a stop, each with the line that the user should write."""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator, Mapping
from types import FrameType

import numpy as np
import torch

from preempt._script import loops, source
from preempt._script.loops import Count, Loop
from preempt._script.objects import is_a
from preempt._script.route import Role, Route, RunningLoop

_DRAWS = {"shuffle", "permutation", "randperm", "sample", "choice", "random_split"}


def of_route(here: Route) -> str | None:
    """Why a script that stops here would end with other results."""
    for running in here.loops:
        if running is here.target and running.role is Role.BATCHES:
            return _of_partners(running)
        loaders = [node for node, _ in running.loop.parts if _is_loader(node, running.frame)]
        if loaders:
            return _of_loader(running.loop, loaders[0])
    if here.loops and not here.resumable:
        return _of_unknown_loop(here.loops[0].loop)
    return None


def of_unreadable_loops(first_lines: Mapping[FrameType, int], *, has_guards_loop: bool) -> str | None:
    """For a script with no source. Its bytecode still shows the plainest loops that would count anew.

    A loop above its frame's first line is around the guard, and does not count.
    """
    for frame, first_line in first_lines.items():
        code = frame.f_code
        if source.read(source.filename_of(frame)).lines or "steps" in code.co_names:
            continue
        for head in _heads_of_running_loops(frame, first_line):
            names = {each.argval for each in head if each.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
            begins_at_0 = all(each.arg == 1 for each in head if each.opname in ("CALL", "CALL_FUNCTION"))
            is_range = bool(names & {"range", "trange"}) and begins_at_0 and not has_guards_loop
            counts_batches = "enumerate" in names and any(each.argval == "batches" for each in head)
            if is_range or counts_batches:
                return (
                    f"we cannot read the source of {code.co_name} in {code.co_filename}, so its "
                    f"`{'range' if is_range else 'enumerate'}` would count from 0 again after a stop. Run "
                    "the script from a file that stays as it is, or write `range(guard.steps, n)` and "
                    "`guard.batches(loader).enumerate()`. If the count does not matter, set "
                    "on_change='continue'."
                )
    return None


def _heads_of_running_loops(frame: FrameType, first_line: int) -> Iterator[list[dis.Instruction]]:
    """For each `for` loop that the frame is in: the instructions that make its iterator."""
    lines = {
        offset: line or 0 for start, end, line in frame.f_code.co_lines() for offset in range(start, end)
    }
    code = list(dis.get_instructions(frame.f_code))
    for index, loop in enumerate(code):
        is_running = loop.opname == "FOR_ITER" and loop.offset < frame.f_lasti < loop.argval
        if is_running and lines[loop.offset] > first_line:
            yield [each for each in code[:index] if lines[each.offset] == lines[loop.offset]]


def of_lost_count(counts: list[Count], location: str) -> str | None:
    """For the counts around a loader whose position tells nothing of them."""
    unreadable = [count for count in counts if count.target is None]
    if not unreadable:
        return None
    return (
        f"{location}: `{ast.unparse(unreadable[0].call)}` would count from 0 again after a stop, so a "
        "resumed run would train on other batches. Write `guard.batches(loader, until_step=n)` without it, "
        "and count with guard.steps."
    )


def draws_at_the_top(here: Route) -> bool:
    """Whether the lines that lead from the head of the script's own loop to here shuffle something."""
    outer = here.loops[0]
    depth = here.stack.index(outer.frame)
    blocks = [
        outer.loop.node.body,
        *(loops.function_of(each).body for each in here.stack[depth + 1 :]),
    ]
    for block, line in zip(blocks, here.lines[depth:], strict=True):
        above = (call for call in source.calls(block) if call.lineno <= line)
        if _DRAWS.intersection(map(source.last_name, above)):
            return True
    return False


def of_random_rounds(loop: Loop) -> str:
    ranges = [each.call for each in loop.counts if each.kind in loops.RANGES and len(each.call.args) == 1]
    rounds = "epoch in guard.epochs(n)"
    if ranges:
        rounds = f"{loop.target_text} in guard.epochs({ast.unparse(ranges[0].args[0])})"
    return (
        f"{loop.location}: each round of `{loop.text}` makes its batches from random numbers, which a "
        f"resumed run could not draw again. Write `for {rounds}:` in its place."
    )


def _is_loader(node: ast.expr, frame: FrameType) -> bool:
    value = source.value_of(node, frame)
    return is_a(value, torch.utils.data.DataLoader) or type(value).__name__.startswith("DataLoader")


def _of_partners(running: RunningLoop) -> str | None:
    """What is zipped with the guard's batches, or repeats them, would begin again."""
    for node, _ in running.loop.parts:
        is_cycle = source.last_name(node) == "cycle" and isinstance(node, ast.Call)
        if is_cycle and not isinstance(getattr(node, "args", [None])[0], ast.List | ast.Tuple):
            return of_cycle(running.loop.location, node)
        value = source.value_of(node, running.frame)
        if _is_loader(node, running.frame) or is_a(value, (list, tuple, torch.Tensor, np.ndarray)):
            return _of_loader(running.loop, node, name=f", name={source.last_name(node)!r}")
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
    problem = f"{loop.location}: `{loop.text}` would begin again after a stop, and train for too long."
    head = ast.unparse(loop.head)
    if loop.counts and all(count.kind in loops.RANGES for count in loop.counts):
        return (
            f"{problem} We could go on in it if its body did not assign `{loop.target_text}`. Give the loop "
            f"a variable of its own: `for round_number in {head}:`"
        )
    return f"{problem} Write `for {loop.target_text} in guard.batches({head}):`"
