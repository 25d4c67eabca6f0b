"""The one way in which a process is ended by force. It touches neither the disk nor the store."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn


def force_exit(code: int, clean_up: Callable[[], None] = lambda: None, within_s: float = 0.5) -> NoReturn:
    """End the process from any thread. The time limit holds even if `clean_up`, or a stream's lock, hangs."""
    threading.Timer(within_s, os._exit, [code]).start()
    try:
        clean_up()
    finally:
        threading.Timer(0.5, os._exit, [code]).start()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(code)
