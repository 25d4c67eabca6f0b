"""Renames a name throughout packages that are already imported, as a new release of them might."""

import contextlib
import sys
from types import CodeType, FunctionType


@contextlib.contextmanager
def renamed(old, packages):
    """In the block, `packages` define and use another name in place of `old`, and still work."""
    new = f"{old}_v2"

    def swap(value):
        if isinstance(value, CodeType):
            names, constants = tuple(map(swap, value.co_names)), tuple(map(swap, value.co_consts))
            same = names == value.co_names and all(
                a is b for a, b in zip(constants, value.co_consts, strict=True)
            )
            return value if same else value.replace(co_names=names, co_consts=constants)
        if type(value) is set and old in value:
            return value - {old} | {new}
        return new if type(value) is str and value == old else value

    def put(owner, name, value):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def move(owner, source, target):
        setattr(owner, target, vars(owner)[source])
        delattr(owner, source)

    def visit(owner):
        if id(owner) in seen:
            return
        seen.add(id(owner))
        if isinstance(owner, FunctionType) and (code := swap(owner.__code__)) is not owner.__code__:
            put(owner, "__code__", code)
        for name, value in list(vars(owner).items()):
            if swap(value) is not value and not name.startswith("__"):
                put(owner, name, swap(value))
            parts = (value.fget, value.fset) if type(value) is property else (value,)
            for part in parts:
                part = part.__func__ if type(part) in (staticmethod, classmethod) else part
                kind = part if issubclass(type(part), type | FunctionType) else type(part)
                if str(kind.__module__).startswith(packages) and hasattr(part, "__dict__"):
                    visit(part)
        if old in vars(owner):
            if isinstance(vars(owner)[old], type):  # Pickle finds a class by this.
                put(vars(owner)[old], "__qualname__", new)
            move(owner, old, new)
            undo.callback(move, owner, new, old)

    seen = set()
    with contextlib.ExitStack() as undo:
        for name, module in list(sys.modules.items()):
            if name.startswith(packages):
                visit(module)
        yield
