"""Has a resumed script's `range`, `enumerate` and the like go on from where they had stopped.

Python gives no access to the iterator of a running loop. But the script looks up the name `range` just before
it calls it. So for that one line we put a stand-in among its globals, which calls the real function with a
later start, and then removes itself. A script that has not been resumed never meets a stand-in.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt._script import frames, loops, source
from preempt._script.route import Round

_UNSET = object()
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def later_start(
    kind: str, saved: tuple[str, int] | None, where: str, *args: Any, **options: Any
) -> Arguments:
    """The arguments with which a count goes on. `saved` is from `route.numbers_of`, and `where` a `Round`."""
    how, number = saved or ("done", 0)

    def first(start: int, step: int) -> int:
        if how == "done":
            return start + number * step
        wanted = number + step * (where == Round.NEXT)
        return wanted + (start - wanted) % step  # The script may count from another start now.

    if kind == "islice":
        iterable, *bounds = args
        has_end = len(bounds) == 1 and bounds[0] is not None
        return ((iterable, max(bounds[0] - number, 0)) if has_end else args), options
    if kind == "enumerate":
        start = options.pop("start", args[1] if args[1:] else 0)
        return (args[0], first(start, 1)), options
    if kind == "count":
        start = options.pop("start", args[0] if args else 0)
        step = options.pop("step", args[1] if args[1:] else 1)
        return (first(start, step), step), options
    whole = range(*args)
    begin = whole.stop if where == Round.OVER else first(whole.start, whole.step)
    return (begin, whole.stop, whole.step), options


class StandIn:
    """Takes the place of a name until the script has made one call."""

    def __init__(self, frame: FrameType, call: ast.Call, change: Callable[..., Arguments]) -> None:
        self.frame, self.call, self._change = frame, call, change
        self._name, *attributes = ast.unparse(call.func).split(".")
        self._calls_before = _earlier_twins(frame, call)
        own = frames.variables(frame) if frames.is_function(frame) else {}
        self._is_local = self._name in own  # The function has imported it by itself.
        self._displaced = own.get(self._name, frame.f_globals.get(self._name, _UNSET))
        real = frame.f_builtins.get(self._name) if self._displaced is _UNSET else self._displaced
        self.is_in_place = True
        self._set(_Proxy(self, real, tuple(attributes)))

    def _set(self, value: Any) -> None:
        if self._is_local:
            frames.assign(self.frame, {self._name: value})
        elif value is _UNSET:
            self.frame.f_globals.pop(self._name, None)
        else:
            self.frame.f_globals[self._name] = value

    def remove(self) -> None:
        if self.is_in_place:
            self.is_in_place = False
            self._set(self._displaced)

    def run(self, function: Any, caller: FrameType | None, args: Any, options: Any) -> Any:
        if caller is self.frame:
            self._calls_before -= 1
            if self._calls_before < 0:
                self.remove()
                args, options = self._change(*args, **options)
        return function(*args, **options)


class _Proxy:
    """For `range`, or for the module in `itertools.count`."""

    def __init__(self, owner: StandIn, real: Any, path: tuple[str, ...]) -> None:
        self._owner, self._real, self._path = owner, real, path

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return _Proxy(self._owner, found, self._path[1:]) if self._path[:1] == (name,) else found

    def __instancecheck__(self, obj: object) -> bool:
        return isinstance(obj, self._real)

    def __call__(self, *args: Any, **options: Any) -> Any:
        frame = inspect.currentframe()
        return self._owner.run(self._real, frame and frame.f_back, args, options)


def _earlier_twins(frame: FrameType, call: ast.Call) -> int:
    """How many calls of the same function on this line come first."""

    def end(node: ast.expr) -> tuple[int, int]:
        return node.end_lineno or 0, node.end_col_offset or 0

    nodes = loops.function_of(frame).nodes
    twins = (node for node in nodes if isinstance(node, ast.Call) and source.spans(call, node.lineno))
    return sum(ast.unparse(node.func) == ast.unparse(call.func) and end(node) < end(call) for node in twins)
