"""Looking for a framework's private names, and saying once what is lost without them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from preempt._log import log
from preempt.sync.group import likely_rank

_said: set[str] = set()


def split(root: Any, path: str) -> tuple[Any, str]:
    """The object that holds the last name of a dotted path, and that name."""
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, root), name


def absent(root: Any, paths: Iterable[str], prefix: str = "") -> list[str]:
    """The dotted paths that lead nowhere from `root`. A property at the end of one is not run."""
    found = []
    for path in paths:
        try:
            inspect.getattr_static(*split(root, path))
        except AttributeError:
            found.append(prefix + path)
    return found


def unmentioned(kind: type, names: Iterable[str]) -> list[str]:
    """For attributes that only a running object has: those that no method of its class names."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (member.fget if isinstance(member, property) else member for member in members)
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    mentioned = {name for function in functions for name in function.__code__.co_names}
    return [f"{kind.__name__}.{name}" for name in names if name not in mentioned]


def warn_of_fallback(package: str, missing: list[str], loss: str, tested: str) -> None:
    more = f" and {len(missing) - 3} more private names" if len(missing) > 3 else ""
    text = f"{package} lacks {', '.join(missing[:3])}{more}, so {loss}. To avoid that, install {tested}."
    if text not in _said and likely_rank() == 0:
        _said.add(text)
        log.warning("%s", text)
