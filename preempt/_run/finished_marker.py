"""The finished marker, which tells a job that Slurm has started once more from one that has more to do."""

from __future__ import annotations

import time
from pathlib import Path

from preempt._base.own_files import OwnJson
from preempt._job.state.start import Start

_FILE = OwnJson("finished.json", ("key", "number", "step"))


def write(run_dir: Path, start: Start, step: int) -> None:
    """Each start that passes over the finished run writes the marker anew, with the first one's time."""
    now = time.time()
    _FILE.write(run_dir, {**vars(start), "step": step, "at": finished_at(run_dir) or now, "written_at": now})


def read(run_dir: Path) -> tuple[Start, int] | None:
    """The start that finished the run, and its step."""
    data = _FILE.read(run_dir)
    return (Start(data["key"], data["number"]), data["step"]) if data else None


def finished_at(run_dir: Path) -> float | None:
    data = _FILE.read(run_dir)
    return None if data is None else float(data.get("at") or _FILE.path(run_dir).stat().st_mtime)


def was_written_since(run_dir: Path, moment: float) -> bool:
    return bool((_FILE.read(run_dir) or {}).get("written_at", 0.0) >= moment)


def remove(run_dir: Path) -> None:
    _FILE.remove(run_dir)
