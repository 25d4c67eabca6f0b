"""Reads a script and the files that it names, and turns changes to its text into edits of whole lines."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import os
import re
import shlex
from pathlib import Path

from preempt._tools.doctor.report import Edit, Finding, TextChange
from preempt.errors import PreemptError

MAX_BYTES = 512 << 10
_MAX_TOTAL = 8 * MAX_BYTES
"""A limit on all the text that we go through, as a short script can name a long file or value very often."""


class ScriptText:
    def __init__(self, text: str) -> None:
        self.text = text
        self._starts = [0, *(found.end() for found in re.finditer("\n", text))]

    def line(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset)

    def line_start(self, offset: int) -> int:
        return self._starts[self.line(offset) - 1]

    def line_end(self, offset: int) -> int:
        line = self.line(offset)
        return self._starts[line] - 1 if line < len(self._starts) else len(self.text)

    def with_edits(self, findings: list[Finding]) -> list[Finding]:
        """Fill in the edits. All changes to a line make one edit, which the first of their findings gets."""
        by_line = collections.defaultdict(set)
        for finding in findings:
            for change in finding.changes:
                if not change.adds_line:
                    by_line[self.line(change.start)].add(change)
        edited = []
        for finding in findings:
            edits = []
            for change in finding.changes:
                line = self.line(change.start)
                if change.adds_line:
                    follows_last_line = change.start > self.line_start(change.start)
                    edits.append(Edit(line + 1 if follows_last_line else line, None, change.new))
                elif line in by_line:
                    edits += self._edit(line, sorted(by_line.pop(line)))
            edited.append(dataclasses.replace(finding, edits=tuple(edits)))
        return edited

    def _edit(self, line: int, changes: list[TextChange]) -> list[Edit]:
        start, end = self.line_start(changes[0].start), self.line_end(changes[0].start)
        pieces, at = [], start
        for change in changes:
            if change.start < at or change.end > end:
                return []  # The changes contradict one another, or the text goes on in the next line.
            pieces += [self.text[at : change.start], change.new]
            at = change.end
        return [Edit(line, self.text[start:end], "".join([*pieces, self.text[at:end]]))]


@dataclasses.dataclass(frozen=True)
class NamedFile:
    path: Path
    text: str


class Files:
    """Reads the files that a script names."""

    def __init__(self, work_dir: Path, script_dir: Path) -> None:
        self._work_dir, self._script_dir = work_dir, script_dir
        self._texts: dict[Path, NamedFile | None] = {}
        self.written: set[str] = set()
        """The names of the files that the script writes. What they hold now is not what the job will read."""
        self._total = 0
        self.guessed: set[Path] = set()
        """The files that we have found, but not in a folder where the job surely looks for them."""

    def count(self, characters: int) -> None:
        self._total += characters
        if self._total > _MAX_TOTAL:
            raise PreemptError(
                f"with its variables and the files that it names, the script is over {_MAX_TOTAL >> 20} MiB "
                "long. Check a shorter script with the same kind of lines."
            )

    def find(self, name: str, folder: str) -> NamedFile | None:
        """The file of this name, for a command that runs in `folder`."""
        if "$" in name or os.path.basename(name) in self.written:
            return None
        name = os.path.expanduser(name)
        file = self.read(Path(folder, name))
        has_changed_folder = os.path.isdir(folder) and os.path.realpath(folder) != os.path.realpath(
            self._work_dir
        )
        if file or has_changed_folder:
            return file
        file = self.read(self._work_dir / name) or self.read(self._script_dir / name)
        if file:
            self.guessed.add(file.path)
        return file

    def read(self, path: Path) -> NamedFile | None:
        if path not in self._texts:
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
            if is_readable and path.stat().st_size <= MAX_BYTES:
                self._texts[path] = NamedFile(path, path.read_bytes().decode(errors="surrogateescape"))
            else:
                self._texts[path] = None
        return self._texts[path]


def load(path: Path) -> tuple[ScriptText, list[Finding]]:
    """Read a script. A form that sbatch refuses is reported and corrected, so that checking can go on."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PreemptError(f"{path} cannot be read: {error.strerror}. Name the script for sbatch.") from None
    text = data.decode(errors="surrogateescape")
    if "\0" in text:
        raise PreemptError(f"{path} is not a text file in UTF-8. Name the script for sbatch, or save it so.")
    if len(data) > MAX_BYTES:
        raise PreemptError(
            f"{path} is over {MAX_BYTES >> 10} KiB long. Check a shorter script with the same kind of lines."
        )
    if not text.strip():
        raise PreemptError(f"{path} is empty. Name the script for sbatch.")

    findings = []
    name = shlex.quote(str(path.absolute() if str(path).startswith("-") else path))

    def refuse(code: str, why: str, line: int = 1, *changes: TextChange) -> None:
        findings.append(Finding("error", code, f"sbatch {why}", line, changes))

    if text.startswith("\N{BYTE ORDER MARK}"):
        refuse("encoding", rf"refuses a byte-order mark. Run: sed -i '1s/^\xef\xbb\xbf//' {name}")
        text = text[1:]
    if "\r\n" in text:
        line = text.count("\n", 0, text.index("\r\n")) + 1
        refuse("line-ends", rf"refuses Windows line ends. Run: sed -i 's/\r$//' {name}", line)
        text = text.replace("\r\n", "\n")
    elif "\r" in text and "\n" not in text.rstrip():
        refuse("line-ends", rf"reads carriage returns as one long line. Run: sed -i 's/\r/\n/g' {name}")
        text = text.replace("\r", "\n")
    if not text.startswith("#!"):
        shebang = TextChange(0, 0, "#!/bin/bash", adds_line=True)
        refuse("shebang", "refuses a script that does not begin with #!.", 1, shebang)
    return ScriptText(text), findings
