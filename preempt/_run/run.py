"""One attempt's hold on a run's folder: its identity, its history, its lock and the finished marker."""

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
from preempt._base.scheduler import Job
from preempt._base.waits import waits
from preempt._job.state import chain, run_dir
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._job.state.run_dir import IDENTITY, RunDir
from preempt._run import finished_marker, record
from preempt._run.lock import Lock
from preempt._run.requests import Mailbox
from preempt.errors import PreemptError

_RESERVED = ".preempt-run-id"


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """What rank 0 finds in the folder, and tells the other ranks."""

    dir: str
    resume_with: str
    run_id: str
    attempt: int
    finished_at: int | None
    """The step at which this very job finished, if it has been started once more."""
    requeues: int
    stalls: int
    """This job's latest attempts in a row that saved no new step."""
    self_saved_step: int
    """Where a script that saves by itself last did so."""
    save_s: float
    last_save: int | None
    """The step of the newest checkpoint that the record knows of."""
    last_save_is_ours: bool
    """Whether this job made it, in an earlier attempt."""
    last_resume: int | None = None
    """The step from which the attempt before this one went on."""
    save_cost_s: float | None = None
    """What a periodic save has cost training."""
    pace: dict[str, Any] | None = None
    awaiting_hooks: list[str] = dataclasses.field(default_factory=list)
    """The checkpoints that the `on_commit` hooks have not got through."""
    is_a_guess: bool = False
    """The folder may turn out to be another training's, so nothing is written to it yet."""
    token: str = dataclasses.field(default_factory=lambda: os.urandom(6).hex())
    """Names this attempt in the job's journal."""

    @classmethod
    def read(
        cls, where: RunDir, job: Job | None, events: list[dict[str, Any]], run_id: str | None
    ) -> RunInfo:
        identity = IDENTITY.read(where.dir) or {}
        starts = [event for event in events if event["event"] == "start"]
        mine = {event["attempt"] for event in starts if event.get("key") == run_dir.job_key(job)}
        ends = {event["attempt"]: event for event in events if event["event"] == "end"}
        saves = [event for event in events if event["event"] == "save"]
        marked = finished_marker.read(where.dir)
        resumes = [event for event in events if event["event"] == "resume"]
        # A background save may be committed as its attempt dies, too late for the record.
        gained = {one["attempt"] for one, later in itertools.pairwise(resumes) if later["step"] > one["step"]}
        own_saves = [event["step"] for event in events if event["event"] == "own_save"]
        own_saves += [end["saved_step"] for end in ends.values() if end.get("self_saved")]
        learned: dict[str, Any] = next((event for event in reversed(events) if "pace" in event), {})
        return cls(
            dir=str(where.dir),
            resume_with=where.resume_with,
            run_id=identity.get("run_id") or _reserved_id(where.dir) or run_id or os.urandom(6).hex(),
            attempt=max((event["attempt"] + 1 for event in events), default=0),
            finished_at=marked[1] if marked and run_dir.this_start(job).follows(marked[0]) else None,
            requeues=max(run_dir.restart_number(job), sum(ends[n]["code"] == 75 for n in mine & ends.keys())),
            stalls=_stalls(sorted(mine), ends, {event["attempt"] for event in saves} | gained),
            self_saved_step=max(own_saves, default=0),
            save_s=max((event["seconds"] for event in saves[-3:]), default=0.0),
            last_save=saves[-1]["step"] if saves else None,
            last_save_is_ours=bool(saves and run_dir.job_key(job)) and saves[-1]["attempt"] in mine,
            last_resume=resumes[-1]["step"] if resumes else None,
            save_cost_s=learned.get("cost_s"),
            pace=learned.get("pace"),
            awaiting_hooks=_awaiting_hooks(where.dir, events),
        )


