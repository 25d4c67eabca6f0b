"""Notes in a run's folder about files outside it, for the attempt that follows a kill."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from preempt._base.json_files import read_json, write_json


def read_note(path: Path) -> dict[str, Any]:
    """Empty if the run's folder is a copy, since the files that the note names are the original's."""
    note, here = read_json(path) or {}, os.path.realpath(path.parent)
    return note if note.get("run_dir", here) == here else {}


def write_note(path: Path, **fields: Any) -> None:
    with contextlib.suppress(OSError):  # Without it, the next attempt only leaves some files behind.
        write_json(path, {"format": 1, "run_dir": os.path.realpath(path.parent), **fields})
