"""Puts the files of TensorBoard and `CSVLogger` back as they were at a save, so they have each step once.

A *snapshot* has the sizes of TensorBoard's event files, which only grow, and the whole text of each CSV
table, which is rewritten when it gains a column. Each checkpoint stores a snapshot. An attempt also notes one
as it begins, in case it is killed before its first save.

TensorBoard's own `purge_step` is not enough. It cannot tell what was logged before a save from what was
logged after it at the same step, such as a validation. Scripts that read the event files ignore it too.

Other runs may share a folder. The name of an event file has the host and the id of the process that wrote
it. So we note these for each attempt, and touch no other file.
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

LogSnapshot = dict[str, Any]
"""Has the event files' `sizes` by path, and the texts of the CSV `tables` by name."""
EventWriter = list[Any]
"""One process that writes event files: their folder, the host and process id as they appear in the files'
names, and the time at which the process began. It is a list, so that it equals what JSON gives back."""


class LogFiles:
    """The log files of one training. Only rank 0 has one of these.

    Make it before the trainer logs anything of this training. Then call `watch` and `begin` as training
    starts, `snapshot` for each save, and `finish` at the end.
    """

    def __init__(self, attempt: Attempt, known_event_folders: Iterable[str]) -> None:
        self._attempt = attempt
        self._note_path = attempt.dir / NOTE
        self._sizes_at_start = _event_file_sizes(_own_writers(known_event_folders))
        """What this process had logged before this training, which must stay."""
        self._writers: list[EventWriter] = []
        self._table_paths: dict[str, str] = {}

    def watch(self, event_folders: Iterable[str], tables: dict[str, str]) -> None:
        """Name the logs. `tables` has the path of each CSV file, by a name that all attempts agree on."""
        self._writers = _own_writers(event_folders)
        self._table_paths = {
            name: os.path.realpath(path) for name, path in tables.items() if "://" not in path
        }

    def snapshot(self) -> LogSnapshot:
        """Return the state of the logs, for a checkpoint. Flush the loggers first."""
        return {"sizes": _event_file_sizes(self._writers), "tables": self._read_tables()}

    def begin(self, step: int, saved: LogSnapshot | None, *, final: bool, **more: Any) -> None:
        """Drop what was logged beyond the place from which training goes on. Close the event files first.

        Args:
            step: The step from which training goes on.
            saved: The snapshot in the checkpoint that was loaded, if there is one.
            final: Whether that checkpoint is a final one. The script may have logged its test after it, and
                that must stay.
            **more: Further fields for the note.
        """
        note = self._note_of_earlier_attempt(has_checkpoint=saved is not None)
        earlier_writers = note.get("writers", [])
        sizes = self._sizes_at_start
        if saved is not None and not final:
            sizes = saved["sizes"]
            # Our own files are cut too, since this process has logged some things again on its way here.
            _truncate_event_files([*earlier_writers, *self._writers], sizes)
            self._restore_tables(saved["tables"])
        elif note.get("step") == step:
            # An earlier attempt began at this step, and was killed before it saved.
            sizes = sizes | note["start"]["sizes"]
            _truncate_event_files(earlier_writers, note["start"]["sizes"])
            if saved is not None:
                self._restore_tables(note["start"]["tables"])
        else:
            # No steps were lost. Only a table that is missing here is taken from the checkpoint.
            note = {}
            earlier_writers = []
            if saved is not None:
                self._restore_tables(saved["tables"] | self._read_tables())

        for name, old_path in note.get("tables", {}).items():
            has_moved = self._table_paths.get(name, old_path) != old_path
            if has_moved:  # The table is in this attempt's folder now.
                Path(old_path).unlink(missing_ok=True)
        self._writers += [writer for writer in earlier_writers if writer not in self._writers]

        has_logs = bool(self._writers or self._table_paths)
        if has_logs and not self._attempt.finished:
            start = {"sizes": sizes, "tables": self._read_tables()}
            write_note(
                self._note_path,
                step=step,
                start=start,
                writers=self._writers,
                tables=self._table_paths,
                **more,
            )

    def finish(self) -> None:
        """Call this when training has finished, so that a later attempt keeps what is logged from now on."""
        self._note_path.unlink(missing_ok=True)

    def _note_of_earlier_attempt(self, *, has_checkpoint: bool) -> dict[str, Any]:
        """Return what the earlier attempt noted as it began, as far as that concerns this one."""
        note = read_note(self._note_path)
        if has_checkpoint or self._attempt.run.requeues:
            return note
        # A new job starts over. Where it logs to another folder, the logs of the earlier job stay.
        our_folders = [writer[0] for writer in self._writers]
        in_our_folders = [writer for writer in note.get("writers", []) if writer[0] in our_folders]
        return {**note, "writers": in_our_folders, "tables": {}}

    def _read_tables(self) -> dict[str, str]:
        """Return the text of each table that exists. Latin-1 can turn any bytes into a text, and back."""
        paths = {name: Path(path) for name, path in self._table_paths.items()}
        return {name: path.read_bytes().decode("latin-1") for name, path in paths.items() if path.exists()}

    def _restore_tables(self, texts: dict[str, str]) -> None:
        """Give the tables these texts, and delete those that have none."""
        current = self._read_tables()
        for name, path in self._table_paths.items():
            if name not in texts:
                Path(path).unlink(missing_ok=True)
            elif texts[name] != current.get(name):
                Path(path).write_bytes(texts[name].encode("latin-1"))


def _own_writers(folders: Iterable[str]) -> list[EventWriter]:
    """Describe this process as the writer of each local folder."""
    host_and_pid = f".{socket.gethostname()}.{os.getpid()}."
    began_at = int(psutil.Process().create_time()) - _CLOCK_MARGIN_S  # An older process may have had our id.
    return [[os.path.realpath(folder), host_and_pid, began_at] for folder in folders if "://" not in folder]


def _event_file_sizes(writers: Iterable[EventWriter]) -> dict[str, int]:
    """Return the size of each event file that one of these processes has written, by its path."""
    sizes = {}
    for folder, host_and_pid, began_at in writers:
        # `add_scalars` makes subfolders.
        for path in (*Path(folder).glob(_EVENT_FILES), *Path(folder).glob(f"*/{_EVENT_FILES}")):
            if host_and_pid not in path.name:
                continue
            created_at = int(path.name.split(".")[3])
            if created_at >= began_at:
                sizes[str(path)] = path.stat().st_size
    return sizes


def _truncate_event_files(writers: Iterable[EventWriter], sizes: dict[str, int]) -> None:
    """Cut the files of these processes back to `sizes`, and delete those that are not listed there."""
    for path, size in _event_file_sizes(writers).items():
        with contextlib.suppress(OSError):  # A log that cannot be mended is no reason to give up the run.
            if path not in sizes:
                os.unlink(path)
            elif size > sizes[path]:
                os.truncate(path, sizes[path])
