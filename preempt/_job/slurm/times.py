"""Parses time limits, in the forms that Slurm reads and prints."""

from __future__ import annotations

import math
import re

_TIME = re.compile(r"(?:(?P<days>\d{1,9})-)?(?P<clock>\d{1,9}(?::\d{1,9}){0,2})")


def parse_time(text: str) -> float:
    """Return a time limit in seconds, rounded up to whole minutes as Slurm does. No limit is `math.inf`.

    The forms are `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`. Any other raises `ValueError`.
    """
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return math.inf
    found = _TIME.fullmatch(text)
    if not found:
        raise ValueError("Write minutes, hours:minutes:seconds or days-hours, as in --time=4:00:00.")

    parts = [int(part) for part in found["clock"].split(":")]
    begins_with_hours = found["days"] is not None or len(parts) == 3
    units_s = (3600, 60, 1) if begins_with_hours else (60, 1)
    seconds = int(found["days"] or 0) * 86400
    seconds += sum(part * unit_s for part, unit_s in zip(parts, units_s, strict=False))
    if seconds == 0:
        return math.inf  # To Slurm, a limit of zero means no limit.
    return math.ceil(seconds / 60) * 60
