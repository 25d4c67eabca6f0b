"""Wraps a method of somebody else's class for a while."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(kind: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """While the block runs, a call of the method goes to `wrapper(original, self, ...)`."""
    original = inspect.getattr_static(kind, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(kind, name, method)
    try:
        yield
    finally:
        if getattr(kind, name) is method:
            setattr(kind, name, original)
