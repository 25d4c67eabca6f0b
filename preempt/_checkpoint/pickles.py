"""Pickles that cannot run code, written and read by Python's pickler in C.

torch's safe loader is written in Python, and takes fifty times as long. Ours is safe because such a pickle
can name only three of Python's own types, and `maker`. Any other value is pickled as a call of a `Maker`,
which is no more than a kind and its settings. The reader has a table that says what function each kind stands
for.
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
"""For each kind, a function that takes a `Maker`'s settings and returns the function that makes values."""

_NATIVE = {(cls.__module__, cls.__name__): cls for cls in (complex, OrderedDict, deque)}


def maker(kind: str, *settings: Any) -> NoReturn:
    """Only its name is used. `SafeUnpickler` puts a look-up in its own table in its place."""
    raise CheckpointError("read this file with preempt.load()")


class Maker:
    """A pickle holds each one once, however many values it makes."""

    def __init__(self, kind: str, *settings: Any) -> None:
        self.arguments = (kind, *settings)

    def __call__(self, *parts: Any) -> NoReturn:
        """The pickler accepts only something that can be called."""
        maker(*self.arguments)


class SafePickler(pickle.Pickler):
    """Subclasses say how to store the values that are not plain numbers, texts or containers."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._reducers: dict[type, Callable[[Any, Any], Any]] = {
            **dict.fromkeys(_NATIVE.values(), lambda _pickler, _value: NotImplemented),
            Maker: lambda _pickler, value: (maker, value.arguments),
        }

    def reducer_for(self, cls: type) -> Callable[[Any, Any], Any]:
        """A function of this pickler and a value of that class, which returns a `Maker` and its arguments."""
        raise NotImplementedError

    def reducer_override(self, value: Any) -> Any:
        reducer = self._reducers.get(type(value))
        if reducer is None:
            if any(value is each for each in (maker, *_NATIVE.values())):
                return NotImplemented
            reducer = self.reducer_for(type(value))
            if type(value) not in (type, type(maker)):  # Those must come by the test above each time.
                self._reducers[type(value)] = reducer
        return reducer(self, value)

    def dumps(self, value: Any) -> bytes:
        """All that has been pickled so far. A later value may refer to the objects in an earlier one."""
        with gc_paused():
            self.dump(value)
        return self._file.getvalue()


class SafeUnpickler(pickle.Unpickler):
    """Each call of `load` gives the next of the pickled values."""

    def __init__(self, data: Any, makers: Makers) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(data)))  # It reads ahead only in a buffered file.
        self._makers = makers

    def find_class(self, module: str, name: str) -> Any:
        makers = self._makers
        # A file names the module where `maker` was when it was written. We never import that module.
        if module.startswith("preempt.") and name == "maker":
            return lambda kind, *settings: makers[kind](*settings)
        if (module, name) not in _NATIVE:
            raise CheckpointError(f"the checkpoint refers to {module}.{name}, which ours never do")
        return _NATIVE[module, name]

    def load(self) -> Any:
        with gc_paused():
            return super().load()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Making many small objects sets off collections of the whole heap, which take longer than the work."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
