"""Prints the output of a subcommand: with the library rich for people, or as JSON for programs."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

_CONTROL_CHARACTERS = [chr(code) for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"]
_ESCAPES = {ord(character): repr(character)[1:-1] for character in _CONTROL_CHARACTERS}
"""A table for `str.translate` that writes each control character as Python does in a string literal."""
_UNLIMITED_WIDTH = 10_000


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # By default rich exits with 1 here, but our commands use that code for a verdict.
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """Return a console that prints brackets as they are, and does not read them as rich's markup.

    If the output goes to a pipe or a file, the console neither colours nor wraps it.
    """
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNLIMITED_WIDTH
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def text(value: object, style: str = "") -> Text:
    """Return `value` as text that is safe to print, even if it comes from a user's file.

    Control characters, and characters that the terminal cannot encode, become backslash escapes.
    """
    encoding = sys.stdout.encoding or "utf-8"
    escaped = str(value).translate(_ESCAPES)
    return Text(escaped.encode(encoding, "backslashreplace").decode(encoding), style)


def print_indented(out: Console, lines: str) -> None:
    """Print the output of another program, with each line indented and not wrapped."""
    for line in lines.splitlines():
        out.print(text(f"  {line}"), soft_wrap=True)


def progress() -> Progress:
    """Return a progress display on standard error. It shows only on a terminal, and is erased at its end."""
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
    )
    return Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, for other programs")


def print_json(command: str, report: Mapping[str, Any]) -> None:
    """Print the report as one JSON object.

    Other programs rely on its `version`. Increase that number when a key is removed or changes its meaning.
    """
    document = {"command": command, "version": 1, **report}
    print(json.dumps(_to_json_types(document), indent=2), flush=True)


def _to_json_types(value: Any) -> Any:
    """Convert the dataclasses, tuples and paths in `value` to dicts, lists and strings."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # Python's `json` would write NaN or Infinity, which are not valid JSON.
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value
