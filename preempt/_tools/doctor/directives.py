"""Reads `#SBATCH` lines as sbatch does, which is not as the shell would.

sbatch reads only the comments before the first command, expands no variable, and takes abbreviations of long
options. A later option replaces an earlier one, and `SBATCH_` variables replace both. Each option keeps its
offsets in the script, so that a finding can offer an edit.
"""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterator, Mapping

from preempt._job.slurm.times import parse_time
from preempt._job.supervisor import srun
from preempt._tools.doctor.report import Finding, TextChange
from preempt._tools.doctor.source import ScriptText
from preempt._tools.doctor.variables import Word
from preempt.config import signal_number
from preempt.errors import ConfigError

# The options that bear on survival, each with the shortest abbreviation that sbatch takes for it.
_LONG = {
    "signal": "si", "time": "time", "time-min": "time-", "requeue": "req", "no-requeue": "no-r",
    "open-mode": "op", "output": "ou", "error": "er", "partition": "part", "job-name": "j", "qos": "qo",
    "chdir": "ch", "export": "export",
}  # fmt: skip
_SHORT = {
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
# The options that srun lacks and that take no value, or take one only in the same word.
_SBATCH_FLAGS = ("requeue", "no-requeue", "get-user-env", "ignore-pbs")
_ENVIRONMENT = {
    "SBATCH_SIGNAL": "signal", "SBATCH_TIMELIMIT": "time", "SBATCH_PARTITION": "partition",
    "SBATCH_OPEN_MODE": "open-mode", "SBATCH_OUTPUT": "output", "SBATCH_JOB_NAME": "job-name",
    "SBATCH_NO_REQUEUE": "no-requeue", "SBATCH_REQUEUE": "requeue", "SBATCH_QOS": "qos",
}  # fmt: skip
_SIGNAL_NAMES = r"HUP|INT|QUIT|ABRT|KILL|ALRM|TERM|USR1|USR2|URG|CONT|STOP|TSTP|TTIN|TTOU|XCPU"
_TOKEN = re.compile(r"""(?:\\(?:\S| (?=\w))?|"(?:\\.|[^"\\])*"|'[^']*'|[^\s#"'\\])+|[#"']""", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    """Its long name; empty for a stray word."""
    value: str
    start: int = 0
    end: int = 0
    variable: str | None = None
    """The environment variable that set it, if the script did not."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What `--signal` asks for."""

    signal: str
    lead_s: int
    batch: bool
    reservation: bool = False

    def __str__(self) -> str:
        flags = {(True, True): "RB:", (True, False): "R:", (False, True): "B:", (False, False): ""}
        return f"--signal={flags[self.reservation, self.batch]}{self.signal}@{self.lead_s}"


def parse_request(text: str) -> Request:
    found = re.fullmatch(
        rf"(?:([RB]*):)?(?:(?:SIG)?({_SIGNAL_NAMES})|(\d{{1,2}}))(?:@(\d{{0,5}}))?", text.upper()
    )
    if not found or int(found[4] or 0) > 65535:
        raise ValueError("Write [B:]SIGNAL@SECONDS, with at most 65535 seconds, as in --signal=USR2@120.")
    try:
        name = found[2] or signal_number(found[3]).name.removeprefix("SIG")
    except ConfigError:
        name = found[3]
    flags = found[1] or ""
    return Request(name, 60 if found[4] is None else int(found[4] or 0), "B" in flags, "R" in flags)


def exported(option: str, env: Mapping[str, str]) -> dict[str, str]:
    """The environment after an `--export`. Without ALL, we no longer know the options that it held."""
    kept = dict(env)
    named = option.split(",")
    if "ALL" not in option.upper().split(","):
        kept.update({name: f"${name}" for name in env if name.startswith("PREEMPT_") and name not in named})
    return kept | dict(re.findall(r"(?:^|,)(\w+)=([^,]*)", option))


def appends(mode: str) -> bool:
    if mode[:1].lower() not in ("a", "t"):
        raise ValueError("Write --open-mode=append.")
    return mode[0].lower() == "a"


_VALUES: dict[str, Callable[[str], object]] = {
    "signal": parse_request, "time": parse_time, "time-min": parse_time, "open-mode": appends,
}  # fmt: skip


def take_option(words: list[Word], is_value: Callable[[str], bool] = lambda _: True) -> Option:
    """Remove the first option, with its value, from the words of an sbatch or srun command line.

    Newer versions and sites' plug-ins add options. `is_value` says whether a word can belong to one.
    """
    first = last = words.pop(0)
    if first.text.startswith("--"):
        given, _, value = first.text[2:].partition("=")
        name = next(
            (n for n, least in _LONG.items() if n.startswith(given) and given.startswith(least)), given
        )
        bare = name in _SBATCH_FLAGS or srun.takes_next_word(first.text) == {False}
    elif first.text.startswith("-"):
        letters = first.text[1:].lstrip(srun.SHORT_FLAGS)
        name, value = _SHORT.get(letters[:1], first.text[:2]), letters[1:]
        bare = srun.takes_next_word(first.text) == {False}
    else:
        return Option("", first.text, first.start, first.end)
    if (
        not bare
        and words
        and (name in _LONG or (not words[0].text.startswith("-") and is_value(words[0].text)))
    ):
        last = words.pop(0)
        value = last.text
    return Option(name, value, first.start, last.end)


class Directives:
    """The options in force for a script; of a heterogeneous job, those of its first component."""

    def __init__(self, source: ScriptText, env: Mapping[str, str]) -> None:
        self._source = source
        self.findings: list[Finding] = []
        self._options: dict[str, Option] = {}
        self._next_line = self._after(0) if source.text.startswith("#!") else 0
        """The offset at which a new directive belongs."""
        self.is_heterogeneous = False
        self.header_end = 0
        """The offset of the first command."""
        words = list(self._words())
        while words:
            option = take_option(words, lambda word: not _starts_component(word))
            if not option.name and _starts_component(option.value):
                self.is_heterogeneous = True
            elif self._valid(option) and not self.is_heterogeneous:
                self._set(option)
            if not self.is_heterogeneous:
                self._next_line = self._after(option.end)
        for variable, name in _ENVIRONMENT.items():
            if variable in env and self._valid(option := Option(name, env[variable], variable=variable)):
                self._set(option)

    def get(self, name: str) -> Option | None:
        return self._options.get(name)

    def value(self, name: str) -> str | None:
        return self._options[name].value if name in self._options else None

    def line(self, name: str) -> int | None:
        option = self.get(name)
        return self._source.line(option.start) if option and not option.variable else None

    def change(self, name: str, new: str) -> tuple[TextChange, ...]:
        """The change that puts `new` in place of an option, or adds it. None if a variable sets it."""
        option = self.get(name)
        if not option:
            return (TextChange(self._next_line, self._next_line, f"#SBATCH {new}", adds_line=True),)
        return () if option.variable else (TextChange(option.start, option.end, new),)

    def _after(self, offset: int) -> int:
        return min(self._source.line_end(offset) + 1, len(self._source.text))

    def _set(self, option: Option) -> None:
        if option.name in ("requeue", "no-requeue"):
            self._options.pop("no-requeue" if option.name == "requeue" else "requeue", None)
        self._options[option.name] = option

    def _words(self) -> Iterator[Word]:
        for line in re.finditer(r"^.*$", self._source.text, re.MULTILINE):
            self.header_end = line.start()
            if line[0].strip(" \t\r\f\v")[:1] not in ("", "#"):
                return
            if not (prefix := re.match(r"#SBATCH|#SLURM", line[0])):
                continue
            for token in _TOKEN.finditer(self._source.text, line.start() + prefix.end(), line.end()):
                if token[0] in ('"', "'"):
                    self._refuse(token.start(), f"the unmatched {token[0]}. Close the quote, or remove it.")
                if token[0] in ("#", '"', "'"):
                    break
                if token[0] != "\\":  # sbatch does not join lines at a backslash.
                    text = re.sub(r"""\\(.)|"([^"]*)"|'([^']*)'""", r"\1\2\3", token[0])
                    yield Word(text, token.start(), token.end())
        self.header_end = len(self._source.text)

    def _valid(self, option: Option) -> bool:
        written = self._source.text[option.start : option.end]
        if option.variable:
            written = f"{option.variable}={option.value}"
        try:
            if not option.name:
                raise ValueError("An option begins with one or two plain hyphens, and a comment with #.")
            if option.name not in _LONG:
                # We check no other option, but a typo in one of ours would leave it unset.
                for meant in difflib.get_close_matches(option.name.lower(), _LONG, n=1, cutoff=0.82):
                    raise ValueError(f"Did you mean --{meant}?")
            elif "requeue" in option.name:
                expedites = option.name == "requeue" and option.value.lower().startswith("expedite")
                if "=" in written and not (option.variable or expedites):
                    raise ValueError("It takes no value: write --requeue.")
            else:
                _VALUES.get(option.name, str)(option.value)
        except ValueError as error:
            hint = " Variables are not expanded in #SBATCH lines." if "$" in written else ""
            self._refuse(None if option.variable else option.start, f"{written!r}. {error}{hint}")
            return False
        return True

    def _refuse(self, offset: int | None, what: str) -> None:
        line = None if offset is None else self._source.line(offset)
        self.findings.append(Finding("error", "bad-directive", f"sbatch refuses {what}", line))

    def ignored(self, comments: list[tuple[int, int]]) -> Iterator[Finding]:
        """Findings for the comments that look like directives, but that sbatch passes over in silence.

        They come with no edit, since the job may work only because the option is ignored.
        """
        for start, end in comments:
            written = self._source.text[self._source.line_start(start) : end]
            if not re.match(r"\s*#SBATCH\s+-", written, re.IGNORECASE):
                continue
            if start > self.header_end:
                fix = (
                    f"Move it above the first command, which is on line {self._source.line(self.header_end)}."
                )
            elif not written.startswith("#SBATCH"):
                fix = "Write #SBATCH at the very start of the line, and in capitals."
            else:
                continue
            message = f"sbatch ignores this line. {fix}"
            yield Finding("warning", "ignored-directive", message, self._source.line(start))


def _starts_component(word: str) -> bool:
    return word.lower() in ("hetjob", "packjob")
