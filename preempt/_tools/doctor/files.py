"""Finds and reads the files that a batch script names, such as its Python file or a file that it sources."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from preempt._tools.doctor.source import MAX_BYTES
from preempt.errors import PreemptError

_MAX_TOTAL_TEXT = 8 * MAX_BYTES
"""A limit on all the text that we go through, since a short script can use a long value very often."""


@dataclasses.dataclass(frozen=True)
class NamedFile:
    """A file that the script names, with its contents."""

    path: Path
    text: str


class ScriptFiles:
    """Reads each file once.

    `work_dir` is the folder in which the job starts, and `script_dir` the script's.
    """

    def __init__(self, work_dir: Path, script_dir: Path) -> None:
        self.written: set[str] = set()
        """The names of the files that the script writes. What they hold now is not what the job will read."""
        self.guessed: set[Path] = set()
        """The files that we have found, but not in a folder where the job is sure to look for them."""
        self._work_dir = work_dir
        self._script_dir = script_dir
        self._cache: dict[Path, NamedFile | None] = {}
        self._total_text = 0

    def count_text(self, characters: int) -> None:
        """Note that we have gone through this much more text. Raise `PreemptError` once it is too much."""
        self._total_text += characters
        if self._total_text > _MAX_TOTAL_TEXT:
            raise PreemptError(
                f"with its variables and the files that it names, the script is over {_MAX_TOTAL_TEXT >> 20} "
                "MiB long. Check a shorter script with the same kind of lines."
            )

    def find(self, name: str, folder: str) -> NamedFile | None:
        """Return the file that a command in `folder` means by this name, or None if we have none."""
        has_unknown_variable = "$" in name
        if has_unknown_variable or os.path.basename(name) in self.written:
            return None
        name = os.path.expanduser(name)
        file = self.read(Path(folder, name))
        if file is not None:
            return file
        if os.path.isdir(folder) and os.path.realpath(folder) != os.path.realpath(self._work_dir):
            return (
                None  # The script has changed to another folder that we can see, and the file is not there.
            )

        # We do not know the folder, or the user has run the doctor elsewhere than they submit. So we guess.
        file = self.read(self._work_dir / name) or self.read(self._script_dir / name)
        if file is not None:
            self.guessed.add(file.path)
        return file

    def read(self, path: Path) -> NamedFile | None:
        """Return the file at this path, or None if it is missing, unreadable or too long."""
        if path not in self._cache:
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
            if is_readable and path.stat().st_size <= MAX_BYTES:
                self._cache[path] = NamedFile(path, path.read_bytes().decode(errors="surrogateescape"))
            else:
                self._cache[path] = None
        return self._cache[path]
