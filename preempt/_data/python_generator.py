"""Copies the state of Python's global generator quickly enough to do it twice for every batch.

`random.getstate()` makes 625 Python integers, which takes longer than all else that we do for a batch. In
CPython the same numbers lie in one block of memory inside the generator, so we copy that block. We first
check that the block holds exactly what `getstate()` reports. If it does not, we use the public functions.

A copy is only for this process. A checkpoint holds what `getstate()` returns.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from typing import Any

_generator: Any = getattr(random.getstate, "__self__", None)


def _find_block() -> memoryview | None:
    if sys.implementation.name != "cpython" or type(_generator) is not random.Random:
        return None
    *words, position = random.getstate()[1]
    expected = struct.pack(f"i{len(words)}I", position, *words)
    header = object.__basicsize__
    if random.Random.__basicsize__ < header + len(expected):
        return None  # We must not read beyond the object.
    block = memoryview((ctypes.c_char * len(expected)).from_address(id(_generator) + header)).cast("B")
    return block if block == expected else None


_block = _find_block()


def copy() -> Any:
    if _block is None:
        return random.getstate()
    return _block.tobytes(), _generator.gauss_next


def put_back(state: Any) -> None:
    if _block is None:
        random.setstate(state)
    else:
        _block[:], _generator.gauss_next = state
