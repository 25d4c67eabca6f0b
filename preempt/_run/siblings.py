"""Trainings that run side by side in one job. A requeue ends them all, so it waits until each has saved.

Rank 0 of each keeps a small file in the job's folder from its start until it needs no more time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

from preempt import _process
from preempt._run import lock, requests, run_dir
from preempt._run.files import read_json, write_json
from preempt._run.run import RunInfo
from preempt._scheduler import Job
from preempt._threads import Timebox

_disk = Timebox()


def _prefix(job: Job) -> str:
    return f".training-{job.restarts}-"


def _path(job: Job, run: str) -> Path:
    return run_dir.slurm_folder(job) / f"{_prefix(job)}{run_dir.tag(run)}"


@contextlib.contextmanager
def announced(job: Job | None, run: RunInfo) -> Iterator[None]:
    def write(job: Job) -> None:
        run_dir.slurm_folder(job).mkdir(parents=True, exist_ok=True)
        write_json(_path(job, run.dir), {"dir": run.dir, "attempt": run.attempt, **_process.identity()})

    if job is None or not job.is_batch():
        yield
        return
    _disk.run(lambda: write(job))
    try:
        yield
    finally:
        withdraw(job, run.dir)


def withdraw(job: Job, run: str) -> None:
    _disk.run(_path(job, run).unlink)


@dataclasses.dataclass
class _Seen:
    heartbeat: object
    changed_at: float


class Siblings:
    """The job's live trainings, as seen by one that wants to requeue it and has withdrawn itself."""

    def __init__(self, job: Job, silence_s: float) -> None:
        """One on another node counts as dead once its heartbeat has stood still for `silence_s`."""
        self._job, self._silence_s = job, silence_s
        self._seen: dict[str, _Seen] = {}
        self._asked: set[str] = set()

    def ask_to_stop(self) -> list[str]:
        """Returns the folders of those that are still at work. Each is asked only once."""
        return _disk.run(self._ask) or []

    def _ask(self) -> list[str]:
        working = []
        for note in filter(
            None, map(read_json, run_dir.slurm_folder(self._job).glob(f"{_prefix(self._job)}*"))
        ):
            run, state = note["dir"], _process.state(note)
            heartbeat = read_json(lock.path(Path(run))) or {}
            if state in _process.GONE or heartbeat.get("released"):
                continue
            with contextlib.suppress(OSError):  # Slurm's own signal may yet make it save.
                if run not in self._asked:
                    requests.send(Path(run), note["attempt"], "stop", requeue=True)
                    self._asked.add(run)
            if run not in self._seen or self._seen[run].heartbeat != heartbeat:
                self._seen[run] = _Seen(heartbeat, time.monotonic())
            if state is not None or time.monotonic() - self._seen[run].changed_at < self._silence_s:
                working.append(run)
        return working
