"""Takes out of a text what is new on each start of a job: the date, the time, a node's name and the like.

Only recent dates count. An older one, as in `--cutoff 2019-01-01`, is a setting like any other.
"""

from __future__ import annotations

import datetime
import functools
import os
import re
import time

import psutil

_RECENT_DAYS = 30  # A date may be from the job's submission, and must count alike on all of its starts.
_SAME_MOMENT_S = 900
_FEWEST_DIGITS_OF_A_MOMENT = 8
_WHOLE_DATES = ("%Y?%m?%d", "%d?%m?%Y", "%m?%d?%Y")
_SHORT_DATES = ("%y?%m?%d", "%m?%d", "%b?%d")
"""These count only before a time of day. A "?" stands for a separator, which may be missing."""
_TIME_OF_DAY = r"[-_T /.]?[0-2]\d([-:_.]?[0-5]\d){1,2}([._-]\d{3,6})?"
_OTHER_PARTS = (
    r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}",  # A UUID.
    r"\d\d:\d\d:\d\d",
    r"\d+(\.\d+){3}(:\d+)?",  # An IP address.
    r"(?<=/)tmp\.?\w{8,10}(?!\w)",  # A name from mktemp or tempfile.
)
_NODE_VARIABLES = ("SLURMD_NODENAME", "SLURM_JOB_NODELIST", "MASTER_ADDR")
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID")
_SHORTEST_JOB_ID = 4  # A shorter number is more likely a fold or a size.
_CLOCK_TIME = re.compile(r"(?<!\d)([0-2]\d)[-_]?([0-5]\d)[-_]?([0-5]\d)([._-]\d{3,6})?(?!\d)")


def part_of(text: str) -> str:
    host = os.uname().nodename
    names = {host, host.partition(".")[0], *(os.environ.get(name, "") for name in _NODE_VARIABLES)}
    job_ids = (os.environ.get(name, "") for name in _JOB_VARIABLES)
    names.update(each for each in job_ids if len(each) >= _SHORTEST_JOB_ID)
    for name in sorted(names - {""}, key=len, reverse=True):
        if name in text:
            text = re.sub(rf"(?<![A-Za-z\d]){re.escape(name)}(:\d+)?(?![A-Za-z\d])", "*", text)
    if sum(map(str.isdigit, text)) < _FEWEST_DIGITS_OF_A_MOMENT:
        return re.sub("|".join(_OTHER_PARTS), "*", text)  # The whole pattern is slow to compile.
    return _pattern().sub("*", text)


@functools.cache
def _pattern() -> re.Pattern[str]:
    days = [datetime.date.today() - datetime.timedelta(days) for days in range(-1, _RECENT_DAYS)]

    def any_day(formats: tuple[str, ...]) -> str:
        return "|".join(day.strftime(each) for day in days for each in formats).replace("?", "[-_/.]?")

    epoch = int(time.time()) // 10**7
    moments = (
        f"({any_day(_WHOLE_DATES)})({_TIME_OF_DAY})?",
        f"({any_day(_SHORT_DATES)})(?=[-_T /.]\\d\\d[-:_.]?\\d\\d[-:_.]?\\d\\d){_TIME_OF_DAY}",
        rf"({epoch - 1}|{epoch}|{epoch + 1})\d{{7}}(\.?\d+)?",  # Seconds since 1970.
    )
    return re.compile("|".join([rf"(?<!\d)(?<!\d\.)({'|'.join(moments)})(?!\d)", *_OTHER_PARTS]))


def earlier_names_of(path: str) -> re.Pattern[str] | None:
    """Matches `part_of` the names that this folder has had in earlier starts. None if its name is steady.

    Numbers such as 10-20-30 count as a time of day only if they say what time it is.
    """

    def mark_the_time(match: re.Match[str]) -> str:
        return "\0" if _is_the_time(*map(int, match.groups()[:3])) else match[0]

    marked = _CLOCK_TIME.sub(mark_the_time, part_of(path))
    if marked == path:
        return None
    return re.compile(_CLOCK_TIME.pattern.join(map(re.escape, marked.split("\0"))))


def _is_the_time(hour: int, minute: int, second: int) -> bool:
    """Whether it was that time just now, or just before this process or its job began."""
    moments = [time.time(), psutil.Process().create_time(), int(os.environ.get("SLURM_JOB_START_TIME", 0))]
    for moment in map(time.localtime, filter(None, moments)):
        ahead_s = 3600 * (moment.tm_hour - hour) + 60 * (moment.tm_min - minute) + moment.tm_sec - second
        if min(ahead_s % 86400, -ahead_s % 86400) <= _SAME_MOMENT_S:
            return True
    return False
