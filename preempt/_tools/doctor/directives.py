"""Reads the `#SBATCH` lines of a script, which Slurm calls directives.

sbatch does not read them as a shell would. It reads only the comments before the first command, expands no
variable, and takes abbreviations of long options. A later option replaces an earlier one, and `SBATCH_`
variables replace both. Each option keeps its offsets in the script, so that a finding can offer an edit.
"""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterator, Mapping

from preempt._job.slurm.times import parse_time
from preempt._tools.doctor.report import Finding, TextChange
from preempt._tools.doctor.slurm_options import (
    CHECKED_OPTIONS,
    SlurmOption,
    is_append_mode,
    parse_signal_option,
    take_option,
)
from preempt._tools.doctor.source import ScriptText
from preempt._tools.doctor.variables import Word

_OPTION_OF_VARIABLE = {
    "SBATCH_SIGNAL": "signal", "SBATCH_TIMELIMIT": "time", "SBATCH_PARTITION": "partition",
    "SBATCH_OPEN_MODE": "open-mode", "SBATCH_OUTPUT": "output", "SBATCH_JOB_NAME": "job-name",
    "SBATCH_NO_REQUEUE": "no-requeue", "SBATCH_REQUEUE": "requeue", "SBATCH_QOS": "qos",
}  # fmt: skip
_PARSERS: dict[str, Callable[[str], object]] = {
    "signal": parse_signal_option, "time": parse_time, "time-min": parse_time, "open-mode": is_append_mode,
}  # fmt: skip
"""Each of these raises `ValueError` for a value that sbatch refuses."""
_OPPOSITES = {"requeue": "no-requeue", "no-requeue": "requeue"}
_TOKEN = re.compile(r"""(?:\\(?:\S| (?=\w))?|"(?:\\.|[^"\\])*"|'[^']*'|[^\s#"'\\])+|[#"']""", re.ASCII)
"""Matches a word with its quotes and backslashes, or else a `#` or an unmatched quote on its own."""
_QUOTED_PART = re.compile(r"""\\(.)|"([^"]*)"|'([^']*)'""")
_TYPO_SIMILARITY = 0.82
"""An unknown option that is this similar to a checked one is a typo.

No real option of sbatch comes so close.
"""


