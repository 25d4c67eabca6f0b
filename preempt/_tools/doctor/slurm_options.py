"""Parses single options of sbatch and srun, and the values of those that matter for a stop."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping

from preempt._job.supervisor import srun
from preempt._tools.doctor.variables import Word
from preempt.config import signal_number
from preempt.errors import ConfigError

CHECKED_OPTIONS = {
    "signal": "si", "time": "time", "time-min": "time-", "requeue": "req", "no-requeue": "no-r",
    "open-mode": "op", "output": "ou", "error": "er", "partition": "part", "job-name": "j", "qos": "qo",
    "chdir": "ch", "export": "export",
}  # fmt: skip
"""The options that matter for a stop, each with the shortest abbreviation that sbatch takes for it."""
_LONG_NAMES = {
    "t": "time",
    "o": "output",
    "e": "error",
    "p": "partition",
    "J": "job-name",
    "q": "qos",
    "D": "chdir",
    "c": "cpus-per-task",
    "n": "ntasks",
    "N": "nodes",
    "a": "array",
    "d": "dependency",
}
"""The long name of each short option that the doctor reads."""
_SBATCH_ONLY_FLAGS = ("requeue", "no-requeue", "get-user-env", "ignore-pbs")
"""These options never take the next word as their value. srun lacks them, so its table does not say so."""

_SIGNAL_NAMES = r"HUP|INT|QUIT|ABRT|KILL|ALRM|TERM|USR1|USR2|URG|CONT|STOP|TSTP|TTIN|TTOU|XCPU"
_SIGNAL_OPTION = re.compile(
    r"(?:(?P<flags>[RB]*):)?"
    rf"(?:(?:SIG)?(?P<name>{_SIGNAL_NAMES})|(?P<number>\d{{1,2}}))"
    r"(?:@(?P<seconds>\d{0,5}))?"
)
MAX_LEAD_S = 65535
"""sbatch takes no more seconds than this in `--signal`."""
_DEFAULT_LEAD_S = 60
"""Slurm uses this if `--signal` has no `@`."""


@dataclasses.dataclass(frozen=True)
class SlurmOption:
    """One option with its value. `start` and `end` are its offsets in the script."""

    name: str
    """The option's long name if we know it. It is empty for a stray word, which is then the `value`."""
    value: str
    start: int = 0
    end: int = 0
    variable: str | None = None
    """The environment variable that has set the option, if the script has not."""


def take_option(words: list[Word], can_be_value: Callable[[str], bool] = lambda _: True) -> SlurmOption:
    """Remove the first option, with its value, from the words of an sbatch or srun command line.

    Newer versions of Slurm and sites' plug-ins add options that we do not know. For those we must guess
    whether the next word is the value, and `can_be_value` can rule a word out.
    """
    first = words.pop(0)
    if first.text.startswith("--"):
        written_name, _, value = first.text[2:].partition("=")
        name = _without_abbreviation(written_name)
    elif first.text.startswith("-"):
        letters = first.text[1:].lstrip(
            srun.SHORT_FLAGS
        )  # Flags may come first in the same word, as in -Ht5.
        name = _LONG_NAMES.get(letters[:1], first.text[:2])
        value = letters[1:]
    else:
        return SlurmOption("", first.text, first.start, first.end)

    is_complete = name in _SBATCH_ONLY_FLAGS or srun.takes_next_word(first.text) == {False}
    if is_complete or not words:
        return SlurmOption(name, value, first.start, first.end)
    following = words[0].text
    looks_like_a_value = not following.startswith("-") and can_be_value(following)
    if name in CHECKED_OPTIONS or looks_like_a_value:
        last = words.pop(0)
        return SlurmOption(name, last.text, first.start, last.end)
    return SlurmOption(name, value, first.start, first.end)


def _without_abbreviation(written: str) -> str:
    """Return the full name of the checked option that `written` stands for, or else `written` itself."""
    for name, shortest in CHECKED_OPTIONS.items():
        if name.startswith(written) and written.startswith(shortest):
            return name
    return written


@dataclasses.dataclass(frozen=True)
class SignalRequest:
    """What `--signal` asks for: a warning signal, this many seconds before the time limit."""

    signal: str
    """The signal's name without "SIG", such as "USR2"."""
    lead_s: int
    batch: bool
    """The flag `B:`, which sends the signal to the batch shell alone, and not to the job's steps."""
    reservation: bool = False
    """The flag `R:`, which also sends the signal before a reservation begins."""

    @property
    def is_user_signal(self) -> bool:
        """Whether it is USR1 or USR2. Those are the two whose effect on common programs we know."""
        return self.signal in ("USR1", "USR2")

    def __str__(self) -> str:
        flags = {(True, True): "RB:", (True, False): "R:", (False, True): "B:", (False, False): ""}
        return f"--signal={flags[self.reservation, self.batch]}{self.signal}@{self.lead_s}"


def parse_signal_option(text: str) -> SignalRequest:
    """Parse the value of `--signal`.

    Raise `ValueError`, with advice for the user, if sbatch would refuse it.
    """
    advice = f"Write [B:]SIGNAL@SECONDS, with at most {MAX_LEAD_S} seconds, as in --signal=USR2@120."
    match = _SIGNAL_OPTION.fullmatch(text.upper())
    if match is None:
        raise ValueError(advice)
    lead_s = _DEFAULT_LEAD_S
    if match["seconds"] is not None:
        lead_s = int(match["seconds"] or 0)
    if lead_s > MAX_LEAD_S:
        raise ValueError(advice)
    name = match["name"] or _name_of_signal(match["number"])
    flags = match["flags"] or ""
    return SignalRequest(name, lead_s, batch="B" in flags, reservation="R" in flags)


def _name_of_signal(number: str) -> str:
    """Return the signal's name, or the number itself for a signal that a guard cannot use."""
    try:
        return signal_number(number).name.removeprefix("SIG")
    except ConfigError:
        return number


def is_append_mode(mode: str) -> bool:
    """Parse the value of `--open-mode`, of which sbatch reads only the first letter."""
    letter = mode[:1].lower()
    if letter not in ("a", "t"):
        raise ValueError("Write --open-mode=append.")
    return letter == "a"


def environment_after_export(option: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return what we know of the environment that `--export=OPTION` passes on from `env`."""
    result = dict(env)
    if "ALL" not in option.upper().split(","):
        # Slurm then passes on only the named variables, but may read others from the user's login files.
        # So each other option of ours becomes unknown, which we write as `$NAME`.
        named = option.split(",")
        for name in env:
            if name.startswith("PREEMPT_") and name not in named:
                result[name] = f"${name}"
    result.update(re.findall(r"(?:^|,)(\w+)=([^,]*)", option))
    return result
