"""The places where a search for the script's state begins: a module's globals, or a function's locals."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from types import FrameType
from typing import Any

from preempt._script import frames, loops, objects

GIVEN = "given"
"""The stored name of the scope that has the objects of `resume()`, or those of an adapter."""


@dataclasses.dataclass
class Scope:
    """Its variables are those of `frame` if it has one, and else the items of `values`."""

    name: str
    """Stored in checkpoints, where it begins the path of each variable."""
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    frame: FrameType | None = None
    lines: tuple[int, ...] = ()
    """Where the frame stands, and then any other line at which a resumed script may come in."""
    passed_again: frozenset[str] = frozenset()
    """The parameters that the function never assigns. Its caller passes them again after a stop."""

    def read(self) -> dict[str, Any]:
        found = self.values if self.frame is None else frames.variables(self.frame)
        return {name: value for name, value in list(found.items()) if not name.startswith(("__", "@", "."))}

    def write(self, values: Mapping[str, Any]) -> None:
        if self.frame is None:
            self.values.update(values)
        else:
            code = self.frame.f_code
            known = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            if frames.is_function(self.frame):  # The script may have been edited since the save.
                values = {name: value for name, value in values.items() if name in known}
            frames.assign(self.frame, values)

    def temporaries(self) -> set[str]:
        """The variables that the function assigns before it reads them again, such as the batch."""
        if self.frame is None:
            return set()
        function = loops.function_of(self.frame)
        return set(function.assigned).difference(*map(function.live_at, self.lines))

    def remade(self) -> set[str]:
        """The variables that only the lines below the running loop read, after one more assignment."""
        return loops.function_of(self.frame).remade_after(self.lines[0]) if self.frame else set()

    def loop_variables(self) -> set[str]:
        """Those of the `for` loops whose bodies are running."""
        if self.frame is None:
            return set()
        line = self.lines[0]
        around = loops.function_of(self.frame).loops_at(line)
        return set().union(*(loop.targets for loop in around if not loop.head_has(line)))

    def all_loop_variables(self) -> set[str]:
        every_loop = loops.function_of(self.frame).loops if self.frame else ()
        return set().union(*(loop.targets for loop in every_loop))

    def left(self) -> Scope:
        """What is worth keeping once the frame is gone."""
        unneeded = self.temporaries()
        values = {name: value for name, value in self.read().items() if name not in unneeded}
        return Scope(self.name, values, passed_again=self.passed_again)

    def after_return(self) -> Scope:
        """It holds no iterator, since a loop over `guard.batches` ends only when the last one is dropped."""
        left, machinery = self.left(), (objects.Category.ITERATOR, objects.Category.HANDLE)
        own = ((name, value) for name, value in left.values.items() if name not in self.passed_again)
        return Scope(
            self.name, {name: value for name, value in own if objects.category_of(value) not in machinery}
        )


def _fixed_parameters(frame: FrameType) -> frozenset[str]:
    code = frame.f_code
    parameters = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return parameters.difference(loops.function_of(frame).assigned, code.co_cellvars)


def of_module(namespace: dict[str, Any]) -> Scope:
    return Scope(frames.module_name(namespace), namespace)


def function_name(frame: FrameType) -> str:
    module = frames.module_name(frame.f_globals)
    return f"{module}:{frame.f_code.co_name}" if frames.is_function(frame) else module


def of_frames(stack: list[FrameType]) -> dict[str, Scope]:
    """By name, with the globals that the frames use. `stack` begins with the outermost."""
    found: dict[str, Scope] = {}
    for frame in stack:
        name = function_name(frame)
        while name in found:  # Such as the `train` of a subclass, and that of its base.
            name += "+"
        found[name] = Scope(name, {}, frame, (frame.f_lineno or 0,), _fixed_parameters(frame))
    for frame in stack:
        found.setdefault(frames.module_name(frame.f_globals), of_module(frame.f_globals))
    return found
