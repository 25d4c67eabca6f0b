"""Reads a script and the files that it names, and turns changes to its text into edits of whole lines."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import re
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

from preempt._doctor.report import Edit, Finding, TextChange
from preempt.errors import PreemptError

_MAX_BYTES = 4 << 20  # Slurm's own limit, unless the site changes it.


@dataclasses.dataclass(frozen=True)
class ScriptText:
    text: str

    def line(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def line_start(self, offset: int) -> int:
        return self.text.rfind("\n", 0, offset) + 1

    def line_end(self, offset: int) -> int:
        return offset + len(self.text[offset:].partition("\n")[0])

    def changed(self, changes: Iterable[TextChange], start: int = 0, end: int | None = None) -> str:
        """The text, or the stretch of it that holds all `changes`, once they are made."""
        text = ""
        for change in sorted(set(changes)):
            text += self.text[start : change.start]
            if change.adds_line:
                text += "\n" * (text[-1:] not in ("", "\n")) + change.new + "\n"
            else:
                text += change.new
            start = max(start, change.end)
        return text + self.text[start:end]

    def edits(self, changes: Iterable[TextChange], among: Iterable[TextChange]) -> tuple[Edit, ...]:
        """`changes` as edits of whole lines. Each also holds those `among` all that touch the same line."""
        edits = []
        for change in changes:
            line = self.line(change.start)
            if change.adds_line:
                after_last = change.start == len(self.text) and self.text[-1:] not in ("", "\n")
                edits.append(Edit(line + after_last, None, change.new))
                continue
            fellows = [one for one in among if not one.adds_line and self.line(one.start) == line]
            start, end = self.line_start(change.start), self.line_end(max(one.end for one in fellows))
            edits.append(Edit(line, self.text[start:end], self.changed(fellows, start, end) or None))
        return tuple(dict.fromkeys(edits))


@dataclasses.dataclass
class Files:
    """Reads the files that a script names, which are looked for in `folders` and then on PATH."""

    folders: list[Path]
    _texts: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def read(self, name: str) -> str | None:
        if name not in self._texts:
            self._texts[name] = self._read(re.sub(r"^\$\{?(SLURM_SUBMIT_DIR|PWD)\}?/", "", name))
        return self._texts[name]

    def interpreter(self, name: str) -> str:
        """The program that a file's first line names, or nothing."""
        found = re.match(r"#! *(?:\S*/env +)?(?:\S*/)?(\S+)", self.read(name) or "")
        return found[1] if found else ""

    def _read(self, name: str) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            for path in [*(folder / name for folder in self.folders), Path(shutil.which(name) or "")]:
                if path.is_file() and path.stat().st_size < 1 << 20:
                    return path.read_text(errors="replace")
        return None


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

    def refuse(code: str, why: str, offset: int = 0, *changes: TextChange) -> None:
        findings.append(Finding("error", code, f"sbatch {why}", ScriptText(text).line(offset), changes))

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
        refuse(
            "shebang", "refuses a script that does not begin with #!.", 0, TextChange.line(0, "#!/bin/bash")
        )
    return ScriptText(text), findings
