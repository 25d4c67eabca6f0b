"""The one way in which we change somebody else's module, class or object.

A patch is in force as soon as it is made. It is also a context manager, whose exit undoes it.
The start-up hook of `preempt run` loads this file by its path, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

_ABSENT = object()
_WRAPPING = "preempt_wrapping"


class Undo:
    """Undoes something that is in force already: at the end of a `with` block, or by `close()`."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo: Callable[[], object] = undo

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_exc: object) -> None:
        self.close()

    def close(self) -> None:
        undo, self._undo = self._undo, nothing
        undo()


def nothing(*_args: Any, **_kwargs: Any) -> None:
    """Stands in for a method that must not run."""


def replaced(owner: Any, name: str, value: Any) -> Undo:
    """Give `owner` another value for one attribute or method."""
    before = vars(owner).get(name, _ABSENT)
    _put(owner, name, value)
    return Undo(lambda: _put(owner, name, before))


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Send each call of a method or function to `wrapper(original, *args, **kwargs)`.

    If `owner` is a class, the first of `args` is `self`. These patches can be undone in any order. If
    someone has wrapped the method once more, or has kept ours, then ours only passes the calls on from then.
    """
    original = getattr(owner, name)
    patch = _Wrapping(original, before=vars(owner).get(name, _ABSENT))

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if patch.is_undone:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    def undo() -> None:
        patch.is_undone = True
        _remove_undone_wrappers(owner, name)

    patch.method = weakref.ref(method)
    vars(method)[_WRAPPING] = patch
    _put(owner, name, method)
    return Undo(undo)


def original_of(method: Any) -> Any:
    """What `wrapped` has wrapped to make `method`."""
    return getattr(method, _WRAPPING).original


def subclassed(owner: Any, **members: Any) -> Undo:
    """Like `replaced`, for what Python looks up on the class: properties and special methods."""
    kind = type(owner)
    owner.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, **members})
    return Undo(lambda: setattr(owner, "__class__", kind))


class SharedPatches:
    """Patches that several objects need, and that are in force for as long as any of them does."""

    def __init__(self, apply: Callable[[contextlib.ExitStack], object]) -> None:
        """`apply` makes the patches, and enters each into the stack that it is given."""
        self._apply = apply
        self._undo = contextlib.ExitStack()
        self._holders = 0
        self._lock = threading.RLock()  # The garbage collector may release a hold in the middle of another.

    def hold(self, holder: object = None) -> Undo:
        """The hold ends when the result is closed, or when `holder` is garbage collected."""
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._apply(self._undo)
        hold = Undo(self._release)
        if holder is not None:
            weakref.finalize(holder, hold.close).atexit = False
        return hold

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._undo.close()


class _Wrapping:
    method: Callable[[], object]
    """A weak reference. `functools.wraps` copies our attribute to other people's wrappers too."""

    def __init__(self, original: Any, before: Any) -> None:
        self.original = original
        self.before = before
        """What the owner itself held. That is nothing if it has the method from its class or a base class."""
        self.is_undone = False


def _remove_undone_wrappers(owner: Any, name: str) -> None:
    while True:
        outermost = vars(owner).get(name)
        patch = getattr(outermost, _WRAPPING, None)
        if not isinstance(patch, _Wrapping) or patch.method() is not outermost:
            return  # It is the original, or somebody else's wrapper.
        if not patch.is_undone:
            return
        _put(owner, name, patch.before)


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and value is _ABSENT:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:  # `setattr` would run the object's own code, which may refuse the value or register it.
        vars(owner)[name] = value
