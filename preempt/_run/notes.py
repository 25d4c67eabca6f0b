"""Notes of a job's unfinished runs, kept outside their folders, so that a restart can miss a folder.

They are in the job's folder. That may vanish along with the run's, so a batch job has a copy in the user's
home. No job depends on either place: a note that cannot be written or read in time is left out.
"""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from preempt._context import RunContext
from preempt._run import run_dir
from preempt._run.files import read_json, write_json
from preempt._scheduler import Job
from preempt._threads import Timebox

_T = TypeVar("_T")
_PREFIX = ".stopped-"  # Version 0.1 wrote them only at a stop.
_KEPT_S = 180 * 86400  # A job that is cancelled never removes its note.
_job_disk, _home_disk = Timebox(), Timebox(0.5)


@dataclasses.dataclass(frozen=True)
class Note:
    dir: Path
    script: str | None
    holds_work: bool
    """The guard saves this run's work in `dir`. A script that saves by itself can do without the folder."""
    failed: bool


def write(folder: Path, job: Job | None, *, holds_work: bool) -> None:
    def work(stem: Path) -> None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        note = {"dir": str(folder), "script": run_dir.script(), "holds_work": holds_work}
        write_json(_path(stem, folder), note)
        for path in stem.parent.glob("job-*.note"):
            if time.time() - path.stat().st_mtime > _KEPT_S:
                path.unlink()

    _in_both_places(job, work)


def mark_failed(folder: Path, job: Job | None) -> None:
    def work(stem: Path) -> None:
        if note := read_json(_path(stem, folder)):
            write_json(_path(stem, folder), {**note, "failed": True})

    _in_both_places(job, work)


def remove(folder: Path, job: Job | None) -> None:
    _in_both_places(job, lambda stem: _path(stem, folder).unlink())


def read(job: Job | None) -> list[Note]:
    found = _in_both_places(job, lambda stem: list(map(read_json, sorted(stem.parent.glob(f"{stem.name}*")))))
    # The job's own folder has the last word.
    by_dir = {note["dir"]: note for each in reversed(found) for note in each or () if note and "dir" in note}
    return [
        Note(Path(folder), note.get("script"), note.get("holds_work", False), note.get("failed", False))
        for folder, note in by_dir.items()
    ]


def _in_both_places(job: Job | None, work: Callable[[Path], _T]) -> list[_T | None]:
    """Calls `work` with how the paths of this job's notes begin: in its folder, and then in the home."""
    if (root := run_dir.job_folder(job)) is None:
        return []
    results = [_job_disk.run(lambda: work((run_dir.job_folder_in_use(job) or root) / _PREFIX))]
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if job is not None and not RunContext.current().root and os.path.isabs(home):
        # The id alone would do, except that clusters share homes.
        stem = Path(home, "preempt", f"job-{run_dir.tidy(job.id)}-{run_dir.tag(job.submit_dir)}-")
        results.append(_home_disk.run(lambda: work(stem)))
    return results


def _path(stem: Path, folder: Path) -> Path:
    return Path(f"{stem}{run_dir.tag(folder)}.note")
