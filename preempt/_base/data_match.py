"""Compares two summaries of data from `_script/identity/summaries.py`, without importing torch."""

from __future__ import annotations

from typing import Any

_TOLERANCE = 0.02
"""How far the sums of the data may differ. Data that a GPU has computed varies in its last bits."""


def is_same_data(old: list[Any], new: list[Any]) -> bool:
    """Return whether two summaries are of the same data.

    A summary begins with the length and a digest of the exact parts. If the data has floats, their scale and
    some sums of them follow.
    """
    if old[:2] != new[:2] or len(old) != len(new):
        return False
    if len(old) <= 2:
        return True
    tolerance = _TOLERANCE * old[2]
    return all(abs(one - other) <= tolerance for one, other in zip(old[2:], new[2:], strict=True))
