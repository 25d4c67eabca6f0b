"""Parses the kinds of argument that several subcommands take.

`preempt run` imports this module, so it must not import rich or anything else that is slow to load.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable


def positive_seconds(word: str) -> float:
    """Parse a finite number of seconds above 0. Use this as the `type` of an option."""
    with contextlib.suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not valid. Use a number of seconds above 0, with no unit.")


def int_at_least(minimum: int) -> Callable[[str], int]:
    """Return the `type` for an option that takes a whole number of `minimum` or more."""

    def parse(word: str) -> int:
        # `isdigit` alone also accepts characters such as a superscript two, which `int` refuses.
        is_whole_number = word.isascii() and word.isdigit()
        if not is_whole_number or int(word) < minimum:
            raise argparse.ArgumentTypeError(f"{word!r} is not valid. Use a whole number, {minimum} or more.")
        return int(word)

    return parse


def without_leading_dashes(command: list[str]) -> list[str]:
    """Return the user's command without the `--` before it, which `argparse.REMAINDER` leaves in place."""
    if command[:1] == ["--"]:
        return command[1:]
    return command
