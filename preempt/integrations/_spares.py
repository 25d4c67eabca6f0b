"""Keeps the files of a trainer that our newest checkpoint refers to, such as that of the best model.

A trainer deletes or overwrites its best model when it finds a better one. If the job is then killed, it
resumes from a checkpoint that still names the old file. On a GPU the lost steps may well give other scores
the second time, so that the old file is the best for good.

So each such file has an id, which our checkpoint stores. Before the file goes, it is renamed to that id, in
a hidden folder beside it. This spare is deleted once a later checkpoint is committed.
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


class Spares(Observer):
    """Only rank 0 identifies files. Paths are absolute, and a "file" may be a checkpoint's folder."""

    def __init__(self, attempt: Attempt, saved_ids: Iterable[str], prefix: str = ".") -> None:
        self._run_dir, self._hidden_name = attempt.dir, f"{prefix}preempt-{attempt.run.run_id}"
        self._ids: dict[Path, str] = {}
        self._of_commit = self._of_latest_save = set(saved_ids)
        self._folders = set(read_note(self._run_dir / NOTE).get("folders", ()) if attempt.rank == 0 else ())
        attempt.observe(self)

    def begin_save(self, paths: Iterable[Path]) -> dict[Path, str]:
        """The ids of the files that the save under way refers to."""
        self.prune()
        ids = {path: self.identify(path) for path in paths}
        self._of_latest_save = set(ids.values())
        return ids

    def on_saved(self) -> None:
        self._of_commit = self._of_latest_save

    def identify(self, path: Path, saved_id: str | None = None) -> str:
        return self._ids.setdefault(path, saved_id or os.urandom(6).hex())

    def find(self, path: Path, saved_id: str | None) -> Path | None:
        """Where the file is now that was at `path` at the time of the save."""
        places = [self._spare(path, saved_id), path] if saved_id else [path]
        return next((place for place in places if place.exists()), None)

    def set_aside(self, path: Path) -> Path | None:
        """Call this before a file is deleted or overwritten. Returns its spare, if it needs one."""
        self.prune()
        if path not in self._ids or not path.exists():
            return None
        spare = self._make_room(path)
        del self._ids[path]
        return path.rename(spare)

    def link_now(self, path: Path) -> None:
        """For a folder that goes without notice. Only hard links will do, since a copy would delay a stop."""
        with contextlib.suppress(OSError):
            spare = self._make_room(path)
            if not spare.exists():
                staged = spare.with_suffix(".partial")
                shutil.copytree(path, staged, copy_function=os.link)
                staged.rename(spare)

    def put_back(self, spare: Path, path: Path) -> None:
        """The file that was to replace it could not be written."""
        remove(path)
        self.identify(spare.rename(path), spare.name)

    def prune(self) -> None:
        needed = self._of_commit | self._of_latest_save
        for folder in map(Path, self._folders):
            with contextlib.suppress(OSError):  # The folder is gone already, or has spares that are needed.
                for spare in folder.iterdir():
                    if spare.name not in needed:
                        remove(spare)
                folder.rmdir()

    def _make_room(self, path: Path) -> Path:
        spare = self._spare(path, self._ids[path])
        self._folders.add(str(spare.parent))
        write_note(self._run_dir / NOTE, folders=sorted(self._folders))
        spare.parent.mkdir(exist_ok=True)
        return spare

    def _spare(self, path: Path, file_id: str) -> Path:
        return path.parent / self._hidden_name / file_id


def duplicate(source: Path, target: Path) -> None:
    """By hard links, where the file system allows them. The parts that `target` has already stay."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir(exist_ok=True)
        for part in source.iterdir():
            duplicate(part, target / part.name)
        return
    try:
        os.link(source, target)
    except OSError:
        if not target.exists():
            shutil.copy2(source, target)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
