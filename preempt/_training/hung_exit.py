"""Bounds the exit of a rank whose guard has closed over a failure.

On NCCL, `destroy_process_group()` waits for good behind a collective that a dead rank will never join.
Scripts call it in a `finally`, and Lightning in an exit hook. An alarm needs neither the GIL nor Python.
"""

from __future__ import annotations

import atexit
import math
import os
import signal

from preempt.signals._registry import on_main_thread

_alarm_is_set = False


def bound(error: BaseException, seconds: float) -> None:
    """`error` is leaving the guard. A script may catch its own error and go on, with no alarm."""
    if isinstance(error, SystemExit):
        _set_alarm(seconds, os.getpid())
    else:
        atexit.register(_set_alarm, seconds, os.getpid())  # The last to be registered runs first.


def cancel() -> None:
    """The script has recovered, and opens another guard."""
    global _alarm_is_set
    atexit.unregister(_set_alarm)
    if _alarm_is_set:
        signal.alarm(0)
    _alarm_is_set = False


def _set_alarm(seconds: float, pid: int) -> None:
    global _alarm_is_set
    if on_main_thread() and os.getpid() == pid:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds))
        _alarm_is_set = True
