"""Tells the user's code from that of libraries, and reads and writes the variables of its frames."""

from __future__ import annotations

import ctypes
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

_LIBRARY_FOLDERS = ("<frozen", *(f"{sysconfig.get_path(kind)}{os.sep}" for kind in ("stdlib", "purelib")))
_FRAMEWORKS = {
    "torch",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
    "accelerate",
    "trl",
}
"""These are libraries wherever they lie, since people often install them from a checkout."""
_LOCALS_ARE_A_COPY = sys.version_info < (3, 13)

_installed_projects: set[str] = set()
"""The packages that have opened a guard. They are the user's, even if pip has installed them."""


def module_name(namespace: Mapping[str, Any]) -> str:
    name = str(namespace.get("__name__"))
    return "__main__" if name == "__mp_main__" else name  # A spawned process renames its script.


def package_name(namespace: Mapping[str, Any]) -> str:
    return module_name(namespace).partition(".")[0]


def adopt(namespace: Mapping[str, Any]) -> None:
    """From now on, count the package of the module with these globals as the user's."""
    _installed_projects.add(package_name(namespace))


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is the user's own, and no library."""
    package = package_name(namespace)
    is_a_package = bool(namespace.get("__package__"))  # The user's own script may be called lightning.py.
    if package == "preempt" or (package in _FRAMEWORKS and is_a_package):
        return False
    if package in _installed_projects:
        return True
    path = namespace.get("__file__")
    if not isinstance(path, str):
        return False
    return not (path.startswith(_LIBRARY_FOLDERS) or f"-packages{os.sep}" in path)


def stack() -> Iterator[FrameType]:
    """All callers but our own, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if package_name(frame.f_globals) != "preempt":
            yield frame
        frame = frame.f_back


def user_frames() -> list[FrameType]:
    """The callers that belong to no library, innermost first."""
    return [frame for frame in stack() if is_users(frame.f_globals)]


def is_function(frame: FrameType) -> bool:
    """False for the frame of a module, whose variables are its globals."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def variables(frame: FrameType) -> dict[str, Any]:
    found = {name: value for name, value in frame.f_locals.items() if isinstance(name, str)}
    _drop_copy(frame)
    return found


def assign(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Set variables of a frame, also if it is that of a running function."""
    for name, value in values.items():
        frame.f_locals[name] = value
        _write_copy_back(frame)
    _drop_copy(frame)


def prepare_end_of_trace(frame: FrameType) -> None:
    """Call this last in a trace function. Python then writes the copy of the variables back into the frame.

    It would delete every variable that `_drop_copy` has removed from that copy.
    """
    if sys.version_info >= (3, 11):  # These versions skip their own writing if we have done it.
        _drop_copy(frame, write_back=True)
    else:
        frame.f_locals  # noqa: B018  Reading it fills the copy again.


def _write_copy_back(frame: FrameType) -> None:
    if _LOCALS_ARE_A_COPY and is_function(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _drop_copy(frame: FrameType, *, write_back: bool = False) -> None:
    """Before Python 3.13, a frame keeps `f_locals`, and with it each tensor that the script later deletes."""
    if not (_LOCALS_ARE_A_COPY and is_function(frame)):
        return
    copy = frame.f_locals
    if write_back:
        _write_copy_back(frame)
    if sys.getrefcount(copy) > 3:  # The script holds it too, from `locals()`.
        return
    code = frame.f_code
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        copy.pop(name, None)
