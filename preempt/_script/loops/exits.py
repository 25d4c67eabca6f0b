"""The conditions under which a script leaves its loops by itself, with `break`, `return` or a flag.

A new job on a finished run must not train on after early stopping. But it must train on after
`if step >= max_steps: break`, if the user has raised that limit. We do not guess which of the two a `break`
is. The final checkpoint notes the conditions that were true as the loop ended. The new job tests them again
once it has its variables back, and trains on only if one of them is now false.
"""

from __future__ import annotations

import ast
from typing import Any

from preempt._script.introspection import frames, source
from preempt._script.introspection.syntax import Loop
from preempt._script.loops.route import Route, RunningLoop

Exit = dict[str, Any]
"""How a loop has ended. This is stored in checkpoints.

`conditions` has the numbers of the exit conditions that were true. `is_early` says whether the loop still
had rounds left.
"""

_HARMLESS_CALLS = ("int", "float", "len", "min", "max", "abs", "get", "getenv", "item", "range")
_CLOCKS = ("time", "monotonic", "perf_counter", "now")


def _exit_conditions(loop: Loop) -> list[ast.expr]:
    """The tests in the loop that lead to a `break` or a `return`.

    A test of a flag such as `done` is left out. The conditions under which the flag is set stand for it.
    """
    flags = loop.flags

    def sets_a_flag(node: ast.AST) -> bool:
        return isinstance(node, ast.Assign) and bool(source.assigned_names(node) & flags)

    found = []
    for node in ast.walk(loop.node):
        if isinstance(node, ast.If):
            if any(isinstance(each, ast.Break | ast.Return) or sets_a_flag(each) for each in node.body):
                found.append(node.test)
        elif isinstance(node, ast.Assign) and sets_a_flag(node) and isinstance(node.value, ast.Compare):
            found.append(node.value)  # As in `done = loss < 0.1`.
    return [condition for condition in found if not source.names(condition) & flags]


def _called_names(condition: ast.expr) -> set[str]:
    return {source.last_name(call.func) for call in source.calls([condition])}


def _evaluate(condition: ast.expr, running: RunningLoop) -> bool | None:
    """Whether the condition is true in the loop's frame now. None if we cannot tell.

    A call such as `stopper(loss)` may change something, so we do not evaluate a condition that has one.
    """
    assigns = any(isinstance(node, ast.NamedExpr) for node in ast.walk(condition))
    if assigns or not _called_names(condition).issubset(_HARMLESS_CALLS):
        return None
    try:
        namespace = {**running.frame.f_globals, **frames.variables(running.frame)}
        return bool(eval(ast.unparse(condition), namespace))
    except Exception:  # It may read a variable that only the loop's body sets.
        return None


def _has_rounds_left(running: RunningLoop) -> bool:
    """Whether the loop's head would give another round. False if we cannot tell."""
    loop = running.loop
    if loop.is_while:
        return bool(_evaluate(loop.head, running))
    for count in loop.counts:
        if count.kind == "count":
            return True
        if count.kind != "enumerate" and count.target is not None:
            arguments = ", ".join(map(ast.unparse, count.call.args))
            is_before_the_last = f"{ast.unparse(count.target)} in range({arguments})[:-1]"
            return bool(_evaluate(ast.parse(is_before_the_last, mode="eval").body, running))
    return False


def describe(running: RunningLoop) -> Exit | None:
    """Describe why the script has left this loop early.

    Returns None if only a clock can have ended it, since a new job has new time.
    """
    conditions = _exit_conditions(running.loop)
    numbers = [number for number, condition in enumerate(conditions) if _evaluate(condition, running)]
    reads_a_clock = any(_called_names(condition).intersection(_CLOCKS) for condition in conditions)
    if reads_a_clock and not numbers:
        return None
    return {"conditions": numbers, "is_early": True}


def describe_own(running: RunningLoop, *, has_cut_a_pass: bool) -> Exit | None:
    """Describe how one of the script's own loops has ended. None if it seems to have run to its end.

    Nothing tells us whether such a loop was left by `break`, so we judge by its variables. `has_cut_a_pass`
    says that the script has left a loop over `guard.batches` before the last batch.
    """
    loop = running.loop
    found = describe(running)
    if found is None or not _exit_conditions(loop):
        return None
    head_tests_a_flag = bool(loop.flags & source.names(loop.head))
    if found["conditions"] and head_tests_a_flag:
        return found
    if _has_rounds_left(running):
        return found
    if has_cut_a_pass and found["conditions"]:
        # A longer run goes on in the pass that was cut short, but a run of the same length must not.
        return {**found, "is_early": False}
    return None


def would_recur(running: RunningLoop, saved: Exit) -> bool:
    """Whether a new job would leave the loop for the same reason again.

    Call this at the head of the loop, once the script has its variables back.
    """
    conditions = _exit_conditions(running.loop)
    if any(number >= len(conditions) for number in saved["conditions"]):
        return False  # The script has been edited.
    if any(_evaluate(conditions[number], running) is False for number in saved["conditions"]):
        return False
    return bool(saved["is_early"]) or not _has_rounds_left(running)


def lines_that_leave(loop: Loop) -> list[int]:
    """The lines to which we can jump in order to leave the loop.

    These are its `break` and `return` statements under an `if`, unless they share the line of that `if`.
    """
    found = []
    statements = list(loop.node.body)
    for statement in statements:  # The list grows as we find nested statements.
        if not isinstance(statement, ast.If):
            continue
        last_line_of_test = statement.test.end_lineno or 0
        for inner in statement.body + statement.orelse:
            statements.append(inner)
            if isinstance(inner, ast.Break | ast.Return) and inner.lineno > last_line_of_test:
                found.append(inner.lineno)
    return found


def ends_by_steps(here: Route) -> bool:
    """Whether one of the running loops ends by `guard.steps`, or by a counter of the innermost loop."""
    if not here.loops:
        return False
    counters = set()
    for node in ast.walk(here.loops[-1].loop.node):
        if isinstance(node, ast.AugAssign) and isinstance(node.value, ast.Constant):  # As in `step += 1`.
            counters.add(source.last_name(node.target))

    for running in here.loops:
        loop = running.loop
        conditions = _exit_conditions(loop)
        if loop.is_while:
            conditions.append(loop.head)
        for condition in conditions:
            if source.names(condition) & counters or loop.function.follows_progress(condition):
                return True
    return False
