"""Time limits, as Slurm reads and prints them."""

from __future__ import annotations

import math
import re


def parse_time(text: str) -> float:
    """A time limit in seconds, rounded up to whole minutes as Slurm does; infinite for none."""
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return math.inf
    found = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text)
    if not found:
        raise ValueError("Write minutes, hours:minutes:seconds or days-hours, as in --time=4:00:00.")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) * 60 or math.inf
