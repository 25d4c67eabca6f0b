"""Looks at the stacks of threads and errors, to write messages and to find out what has caused an error."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any


def summary(error: BaseException) -> str:
    """Describe an error in one line, as in "KeyError: 'x' (train.py:12)"."""
    text = type(error).__name__
    first_line = str(error).strip().partition("\n")[0][:300]
    if first_line:
        text += f": {first_line}"
    # `traceback.extract_tb` would read the source files, which may be on a stalled file system.
    places = list(traceback.walk_tb(error.__traceback__))
    if places:
        frame, line = places[-1]
        text += f" ({os.path.basename(frame.f_code.co_filename)}:{line})"
    return text


def dump() -> str:
    """Return the stacks of the user's threads and of a background save. Our other threads are left out."""
    frames = sys._current_frames()
    text = ""
    for thread in threading.enumerate():
        is_wanted = thread.name == "preempt-save" or not thread.name.startswith("preempt-")
        if is_wanted and thread.ident in frames:
            stack = "".join(traceback.format_stack(frames[thread.ident]))
            text += f"Thread {thread.name}:\n{stack}"
    return text.rstrip()


def main_threads_module() -> str:
    """Return the name of the module whose code the main thread is running."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return ""
    return str(frame.f_globals.get("__name__"))


def may_come_from_handler(error: BaseException, handler: Any) -> bool:
    """Whether the signal handler `handler` may have raised `error`."""
    # The first frame is the one that has caught the error. A handler's frame would be below it.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    if not frames:
        return False
    while isinstance(handler, functools.partial):
        handler = handler.func
    code = getattr(handler, "__code__", None)
    if code is None:
        return True  # The handler is no plain function, so we cannot rule it out.
    if any(frame.f_code is code for frame in frames):
        return True
    # The handler that raised may have installed another one before we looked. We can still know it by its
    # second argument, since few other functions have a frame among their variables.
    return any(_holds_a_frame(frame) for frame in frames)


def _holds_a_frame(frame: FrameType) -> bool:
    return any(type(value) is FrameType for value in frame.f_locals.values())
