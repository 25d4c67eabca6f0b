"""Rank 0's hold on a run's folder, for the length of one attempt.

`Run` takes the lock, reads what earlier attempts have left, and begins a new attempt in the record. What it
has read is a `RunInfo`, which rank 0 sends to the other ranks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

import psutil

from preempt._base.json_files import read_json, write_json
from preempt._base.launch_context import RunContext
from preempt._base.outcome import AGAIN
from preempt._base.scheduler import Job
from preempt._base.waits import waits
from preempt._job.state import chain, identity
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._run import finished_marker, record, run_dir
from preempt._run.earlier_run import has_checkpoints
from preempt._run.lock import Lock
from preempt._run.requests import Mailbox
from preempt._run.run_dir import IDENTITY, RunDir
from preempt.config import Config
from preempt.errors import PreemptError

_RESERVED_ID_FILE = ".preempt-run-id"
"""Holds an id that was given out before the run began. See `reserve_id`."""

_Events = list[dict[str, Any]]


def _random_id() -> str:
    return os.urandom(6).hex()


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """What rank 0 finds in the folder, and tells the other ranks."""

    dir: str
    resume_with: str
    """The `dir` with which a new job would go on from this folder."""
    run_id: str
    attempt: int
    """The number of this attempt, counted from 0."""
    finished_at: int | None
    """The step at which this very job finished the run, if the job has been started again since."""
    requeues: int
    """How often this job has been started again so far."""
    stalls: int
    """How many of this job's latest attempts in a row have saved no new step."""
    self_saved_step: int
    """The step at which a script that saves by itself last did so."""
    save_s: float
    """The time that the slowest of the last three saves took."""
    last_save: int | None
    """The step of the newest checkpoint that the record knows of."""
    last_save_is_ours: bool
    """Whether this job made that checkpoint, in an earlier attempt."""
    last_resume: int | None = None
    """The step from which the attempt before this one went on."""
    save_cost_s: float | None = None
    """How long a periodic save has held up training."""
    pace: dict[str, Any] | None = None
    """What earlier attempts have measured of the time between safe points."""
    awaiting_hooks: list[str] = dataclasses.field(default_factory=list)
    """The checkpoints for which the `on_commit` hooks have not finished."""
    is_a_guess: bool = False
    """Whether the folder may still turn out to be another training's. Nothing is written to it until then."""
    token: str = dataclasses.field(default_factory=_random_id)
    """Names this attempt in the job's journal."""

    @classmethod
    def read(cls, where: RunDir, job: Job | None, events: _Events, run_id: str | None) -> RunInfo:
        """Sum up a folder and the `events` of its record. `run_id` is used if the folder has no id yet."""
        job_key = identity.job_key(job)
        starts = _of_kind(events, "start")
        own_attempts = {start["attempt"] for start in starts if start.get("key") == job_key}
        ends = {end["attempt"]: end for end in _of_kind(events, "end")}
        own_stops = [attempt for attempt in own_attempts & ends.keys() if ends[attempt]["code"] == AGAIN]
        saves = _of_kind(events, "save")
        resumes = _of_kind(events, "resume")
        last_save_is_ours = False
        if saves and job_key:
            last_save_is_ours = saves[-1]["attempt"] in own_attempts
        measured = _latest_with_pace(events)
        return cls(
            dir=str(where.dir),
            resume_with=where.resume_with,
            run_id=_stored_id(where.dir) or _reserved_id(where.dir) or run_id or _random_id(),
            attempt=max((event["attempt"] + 1 for event in events), default=0),
            finished_at=_step_at_which_job_finished(where.dir, job),
            requeues=max(identity.restart_number(job), len(own_stops)),
            stalls=_count_stalls(sorted(own_attempts), ends, _attempts_that_saved(saves, resumes)),
            self_saved_step=_self_saved_step(events, ends),
            save_s=max((save["seconds"] for save in saves[-3:]), default=0.0),
            last_save=saves[-1]["step"] if saves else None,
            last_save_is_ours=last_save_is_ours,
            last_resume=resumes[-1]["step"] if resumes else None,
            save_cost_s=measured.get("cost_s"),
            pace=measured.get("pace"),
            awaiting_hooks=_awaiting_hooks(where.dir, events),
        )