class Directives:
    """The options of sbatch that are in force for a script, in the environment `env`.

    A heterogeneous job has several components, each with its own options. We keep those of the first.
    """

    def __init__(self, source: ScriptText, env: Mapping[str, str]) -> None:
        self.findings: list[Finding] = []
        """The directives that sbatch would refuse."""
        self.is_heterogeneous = False
        self._source = source
        self._options: dict[str, SlurmOption] = {}
        self._header_end = _offset_of_first_command(source.text)
        self._insert_at = 0
        """The offset at which a new directive belongs: after the last one, or else after the `#!` line."""
        if source.text.startswith("#!"):
            self._insert_at = self._start_of_next_line(0)
        self._read_header()
        for variable, name in _OPTION_OF_VARIABLE.items():
            if variable in env:
                option = SlurmOption(name, env[variable], variable=variable)
                if self._validate(option):
                    self._set(option)

    def get(self, name: str) -> SlurmOption | None:
        """Return the option with this long name, or None if nothing sets it."""
        return self._options.get(name)

    def has(self, name: str) -> bool:
        return name in self._options

    def value(self, name: str) -> str | None:
        """Return the option's value, or None if nothing sets it. A flag has an empty value."""
        option = self.get(name)
        return option.value if option else None

    def line(self, name: str) -> int | None:
        """Return the number of the line that sets this option, or None if the script does not set it."""
        option = self.get(name)
        if option is None or option.variable:
            return None
        return self._source.line(option.start)

    def changes_to_set(self, name: str, new: str) -> tuple[TextChange, ...]:
        """Return the change that puts the text `new` in place of the option `name`, or adds it.

        There is no such change if a variable sets the option, because the variable would still win.
        """
        option = self.get(name)
        if option is None:
            return (TextChange(self._insert_at, self._insert_at, f"#SBATCH {new}", adds_line=True),)
        if option.variable:
            return ()
        return (TextChange(option.start, option.end, new),)

    def with_fix(self, finding: Finding, name: str, new: str) -> Finding:
        """Return the finding at the line of the option `name`, with a change that puts `new` in its place."""
        changes = self.changes_to_set(name, new)
        message = finding.message
        if not changes:
            message += " An SBATCH_ variable in your environment sets this option, and overrides the script."
        return dataclasses.replace(finding, message=message, line=self.line(name), changes=changes)

    def ignored_lines(self, comments: list[tuple[int, int]]) -> Iterator[Finding]:
        """Yield a finding for each comment that looks like a directive, but that sbatch silently ignores.

        `comments` has the start and end of each comment. These findings offer no edit, since the job may work
        only because the option is ignored.
        """
        for start, end in comments:
            written = self._source.text[self._source.line_start(start) : end]
            if not re.match(r"\s*#SBATCH\s+-", written, re.IGNORECASE):
                continue
            if start > self._header_end:
                first_command = self._source.line(self._header_end)
                fix = f"Move it above the first command, which is on line {first_command}."
            elif not written.startswith("#SBATCH"):
                fix = "Write #SBATCH at the very start of the line, and in capitals."
            else:
                continue
            message = f"sbatch ignores this line. {fix}"
            yield Finding("warning", "ignored-directive", message, self._source.line(start))

    def _read_header(self) -> None:
        """Take in the options of the `#SBATCH` lines, and note where a new line would go."""
        # sbatch joins all directives into one command line, so a value may even be on the next line.
        words = list(self._words_of_header())
        while words:
            option = take_option(words, can_be_value=lambda word: not _starts_a_component(word))
            if not option.name and _starts_a_component(option.value):
                self.is_heterogeneous = True
                continue
            is_valid = self._validate(option)  # sbatch refuses a bad option in any component.
            if self.is_heterogeneous:
                continue
            if is_valid:
                self._set(option)
            self._insert_at = self._start_of_next_line(option.end)

    def _words_of_header(self) -> Iterator[Word]:
        """Yield the words of all directives before the first command, with their quotes removed."""
        text = self._source.text
        for directive in re.finditer(r"^(?:#SBATCH|#SLURM)(.*)$", text[: self._header_end], re.MULTILINE):
            for token in _TOKEN.finditer(text, directive.start(1), directive.end(1)):
                if token[0] == "#":  # The rest of the line is a comment.
                    break
                if token[0] in ('"', "'"):
                    line = self._source.line(token.start())
                    self._report_refusal(line, f"the unmatched {token[0]}. Close the quote, or remove it.")
                    break
                if token[0] != "\\":  # sbatch does not join lines at a backslash. It just drops that.
                    unquoted = _QUOTED_PART.sub(r"\1\2\3", token[0])
                    yield Word(unquoted, token.start(), token.end())

    def _start_of_next_line(self, offset: int) -> int:
        return min(self._source.line_end(offset) + 1, len(self._source.text))

    def _set(self, option: SlurmOption) -> None:
        """Put an option in force. It replaces an earlier one of the same name, and also its opposite."""
        if option.name in _OPPOSITES:
            self._options.pop(_OPPOSITES[option.name], None)
        self._options[option.name] = option

    def _validate(self, option: SlurmOption) -> bool:
        """Return whether sbatch would take this option. If it would not, add a finding."""
        if option.variable:
            written = f"{option.variable}={option.value}"
            line = None
        else:
            line = self._source.line(option.start)
            written = self._source.text[option.start : option.end]
        try:
            _check_option(option, written)
        except ValueError as advice:
            what = f"{written!r}. {advice}"
            if "$" in written:
                what += " Variables are not expanded in #SBATCH lines."
            self._report_refusal(line, what)
            return False
        return True

    def _report_refusal(self, line: int | None, what: str) -> None:
        self.findings.append(Finding("error", "bad-directive", f"sbatch refuses {what}", line))


def _offset_of_first_command(text: str) -> int:
    """Return the start of the first line that is neither blank nor a comment, or else the end of the text."""
    for line in re.finditer(r"^.*$", text, re.MULTILINE):
        content = line[0].strip(" \t\r\f\v")
        if content and not content.startswith("#"):
            return line.start()
    return len(text)


def _check_option(option: SlurmOption, written: str) -> None:
    """Raise `ValueError`, with advice for the user, if sbatch would refuse the option as it is `written`."""
    if not option.name:
        raise ValueError("An option begins with one or two plain hyphens, and a comment with #.")
    if option.name not in CHECKED_OPTIONS:
        # We check no other option, but a typo in one of ours would leave it unset.
        similar = difflib.get_close_matches(
            option.name.lower(), CHECKED_OPTIONS, n=1, cutoff=_TYPO_SIMILARITY
        )
        if similar:
            raise ValueError(f"Did you mean --{similar[0]}?")
    elif option.name in _OPPOSITES:
        has_value = "=" in written and not option.variable
        is_expedite = option.name == "requeue" and option.value.lower().startswith("expedite")
        if has_value and not is_expedite:
            raise ValueError("It takes no value: write --requeue.")
    elif option.name in _PARSERS:
        _PARSERS[option.name](option.value)


def _starts_a_component(word: str) -> bool:
    """Return whether the word begins the next component of a heterogeneous job."""
    return word.lower() in ("hetjob", "packjob")
