"""The file `finished.json`, which says that a run's training is over, and which start of which job ended it.

Slurm may start a job again after its training has finished, for example if it is preempted during a later
command. That job must not train any more. A new job in the same folder may, since the user may want more
epochs. The marker tells the two apart.
"""

from __future__ import annotations

import time
from pathlib import Path

from preempt._base.own_files import OwnJson
from preempt._job.state.start import Start

_FILE = OwnJson("finished.json", ("key", "number", "step"))


def write(run_dir: Path, start: Start, step: int) -> None:
    """Mark the run as finished at `step`.

    Each later start that passes over the finished run writes the marker again. `at` keeps the first time.
    """
    now = time.time()
    first_time = finished_at(run_dir) or now
    fields = {"key": start.key, "number": start.number, "step": step, "at": first_time, "written_at": now}
    _FILE.write(run_dir, fields)


def read(run_dir: Path) -> tuple[Start, int] | None:
    """Return the start that finished the run and the last step, or None if the run is not finished."""
    data = _FILE.read(run_dir)
    if data is None:
        return None
    return Start(data["key"], data["number"]), data["step"]


def finished_at(run_dir: Path) -> float | None:
    """Return the time at which the run finished, or None if it is not finished."""
    data = _FILE.read(run_dir)
    if data is None:
        return None
    # For a marker that has no time in it, we take the time of the file.
    return float(data.get("at") or _FILE.path(run_dir).stat().st_mtime)


def was_written_since(run_dir: Path, moment: float) -> bool:
    """Whether a training has finished this run, or has passed over it, since the time `moment`."""
    data = _FILE.read(run_dir) or {}
    return bool(data.get("written_at", 0.0) >= moment)


def remove(run_dir: Path) -> None:
    _FILE.remove(run_dir)