class Run:
    """A run's folder, as rank 0 holds it from the start of an attempt to its end."""

    def __init__(
        self, where: RunDir, job: Job | None, world_size: int, host: str, run_id: str | None, config: Config
    ) -> None:
        """Lock the folder, and begin an attempt in its record. `run_id` is used if the run is new.

        Raises `PreemptError` if the folder cannot be written, or if a live run holds it.
        """
        self.dir = where.dir
        self._job = job
        self._start = identity.this_start(job)
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock()
            try:
                events = record.read(self.dir)
                self.info = RunInfo.read(where, job, events, run_id)
                if IDENTITY.read(self.dir) is None:
                    IDENTITY.write(self.dir, {"run_id": self.info.run_id, "script": run_dir.script()})
            except BaseException:
                self._lock.release()
                raise
        except OSError as error:
            raise PreemptError(
                f"{self.dir} cannot be used for checkpoints: {error.strerror}. Set dir to a writable folder."
            ) from None
        self._is_finished = self.info.finished_at is not None
        self._record_death_of_predecessor(events)
        self.beat(0)
        self.mailbox = Mailbox(self.dir, self.info.attempt)
        self.record = record.Record(self.dir, self.info.attempt)
        self._record_start(world_size, host, config)

    def beat(self, step: int) -> None:
        """Write a heartbeat to the lock file, which shows that this attempt is alive and at `step`."""
        self._lock.beat(attempt=self.info.attempt, step=step)

    def mark_finished(self, step: int) -> None:
        """Note that the training is over, so that a later start of this job does not train again."""
        finished_marker.write(self.dir, identity.this_start(self._job), step)
        self._is_finished = True
        journal = self._journal()
        if journal is None:
            return
        journal.add_with_copy("run finished", dir=str(self.dir))
        # The copy in the home folder only serves to notice that an unfinished run is gone.
        if not fold(journal.read_copy()).unfinished_runs:
            journal.remove_copy()

    def note_unfinished(self, *, holds_work: bool) -> None:
        """Tell the job's later starts of this folder, so that they notice if they do not find it."""
        journal = self._journal()
        if journal is not None:
            journal.add_with_copy("run", dir=str(self.dir), script=run_dir.script(), holds_work=holds_work)

    def close(self, step: int, *, comes_back: bool) -> None:
        """Release the lock. `comes_back` says that the job may be started again, and must then come here."""
        if comes_back:
            self.note_unfinished(holds_work=has_checkpoints(self.dir))
        elif not self._is_finished:
            journal = self._journal()
            if journal is not None:
                journal.add_with_copy("run failed", dir=str(self.dir))
        self._lock.release(attempt=self.info.attempt, step=step)

    def _take_lock(self) -> Lock:
        holder = self._start.key
        if self._job is not None and chain.is_link(self._job):
            holder = self._job.id  # All links of a chain have one key, and two of them may be alive together.
        return Lock(self.dir, holder, self._start.number)

    def _journal(self) -> Journal | None:
        """Return the job's journal, or None if nothing will start the job again."""
        return Journal(self._job) if identity.job_folder(self._job) else None

    def _record_death_of_predecessor(self, events: _Events) -> None:
        """If the attempt before was killed, record how far it got. Only its last heartbeat tells that."""
        previous = self.info.attempt - 1
        heartbeat = self._lock.predecessor
        has_ended = any(end["attempt"] == previous for end in _of_kind(events, "end"))
        if heartbeat.get("attempt") == previous and not has_ended:
            record.Record(self.dir, previous).add("died", step=heartbeat["step"], at=heartbeat["at"])

    def _record_start(self, world_size: int, host: str, config: Config) -> None:
        job_id = None
        nodes = host
        if self._job is not None:
            job_id = self._job.id
            nodes = self._job.nodes or host
        context = RunContext.current()
        self.record.add(
            "start",
            job=job_id,
            key=self._start.key,
            restart=identity.restart_number(self._job),
            start=self._start.number,
            nodes=nodes,
            host=host,
            world_size=world_size,
            run_id=self.info.run_id,
            sweep=context.sweep or None,
            launched_at=context.launched_at or psutil.Process().create_time(),
            settings={
                "hang_timeout_s": config.hang_timeout_s,
                "save_every_steps": config.save_every_steps,
                "retries_left": context.retries_left,
            },
        )


