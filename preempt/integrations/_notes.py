"""Small JSON files in a run's folder, which list the files that the run has written elsewhere.

A checkpoint cannot know what was written after it. So an attempt notes such files as it goes, and the
attempt that follows a kill reads the note to clean up.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from preempt._base.json_files import read_json, write_json


def read_note(path: Path) -> dict[str, Any]:
    """Return the note's fields, or an empty dict if there is no note for this folder."""
    note = read_json(path) or {}
    run_dir = os.path.realpath(path.parent)
    if note.get("run_dir", run_dir) != run_dir:
        return {}  # The run's folder is a copy, and the files that the note names belong to the original.
    return note


def write_note(path: Path, **fields: Any) -> None:
    """Replace the note. A failure is ignored: without the note, the next attempt only leaves files behind."""
    with contextlib.suppress(OSError):
        write_json(path, {"format": 1, "run_dir": os.path.realpath(path.parent), **fields})
