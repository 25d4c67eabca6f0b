"""Tells the user's code from the code of libraries, and reads and writes the variables of running frames.

Before Python 3.13, `frame.f_locals` of a function is only a copy of its variables, which the frame keeps.
This has two effects. A write to the copy does nothing until we ask the interpreter to copy it back. And the
copy keeps each tensor alive that the script deletes later. The functions here deal with both, so read and
write a frame's variables only through them.
"""

from __future__ import annotations

import ctypes
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

_LIBRARY_FOLDERS = (
    "<frozen",
    f"{sysconfig.get_path('stdlib')}{os.sep}",
    f"{sysconfig.get_path('purelib')}{os.sep}",
)
_FRAMEWORKS = {
    "torch",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
    "accelerate",
    "trl",
}
"""These count as libraries in any folder, since people often install them from a checkout."""
_LOCALS_ARE_A_COPY = sys.version_info < (3, 13)

_installed_projects: set[str] = set()
"""The packages that have opened a guard. They are the user's, even if pip has installed them."""


def module_name(namespace: Mapping[str, Any]) -> str:
    """The name of the module that has these globals."""
    name = str(namespace.get("__name__"))
    if name == "__mp_main__":  # `multiprocessing` gives the script this name in a spawned process.
        return "__main__"
    return name


def package_name(namespace: Mapping[str, Any]) -> str:
    """The top-level package of the module that has these globals."""
    return module_name(namespace).partition(".")[0]


def adopt(namespace: Mapping[str, Any]) -> None:
    """From now on, count the package of the module with these globals as the user's."""
    _installed_projects.add(package_name(namespace))


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is the user's own code, and not part of a library."""
    package = package_name(namespace)
    if package == "preempt":
        return False
    # The name alone is not enough, since the user's own script may be called lightning.py.
    if package in _FRAMEWORKS and namespace.get("__package__"):
        return False
    if package in _installed_projects:
        return True
    path = namespace.get("__file__")
    if not isinstance(path, str):
        return False
    is_installed = path.startswith(_LIBRARY_FOLDERS) or f"-packages{os.sep}" in path
    return not is_installed


def stack() -> Iterator[FrameType]:
    """The frames of all callers except those of `preempt`, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if package_name(frame.f_globals) != "preempt":
            yield frame
        frame = frame.f_back


def user_frames() -> list[FrameType]:
    """The frames of the callers that belong to no library, innermost first."""
    return [frame for frame in stack() if is_users(frame.f_globals)]


def line_of(frame: FrameType) -> int:
    """The line that a frame is running. It is 0 during the few instructions that belong to no line."""
    return frame.f_lineno or 0


def is_function(frame: FrameType) -> bool:
    """Whether the frame runs a function. Otherwise it runs a module, whose variables are its globals."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def variables(frame: FrameType) -> dict[str, Any]:
    """The frame's variables, in a new dict."""
    found = {name: value for name, value in frame.f_locals.items() if isinstance(name, str)}
    _drop_copy(frame)
    return found


def assign(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Set variables of a frame. This also works for a function that is running."""
    for name, value in values.items():
        frame.f_locals[name] = value
        _write_copy_back(frame)  # At once, since the next read of `f_locals` fills the copy anew.
    _drop_copy(frame)


def prepare_end_of_trace(frame: FrameType) -> None:
    """Make it safe to return from a trace function. Call this as its last step.

    After a trace function, Python writes the copy of the variables back into the frame. That would delete
    every variable that `_drop_copy` has removed from the copy.
    """
    if sys.version_info >= (3, 11):
        # These versions skip their own writing if we have done it already.
        _drop_copy(frame, write_back=True)
    else:
        frame.f_locals  # noqa: B018  Reading it fills the copy again.


def _write_copy_back(frame: FrameType) -> None:
    if _LOCALS_ARE_A_COPY and is_function(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _drop_copy(frame: FrameType, *, write_back: bool = False) -> None:
    """Empty the frame's copy of its variables, so that the copy keeps no tensor alive."""
    if not (_LOCALS_ARE_A_COPY and is_function(frame)):
        return
    copy = frame.f_locals
    if write_back:
        _write_copy_back(frame)
    # Three references are expected: the frame's, our variable, and the argument of `getrefcount`.
    if sys.getrefcount(copy) > 3:
        return  # The script has called `locals()`, and still uses the same dict.
    code = frame.f_code
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        copy.pop(name, None)