# The run's id.


def reserve_id(folder: Path) -> str:
    """Return the id that the run in `folder` has, or will have. Any number of processes may ask at once.

    Hydra's `${preempt:run_id}` needs this, because a config is resolved before any guard has taken the
    folder.
    """
    stored = _stored_id(folder)
    if stored:
        return str(stored)
    path = folder / _RESERVED_ID_FILE
    proposal = {"run_id": _random_id()}
    with contextlib.suppress(OSError):  # If the folder cannot be written, the guard will say so.
        folder.mkdir(parents=True, exist_ok=True)
        # Only one process can create the file, and its proposal wins. The others wait until it has written.
        with contextlib.suppress(FileExistsError), path.open("x") as file:
            json.dump(proposal, file)
        deadline = time.monotonic() + waits.disk_s
        while not _reserved_id(folder) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not _reserved_id(folder):  # That process must have died before it wrote.
            write_json(path, proposal)
    return _reserved_id(folder) or proposal["run_id"]


def _stored_id(folder: Path) -> str | None:
    stored = IDENTITY.read(folder) or {}
    return stored.get("run_id")


def _reserved_id(folder: Path) -> str | None:
    reservation = read_json(folder / _RESERVED_ID_FILE) or {}
    return reservation.get("run_id")


# What the folder and its record say about earlier attempts.


def _of_kind(events: _Events, kind: str) -> _Events:
    return [event for event in events if event["event"] == kind]


def _step_at_which_job_finished(folder: Path, job: Job | None) -> int | None:
    """Return the run's last step, if an earlier start of this job has finished the run."""
    marker = finished_marker.read(folder)
    if marker is None:
        return None
    finishing_start, step = marker
    return step if identity.this_start(job).follows(finishing_start) else None


def _latest_with_pace(events: _Events) -> dict[str, Any]:
    for event in reversed(events):
        if "pace" in event:
            return event
    return {}


def _self_saved_step(events: _Events, ends: dict[int, dict[str, Any]]) -> int:
    steps = [event["step"] for event in _of_kind(events, "own_save")]
    steps += [end["saved_step"] for end in ends.values() if end.get("self_saved")]
    return max(steps, default=0)


def _awaiting_hooks(folder: Path, events: _Events) -> list[str]:
    """Return the checkpoints whose "save" event asks for the hooks, with no "on_commit" event after it."""
    latest = {event["checkpoint"]: event for event in events if event["event"] in ("save", "on_commit")}
    return [name for name, event in latest.items() if event.get("on_commit") and (folder / name).is_dir()]


def _attempts_that_saved(saves: _Events, resumes: _Events) -> set[int]:
    attempts = {save["attempt"] for save in saves}
    # A background save may be committed just as its attempt dies, too late for the record. We then see it
    # only in that the next attempt has resumed from a later step.
    for earlier, later in itertools.pairwise(resumes):
        if later["step"] > earlier["step"]:
            attempts.add(earlier["attempt"])
    return attempts


def _count_stalls(attempts: list[int], ends: dict[int, dict[str, Any]], have_saved: set[int]) -> int:
    """Count how many of the last `attempts` in a row have asked for a requeue without saving a new step."""
    count = 0
    for attempt in attempts:
        end = ends.get(attempt)
        if attempt in have_saved:
            count = 0
        elif end is None:
            continue  # It was killed, so we did not requeue it. Slurm has its own cap for such requeues.
        elif end["progressed"] or end["code"] != AGAIN:
            count = 0
        elif not end["preempted"]:  # An early preemption is not the job's fault.
            count += 1
    return count
