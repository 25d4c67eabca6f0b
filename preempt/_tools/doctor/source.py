"""Loads the batch script, and turns changes to its text into edits of whole lines."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import re
import shlex
from pathlib import Path

from preempt._tools.doctor.report import Edit, Finding, TextChange
from preempt.errors import PreemptError

MAX_BYTES = 512 << 10
"""The doctor reads no file that is longer than this."""


class ScriptText:
    """The text of a script. An offset counts its characters from 0, and a line number its lines from 1."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._line_starts = [0, *(newline.end() for newline in re.finditer("\n", text))]

    def line(self, offset: int) -> int:
        """Return the number of the line that contains this offset."""
        return bisect.bisect_right(self._line_starts, offset)

    def line_start(self, offset: int) -> int:
        """Return the offset of the first character of that line."""
        return self._line_starts[self.line(offset) - 1]

    def line_end(self, offset: int) -> int:
        """Return the offset of that line's newline, or the length of the text if it has none."""
        line = self.line(offset)
        if line == len(self._line_starts):
            return len(self.text)
        return self._line_starts[line] - 1

    def with_edits(self, findings: list[Finding]) -> list[Finding]:
        """Return the findings with their `edits` filled in.

        Two edits of one line would contradict each other. So all changes to a line become one edit, which
        goes to the first finding that changes the line.
        """
        changes_by_line = collections.defaultdict(set)
        for finding in findings:
            for change in finding.changes:
                if not change.adds_line:
                    changes_by_line[self.line(change.start)].add(change)
        completed = []
        for finding in findings:
            edits = []
            for change in finding.changes:
                line = self.line(change.start)
                if change.adds_line:
                    edits.append(self._edit_that_adds(change))
                elif line in changes_by_line:
                    edit = self._merged_edit(line, sorted(changes_by_line.pop(line)))
                    if edit is not None:
                        edits.append(edit)
            completed.append(dataclasses.replace(finding, edits=tuple(edits)))
        return completed

    def _edit_that_adds(self, change: TextChange) -> Edit:
        """Return the edit for a change that adds a whole line."""
        line = self.line(change.start)
        if change.start > self.line_start(change.start):
            line += 1  # The offset is the end of a last line that has no newline, so the new line follows it.
        return Edit(line, None, change.new)

    def _merged_edit(self, line: int, changes: list[TextChange]) -> Edit | None:
        """Apply sorted changes to one line.

        Return None if they overlap, or if one goes on in the next line.
        """
        start = self.line_start(changes[0].start)
        end = self.line_end(changes[0].start)
        pieces = []
        position = start
        for change in changes:
            if change.start < position or change.end > end:
                return None
            pieces += [self.text[position : change.start], change.new]
            position = change.end
        pieces.append(self.text[position:end])
        return Edit(line, self.text[start:end], "".join(pieces))


def load(path: Path) -> tuple[ScriptText, list[Finding]]:
    """Read a batch script, and return it with the findings about its encoding and its first line.

    If sbatch would refuse the encoding, we report that and correct our copy, so that the other checks can go
    on.
    """
    text = _read_text(path)
    if str(path).startswith("-"):  # The `sed` in our advice would take such a name for an option.
        path = path.absolute()
    name = shlex.quote(str(path))
    findings = []

    if text.startswith("\N{BYTE ORDER MARK}"):
        message = rf"sbatch refuses a byte-order mark. Run: sed -i '1s/^\xef\xbb\xbf//' {name}"
        findings.append(Finding("error", "encoding", message, line=1))
        text = text[1:]

    if "\r\n" in text:
        line = text.count("\n", 0, text.index("\r\n")) + 1
        message = rf"sbatch refuses Windows line ends. Run: sed -i 's/\r$//' {name}"
        findings.append(Finding("error", "line-ends", message, line))
        text = text.replace("\r\n", "\n")
    elif "\r" in text and "\n" not in text.rstrip():
        message = rf"sbatch reads carriage returns as one long line. Run: sed -i 's/\r/\n/g' {name}"
        findings.append(Finding("error", "line-ends", message, line=1))
        text = text.replace("\r", "\n")

    if not text.startswith("#!"):
        message = "sbatch refuses a script that does not begin with #!."
        shebang = TextChange(0, 0, "#!/bin/bash", adds_line=True)
        findings.append(Finding("error", "shebang", message, line=1, changes=(shebang,)))
    return ScriptText(text), findings


def _read_text(path: Path) -> str:
    """Return the file's text. Raise `PreemptError` if it cannot be a batch script."""
    fix = "Name the script that you give to sbatch"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PreemptError(f"{path} cannot be read: {error.strerror}. {fix}.") from None
    text = data.decode(errors="surrogateescape")
    if "\0" in text:
        raise PreemptError(f"{path} is not a text file in UTF-8. {fix}, or save it as UTF-8.")
    if len(data) > MAX_BYTES:
        raise PreemptError(
            f"{path} is over {MAX_BYTES >> 10} KiB long. Check a shorter script with the same kind of lines."
        )
    if not text.strip():
        raise PreemptError(f"{path} is empty. {fix}.")
    return text
