"""What a rank's threads are doing, and what its errors say, for messages and for blame."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any


def summary(error: BaseException) -> str:
    """One line: "KeyError: 'x' (train.py:12)"."""
    first_line = str(error).strip().partition("\n")[0][:300]
    # Not `extract_tb`, which reads the source files. They may be on a stalled file system.
    frame, line = [(None, 0), *traceback.walk_tb(error.__traceback__)][-1]
    where = f" ({os.path.basename(frame.f_code.co_filename)}:{line})" if frame else ""
    return f"{type(error).__name__}{': ' if first_line else ''}{first_line}{where}"


def dump() -> str:
    """The stacks of the user's threads, and of a background save."""
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames
        and (not thread.name.startswith("preempt-") or thread.name == "preempt-save")
    ).rstrip()


def main_threads_module() -> str:
    """The name of the module whose code the main thread is running."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def may_come_from_handler(error: BaseException, handler: Any) -> bool:
    """Whether a signal's `handler` may have raised `error` below the frame that has caught it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    if not frames:
        return False
    while isinstance(handler, functools.partial):
        handler = handler.func
    code = getattr(handler, "__code__", None)
    if code is None or any(frame.f_code is code for frame in frames):
        return True
    # We may have looked only after the handler had replaced itself. Its argument then gives it away.
    return any(type(value) is FrameType for frame in frames for value in frame.f_locals.values())
