"""Keeps backups of the trainer's files that our newest checkpoint refers to, such as the best model.

A trainer deletes or overwrites its best model when it finds a better one. If the job is then killed, it
resumes from a checkpoint that still names the old file. On a GPU the lost steps may well give other scores
the second time, so that the old file remains the best one.

So each such file gets an id, which our checkpoint stores. Before the file is deleted or overwritten, it is
renamed to that id, in a hidden folder beside it. This backup is deleted once a later checkpoint is committed.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from preempt._training.attempt import Attempt
from preempt._training.observers import Observer
from preempt.integrations._notes import read_note, write_note

NOTE = "spare-files.json"
"""Lists the hidden folders, so that a later attempt can clean them up."""


class FileBackups(Observer):
    """The backups of one run. Every rank may have one of these, but only rank 0 gives ids to files.

    Paths are absolute. A "file" may also be a folder, as a sharded checkpoint is.
    """

    def __init__(self, attempt: Attempt, saved_ids: Iterable[str], prefix: str = ".") -> None:
        """`saved_ids` are from the checkpoint that was loaded. `prefix` begins the hidden folders' names."""
        self._run_dir = attempt.dir
        self._folder_name = f"{prefix}preempt-{attempt.run.run_id}"
        self._ids: dict[Path, str] = {}
        self._committed_ids = set(saved_ids)
        """The ids in the newest committed checkpoint."""
        self._latest_ids = self._committed_ids
        """The ids in the latest save, which may still be running in the background."""
        self._folders: set[str] = set()
        if attempt.rank == 0:
            self._folders.update(read_note(self._run_dir / NOTE).get("folders", ()))
        attempt.observe(self)

    def begin_save(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Note that the save under way refers to these files, and return their ids for it to store."""
        self.prune()
        ids = {path: self.identify(path) for path in paths}
        self._latest_ids = set(ids.values())
        return ids

    def on_saved(self) -> None:
        self._committed_ids = self._latest_ids

    def identify(self, path: Path, saved_id: str | None = None) -> str:
        """Return the id of the file at `path`. If it has none yet, it gets `saved_id`, or else a new one."""
        return self._ids.setdefault(path, saved_id or os.urandom(6).hex())

    def find(self, path: Path, saved_id: str | None) -> Path | None:
        """Return where the file is now that was at `path` at the time of the save, or None if it is gone."""
        if saved_id:
            backup = self._backup_path(path, saved_id)
            if backup.exists():
                return backup
        return path if path.exists() else None

    def set_aside(self, path: Path) -> Path | None:
        """Call this before a file is deleted or overwritten. Returns its backup, if it needs one."""
        self.prune()
        if path not in self._ids or not path.exists():
            return None
        backup = self._prepare_backup(path)
        del self._ids[path]
        return path.rename(backup)

    def link_now(self, path: Path) -> None:
        """Back up a folder in advance, for a trainer that deletes it without calling any hook.

        This uses hard links, and does nothing where those fail. A copy would delay a stop.
        """
        with contextlib.suppress(OSError):
            backup = self._prepare_backup(path)
            if not backup.exists():
                staged = backup.with_suffix(".partial")
                shutil.copytree(path, staged, copy_function=os.link)
                staged.rename(backup)

    def put_back(self, backup: Path, path: Path) -> None:
        """Undo `set_aside`, after the file that was to replace the old one could not be written."""
        remove(path)
        backup.rename(path)
        self.identify(path, backup.name)

    def prune(self) -> None:
        """Delete the backups that neither the newest checkpoint nor a save under way refers to."""
        needed = self._committed_ids | self._latest_ids
        for folder in map(Path, self._folders):
            with contextlib.suppress(OSError):  # The folder is gone already, or has backups that are needed.
                for backup in folder.iterdir():
                    if backup.name not in needed:
                        remove(backup)
                folder.rmdir()

    def _prepare_backup(self, path: Path) -> Path:
        """Note and make the hidden folder, and return the path that the file's backup has in it."""
        backup = self._backup_path(path, self._ids[path])
        self._folders.add(str(backup.parent))
        write_note(self._run_dir / NOTE, folders=sorted(self._folders))
        backup.parent.mkdir(exist_ok=True)
        return backup

    def _backup_path(self, path: Path, file_id: str) -> Path:
        return path.parent / self._folder_name / file_id


def link_or_copy(source: Path, target: Path) -> None:
    """Copy a file or folder, by hard links where that is possible. Files that `target` has already stay."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir(exist_ok=True)
        for part in source.iterdir():
            link_or_copy(part, target / part.name)
        return
    try:
        os.link(source, target)
    except OSError:
        if not target.exists():
            shutil.copy2(source, target)


def remove(path: Path) -> None:
    """Delete a file, a link or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
