"""The places where the search for the script's state begins: a module's globals, or a function's locals.

A scope's name is the first part of the path of each variable in a checkpoint. It is `module` for globals,
and `module:function` for locals.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from types import FrameType
from typing import Any

from preempt._script.introspection import frames, objects, syntax

GIVEN = "given"
"""The stored name of the scope that has the arguments of `resume()`, or the objects that an adapter names."""

_HIDDEN_PREFIXES = ("__", "@", ".")
"""Of names that are no variables of the user's. pytest makes `@py_assert0`, and a comprehension has `.0`."""


@dataclasses.dataclass
class Scope:
    """A set of named variables. They are those of `frame` if there is one, and else the items of `values`."""

    name: str
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    frame: FrameType | None = None
    lines: tuple[int, ...] = ()
    """The frame's current line, and then any other line at which a resumed script may come in."""
    passed_again: frozenset[str] = frozenset()
    """The parameters that the function never assigns. Its caller passes them again after a stop."""

    def read(self) -> dict[str, Any]:
        """The variables and their values, in a new dict."""
        found = self.values if self.frame is None else frames.variables(self.frame)
        # The list is a copy, since another thread may add a global meanwhile.
        return {name: value for name, value in list(found.items()) if not name.startswith(_HIDDEN_PREFIXES)}

    def write(self, values: Mapping[str, Any]) -> None:
        """Set these variables. A function's variable that an edit has removed since the save is skipped."""
        if self.frame is None:
            self.values.update(values)
            return
        if frames.is_function(self.frame):
            code = self.frame.f_code
            known = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            values = {name: value for name, value in values.items() if name in known}
        frames.assign(self.frame, values)

    def temporaries(self) -> set[str]:
        """The variables that the function assigns before it reads them again, such as the batch."""
        if self.frame is None:
            return set()
        function = syntax.function_of(self.frame)
        found = set(function.assigned)
        for line in self.lines:
            found -= function.live_at(line)
        return found

    def remade(self) -> set[str]:
        """The variables that the running loop will assign once more, before any line reads them."""
        if self.frame is None:
            return set()
        return syntax.function_of(self.frame).remade_after(self.lines[0])

    def loop_variables(self) -> set[str]:
        """The variables of the `for` loops whose bodies are running."""
        if self.frame is None:
            return set()
        line = self.lines[0]
        around = syntax.function_of(self.frame).loops_at(line)
        return {name for loop in around if not loop.head_has(line) for name in loop.targets}

    def all_loop_variables(self) -> set[str]:
        """The variables of all `for` loops in the function, running or not."""
        if self.frame is None:
            return set()
        return {name for loop in syntax.function_of(self.frame).loops for name in loop.targets}

    def without_temporaries(self) -> Scope:
        """A copy that has no frame, and only the variables that may still be read."""
        temporaries = self.temporaries()
        values = {name: value for name, value in self.read().items() if name not in temporaries}
        return Scope(self.name, values, passed_again=self.passed_again)

    def after_return(self) -> Scope:
        """A copy of the variables that are worth keeping once the function has returned.

        It holds no iterator, since a loop over `guard.batches` ends only when its last iterator is dropped.
        """
        values = {}
        for name, value in self.without_temporaries().values.items():
            if name not in self.passed_again and objects.category_of(value) not in objects.NO_STATE:
                values[name] = value
        return Scope(self.name, values)


def _unassigned_parameters(frame: FrameType) -> frozenset[str]:
    code = frame.f_code
    parameters = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    # A nested function may assign those that are in cells.
    return parameters.difference(syntax.function_of(frame).assigned, code.co_cellvars)


def of_module(namespace: dict[str, Any]) -> Scope:
    """The scope of the module with these globals."""
    return Scope(frames.module_name(namespace), namespace)


def function_name(frame: FrameType) -> str:
    """The name by which checkpoints know the frame's function, or its module if it runs no function."""
    module = frames.module_name(frame.f_globals)
    if frames.is_function(frame):
        return f"{module}:{frame.f_code.co_name}"
    return module


def of_frames(stack: list[FrameType]) -> dict[str, Scope]:
    """The scopes of these frames and of their modules, by name. `stack` begins with the outermost frame."""
    found: dict[str, Scope] = {}
    for frame in stack:
        name = function_name(frame)
        while name in found:  # For example, the `train` of a subclass has called the `train` of its base.
            name += "+"
        lines = (frames.line_of(frame),)
        found[name] = Scope(name, frame=frame, lines=lines, passed_again=_unassigned_parameters(frame))
    for frame in stack:
        found.setdefault(frames.module_name(frame.f_globals), of_module(frame.f_globals))
    return found
