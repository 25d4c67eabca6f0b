"""Checks that another library's private names exist before we use them, and warns once if they do not.

A private name may be gone in any release. We look for the names themselves and do not compare version
numbers, because a nightly build or a vendor's build can have any version number.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Iterable
from typing import Any

from preempt._base.log import log
from preempt._base.this_rank import likely_rank

_ABSENT = object()
_MOST_NAMES_SHOWN = 3
_said: set[str] = set()
"""The warnings that this process has logged."""


def missing(root: Any, names: Iterable[str]) -> list[str]:
    """Return those of `names` that `root` lacks. `root` is an object, a dict of objects, or a module's name.

    A name has one of these forms:

    - `a.b.c` is a path of attributes. Within it, `b|other` accepts either spelling.
    - `a.Class:x y` names attributes that only a running instance has. Some method must mention each.
    - `a.method(x y)` names the parameters with which the method must begin, after `self`.
    """
    if isinstance(root, str):
        try:
            root = importlib.import_module(root)
        except ImportError:
            return [root]
    lacking = []
    for name in names:
        lacking += _missing_parts(root, name)
    return list(dict.fromkeys(lacking))  # This drops repeated names, and keeps the order.


def warn_of_missing(package: str, names: list[str], loss: str, tested: str) -> None:
    """Warn once, on rank 0, that `package` lacks `names`.

    `loss` says what the user loses by that. `tested` names the versions that have all of the names.
    """
    shown = ", ".join(names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        shown += f" and {len(names) - _MOST_NAMES_SHOWN} more private names"
    text = f"{package} lacks {shown}, so {loss}. To avoid that, install {tested}."
    if text not in _said and likely_rank() == 0:
        _said.add(text)
        log.warning("%s", text, extra={"missing_name": names[0]})


def split(root: Any, path: str) -> tuple[Any, str]:
    """Return the object that holds the last name of a dotted path, and that name."""
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, root), name


def _missing_parts(root: Any, name: str) -> list[str]:
    """Check one name, in any of the three forms that `missing` takes."""
    name, _, parameters = name.removesuffix(")").partition("(")
    path, _, attributes = name.partition(":")
    found = _follow_path(root, path)
    if found is _ABSENT or not _has_first_parameters(found, parameters.split()):
        return [path]
    if not attributes:
        return []
    mentioned = _names_in_methods(found)
    return [f"{path}.{each}" for each in attributes.split() if each not in mentioned]


def _follow_path(root: Any, path: str) -> Any:
    """Return the object at the end of a dotted path, or `_ABSENT`."""
    parts = path.split(".")
    owner = root
    for number, part in enumerate(parts, 1):
        for spelling in part.split("|"):
            member = _member(owner, spelling, is_last=number == len(parts))
            if member is not _ABSENT:
                break
        owner = member
    return owner


def _member(owner: Any, name: str, *, is_last: bool) -> Any:
    if type(owner) is dict:
        return owner.get(name, _ABSENT)
    static = inspect.getattr_static(owner, name, None)
    if is_last and isinstance(static, property):
        return static  # We do not run the property, since it may search the disk, or raise this early.
    return getattr(owner, name, _ABSENT)


def _has_first_parameters(method: Any, expected: list[str]) -> bool:
    if not expected:
        return True
    after_self = list(inspect.signature(method).parameters)[1:]
    return after_self[: len(expected)] == expected


def _names_in_methods(cls: type) -> set[str]:
    """Return the attributes and globals that the methods and properties of a class mention."""
    names: set[str] = set()
    for base in cls.__mro__:
        for member in vars(base).values():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                names.update(inspect.unwrap(function).__code__.co_names)
    return names
