"""Lets a subcommand remove its jobs, processes and files when it is terminated."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that `finally` clauses run, as they do on Ctrl-C."""
    with contextlib.ExitStack() as undo:
        for signum in (signal.SIGTERM, signal.SIGHUP):
            # `nohup` starts a command with SIGHUP ignored, and that signal must stay ignored.
            if signal.getsignal(signum) is signal.SIG_DFL:
                signal.signal(signum, _exit)
                undo.callback(signal.signal, signum, signal.SIG_DFL)
        yield


def _exit(signum: int, _frame: object) -> None:
    sys.exit(128 + signum)  # A shell reports this code for a process that the signal has killed.
