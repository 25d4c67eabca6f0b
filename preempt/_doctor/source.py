"""Reads a script's file, reports a wrong encoding, line end or first line, and makes edits to its lines."""

from __future__ import annotations

import codecs
import dataclasses
import shlex
from pathlib import Path

from preempt._doctor.report import Edit, Finding
from preempt.errors import PreemptError

_MAX_BYTES = 4 << 20  # Slurm's own limit, unless the site changes it.


@dataclasses.dataclass(frozen=True)
class ScriptText:
    text: str

    def line(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def replace(self, start: int, end: int, new: str) -> Edit:
        """The edit that puts `new` in place of a stretch of the text."""
        first = self.text.rfind("\n", 0, start) + 1
        rest = self.text[end:].partition("\n")[0]
        return Edit(self.line(start), self.text[first:end] + rest, self.text[first:start] + new + rest)


def load(path: Path) -> tuple[ScriptText, list[Finding]]:
    """Read a script. A wrong encoding or line end is reported and corrected, so that checking can go on."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise PreemptError(f"{path} cannot be read: {error.strerror}. Name the script for sbatch.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    if not text.strip() or "\0" in text or len(data) > _MAX_BYTES:
        what = "is not a text file of at most 4 MiB" if text.strip() else "is empty"
        raise PreemptError(f"{path} {what}. Name the script for sbatch.")

    findings = []
    name = shlex.quote(str(path.absolute() if str(path).startswith("-") else path))

    def refuse(code: str, why: str, offset: int = 0, *edits: Edit) -> None:
        findings.append(Finding("error", code, f"sbatch {why}", ScriptText(text).line(offset), edits))

    if is_utf16:
        refuse("encoding", "refuses a file in UTF-16. Save it as UTF-8, with no byte-order mark.")
    elif data.startswith(codecs.BOM_UTF8):
        refuse("encoding", rf"refuses a byte-order mark. Run: sed -i '1s/^\xef\xbb\xbf//' {name}")
    if "\r\n" in text:
        refuse("line-ends", rf"refuses Windows line ends. Run: sed -i 's/\r$//' {name}", text.index("\r\n"))
        text = text.replace("\r\n", "\n")
    elif "\r" in text and "\n" not in text.rstrip():
        refuse("line-ends", rf"reads carriage returns as one long line. Run: sed -i 's/\r/\n/g' {name}")
        text = text.replace("\r", "\n")
    if not text.startswith("#!"):
        refuse("shebang", "refuses a script that does not begin with #!.", 0, Edit(1, None, "#!/bin/bash"))
    return ScriptText(text), findings
