"""The `preempt` logger, and two functions that format values for messages.

The logger's lines are visible whether or not the program has set up `logging`.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Collection


class _StderrFallback(logging.Handler):
    """Prints a line to stderr if no other handler would get it.

    Python has such a handler of last resort too. But that one drops INFO, the level at which a stop is
    logged.
    """

    def emit(self, record: logging.LogRecord) -> None:
        has_another_handler = len(log.handlers) > 1
        reaches_a_root_handler = log.propagate and bool(logging.getLogger().handlers)
        if has_another_handler or reaches_a_root_handler:
            return
        try:
            # Write the line in one call, so that the lines of several ranks do not mix.
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass  # A closed or full log must not stop a save.


def _add_prefix(record: logging.LogRecord) -> bool:
    """Begin the message with "preempt: ". As a filter, this works for the user's own handlers too."""
    record.msg = f"preempt: {record.msg}"
    return True


log = logging.getLogger("preempt")
log.addHandler(_StderrFallback())
log.addFilter(_add_prefix)
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def listed(items: Collection[object], most: int = 5) -> str:
    """Join the first `most` items for a message, as in "a, b and 3 more"."""
    shown = ", ".join(map(str, list(items)[:most]))
    if len(items) > most:
        return f"{shown} and {len(items) - most} more"
    return shown


def size_text(size: float) -> str:
    """Format a number of bytes for people, as in "1.2 GiB"."""
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"
