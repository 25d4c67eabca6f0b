"""The finished marker, which tells a job that Slurm has started once more from one that has more to do."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from preempt._run.files import read_json, write_json

FILE = "finished.json"


@dataclasses.dataclass(frozen=True)
class Start:
    key: str | None
    """The same for all starts that one submission leads to. None if nothing will start it again."""
    number: str
    """Differs between those starts."""

    def follows(self, earlier: Start) -> bool:
        """Whether this is the same job, running once more. A new job may go on training."""
        return self.key is not None and self.key == earlier.key and self.number != earlier.number


def write(run_dir: Path, start: Start, step: int) -> None:
    write_json(run_dir / FILE, {"format": 1, **vars(start), "step": step}, durable=True)


def read(run_dir: Path) -> tuple[Start, int] | None:
    """The start that finished the run, and its step."""
    data = read_json(run_dir / FILE) or {}
    return (Start(data["key"], data["number"]), data["step"]) if data.keys() >= {"key", "number"} else None


def remove(run_dir: Path) -> None:
    if read(run_dir) is not None:  # Else the file is the user's.
        (run_dir / FILE).unlink()
