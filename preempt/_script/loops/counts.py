"""Makes a resumed script's `range`, `enumerate` and the like go on from where they had stopped.

Python gives no access to the iterator of a running loop. But the script looks up the name `range` just before
it calls it. So for that one line we put a stand-in among the script's globals. The stand-in calls the real
function with a later start, and then removes itself. A script that was not resumed never meets a stand-in.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt._script.introspection import frames, source, syntax
from preempt._script.loops.route import Round

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of a call."""
SavedNumber = tuple[str, int]
"""How far a count had come. See `route.numbers_of`."""

_UNSET = object()


def later_start(kind: str, saved: SavedNumber | None, where: str, *args: Any, **options: Any) -> Arguments:
    """Change the arguments of a count, so that it goes on from where it was.

    Args:
        kind: The name of the function: `range`, `trange`, `count`, `enumerate` or `islice`.
        saved: How far it had counted.
        where: The `Round` in which the script goes on.
        *args: The positional arguments that the script has passed.
        **options: The keyword arguments that the script has passed.
    """
    how, number = saved or ("done", 0)

    def first_number(start: int, step: int) -> int:
        if how == "done":
            return start + number * step
        wanted = number
        if where == Round.NEXT:
            wanted += step
        # The script may count from another start now. Take the next number that this count would give.
        return wanted + (start - wanted) % step

    def take_argument(index: int, keyword: str, default: int) -> Any:
        positional = args[index] if index < len(args) else default
        return options.pop(keyword, positional)

    if kind == "islice":
        iterable, *bounds = args
        has_only_an_end = len(bounds) == 1 and bounds[0] is not None
        if has_only_an_end:
            return (iterable, max(bounds[0] - number, 0)), options
        return args, options
    if kind == "enumerate":
        start = take_argument(1, "start", 0)
        return (args[0], first_number(start, 1)), options
    if kind == "count":
        start = take_argument(0, "start", 0)
        step = take_argument(1, "step", 1)
        return (first_number(start, step), step), options

    whole = range(*args)
    if where == Round.OVER:
        return (whole.stop, whole.stop, whole.step), options  # This range is empty.
    return (first_number(whole.start, whole.step), whole.stop, whole.step), options


class StandIn:
    """Replaces the name of a function in the script, until the script has made one particular call of it.

    For `itertools.count(...)`, the name that is replaced is `itertools`.

    Args:
        frame: The frame that is about to make the call.
        call: That call in the source.
        change: Gets the arguments of the call, and returns those to use instead.
    """

    def __init__(self, frame: FrameType, call: ast.Call, change: Callable[..., Arguments]) -> None:
        self.frame = frame
        self.call = call
        self._change = change
        self._name, *attributes = ast.unparse(call.func).split(".")
        self._calls_to_skip = _count_earlier_calls(frame, call)

        local_variables = frames.variables(frame) if frames.is_function(frame) else {}
        self._is_local = self._name in local_variables  # The function has an `import` of its own.
        self._displaced = local_variables.get(self._name, frame.f_globals.get(self._name, _UNSET))
        real = self._displaced
        if real is _UNSET:  # It is a built-in such as `range`, which a new global will hide.
            real = frame.f_builtins.get(self._name)
        self.is_in_place = True
        self._set(_Proxy(self, real, tuple(attributes)))

    def _set(self, value: Any) -> None:
        """Assign the name where the script will look it up. `_UNSET` deletes it."""
        if self._is_local:
            frames.assign(self.frame, {self._name: value})
        elif value is _UNSET:
            self.frame.f_globals.pop(self._name, None)
        else:
            self.frame.f_globals[self._name] = value

    def remove(self) -> None:
        """Give the name its real value back. A second call does nothing."""
        if self.is_in_place:
            self.is_in_place = False
            self._set(self._displaced)

    def run(self, function: Any, caller: FrameType | None, args: Any, options: Any) -> Any:
        """Call the real function. The arguments are changed only for the call that we are waiting for."""
        if caller is self.frame:
            self._calls_to_skip -= 1
            if self._calls_to_skip < 0:
                self.remove()
                args, options = self._change(*args, **options)
        return function(*args, **options)


class _Proxy:
    """The object that the script finds under the replaced name. It behaves like the `real` one.

    `path` has the attributes that lead from `real` to the function, such as `("count",)` for `itertools`.
    """

    def __init__(self, owner: StandIn, real: Any, path: tuple[str, ...]) -> None:
        self._owner = owner
        self._real = real
        self._path = path

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if self._path and self._path[0] == name:
            return _Proxy(self._owner, found, self._path[1:])
        return found

    def __instancecheck__(self, obj: object) -> bool:
        # Other code of the same module may run `isinstance(x, range)` while we are in place.
        return isinstance(obj, self._real)

    def __call__(self, *args: Any, **options: Any) -> Any:
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        return self._owner.run(self._real, caller, args, options)


def _count_earlier_calls(frame: FrameType, call: ast.Call) -> int:
    """How many calls of the same function run first on these lines, as in `zip(range(a), range(b))`."""

    def end_of(node: ast.expr) -> tuple[int, int]:
        return node.end_lineno or 0, node.end_col_offset or 0

    name = ast.unparse(call.func)
    on_same_lines = [each for each in syntax.function_of(frame).calls if source.spans(call, each.lineno)]
    return sum(ast.unparse(each.func) == name and end_of(each) < end_of(call) for each in on_same_lines)
