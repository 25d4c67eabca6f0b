"""The job's journal: what its processes tell each other, and its later starts, through the shared disk.

An entry is one line of JSON. Each process appends to a file of its own, because appends from several NFS
clients are not atomic. `job_history.py` says what the entries mean. The files lie at

    <place>/<start of the Slurm job>/[<meeting>/]<host>-<pid>-<random>.jsonl

A journal has up to three *places*: in the job's folder, in `PREEMPT_DIR`, and in the user's home folder. An
entry goes to the first place that takes it, and readers look in all of them. A place that is full or stalled
is skipped, so that the journal can never keep a job from being requeued.

A *meeting* is a subfolder for entries that every task writes and few tasks read. Keeping them apart keeps
the main journal quick to read in a large job.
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
from preempt._job.state import identity
from preempt._job.state.file_names import tag, tidy

Entry = dict[str, Any]
"""Each entry has an `event`, a time (`at`), its start's folder (`job`) and that start's number (`start`)."""

FOLDER = ".preempt-journal"
_SPARE_PLACE_TIMEOUT_S = 1.0
"""How long we wait for any place but the first."""
_KEPT_IN_HOME_S = 180 * 86400
"""A cancelled job never removes its copy from the home folder, so other jobs do that after this time."""
_START_NUMBER = re.compile(r"\d+(\.\d+(:\w+)?)+")

_timeboxes: dict[Path, Timebox] = {}
"""One for each place, shared by all `Journal` objects, so that a process waits for a stalled place once."""


class Journal:
    """Writes and reads the journal of one job. Any thread may use it. A failing disk raises no error."""

    def __init__(self, job: Job | None, run_folder: str | None = None, *, is_patient: bool = False) -> None:
        """With no Slurm and no launcher there is no job's folder, and the ranks use their `run_folder`.

        A journal that `is_patient` waits for a slow disk, so it must not be used on the way to a requeue.
        """
        self._job = job
        self._is_patient = is_patient
        self._home = _place_in_home(job)
        self._start_folder = identity.start_name(job)
        self._places = _shared_places(job, run_folder)
        if self._home is not None:
            self._places.append(self._home)

    @property
    def has_a_place(self) -> bool:
        return bool(self._places)

    def add(self, event: str, *, meeting: str = "", **fields: Any) -> bool:
        """Append an entry to the first place that takes it, and return whether there was such a place."""
        return any(self._append(place, meeting, event, fields) for place in self._places)

    def add_with_copy(self, event: str, **fields: Any) -> None:
        """Append an entry, with a copy in the home folder in case the job's folder vanishes."""
        self.add(event, **fields)
        if self._home is not None:
            self._append(self._home, "", event, fields)

    def read(self, meeting: str = "") -> list[Entry]:
        """Return the entries of all starts, in no particular order."""
        return self._read(self._places, os.path.join("*", meeting, "*.jsonl"))

    def read_this_start(self, meeting: str = "") -> list[Entry]:
        """Return the entries since Slurm last started the job, in no particular order."""
        return self._read(self._places, os.path.join(self._start_folder, meeting, "*.jsonl"))

    def read_copy(self) -> list[Entry]:
        """Return the entries that `add_with_copy` has added since the last `remove_copy`."""
        if self._home is None:
            return []
        return self._read([self._home], "*/*.jsonl")

    def remove_copy(self) -> None:
        """Remove the copy in the home folder, once the job has no unfinished run. Very old copies go too."""
        if self._home is None:
            return
        first_place = self._places[0]
        # If the first place could not be made, the home folder has the journal itself, and not a mere copy.
        if self._timebox(first_place).run(first_place.is_dir):
            self._timebox(self._home).run(functools.partial(_remove_from_home, self._home))

    def _append(self, place: Path, meeting: str, event: str, fields: dict[str, Any]) -> bool:
        start = identity.this_start(self._job).number
        entry = {"event": event, "at": time.time(), "job": self._start_folder, "start": start, **fields}
        path = place / self._start_folder / meeting / _file_of_process(os.getpid())

        def append() -> bool:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                # The line break comes first, because a full disk may have left half a line before this one.
                file.write(f"\n{json.dumps(entry)}")
            return True

        return bool(self._timebox(place).run(append))

    def _read(self, places: list[Path], pattern: str) -> list[Entry]:
        entries: list[Entry] = []
        for place in places:
            found = self._timebox(place).run(functools.partial(_read_entries, place, pattern))
            if found is not None:
                entries += found
        return entries

    def _timebox(self, place: Path) -> Timebox:
        """Return the object that limits how long a file operation in `place` may take."""
        if place != self._places[0]:
            return _timeboxes.setdefault(place, Timebox(_SPARE_PLACE_TIMEOUT_S))
        if self._is_patient:
            return Timebox(waits.shared_folder_s)
        return _timeboxes.setdefault(place, Timebox())


@functools.cache
def _file_of_process(pid: int) -> str:
    # The random part is needed because processes in different containers can have the same pid.
    return f"{tidy(process_info.host())}-{pid}-{os.urandom(2).hex()}.jsonl"


def _read_entries(place: Path, pattern: str) -> list[Entry]:
    """Return the entries in the files that match `pattern`. Files that cannot be read are skipped."""
    # NFS remembers that a name was missing, until the folder above it is listed.
    folder_to_refresh = place if place.is_dir() else place.parent
    os.listdir(folder_to_refresh)
    entries = []
    for path in place.glob(pattern):
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                entry = _parse(line)
                if entry is not None:
                    entries.append(entry)
    return entries


def _parse(line: bytes) -> Entry | None:
    """Return a line's entry, or None for anything else, such as a line that is only half written."""
    with contextlib.suppress(ValueError):
        entry = json.loads(line)
        match entry:
            case {"event": str(), "at": float(), "job": str(), "start": str(start)}:
                if _START_NUMBER.fullmatch(start):
                    return dict(entry)
    return None


def _remove_from_home(home: Path) -> None:
    shutil.rmtree(home)
    for other in home.parent.glob("job-*.journal"):
        if time.time() - other.stat().st_mtime > _KEPT_IN_HOME_S:
            shutil.rmtree(other)


def _shared_places(job: Job | None, run_folder: str | None) -> list[Path]:
    """Return the journal's places in the job's folder and in `PREEMPT_DIR`, as far as it has them."""
    job_folder = identity.job_folder(job)
    if job is None:
        folder = job_folder or run_folder
        return [Path(folder, FOLDER)] if folder else []

    if job_folder is None:  # An interactive job is never started again, but its tasks still need to talk.
        job_folder = identity.slurm_folder(job)
    first_place = job_folder / FOLDER
    # Only the variable counts, because a supervisor does not know of a `dir` that is set in code.
    users_dir = os.environ.get("PREEMPT_DIR")
    if not users_dir:
        return [first_place]
    expanded = job.submit_dir / os.path.expanduser(os.path.expandvars(users_dir))
    return [first_place, expanded / FOLDER / tag(first_place)]


def _place_in_home(job: Job | None) -> Path | None:
    """Return the journal's place in the home folder. A chain has none, as its links have different ids."""
    if job is None or RunContext.current().link:
        return None
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if not os.path.isabs(state_home):
        return None
    # The id alone would do, except that several clusters can share one home folder.
    return Path(state_home, "preempt", f"job-{tidy(job.id)}-{tag(job.submit_dir)}.journal")
