"""Looks for another library's private names before we use them, and says once what is lost without them.

We look for the names rather than compare versions, since nightly and vendor builds have any version number.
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
_said: set[str] = set()


def missing(root: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that `root` lacks. `root` is an object, a dict of objects, or a module's name.

    A name has one of these forms:

    - `a.b.c` is a path of attributes, in which `b|other` accepts either spelling.
    - `a.Class:x y` names attributes that only a running instance has. Some method must mention each.
    - `a.method(x y)` names the parameters with which the method must begin, after `self`.
    """
    if isinstance(root, str):
        try:
            root = importlib.import_module(root)
        except ImportError:
            return [root]
    return list(dict.fromkeys(each for name in names for each in _missing_parts(root, name)))


def warn_of_missing(package: str, names: list[str], loss: str, tested: str) -> None:
    """Rank 0 says this once. `tested` names the versions that have all of the names."""
    more = f" and {len(names) - 3} more private names" if len(names) > 3 else ""
    text = f"{package} lacks {', '.join(names[:3])}{more}, so {loss}. To avoid that, install {tested}."
    if text not in _said and likely_rank() == 0:
        _said.add(text)
        log.warning("%s", text, extra={"missing_name": names[0]})


def split(root: Any, path: str) -> tuple[Any, str]:
    """The object that holds the last name of a dotted path, and that name."""
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, root), name


def _missing_parts(root: Any, name: str) -> list[str]:
    name, _, parameters = name.removesuffix(")").partition("(")
    path, _, attributes = name.partition(":")
    found = _find(root, path)
    if found is _ABSENT or not _begins_with(found, parameters.split()):
        return [path]
    if not attributes:
        return []
    mentioned = _names_in_methods(found)
    return [f"{path}.{each}" for each in attributes.split() if each not in mentioned]


def _find(root: Any, path: str) -> Any:
    found, parts = root, path.split(".")
    for number, part in enumerate(parts, 1):
        spellings = (_member(found, name, is_last=number == len(parts)) for name in part.split("|"))
        found = next((each for each in spellings if each is not _ABSENT), _ABSENT)
    return found


def _member(owner: Any, name: str, *, is_last: bool) -> Any:
    if type(owner) is dict:
        return owner.get(name, _ABSENT)
    static = inspect.getattr_static(owner, name, None)
    if is_last and isinstance(static, property):
        return static  # We do not run it, since it may search the disk, or raise before its time.
    return getattr(owner, name, _ABSENT)


def _begins_with(method: Any, parameters: list[str]) -> bool:
    return not parameters or list(inspect.signature(method).parameters)[1 : len(parameters) + 1] == parameters


def _names_in_methods(kind: type) -> set[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (member.fget if isinstance(member, property) else member for member in members)
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return {name for function in functions for name in function.__code__.co_names}
