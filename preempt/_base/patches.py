"""The one way in which we change somebody else's module, class or object.

A patch is in force as soon as it is made. Each function here returns an `Undo`, which takes the patch back at
the end of a `with` block or when it is closed:

    with wrapped(torch, "save", log_and_save):
        ...

The start-up hook of `preempt run` loads this file by its path, in Python 3.8 and later. So it imports nothing
of ours.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

_ABSENT = object()
"""Stands for an attribute that the owner does not hold itself, although it may inherit one of that name."""
_WRAPPING = "preempt_wrapping"
"""The attribute in which each of our wrappers holds its `_Wrapping`."""


class Undo:
    """Undoes something that is in force already: at the end of a `with` block, or by `close()`."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo: Callable[[], object] = undo

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_exc: object) -> None:
        self.close()

    def close(self) -> None:
        """Undo it now. Further calls do nothing."""
        undo = self._undo
        self._undo = nothing
        undo()


def nothing(*_args: Any, **_kwargs: Any) -> None:
    """Do nothing. This stands in for a method that must not run."""


def replaced(owner: Any, name: str, value: Any) -> Undo:
    """Give `owner` another value for one attribute or method."""
    before = vars(owner).get(name, _ABSENT)
    _put(owner, name, value)
    return Undo(lambda: _put(owner, name, before))


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Send each call of a method or function to `wrapper(original, *args, **kwargs)`.

    If `owner` is a class, the first of `args` is `self`.

    These patches can be undone in any order. Ours cannot be taken out if someone has wrapped the method once
    more, or has kept a reference to it. It then stays, and only passes each call on to the original.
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
    """Return the function that `wrapped` has wrapped to make `method`."""
    return getattr(method, _WRAPPING).original


def subclassed(owner: Any, **members: Any) -> Undo:
    """Replace properties or special methods of one object.

    Python looks these up on the class, so `replaced` would have no effect. The object gets a new subclass
    instead, which has the same name as its class.
    """
    original_class = type(owner)
    namespace = {"__module__": original_class.__module__, **members}
    owner.__class__ = type(original_class.__name__, (original_class,), namespace)
    return Undo(lambda: setattr(owner, "__class__", original_class))


class SharedPatches:
    """Patches that several objects need. They are in force for as long as any of those objects holds them."""

    def __init__(self, apply: Callable[[contextlib.ExitStack], object]) -> None:
        """`apply` makes the patches, and enters each into the stack that it is given."""
        self._apply = apply
        self._undo = contextlib.ExitStack()
        self._holders = 0
        # The lock is reentrant, since the garbage collector may release one hold while we work on another.
        self._lock = threading.RLock()

    def hold(self, holder: object = None) -> Undo:
        """Keep the patches in force until the result is closed, or until `holder` is garbage collected."""
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._apply(self._undo)
        hold = Undo(self._release)
        if holder is not None:
            finalizer = weakref.finalize(holder, hold.close)
            finalizer.atexit = False
        return hold

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._undo.close()


class _Wrapping:
    """The state of one patch that `wrapped` has made."""

    method: Callable[[], object]
    """A weak reference to our wrapper.

    `functools.wraps` copies the `_WRAPPING` attribute to other people's wrappers too. This tells ours apart.
    """

    def __init__(self, original: Any, before: Any) -> None:
        self.original = original
        self.before = before
        """What the owner itself held. It is `_ABSENT` if the owner has the method from a class."""
        self.is_undone = False


def _remove_undone_wrappers(owner: Any, name: str) -> None:
    """Take our undone wrappers off a method, from the outside in, as far as that is possible."""
    while True:
        outermost = vars(owner).get(name)
        patch = getattr(outermost, _WRAPPING, None)
        if not isinstance(patch, _Wrapping) or patch.method() is not outermost:
            return  # This is the original, or somebody else's wrapper.
        if not patch.is_undone:
            return
        _put(owner, name, patch.before)


def _put(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a class, a module or an object. The value `_ABSENT` removes it."""
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
        return
    # `setattr` would run the object's own code, which may refuse the value or register it.
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
