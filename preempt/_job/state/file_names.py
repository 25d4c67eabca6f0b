"""Turns any text, such as a job's name or a command line, into a part of a file name."""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path


def tidy(text: str) -> str:
    """Return a readable form of `text` that is short, and safe in a file name and in a shell."""
    return re.sub(r"[^\w.+=-]+", "_", text, flags=re.ASCII).strip("._-")[:80]


def tag(*words: str | Path) -> str:
    """Return a digest of `words`, as eight hexadecimal digits. It is the same in every process."""
    joined = b"\0".join(os.fsencode(word) for word in words)
    return f"{zlib.crc32(joined):08x}"
