"""Finds out how long the job's saves take, from the records of its earlier runs."""

from __future__ import annotations

import dataclasses
import glob
import math
import re
from pathlib import Path

from preempt._job.state import identity
from preempt._run import record
from preempt.errors import PreemptError

_RECENT_SAVES = 10
"""Only this many of a run's latest saves count, since the model or the file system may have changed."""
_MAX_DEPTH = 3
_HOME = re.compile(r"^(~|\$HOME|\$\{HOME\})/")
_VARIABLE = re.compile(r"\$\{[^}]*\}|\$\(\w*\)|\$\w+")


@dataclasses.dataclass(frozen=True)
class PastSave:
    """The time that one save took, and the run that made it."""

    seconds: float
    run_dir: Path


def slowest_in_folder(folder: Path) -> PastSave | None:
    """Return the slowest recent save of a run, or of the runs in a job's or a sweep's folder."""
    runs = []
    for depth in range(_MAX_DEPTH + 1):
        runs += [path.parent for path in folder.glob("*/" * depth + record.FILE)]
    if not runs:
        raise PreemptError(
            f"--run-dir {folder} holds no {record.FILE}. Name the folder of a run that started."
        )
    return _slowest_save(runs)


def slowest_of_latest_job(job_name: str, folder: str, work_dir: Path) -> PastSave | None:
    """Return the slowest recent save of the script's latest job that has saved.

    `folder` is the option `dir` as the script writes it, with its variables. It is empty for the default
    folder.
    """
    if folder:
        jobs = [[run] for run in _runs_that_match(folder, work_dir)]
    else:
        jobs = _jobs_in_default_folder(job_name)
    for runs in sorted(jobs, key=_time_of_last_write, reverse=True):
        save = _slowest_save(runs)
        if save is not None:
            return save
    return None


def _runs_that_match(folder: str, work_dir: Path) -> list[Path]:
    """Return the runs in all folders that `folder` could be, with any values for its variables."""
    fixed_parts = _VARIABLE.split(_HOME.sub("~/", folder))
    if not fixed_parts[0]:
        return []  # The path begins with a variable, so the folder could be anywhere.
    pattern = "*".join(map(glob.escape, fixed_parts))
    if pattern.startswith("~/"):
        pattern = glob.escape(str(Path.home())) + pattern[1:]
    # A run is in that folder itself, or one level below it if the guard has a `name`.
    records = glob.glob(f"{pattern}/{record.FILE}", root_dir=work_dir)
    records += glob.glob(f"{pattern}/*/{record.FILE}", root_dir=work_dir)
    return [(work_dir / path).parent for path in records]


def _jobs_in_default_folder(job_name: str) -> list[list[Path]]:
    """Return the runs of each earlier job of this name."""
    name_and_id = re.escape(identity.folder_prefix(job_name)) + r"[\d_]+"
    jobs = []
    for job in Path(identity.RUNS).glob("*"):
        if re.fullmatch(name_and_id, job.name):
            runs = [path.parent for path in job.glob(f"*/{record.FILE}")]
            if runs:
                jobs.append(runs)
    return jobs


def _time_of_last_write(runs: list[Path]) -> float:
    return max((run / record.FILE).stat().st_mtime for run in runs)


def _slowest_save(runs: list[Path]) -> PastSave | None:
    """Return the slowest of the latest saves of these runs, or None if they have not saved."""
    saves = []
    for run in runs:
        events = [event for event in record.read(run) if event.get("event") == "save"]
        for event in events[-_RECENT_SAVES:]:
            # We count from the signal if there was one, because the step in progress uses up grace time too.
            seconds = event.get("signal_to_saved_s") or event.get("seconds")
            if isinstance(seconds, int | float) and math.isfinite(seconds):
                saves.append(PastSave(seconds, run))
    return max(saves, key=lambda save: save.seconds, default=None)
