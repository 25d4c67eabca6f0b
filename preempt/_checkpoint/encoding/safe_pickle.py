"""Pickles that cannot run code, and that are still written and read by Python's fast pickler in C.

An ordinary pickle can name any function, and loading it calls that function. torch's safe loader prevents
that, but it is written in Python and takes fifty times as long.

Our pickles may name only `complex`, `OrderedDict`, `deque` and the function `maker` of this module. Numbers,
texts, lists and the like need no name. Any other value is pickled as `maker(tag, *settings)(*parts)`. For
example, a small array is `maker("array", "<f4", (3,))(its_bytes)`. The reader never calls the real `maker`.
It looks the tag up in a table that its caller supplies, so a pickle can only call what that table offers.
"""

from __future__ import annotations

import contextlib
import gc
import io
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from preempt.errors import CheckpointError

Makers = Mapping[str, Callable[..., Callable[..., Any]]]
"""For each tag, a function that takes the settings, and returns the function that makes values from parts."""
Reducer = Callable[[Any, Any], Any]
"""A function of a pickler and a value. It returns a `Maker` and the value's parts, as `__reduce__` would."""

_ALLOWED_CLASSES = {(cls.__module__, cls.__name__): cls for cls in (complex, OrderedDict, deque)}


def maker(tag: str, *settings: Any) -> NoReturn:
    """The function that our pickles name. It runs only if someone loads one with `pickle.load`.

    The name "maker" is part of the checkpoint format.
    """
    raise CheckpointError("read this file with preempt.load()")


class Maker:
    """Is pickled as the call `maker(tag, *settings)`.

    Use one `Maker` for all values with the same settings. The pickle then has the settings only once.
    """

    def __init__(self, tag: str, *settings: Any) -> None:
        self.arguments = (tag, *settings)

    def __call__(self, *parts: Any) -> NoReturn:
        """This exists only because the pickler checks that a reducer returns something callable."""
        maker(*self.arguments)


class SafePickler(pickle.Pickler):
    """Writes such pickles. A subclass says in `reducer_for` how to store the values that need a `Maker`."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        # The reducer of each type that we have met. `NotImplemented` asks for the pickler's usual way.
        self._reducers: dict[type, Reducer] = {
            **dict.fromkeys(_ALLOWED_CLASSES.values(), lambda _pickler, _value: NotImplemented),
            Maker: lambda _pickler, value: (maker, value.arguments),
        }

    def reducer_for(self, cls: type) -> Reducer:
        """Return the reducer for the instances of a class. This is asked once for each class."""
        raise NotImplementedError

    def reducer_override(self, value: Any) -> Any:
        """Python's pickler calls this for each value that is not a number, a text or a basic container."""
        reducer = self._reducers.get(type(value))
        if reducer is None:
            if any(value is allowed for allowed in (maker, *_ALLOWED_CLASSES.values())):
                return NotImplemented  # These are pickled by their names.
            reducer = self.reducer_for(type(value))
            # We cache no reducer for classes and functions, since each of them must pass the test above.
            if type(value) not in (type, type(maker)):
                self._reducers[type(value)] = reducer
        return reducer(self, value)

    def dumps(self, value: Any) -> bytes:
        """Pickle `value`, and return the pickles of all values so far, one after another.

        A later value may refer to the objects in an earlier one.
        """
        with gc_paused():
            self.dump(value)
        return self._file.getvalue()


class SafeUnpickler(pickle.Unpickler):
    """Reads what a `SafePickler` has written. Each call of `load` returns the next value."""

    def __init__(self, data: Any, makers: Makers) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(data)))  # It reads ahead only in a buffered file.
        self._makers = makers

    def find_class(self, module: str, name: str) -> Any:
        """Python's unpickler calls this for each name in the pickle."""
        makers = self._makers  # If the lambda referred to `self`, the two would form a reference cycle.
        # A file names the module where `maker` was when the file was written. We never import that module.
        if module.startswith("preempt.") and name == "maker":
            return lambda tag, *settings: makers[tag](*settings)
        if (module, name) not in _ALLOWED_CLASSES:
            raise CheckpointError(f"the checkpoint refers to {module}.{name}, which ours never do")
        return _ALLOWED_CLASSES[module, name]

    def load(self) -> Any:
        with gc_paused():
            return super().load()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the garbage collector off for the time of the block.

    Making many small objects sets off collections of the whole heap, which take longer than the work itself.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
