"""Formats tables, durations and counts, so that they look the same in all reports."""

from __future__ import annotations

import sys

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

# Each row has a unit, its length in seconds, and the amount from which we use the next larger unit.
_TIME_UNITS = (("s", 1, 99.5), ("min", 60, 99.5), ("h", 3600, 72))
_SECONDS_PER_DAY = 86400


def table(*headers: str) -> Table:
    """Return an empty table with no border lines.

    A header that starts with ">" makes a column for numbers, which is aligned to the right and never wraps.
    """
    columns = []
    for header in headers:
        if header.startswith(">"):
            columns.append(Column(header[1:], justify="right", no_wrap=True))
        else:
            columns.append(Column(header, overflow="fold"))
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def show_table(out: Console, rows: RenderableType) -> None:
    """Print a table without the spaces that rich adds to the end of each line. A log file would keep them."""
    for segments in out.render_lines(rows, pad=False):
        pieces = [(segment.text, segment.style or "") for segment in segments]
        line = Text.assemble(*pieces)
        line.rstrip()
        out.print(line, soft_wrap=True)


def duration(seconds: float | None) -> str:
    """Return a time with about two digits and a unit, such as "0.25 s" or "16 min". None gives "-"."""
    if seconds is None:
        return "-"
    for unit, unit_s, limit in _TIME_UNITS:
        amount = seconds / unit_s
        if amount < limit:
            return f"{_two_digits(amount)} {unit}"
    return f"{seconds / _SECONDS_PER_DAY:.1f} d"


def _two_digits(amount: float) -> str:
    # The limits are just below 1 and 10, because an amount such as 9.96 is rounded up to 10.
    if amount < 0.995:
        return f"{amount:.2f}"
    if amount < 9.95:
        return f"{amount:.1f}"
    return f"{amount:.0f}"


def counted(number: int, noun: str) -> str:
    """Return the number with the noun in its singular or plural, as in "1 step" and "3 steps"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def glyphs(fancy: str, plain: str) -> str:
    """Return the Unicode symbols in `fancy` if standard output can encode them, and otherwise `plain`."""
    try:
        fancy.encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        return plain
    return fancy
