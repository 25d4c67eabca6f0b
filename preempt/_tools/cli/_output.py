"""How commands print: for people with `rich`, for programs as versioned JSON."""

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

_CONTROLS = {
    code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit 1, which our commands use for a verdict.
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """A console that prints brackets literally, not as rich's markup. Piped, it neither colours nor wraps."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return _Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=10_000 if piped else None
    )


def text(value: object, style: str = "") -> Text:
    """Users' text, with control characters and what the terminal cannot encode spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    return Text(str(value).translate(_CONTROLS).encode(encoding, "backslashreplace").decode(encoding), style)


def progress() -> Progress:
    """A progress display on standard error, which shows only on a terminal and leaves nothing behind."""
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
    )
    return Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, with a version")


def print_json(command: str, report: Mapping[str, Any]) -> None:
    """Print one object. Increase its `version` when a key goes or changes its meaning."""
    print(json.dumps(_plain({"command": command, "version": 1, **report}), indent=2), flush=True)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN or infinity, whatever Python's module lets pass.
    return os.fspath(value) if isinstance(value, os.PathLike) else value
