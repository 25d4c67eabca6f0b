"""The finished marker, which tells a job that Slurm has started once more from one that has more to do."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from preempt._run.own_files import OwnJson

_FILE = OwnJson("finished.json", ("key", "number", "step"))


@dataclasses.dataclass(frozen=True)
class Start:
    key: str | None
    """The same for all starts that one submission leads to. None if nothing will start it again."""
    number: str
    """Differs between those starts."""

    @property
    def is_first(self) -> bool:
        return not self.number.strip("0.")

    def follows(self, earlier: Start) -> bool:
        """Whether this is the same job, running once more. A new job may go on training."""
        return self.key is not None and self.key == earlier.key and self.number != earlier.number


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
