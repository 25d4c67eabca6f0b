"""Changes to other people's objects. All but `wrap_for_good` last for one block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

__all__: list[str] = []


def nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute or method."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send one object's calls of a method to `wrapper(method, *args)`."""
    method = getattr(owner, name)
    return replaced(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


@contextlib.contextmanager
def subclassed(owner: Any, **members: Any) -> Iterator[None]:
    """Like `replaced`, for what Python looks up on the class: properties and special methods."""
    kind = type(owner)
    owner.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, **members})
    try:
        yield
    finally:
        owner.__class__ = kind


def wrap_for_good(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send all calls of a class's method or a module's function to `wrapper(stock, *args)`. Once only."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    if not hasattr(stock, "preempt_stock"):
        vars(call)["preempt_stock"] = stock
        setattr(owner, name, call)