class Run:
    """Held by rank 0 from the start of an attempt to its end."""

    def __init__(
        self, where: RunDir, job: Job | None, world_size: int, host: str, run_id: str | None
    ) -> None:
        self.dir = where.dir
        self._job = job
        start, restart = run_dir.this_start(job), run_dir.restart_number(job)
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            # Two links of a chain have one key, and may be alive together.
            self._lock = Lock(self.dir, job.id if job and chain.is_link(job) else start.key, start.number)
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
        self._note_death(events)
        self.beat(0)
        self.mailbox = Mailbox(self.dir, self.info.attempt)
        self.record = record.Record(self.dir, self.info.attempt)
        self.record.add(
            "start",
            job=job and job.id,
            key=start.key,
            restart=restart,
            start=start.number,
            nodes=(job and job.nodes) or host,
            host=host,
            world_size=world_size,
            run_id=self.info.run_id,
            sweep=RunContext.current().sweep or None,
            launched_at=RunContext.current().launched_at or psutil.Process().create_time(),
        )

    def beat(self, step: int) -> None:
        self._lock.beat(attempt=self.info.attempt, step=step)

    def mark_finished(self, step: int) -> None:
        finished_marker.write(self.dir, run_dir.this_start(self._job), step)
        self._is_finished = True
        if journal := self._journal():
            journal.add_with_copy("run finished", dir=str(self.dir))
            if not fold(journal.read_copy()).unfinished_runs:
                journal.remove_copy()

    def note_unfinished(self, *, holds_work: bool) -> None:
        """Tell the job's later starts of this folder, so that they notice if they miss it."""
        if journal := self._journal():
            journal.add_with_copy("run", dir=str(self.dir), script=run_dir.script(), holds_work=holds_work)

    def _journal(self) -> Journal | None:
        """None if nothing will start the job again."""
        return Journal(self._job) if run_dir.job_folder(self._job) else None

    def close(self, step: int, *, comes_back: bool) -> None:
        """`comes_back` if the job may be started again, and must then come to this folder."""
        if comes_back:
            has_checkpoints = any(self.dir.glob("step-*")) or any(self.dir.glob("rank-0/step-*"))
            self.note_unfinished(holds_work=has_checkpoints)
        elif not self._is_finished and (journal := self._journal()):
            journal.add_with_copy("run failed", dir=str(self.dir))
        self._lock.release(attempt=self.info.attempt, step=step)

    def _note_death(self, events: list[dict[str, Any]]) -> None:
        last, attempt = self._lock.predecessor, self.info.attempt - 1
        ended = any(event["event"] == "end" and event["attempt"] == attempt for event in events)
        if last.get("attempt") == attempt and not ended:
            record.Record(self.dir, attempt).add("died", step=last["step"], at=last["at"])


def _reserved_id(folder: Path) -> str | None:
    return (read_json(folder / _RESERVED) or {}).get("run_id")


def reserve_id(folder: Path) -> str:
    """The id that the run in `folder` has, or will have. Any number of processes may ask at once."""
    if found := (IDENTITY.read(folder) or {}).get("run_id"):
        return str(found)
    path, proposal = folder / _RESERVED, {"run_id": os.urandom(6).hex()}
    with contextlib.suppress(OSError):  # The guard says so if the folder cannot be written.
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), path.open("x") as file:
            json.dump(proposal, file)
        until = time.monotonic() + waits.disk_s  # Another process has made the file, and is writing to it.
        while not _reserved_id(folder) and time.monotonic() < until:
            time.sleep(0.02)
        if not _reserved_id(folder):
            write_json(path, proposal)
    return _reserved_id(folder) or proposal["run_id"]


def _awaiting_hooks(folder: Path, events: list[dict[str, Any]]) -> list[str]:
    latest = {event["checkpoint"]: event for event in events if event["event"] in ("save", "on_commit")}
    return [name for name, event in latest.items() if event.get("on_commit") and (folder / name).is_dir()]


def _stalls(attempts: list[int], ends: dict[int, dict[str, Any]], saved: set[int]) -> int:
    count = 0
    for attempt in attempts:
        end = ends.get(attempt)
        if end is None:  # Killed, so not requeued by us. Slurm has its own cap for those.
            count = 0 if attempt in saved else count
        elif end["progressed"] or attempt in saved or end["code"] != 75:
            count = 0
        elif not end["preempted"]:
            count += 1
    return count
