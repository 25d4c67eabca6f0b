"""The finished marker, which tells a job that Slurm has started once more from one that has more to do."""

from __future__ import annotations

from pathlib import Path

from preempt._run.own_files import OwnJson
from preempt._run.start import Start

_FILE = OwnJson("finished.json", ("key", "number", "step"))


def write(run_dir: Path, start: Start, step: int) -> None:
    _FILE.write(run_dir, {**vars(start), "step": step})


def read(run_dir: Path) -> tuple[Start, int] | None:
    """The start that finished the run, and its step."""
    data = _FILE.read(run_dir)
    return (Start(data["key"], data["number"]), data["step"]) if data else None


def written_at(run_dir: Path) -> float:
    return _FILE.path(run_dir).stat().st_mtime


def remove(run_dir: Path) -> None:
    _FILE.remove(run_dir)
