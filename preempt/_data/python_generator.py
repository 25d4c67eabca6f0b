"""Copies the state of Python's global generator quickly enough to do it twice for every batch.

`random.getstate()` makes 625 Python integers, which takes longer than everything else that we do for a batch.
In CPython the same numbers lie in one block of memory inside the generator, so we copy that block instead. We
first check that the block holds exactly what `getstate()` reports. If it does not, we use the public
functions.

Such a copy is only for use in this process. A checkpoint holds what `getstate()` returns.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from typing import Any

# The hidden `random.Random` object behind the functions of the module `random`.
_generator: Any = getattr(random.getstate, "__self__", None)


def _find_block() -> memoryview | None:
    """Return a view of the generator's state in memory, or None if it is not where we expect it."""
    if sys.implementation.name != "cpython" or type(_generator) is not random.Random:
        return None
    *words, position = random.getstate()[1]
    # In C, the position comes straight after the object's header, and the words follow it.
    expected = struct.pack(f"i{len(words)}I", position, *words)
    header = object.__basicsize__
    if random.Random.__basicsize__ < header + len(expected):
        return None  # We must not read beyond the object.
    memory = (ctypes.c_char * len(expected)).from_address(id(_generator) + header)
    block = memoryview(memory).cast("B")
    return block if block == expected else None


_block = _find_block()


def copy() -> Any:
    """Return the generator's state, in a form that only `put_back` understands."""
    if _block is None:
        return random.getstate()
    # `gauss_next` is the second value that `random.gauss` has cached. It is not in the block.
    return _block.tobytes(), _generator.gauss_next


def put_back(state: Any) -> None:
    """Set the generator to a result of `copy`."""
    if _block is None:
        random.setstate(state)
    else:
        _block[:], _generator.gauss_next = state
