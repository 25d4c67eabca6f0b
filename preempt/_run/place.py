"""Where a run's folder is, and which job a process counts as."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
import re
import sys
import time
from pathlib import Path

from preempt.config import Config
from preempt.slurm.job import Job

ROOT_ENV = "_PREEMPT_ROOT"
"""A folder that stands in for the batch job's, set by `preempt run --restart` and by the drill."""
RESTARTS_ENV = "_PREEMPT_RESTARTS"
"""How often that launcher has run the command before."""
SCOPE_ENV = "_PREEMPT_SCOPE"
"""Keeps apart the guards of processes that one parent starts in turn, whose ordinals all begin at 0."""

RUNS = "preempt-runs"
_ordinals = itertools.count()


@dataclasses.dataclass(frozen=True)
class Place:
    dir: Path
    in_job_folder: bool
    """The folder's name was derived, so a requeued job must derive the same one."""
    resume_with: str
    """The `dir` with which a new job goes on from this folder."""


def script() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    return _tidy(path.parent.name if path.stem == "__main__" else path.stem) or "python"


def next_ordinal() -> str:
    """Numbers the trainings of this process, within those of the parent that spawned it."""
    return f"{os.environ.get(SCOPE_ENV, '')}{next(_ordinals)}"


def derived_name(ordinal: str) -> str:
    # torch.distributed.launch gives each rank an argument of its own.
    arguments = [os.fsencode(word) for word in sys.argv[1:] if not re.match(r"--local[-_]rank=", word)]
    return f"{script()}-{hashlib.sha256(bytes(1).join(arguments)).hexdigest()[:6]}-{ordinal}"


def slurm_folder(job: Job) -> Path:
    return job.submit_dir / RUNS / f"{_tidy(job.name) or 'job'}-{job.id}"


def job_folder(job: Job | None) -> Path | None:
    """The folder that all attempts of this job share, or None if nothing will start it again."""
    if root := os.environ.get(ROOT_ENV):
        return Path(root)
    return slurm_folder(job) if job and job.is_batch() else None


def new_folder(label: str) -> Path:
    return Path.cwd() / RUNS / f"{_tidy(label)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def locate(config: Config, job: Job | None, name: str) -> Place | None:
    """The run's folder, if every rank can work it out alone. `name` is used unless the user set one."""
    if config.dir is not None:
        return Place(config.dir.absolute() / (config.name or ""), False, str(config.dir.absolute()))
    if root := job_folder(job):
        folder = root / (config.name or name)
        return Place(folder, True, str(root if config.name else folder))
    return None


def invent(config: Config) -> Place:
    root = new_folder(script())
    return Place(root / (config.name or ""), False, str(root))


def job_key(job: Job | None) -> str | None:
    """The same for all attempts that one submission leads to."""
    return os.environ.get(ROOT_ENV) or (job and job.id)


def restart_number(job: Job | None) -> int:
    """How often Slurm, or the launcher, has started this submission before."""
    return (job.restarts if job else 0) + int(os.environ.get(RESTARTS_ENV, 0))


def requeue_marker(job: Job, among: str) -> Path:
    """For `once`, among the processes of an attempt that share no run folder."""
    return slurm_folder(job) / f".requeue-{among}-{restart_number(job)}"


def _tidy(text: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", text, flags=re.ASCII).strip("._-")[:80]
