"""How long the job's saves have taken, from the records of its runs."""

from __future__ import annotations

import dataclasses
import glob
import math
import re
from pathlib import Path

from preempt._job.state import run_dir
from preempt._run import record
from preempt.errors import PreemptError

_RECENT = 10


@dataclasses.dataclass(frozen=True)
class PastSave:
    seconds: float
    run_dir: Path


def in_folder(folder: Path) -> PastSave | None:
    """The slowest recent save of a run, or of the runs in a job's or a sweep's folder."""
    runs = [path.parent for depth in range(4) for path in folder.glob("*/" * depth + record.FILE)]
    if not runs:
        raise PreemptError(
            f"--run-dir {folder} holds no {record.FILE}. Name the folder of a run that started."
        )
    return _slowest(runs)


def of_job(name: str, folder: str | None, work_dir: Path) -> PastSave | None:
    """The slowest recent save of the script's latest job that has saved.

    `folder` is the run's folder as the script writes it, variables included. None is the default folder.
    """
    if folder:
        parts = re.split(r"\$\{[^}]*\}|\$\(\w*\)|\$\w+", re.sub(r"^(~|\$HOME|\$\{HOME\})/", "~/", folder))
        if not parts[0]:
            return None  # It could be anywhere.
        pattern = "*".join(map(glob.escape, parts))
        pattern = glob.escape(str(Path.home())) + pattern[1:] if pattern.startswith("~/") else pattern
        found = [
            path
            for name_level in ("", "*/")
            for path in glob.glob(f"{pattern}/{name_level}{record.FILE}", root_dir=work_dir)
        ]
        jobs = [[(work_dir / path).parent] for path in found]
    else:
        pattern = re.escape(run_dir.folder_prefix(name)) + r"[\d_]+"
        ours = (job for job in Path(run_dir.RUNS).glob("*") if re.fullmatch(pattern, job.name))
        jobs = [runs for job in ours if (runs := [path.parent for path in job.glob(f"*/{record.FILE}")])]
    jobs.sort(key=lambda runs: max((run / record.FILE).stat().st_mtime for run in runs), reverse=True)
    return next(filter(None, map(_slowest, jobs)), None)


def _slowest(runs: list[Path]) -> PastSave | None:
    saves = [
        PastSave(seconds, run)
        for run in runs
        for event in [event for event in record.read(run) if event.get("event") == "save"][-_RECENT:]
        # From the signal, where there was one: the step in flight uses up grace time too.
        if isinstance(seconds := event.get("signal_to_saved_s") or event.get("seconds"), int | float)
        and math.isfinite(seconds)
    ]
    return max(saves, key=lambda save: save.seconds, default=None)
