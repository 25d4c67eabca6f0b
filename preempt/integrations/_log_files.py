"""The files of TensorBoard and `CSVLogger`, put back as they were at a save, so they have each step once.

A *snapshot* has the sizes of TensorBoard's event files, which only grow, and the whole text of each CSV
table, which is rewritten when it gains a column. Each checkpoint stores one. An attempt also notes one as it
begins, for the case that it is killed before its first save.

TensorBoard's own `purge_step` cannot tell what was logged before a save from what was logged after it at
the same step, such as a validation. Scripts that read the event files ignore it too.

Other runs may share a folder. The name of an event file has the host and the id of the process that wrote
it, so we note those of each attempt, and touch no other file.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from preempt._training.attempt import Attempt
from preempt.integrations._notes import read_note, write_note

NOTE = "log-files.json"
_EVENT_FILES = "events.out.tfevents.[0-9]*"
_CLOCK_MARGIN_S = 5
Snapshot = dict[str, Any]
Writer = list[Any]
"""A folder, the part of an event file's name that tells which process wrote it, and when that one began."""


class LogFiles:
    """For rank 0. Make it before the trainer logs anything of this training."""

    def __init__(self, attempt: Attempt, known_event_folders: Iterable[str]) -> None:
        self._attempt, self._note_path = attempt, attempt.dir / NOTE
        self._sizes_at_start = _sizes(_own_writers(known_event_folders))
        self._writers: list[Writer] = []
        self._tables: dict[str, str] = {}

    def watch(self, event_folders: Iterable[str], tables: dict[str, str]) -> None:
        """`tables` has the path of each CSV file, by a name that is the same in all attempts."""
        self._writers = _own_writers(event_folders)
        self._tables = {name: os.path.realpath(path) for name, path in tables.items() if "://" not in path}

    def snapshot(self) -> Snapshot:
        """Flush the loggers first."""
        return {"sizes": _sizes(self._writers), "tables": self._texts()}

    def begin(self, step: int, saved: Snapshot | None, *, final: bool, **more: Any) -> None:
        """Drop what was logged beyond the place at `step`, from which training goes on.

        Close the event files first. `saved` is the snapshot of the checkpoint that was loaded, if there is
        one. After a `final` checkpoint the script may have logged its test, which stays. `more` is noted.
        """
        note = self._note_of_earlier_attempt(has_checkpoint=saved is not None)
        earlier, sizes = note.get("writers", []), self._sizes_at_start
        if saved is not None and not final:
            sizes = saved["sizes"]
            _cut_back([*earlier, *self._writers], sizes)  # On its way back, this process has repeated itself.
            self._put_tables_back(saved["tables"])
        elif note.get("step") == step:
            sizes = sizes | note["start"]["sizes"]
            _cut_back(earlier, note["start"]["sizes"])
            if saved is not None:
                self._put_tables_back(note["start"]["tables"])
        else:
            note, earlier = {}, []
            if saved is not None:
                self._put_tables_back(saved["tables"] | self._texts())
        for name, path in note.get("tables", {}).items():
            if self._tables.get(name, path) != path:  # The table has moved to this attempt's folder.
                Path(path).unlink(missing_ok=True)
        self._writers += [each for each in earlier if each not in self._writers]
        if (self._writers or self._tables) and not self._attempt.finished:
            start = {"sizes": sizes, "tables": self._texts()}
            write_note(
                self._note_path, step=step, start=start, writers=self._writers, tables=self._tables, **more
            )

    def finish(self) -> None:
        """Training has finished, so what this process logs from now on is no lost step."""
        self._note_path.unlink(missing_ok=True)

    def _note_of_earlier_attempt(self, *, has_checkpoint: bool) -> dict[str, Any]:
        note = read_note(self._note_path)
        if has_checkpoint or self._attempt.run.requeues:
            return note
        # A new job starts over. Where it logs to another folder, the logs of the earlier job stay.
        folders = [each[0] for each in self._writers]
        return {
            **note,
            "writers": [each for each in note.get("writers", []) if each[0] in folders],
            "tables": {},
        }

    def _texts(self) -> dict[str, str]:
        """Latin-1 turns any bytes into a text, and back."""
        tables = {name: Path(path) for name, path in self._tables.items()}
        return {name: path.read_bytes().decode("latin-1") for name, path in tables.items() if path.exists()}

    def _put_tables_back(self, texts: dict[str, str]) -> None:
        now = self._texts()
        for name, path in self._tables.items():
            if name not in texts:
                Path(path).unlink(missing_ok=True)
            elif texts[name] != now.get(name):
                Path(path).write_bytes(texts[name].encode("latin-1"))


def _own_writers(folders: Iterable[str]) -> list[Writer]:
    mark = f".{socket.gethostname()}.{os.getpid()}."
    began_at = int(psutil.Process().create_time()) - _CLOCK_MARGIN_S  # An older process may have had our id.
    return [[os.path.realpath(folder), mark, began_at] for folder in folders if "://" not in folder]


def _sizes(writers: Iterable[Writer]) -> dict[str, int]:
    return {
        str(path): path.stat().st_size
        for folder, mark, began_at in writers
        for pattern in (_EVENT_FILES, f"*/{_EVENT_FILES}")  # `add_scalars` makes subfolders.
        for path in Path(folder).glob(pattern)
        if mark in path.name and int(path.name.split(".")[3]) >= began_at
    }


def _cut_back(writers: Iterable[Writer], sizes: dict[str, int]) -> None:
    for path, size in _sizes(writers).items():
        with contextlib.suppress(OSError):  # A log that cannot be mended is no reason to give up the run.
            if path not in sizes:
                os.unlink(path)
            elif size > sizes[path]:
                os.truncate(path, sizes[path])
