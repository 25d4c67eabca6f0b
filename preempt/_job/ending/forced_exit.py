"""Ends a process by force, when its main thread is stuck and cannot exit in the normal way.

Nothing here waits for the disk or for the ranks' store, since either may be the reason why it is stuck.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

_FLUSH_S = 0.5


def force_exit(code: int, clean_up: Callable[[], None] = lambda: None, within_s: float = 0.5) -> NoReturn:
    """Call `clean_up`, flush the output, and end the process with `code`. Any thread may call this.

    The process ends after `within_s` at the latest, even if `clean_up` hangs.
    """
    threading.Timer(within_s, os._exit, [code]).start()
    try:
        clean_up()
    finally:
        # A flush hangs if a stuck thread holds the stream's lock. That is not worth all of `within_s`.
        threading.Timer(_FLUSH_S, os._exit, [code]).start()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(code)
