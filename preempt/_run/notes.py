"""Notes of a job's unfinished runs, kept outside their folders, so that a restart can miss a folder.

A stop leaves one in the job's folder. Slurm may also kill a job outright, and the job's folder may vanish
along with the run's. So under Slurm the first step leaves another in the user's home.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from pathlib import Path

from preempt._context import RunContext
from preempt._run import run_dir
from preempt._run.files import read_json, write_json
from preempt._scheduler import Job

_STOPPED = ".stopped-"
_KEPT_S = 180 * 86400  # A job that is cancelled never removes its note.


@dataclasses.dataclass(frozen=True)
class Note:
    dir: Path
    script: str | None
    holds_work: bool
    """The guard saves this run's work in `dir`. A script that saves by itself can do without the folder."""
    failed: bool


def write_at_stop(folder: Path, job: Job | None, *, holds_work: bool) -> None:
    if root := run_dir.job_folder_in_use(job):
        _write(root / f"{_STOPPED}{run_dir.tag(folder)}", folder, holds_work)


def write_at_first_step(folder: Path, job: Job | None) -> None:
    if (stem := _stem_in_home(job)) and job and job.is_batch():
        _write(Path(f"{stem}{run_dir.tag(folder)}"), folder, True)
        with contextlib.suppress(OSError):
            for path in stem.parent.glob("job-*"):
                if time.time() - path.stat().st_mtime > _KEPT_S:
                    path.unlink()


def mark_failed(folder: Path, job: Job | None) -> None:
    for stem in _stems(job):
        if note := read_json(path := Path(f"{stem}{run_dir.tag(folder)}")):
            with contextlib.suppress(OSError):
                write_json(path, {**note, "failed": True})


def remove(folder: Path, job: Job | None) -> None:
    for stem in _stems(job):
        with contextlib.suppress(OSError):
            os.unlink(f"{stem}{run_dir.tag(folder)}")


def read(job: Job | None) -> list[Note]:
    found = (read_json(path) for stem in _stems(job) for path in sorted(stem.parent.glob(f"{stem.name}*")))
    return [
        Note(Path(note["dir"]), note.get("script"), note.get("holds_work", False), note.get("failed", False))
        for note in found
        if note and "dir" in note
    ]


def _stems(job: Job | None) -> list[Path]:
    root = run_dir.job_folder_in_use(job)
    return [stem for stem in (root and root / _STOPPED, _stem_in_home(job)) if stem]


def _stem_in_home(job: Job | None) -> Path | None:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if job is None or RunContext.current().root or not os.path.isabs(home):
        return None
    # The id alone would do, except that clusters share homes.
    return Path(home, "preempt", f"job-{run_dir.tidy(job.id)}-{run_dir.tag(job.submit_dir)}-")


def _write(path: Path, folder: Path, holds_work: bool) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"dir": str(folder), "script": run_dir.script(), "holds_work": holds_work})
