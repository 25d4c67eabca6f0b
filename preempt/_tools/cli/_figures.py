"""Tables, durations and symbols, alike in all reports."""

from __future__ import annotations

import sys

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text


def table(*headers: str) -> Table:
    """A table with no rules. A header that starts with ">" is for figures, which never wrap."""
    columns = (
        Column(header[1:], justify="right", no_wrap=True)
        if header.startswith(">")
        else Column(header, overflow="fold")
        for header in headers
    )
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size, limit in (("s", 1, 99.5), ("min", 60, 99.5), ("h", 3600, 72)):
        if (amount := seconds / size) < limit:
            return f"{amount:.{2 if amount < 0.995 else 1 if amount < 9.95 else 0}f} {unit}"
    return f"{seconds / 86400:.1f} d"


def glyphs(fancy: str, plain: str) -> str:
    """`fancy`, if standard output can encode it."""
    try:
        fancy.encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        return plain
    return fancy


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def show_table(out: Console, rows: RenderableType) -> None:
    """Print without the spaces that pad each line to the widest, which a log file would keep."""
    for segments in out.render_lines(rows, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)
