"""Finds what counts around a `batches` loop, and would count from 0 again in a resumed run.

`islice`, `zip` and `range` show nothing of themselves to the iterator inside, so we read the line that starts
the loop. A count that the script may work out from its progress, such as `n - guard.steps`, is left alone.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from preempt._exact import syntax

_WRAPPERS = {"islice", "zip", "cycle"}
_PROGRESS = re.compile("step|iter")


def callers() -> list[FrameType]:
    """The script's frames, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("preempt.")]


def of_limit(frames: list[FrameType], batches: Any, length: int | None) -> str | None:
    """An `islice`, or a `zip` with a `range`, that ends the loop before its `length`."""
    for frame, call in _wrappers(frames, batches):
        kind = syntax.last_name(call)
        counts = [call] if kind == "islice" else [each for each in call.args if _is_range(each)]
        for count in counts if kind != "cycle" else ():
            assert isinstance(count, ast.Call)
            bounds = count.args[kind == "islice" :]
            if not bounds or not _are_fixed(bounds, frame, has_start=kind == "zip"):
                continue
            limit = _value(bounds[0], frame) if len(bounds) == 1 else 0
            if isinstance(limit, int) and (length is None or limit < length):
                return (
                    f"{_place(frame, call)}: {syntax.last_name(count)}() around guard.batches() counts from "
                    "0 again after a stop, so a resumed run trains on other batches. Use until_step, or "
                    ".enumerate() and break."
                )
    return None


def of_cycle(frames: list[FrameType], batches: Any) -> str | None:
    for frame, call in _wrappers(frames, batches):
        if syntax.last_name(call) == "cycle":
            return (
                f"{_place(frame, call)}: cycle() around guard.batches() repeats only the batches that it saw "
                "since the last stop, so a resumed run misses the others. Use until_step in its place."
            )
    return None


def of_rounds(frames: list[FrameType]) -> str | None:
    """A `range` as the innermost loop that starts the batches again."""
    for frame in frames:
        if not (loops := _loops(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno)):
            continue
        if not isinstance(loop := loops[-1], ast.For) or _follows_progress(loop):
            return None
        count = next((each for each in ast.walk(loop.iter) if _is_range(each)), None)
        if not isinstance(count, ast.Call) or not _are_fixed(count.args, frame, has_start=True):
            return None
        return (
            f"{_place(frame, loop)}: the range() around guard.batches() counts from 0 again after a stop, so "
            "a resumed run trains too long. Loop over guard.epochs(n), or use until_step."
        )
    return None


@functools.lru_cache(maxsize=64)
def _loops(filename: str, first_line: int, line: int) -> list[ast.For | ast.While]:
    """Those that have `line` in their body and begin from `first_line` on, outermost first."""
    loops = (node for node in syntax.nodes(filename) if isinstance(node, ast.For | ast.While))
    return [
        loop
        for loop in loops
        if loop.lineno >= first_line and any(syntax.spans(each, line) for each in loop.body)
    ]


def _place(frame: FrameType, node: ast.stmt | ast.expr) -> str:
    return f"{frame.f_code.co_filename}:{node.lineno}"


def _is_range(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and syntax.last_name(node) in ("range", "trange")


def _wrappers(frames: list[FrameType], batches: Any) -> Iterator[tuple[FrameType, ast.Call]]:
    """The calls that take `batches`, on the line that iterates it, also through generators such as tqdm's."""
    for frame in frames:
        if _WRAPPERS.intersection(frame.f_code.co_names + frame.f_code.co_varnames):
            for call in _calls(frame.f_code.co_filename, frame.f_lineno):
                taken = call.args if syntax.last_name(call) == "zip" else call.args[:1]
                counts = syntax.last_name(call) != "zip" or any(map(_is_range, taken))
                if counts and any(
                    _stands_for(node, batches, frame) for each in taken for node in ast.walk(each)
                ):
                    yield frame, call
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return


def _stands_for(node: ast.AST, batches: Any, frame: FrameType) -> bool:
    if isinstance(node, ast.Call):
        return syntax.last_name(node) == "batches"
    return _value(node, frame) is batches


@functools.lru_cache(maxsize=64)
def _calls(filename: str, line: int) -> list[ast.Call]:
    """The wrapping calls on this line, or in the head of a `for` that begins on it."""
    nodes = syntax.nodes(filename)
    calls = [node for node in nodes if isinstance(node, ast.Call) and syntax.spans(node, line)]
    for head in (node.iter for node in nodes if isinstance(node, ast.For) and node.lineno == line):
        calls += (node for node in ast.walk(head) if isinstance(node, ast.Call))
    return [call for call in dict.fromkeys(calls) if syntax.last_name(call) in _WRAPPERS]


def _value(node: ast.AST | None, frame: FrameType) -> Any:
    """What a literal, a variable, an attribute or a dict's item holds, or None. Runs none of their code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, frame), node.attr, None)
    if isinstance(node, ast.Subscript) and isinstance(held := _value(node.value, frame), dict):
        return dict.get(held, syntax.last_name(node))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        left, right = _value(node.left, frame), _value(node.right, frame)
        return left * right if type(left) is type(right) is int else None
    return node.value if isinstance(node, ast.Constant) else None


@functools.lru_cache(maxsize=64)
def _follows_progress(loop: ast.For) -> bool:
    """Whether the body leaves by a count of steps, or skips rounds by their number."""
    for node in ast.walk(loop):
        if isinstance(node, ast.If):
            exits = {type(each) for each in node.body}
            tested = syntax.names(node.test)
            if exits & {ast.Break, ast.Return, ast.Raise} and any(map(_PROGRESS.search, tested)):
                return True
            if node in loop.body and ast.Continue in exits:
                return True
    return False


def _are_fixed(bounds: list[ast.expr], frame: FrameType, *, has_start: bool) -> bool:
    if has_start and len(bounds) > 1 and not isinstance(bounds[0], ast.Constant):
        return False
    return not _may_move(tuple(bounds), frame.f_code.co_filename)


@functools.lru_cache(maxsize=64)
def _may_move(bounds: tuple[ast.AST, ...], filename: str) -> bool:
    """Whether a difference, other than by a literal, goes into these values anywhere in their file."""
    pending, seen = list(bounds), set[str]()
    for node in pending:
        if isinstance(node, ast.AugAssign):
            return True
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
            if not isinstance(node.right, ast.Constant):
                return True
            pending.append(node.left)
        elif not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            pending.extend(ast.iter_child_nodes(node))
        elif (name := syntax.last_name(node)) not in seen:
            seen.add(name)
            pending.extend(_origins(name, syntax.nodes(filename)))
    return False


def _origins(name: str, nodes: list[ast.AST]) -> Iterator[ast.AST]:
    """What is assigned to `name`, or passed for it, or returned by a function of that name."""
    for node in nodes:
        if isinstance(node, ast.AugAssign) and syntax.last_name(node.target) == name:
            yield node
        elif isinstance(node, ast.Assign) and any(name in syntax.names(each) for each in node.targets):
            yield node.value
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and syntax.last_name(node.target) == name:
            yield node.value or node.target
        elif isinstance(node, ast.keyword) and node.arg == name:
            yield node.value
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            yield from (each for each in ast.walk(node) if isinstance(each, ast.Return))
        elif isinstance(node, ast.FunctionDef) and any(each.arg == name for each in node.args.args):
            for call in nodes:
                if isinstance(call, ast.Call) and syntax.last_name(call) == node.name:
                    yield from call.args
