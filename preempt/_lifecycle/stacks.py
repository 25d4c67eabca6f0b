"""What a rank's threads are doing, and what its errors say, for messages and for blame."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from typing import Any

from preempt.sync import group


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


def error_in_flight() -> Exception | None:
    """The error whose `finally` or `except` clauses the main thread is running, if it is the user's own."""
    held: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = held[1] if isinstance(held, tuple) else held  # A tuple before Python 3.12.
    return error if isinstance(error, Exception) and not group.is_broken_collective(error) else None
