"""The conditions under which a script leaves its loops by itself, with `break`, `return` or a flag.

A new job must not train on after early stopping, but it must after `if step >= max_steps: break` once that
limit is higher. We do not guess which of the two a `break` is. The final checkpoint notes the conditions that
held as the loop ended, and the new job tests them again once it has its variables back.
"""

from __future__ import annotations

import ast
from typing import Any

from preempt._script import frames, source
from preempt._script.loops import Loop
from preempt._script.route import Route, RunningLoop

Exit = dict[str, Any]
"""The numbers of the loop's `conditions` that held, and whether it `is_early`, with rounds left. Stored."""

_HARMLESS_CALLS = ("int", "float", "len", "min", "max", "abs", "get", "getenv", "item", "range")
_CLOCKS = ("time", "monotonic", "perf_counter", "now")


def _conditions(loop: Loop) -> list[ast.expr]:
    """In place of a flag such as `done`, these have the conditions under which it is set."""
    flags, found = loop.flags, []

    def sets_a_flag(node: ast.AST) -> bool:
        return isinstance(node, ast.Assign) and bool(source.assigned_names(node) & flags)

    for node in ast.walk(loop.node):
        if isinstance(node, ast.If):
            if any(isinstance(each, ast.Break | ast.Return) or sets_a_flag(each) for each in node.body):
                found.append(node.test)
        elif isinstance(node, ast.Assign) and sets_a_flag(node) and isinstance(node.value, ast.Compare):
            found.append(node.value)
    return [each for each in found if not source.names(each) & flags]


def _called(condition: ast.expr) -> set[str]:
    return {source.last_name(call.func) for call in source.calls([condition])}


def _holds(condition: ast.expr, running: RunningLoop) -> bool | None:
    """None if we cannot tell. A call such as `stopper(loss)` would change something, so we do not make it."""
    assigns = any(isinstance(node, ast.NamedExpr) for node in ast.walk(condition))
    if assigns or not _called(condition).issubset(_HARMLESS_CALLS):
        return None
    try:
        return bool(
            eval(ast.unparse(condition), {**running.frame.f_globals, **frames.variables(running.frame)})
        )
    except Exception:  # It may read a variable that only the loop's body sets.
        return None


def _has_rounds_left(running: RunningLoop) -> bool:
    loop = running.loop
    if loop.is_while:
        return bool(_holds(loop.head, running))
    for count in loop.counts:
        if count.kind == "count":
            return True
        if count.kind != "enumerate" and count.target is not None:
            arguments = ", ".join(map(ast.unparse, count.call.args))
            test = ast.parse(f"{ast.unparse(count.target)} in range({arguments})[:-1]", mode="eval")
            return bool(_holds(test.body, running))
    return False


def describe(running: RunningLoop) -> Exit | None:
    """For a loop that the script has left. None if only a clock can have ended it."""
    conditions = _conditions(running.loop)
    numbers = [number for number, each in enumerate(conditions) if _holds(each, running)]
    reads_a_clock = any(_called(each).intersection(_CLOCKS) for each in conditions)
    return None if reads_a_clock and not numbers else {"conditions": numbers, "is_early": True}


def describe_own(running: RunningLoop, *, has_cut_a_pass: bool) -> Exit | None:
    """Nobody tells us how a loop of the script's own has ended. None if it seems to have run out."""
    loop, found = running.loop, describe(running)
    if found is None or not _conditions(loop):
        return None
    ended_by_a_flag = found["conditions"] and loop.flags & source.names(loop.head)
    if ended_by_a_flag or _has_rounds_left(running):
        return found
    # A longer run goes on in the pass that was cut short, but one of the same length must not.
    return {**found, "is_early": False} if has_cut_a_pass and found["conditions"] else None


def would_recur(running: RunningLoop, saved: Exit) -> bool:
    """For a new job at the head of the loop, once it has its variables back."""
    conditions = _conditions(running.loop)
    if any(number >= len(conditions) for number in saved["conditions"]):
        return False  # The script has been edited.
    if any(_holds(conditions[number], running) is False for number in saved["conditions"]):
        return False
    return bool(saved["is_early"]) or not _has_rounds_left(running)


def lines_that_leave(loop: Loop) -> list[int]:
    """Those of its own `break` and `return` statements that stand on a line by themselves."""
    statements = list(loop.node.body)
    found = []
    for branch in statements:
        if isinstance(branch, ast.If):
            inner = branch.body + branch.orelse
            statements += inner
            leaving = (each for each in inner if isinstance(each, ast.Break | ast.Return))
            found += [each.lineno for each in leaving if each.lineno > (branch.test.end_lineno or 0)]
    return found


def ends_by_steps(here: Route) -> bool:
    """Whether one of the running loops ends by `guard.steps`, or by a count that the innermost one keeps."""
    innermost = [running.loop.node for running in here.loops[-1:]]
    additions = (node for loop in innermost for node in ast.walk(loop) if isinstance(node, ast.AugAssign))
    counters = {source.last_name(node.target) for node in additions if isinstance(node.value, ast.Constant)}
    for loop in (running.loop for running in here.loops):
        for condition in _conditions(loop) + ([loop.head] if loop.is_while else []):
            if source.names(condition) & counters or loop.function.follows_progress(condition):
                return True
    return False
