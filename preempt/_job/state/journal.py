"""The job's journal: what its processes tell each other, and its later starts, through the shared disk.

An entry is one line of JSON. Each process appends to a file of its own, because appends from several NFS
clients are not atomic. `job_history.py` says what the entries mean.

A journal has up to three places. An entry goes to the first place that takes it, and readers look in all
of them. No job depends on any: a place that is full or stalled is passed over.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from preempt._base import process_info
from preempt._base.launch_context import RunContext
from preempt._base.scheduler import Job
from preempt._base.threads import Timebox
from preempt._base.waits import waits
from preempt._job.state import run_dir

Entry = dict[str, Any]

FOLDER = ".preempt-journal"
_SPARE_PLACE_S = 1.0
_KEPT_IN_HOME_S = 180 * 86400  # A job that is cancelled never removes its copy.
_NUMBER = re.compile(r"\d+(\.\d+(:\w+)?)+")
_disks: dict[Path, Timebox] = {}


class Journal:
    """Any thread may use it. Inside each place, every start of the Slurm job has a folder of its own."""

    def __init__(self, job: Job | None, run_folder: str | None = None, *, is_patient: bool = False) -> None:
        """With no Slurm and no launcher there is no job's folder, and the ranks use their `run_folder`.

        A journal that `is_patient` waits for a slow disk, so it must not be used on the way to a requeue.
        """
        self._job, self._home, self._is_patient = job, _place_in_home(job), is_patient
        self._start_folder = run_dir.start_name(job)
        self._places = [*_shared_places(job, run_folder), *([self._home] if self._home else [])]

    @property
    def has_a_place(self) -> bool:
        return bool(self._places)

    def add(self, event: str, *, meeting: str = "", **fields: Any) -> bool:
        """Append an entry, and return whether any place has taken it.

        The entries of a `meeting` lie apart, because every task writes one and only one task reads them.
        """
        return any(self._append(place, meeting, event, fields) for place in self._places)

    def add_with_copy(self, event: str, **fields: Any) -> None:
        """Append an entry that a later start must find even if the job's folder has vanished."""
        self.add(event, **fields)
        if self._home is not None:
            self._append(self._home, "", event, fields)

    def read(self, meeting: str = "") -> list[Entry]:
        """The entries of all starts."""
        return self._read(os.path.join("*", meeting, "*.jsonl"))

    def read_copy(self) -> list[Entry]:
        """The entries that `add_with_copy` has added since the last `remove_copy`."""
        return self._read("*/*.jsonl", [self._home] if self._home else [])

    def read_this_start(self, meeting: str = "") -> list[Entry]:
        return self._read(os.path.join(self._start_folder, meeting, "*.jsonl"))

    def remove_copy(self) -> None:
        """The job has no unfinished run, so the home folder need not remember it. Old copies go too."""

        def remove(home: Path) -> None:
            shutil.rmtree(home)
            for other in home.parent.glob("job-*.journal"):
                if time.time() - other.stat().st_mtime > _KEPT_IN_HOME_S:
                    shutil.rmtree(other)

        if self._home is not None and self._disk(self._places[0]).run(self._places[0].is_dir):
            self._disk(self._home).run(functools.partial(remove, self._home))

    def _append(self, place: Path, meeting: str, event: str, fields: dict[str, Any]) -> bool:
        start = run_dir.this_start(self._job).number
        entry = {"event": event, "at": time.time(), "job": self._start_folder, "start": start, **fields}
        path = place / self._start_folder / meeting / _file_of_process(os.getpid())

        def append() -> bool:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write(f"\n{json.dumps(entry)}")  # A full disk may have cut the line before this one.
            return True

        return bool(self._disk(place).run(append))

    def _read(self, pattern: str, places: list[Path] | None = None) -> list[Entry]:
        places = self._places if places is None else places
        found = (self._disk(place).run(functools.partial(_entries, place, pattern)) for place in places)
        return [entry for entries in found for entry in entries or ()]

    def _disk(self, place: Path) -> Timebox:
        if self._is_patient and place == self._places[0]:
            return Timebox(waits.shared_folder_s)
        return _disks.setdefault(place, Timebox(None if place == self._places[0] else _SPARE_PLACE_S))


@functools.cache
def _file_of_process(pid: int) -> str:
    return f"{run_dir.tidy(process_info.host())}-{pid}-{os.urandom(2).hex()}.jsonl"  # Containers share pids.


def _entries(place: Path, pattern: str) -> list[Entry]:
    """Anything else in the folder, such as a stranger's file or a line that a kill cut short, is left out."""
    # NFS remembers that a name was missing, until the folder above it is listed.
    os.listdir(place if place.is_dir() else place.parent)
    entries: list[Entry] = []
    for path in place.glob(pattern):
        with contextlib.suppress(OSError):
            entries += filter(None, map(_parse, path.read_bytes().splitlines()))
    return entries


def _parse(line: bytes) -> Entry | None:
    with contextlib.suppress(ValueError):
        match json.loads(line):
            case {"event": str(), "at": float(), "job": str(), "start": str(start)} as entry:
                return dict(entry) if _NUMBER.fullmatch(start) else None
    return None


def _shared_places(job: Job | None, run_folder: str | None) -> list[Path]:
    folder = run_dir.job_folder(job) or (run_dir.slurm_folder(job) if job else run_folder)
    places = [Path(folder, FOLDER)] if folder else []
    # Only the variable counts, because a supervisor does not know of a `dir` that is set in code.
    if job is not None and (chosen := os.environ.get("PREEMPT_DIR")):
        chosen_dir = job.submit_dir / os.path.expanduser(os.path.expandvars(chosen))
        places.append(chosen_dir / FOLDER / run_dir.tag(places[0]))
    return places


def _place_in_home(job: Job | None) -> Path | None:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if job is None or RunContext.current().link or not os.path.isabs(state):
        return None
    # The id alone would do, except that clusters share home folders.
    return Path(state, "preempt", f"job-{run_dir.tidy(job.id)}-{run_dir.tag(job.submit_dir)}.journal")
