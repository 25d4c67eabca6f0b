"""Where a run's folder is, and which job a process counts as."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from preempt._run import finished_marker
from preempt.config import Config
from preempt.slurm.job import Job

ROOT_ENV = "_PREEMPT_ROOT"
"""A folder that stands in for the batch job's, set by `preempt run --restart` and by the drill."""
RESTARTS_ENV = "_PREEMPT_RESTARTS"
"""How often that launcher has run the command before."""
SCOPE_ENV = "_PREEMPT_SCOPE"
"""Keeps apart the guards of processes that one parent starts in turn, whose ordinals all begin at 0."""
LABEL_ENV = "_PREEMPT_LABEL"
"""Stands in for the script's name where `sys.argv` is a framework's."""
PART_ENV = "_PREEMPT_PART"
"""A subfolder that keeps apart the jobs of a sweep, which share `dir` and `name`."""
SWEEP_ENV = "_PREEMPT_SWEEP"
"""Which job of which sweep this is, as "<the sweep's id>/<the job's number>"."""
CWD_ENV = "_PREEMPT_CWD"
"""Where a relative `dir` starts, since Hydra may move into a folder that is new on each requeue."""
_TORCHRUN_RESTARTS = "TORCHELASTIC_RESTART_COUNT"

RUNS = "preempt-runs"
IDENTITY = "run.json"
_ordinals: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


@dataclasses.dataclass(frozen=True)
class RunDir:
    dir: Path
    in_job_folder: bool
    """The folder's name was derived, so a requeued job must derive the same one."""
    resume_with: str
    """The `dir` with which a new job goes on from this folder."""


def script() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    stem = path.parent.name if path.stem == "__main__" else path.stem
    return tidy(os.environ.get(LABEL_ENV) or stem) or "python"


def next_ordinal() -> str:
    """Numbers the trainings of this process, within those of the parent that spawned it."""
    scope = os.environ.get(SCOPE_ENV, "")
    return f"{scope}{next(_ordinals[scope])}"


def derived_name(ordinal: str) -> str:
    # torch.distributed.launch gives each rank an argument of its own.
    arguments = [word for word in sys.argv[1:] if not re.match(r"--local[-_]rank=", word)]
    return f"{script()}-{tag(*arguments)}-{ordinal}"


def tag(*words: str | Path) -> str:
    """Eight characters that stand for `words` in a file's name."""
    return f"{zlib.crc32(bytes(1).join(map(os.fsencode, words))):08x}"


def number_in_sweep(which: str) -> str:
    """From a value of `SWEEP_ENV`."""
    return which.partition("/")[2]


def slurm_folder(job: Job) -> Path:
    return job.submit_dir / RUNS / f"{tidy(job.name) or 'job'}-{job.id}"


def job_folder(job: Job | None) -> Path | None:
    """The folder that all attempts of this job share, or None if nothing will start it again."""
    if root := os.environ.get(ROOT_ENV):
        return Path(root)
    return slurm_folder(job) if job and job.is_batch() else None


def new_folder(label: str) -> Path:
    return Path.cwd() / RUNS / f"{tidy(label)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def locate(config: Config, job: Job | None, name: str) -> RunDir | None:
    """The run's folder, if every rank can work it out alone. `name` is used unless the user set one."""
    part = os.environ.get(PART_ENV, "")
    if config.dir is not None:
        base = Path(os.environ.get(CWD_ENV, ""), config.dir).absolute()
        return RunDir(base / part / (config.name or ""), False, str(base))
    if root := job_folder(job):
        if config.name and not part:  # A name from code, which all jobs of a sweep may have.
            root /= number_in_sweep(os.environ.get(SWEEP_ENV, ""))
        folder = root / part / config.name if config.name else _unfinished(root / part, name, job)
        return RunDir(folder, True, str(root if config.name else folder))
    return None


def _unfinished(parent: Path, name: str, job: Job | None) -> Path:
    """A job may run one script twice with the same arguments, as in `for SEED in 1 2`. That is two runs."""
    folder, number = parent / name, 1
    while (marked := finished_marker.read(folder)) and marked[0] == this_start(job):
        number += 1
        folder = parent / f"{name}-run{number}"
    return folder


def invent(config: Config) -> RunDir:
    root = new_folder(script())
    return RunDir(root / (config.name or ""), False, str(root))


def job_key(job: Job | None) -> str | None:
    """The same for all attempts that one submission leads to."""
    return os.environ.get(ROOT_ENV) or (job.id if job else None)


def restart_number(job: Job | None) -> int:
    """How often Slurm, or the launcher, has started this submission before."""
    return (job.restarts if job else 0) + int(os.environ.get(RESTARTS_ENV, 0))


def this_start(job: Job | None) -> finished_marker.Start:
    counts = (
        job.restarts if job else 0,
        *(os.environ.get(name, 0) for name in (RESTARTS_ENV, _TORCHRUN_RESTARTS)),
    )
    return finished_marker.Start(job_key(job), ".".join(map(str, counts)))


def requeue_marker(job: Job, among: str) -> Path:
    """For `once`, among the processes of an attempt that share no run folder."""
    return slurm_folder(job) / f".requeue-{among}-{restart_number(job)}"


def tidy(text: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", text, flags=re.ASCII).strip("._-")[:80]
