"""Removes from a text what is new on each start of a job: the date, the time, a node's name and the like.

A batch script may pass `--out runs/$(date +%F)`. After a requeue that argument is different, although the
training is the same. So before we compare two texts, we replace each such part with "*". What is left is the
*steady* part of the text.

Only recent dates are replaced. An older one, as in `--cutoff 2019-01-01`, is a setting like any other.
"""

from __future__ import annotations

import datetime
import functools
import os
import re
import time

import psutil

_RECENT_DAYS = 30
"""A date may be that of the job's submission, and must be treated the same way on all of its starts."""
_SAME_MOMENT_S = 900
"""Two times of day that are this close count as the same."""
_DAY_S = 86400
_FEWEST_DIGITS_OF_A_MOMENT = 8

# These are formats for `strftime`. A "?" stands for a separator, which may be missing.
_WHOLE_DATES = ("%Y?%m?%d", "%d?%m?%Y", "%m?%d?%Y")
_SHORT_DATES = ("%y?%m?%d", "%m?%d", "%b?%d")
"""These could be any number, so they count as dates only before a time of day."""

_TIME_OF_DAY = r"[-_T /.]?[0-2]\d([-:_.]?[0-5]\d){1,2}([._-]\d{3,6})?"
_OTHER_PARTS = (
    r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}",  # A UUID.
    r"\d\d:\d\d:\d\d",  # A time of day with colons.
    r"\d+(\.\d+){3}(:\d+)?",  # An IP address.
    r"(?<=/)tmp\.?\w{8,10}(?!\w)",  # A name from mktemp or tempfile.
)
_CLOCK_TIME = re.compile(r"(?<!\d)([0-2]\d)[-_]?([0-5]\d)[-_]?([0-5]\d)([._-]\d{3,6})?(?!\d)")
"""A time of day with no date and no colons, such as 10-20-30. The groups are its hour, minute and second."""

_NODE_VARIABLES = ("SLURMD_NODENAME", "SLURM_JOB_NODELIST", "MASTER_ADDR")
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID")
_SHORTEST_JOB_ID = 4
"""A number with fewer digits is more likely a fold or a size, even if it equals the job's id."""


def part_of(text: str) -> str:
    """Return the steady part of `text`. It has a "*" in place of each part that may change with a requeue."""
    for name in _names_of_node_and_job():
        if name in text:
            # Replace the name only as a whole word, and together with a port that follows it.
            text = re.sub(rf"(?<![A-Za-z\d]){re.escape(name)}(:\d+)?(?![A-Za-z\d])", "*", text)
    may_hold_a_date = sum(map(str.isdigit, text)) >= _FEWEST_DIGITS_OF_A_MOMENT
    if not may_hold_a_date:
        return re.sub("|".join(_OTHER_PARTS), "*", text)  # The pattern with all dates is slow to compile.
    return _pattern_with_dates().sub("*", text)


def _names_of_node_and_job() -> list[str]:
    """Return the longest name first, since a shorter one may be a part of it."""
    host = os.uname().nodename
    names = {host, host.partition(".")[0]}
    names.update(os.environ.get(variable, "") for variable in _NODE_VARIABLES)
    job_ids = [os.environ.get(variable, "") for variable in _JOB_VARIABLES]
    names.update(job_id for job_id in job_ids if len(job_id) >= _SHORTEST_JOB_ID)
    return sorted(names - {""}, key=len, reverse=True)


@functools.cache
def _pattern_with_dates() -> re.Pattern[str]:
    """Return a pattern for `_OTHER_PARTS`, and for any recent moment in any of the usual formats."""
    # The first three digits of a Unix time change about every four months.
    first_digits = int(time.time()) // 10**7
    unix_time = rf"({first_digits - 1}|{first_digits}|{first_digits + 1})\d{{7}}(\.?\d+)?"
    whole_date = f"({_any_recent_day(_WHOLE_DATES)})({_TIME_OF_DAY})?"
    before_a_time_with_seconds = r"(?=[-_T /.]\d\d[-:_.]?\d\d[-:_.]?\d\d)"
    short_date = f"({_any_recent_day(_SHORT_DATES)}){before_a_time_with_seconds}{_TIME_OF_DAY}"
    # A moment must not be a part of a longer number, nor follow a decimal point.
    moment = rf"(?<!\d)(?<!\d\.)({whole_date}|{short_date}|{unix_time})(?!\d)"
    return re.compile("|".join([moment, *_OTHER_PARTS]))


def _any_recent_day(formats: tuple[str, ...]) -> str:
    """Return a pattern for the recent days. Tomorrow is among them, since time zones differ."""
    spellings = []
    for days_ago in range(-1, _RECENT_DAYS):
        day = datetime.date.today() - datetime.timedelta(days_ago)
        spellings += [day.strftime(each) for each in formats]
    return "|".join(spellings).replace("?", "[-_/.]?")


def earlier_names_of(path: str) -> re.Pattern[str] | None:
    """Return a pattern for the names that this folder has had in earlier starts, or None if it is steady.

    Match the pattern against `part_of(name)`. Numbers such as 10-20-30 may just as well be the sizes of three
    layers. So they count as a time of day only if they say what time it is now.
    """

    def mark_the_time(match: re.Match[str]) -> str:
        if _is_the_time(hour=int(match[1]), minute=int(match[2]), second=int(match[3])):
            return "\0"  # No path has this character in it.
        return match[0]

    marked = _CLOCK_TIME.sub(mark_the_time, part_of(path))
    if marked == path:
        return None
    fixed_pieces = [re.escape(piece) for piece in marked.split("\0")]
    return re.compile(_CLOCK_TIME.pattern.join(fixed_pieces))


def _is_the_time(hour: int, minute: int, second: int) -> bool:
    """Whether this is about the time of day now, or that at which this process or its job began."""
    job_began_at = int(os.environ.get("SLURM_JOB_START_TIME", 0))
    for moment in (time.time(), psutil.Process().create_time(), job_began_at):
        if not moment:
            continue
        clock = time.localtime(moment)
        ahead_s = 3600 * (clock.tm_hour - hour) + 60 * (clock.tm_min - minute) + clock.tm_sec - second
        distance_s = min(ahead_s % _DAY_S, -ahead_s % _DAY_S)  # Midnight may lie between the two.
        if distance_s <= _SAME_MOMENT_S:
            return True
    return False
