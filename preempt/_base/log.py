"""The `preempt` logger. Its lines are visible whether or not the program has set up `logging`."""

from __future__ import annotations

import logging
import sys


class _Stderr(logging.Handler):
    """Prints what no other handler would. Python's own last resort drops INFO, the level of a stop."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers):
            return
        try:
            # One write, so that lines from several ranks do not interleave.
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass  # A closed or full log must not stop a save.


def _prefix(record: logging.LogRecord) -> bool:
    record.msg = f"preempt: {record.msg}"
    return True


log = logging.getLogger("preempt")
log.addHandler(_Stderr())
log.addFilter(_prefix)
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def size_text(size: float) -> str:
    """Bytes as people read them: "1.2 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
