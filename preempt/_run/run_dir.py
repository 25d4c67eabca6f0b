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

from preempt._context import RunContext
from preempt._run import finished_marker, start
from preempt._run.own_files import OwnJson
from preempt._run.start import Start
from preempt._scheduler import Job
from preempt.config import Config

RUNS = "preempt-runs"
IDENTITY = OwnJson("run.json", ("run_id", "script"))
_ordinals: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


@dataclasses.dataclass(frozen=True)
class RunDir:
    dir: Path
    in_job_folder: bool
    """The folder's name was derived, so a requeued job must derive the same one."""
    resume_with: str
    """The `dir` with which a new job goes on from this folder."""
    series: str = ""
    """If the folder's name is a matter of order: a pattern for those of the command's other trainings."""


def script() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    stem = path.parent.name if path.stem == "__main__" else path.stem
    return tidy(RunContext.current().label or stem) or "python"


def next_ordinal() -> str:
    """Numbers the trainings of this process, within those of the parent that spawned it."""
    scope = RunContext.current().scope
    return f"{scope}{next(_ordinals[scope])}"


def of_first_training(config: Config, job: Job | None) -> Path | None:
    """The folder that the next guard will have, if it is this process's first and that can be foreseen."""
    scope = RunContext.current().scope
    where = None if scope in _ordinals else locate(config, job, derived_name(f"{scope}0"))
    return where.dir if where else None


def derived_name(ordinal: str) -> str:
    # torch.distributed.launch gives each rank an argument of its own.
    arguments = [word for word in sys.argv[1:] if not re.match(r"--local[-_]rank=", word)]
    return f"{script()}-{tag(*arguments)}-{ordinal}"


def tag(*words: str | Path) -> str:
    """Eight characters that stand for `words` in a file's name."""
    return f"{zlib.crc32(bytes(1).join(map(os.fsencode, words))):08x}"


def number_in_sweep(which: str) -> str:
    """From a value of `RunContext.sweep`."""
    return which.partition("/")[2]


def folder_prefix(job_name: str) -> str:
    return f"{tidy(job_name) or 'job'}-"


def slurm_folder(job: Job) -> Path:
    return job.submit_dir / RUNS / f"{folder_prefix(job.name)}{job.id}"


def job_folder(job: Job | None) -> Path | None:
    """The folder that all attempts of this job share, or None if nothing will start it again."""
    if root := RunContext.current().root:
        return Path(root)
    return slurm_folder(job) if job and job.is_batch() else None


def job_folder_in_use(job: Job | None) -> Path | None:
    """As `job_folder`, but it reads the disk, to find the runs of a job that `scontrol` has renamed."""
    folder = job_folder(job)
    if folder is None or job is None or not job.restarts or RunContext.current().root:
        return folder
    named_alike = itertools.chain([folder], folder.parent.glob(f"*-{job.id}"))
    marks = ("*/*record.jsonl", "*/*/*record.jsonl")
    return next((each for each in named_alike if any(any(each.glob(mark)) for mark in marks)), folder)


def new_folder(label: str) -> Path:
    return Path.cwd() / RUNS / f"{tidy(label)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def locate(config: Config, job: Job | None, name: str) -> RunDir | None:
    """The run's folder, if every rank can work it out alone. `name` is used unless the user set one."""
    context = RunContext.current()
    part = context.subfolder
    if config.dir is not None:
        base = Path(context.cwd, config.dir).absolute()
        return RunDir(base / part / (config.name or ""), False, str(base))
    if root := job_folder_in_use(job):
        if config.name and not part:  # A name from code, which all jobs of a sweep may have.
            root /= number_in_sweep(context.sweep)
        folder = root / part / config.name if config.name else _unfinished(root / part, name, job)
        return RunDir(
            folder, True, str(root if config.name else folder), "" if config.name else _series(name)
        )
    return None


def _series(name: str) -> str:
    command, ordinal, task = re.split(r"-([\d.]+)(?=(?:-task\d+)?$)", name)
    # Hydra numbers the jobs of a sweep, and they are no series.
    job_of_sweep = ordinal[: ordinal.find(".") + 1] if RunContext.current().sweep else ""
    return re.escape(f"{command}-{job_of_sweep}") + rf"[\d.]+{task}(-run\d+)?"


def _unfinished(parent: Path, name: str, job: Job | None) -> Path:
    """A job may run one script twice with the same arguments, as in `for SEED in 1 2`. That is two runs."""
    folder, number = parent / name, 1
    while (marked := finished_marker.read(folder)) and this_start(job).includes(marked[0]):
        number += 1
        folder = parent / f"{name}-run{number}"
    return folder


def invent(config: Config) -> RunDir:
    root = new_folder(script())
    return RunDir(root / (config.name or ""), False, str(root))


def job_key(job: Job | None) -> str | None:
    """The same for all attempts that one submission leads to."""
    return RunContext.current().root or (job.id if job else None)


def start_name(job: Job | None) -> str:
    """Names this start of the Slurm job. A retry in place does not change it."""
    return f"{job.id}.{job.restarts}" if job else "local"


def slurm_restarts(job: Job | None) -> int:
    """How often Slurm has started this submission before. In a chain, that is the number of earlier links."""
    context = RunContext.current()
    return context.place if context.link else job.restarts if job else 0


def restart_number(job: Job | None) -> int:
    """How often Slurm, or the launcher of this command, has started it before."""
    return slurm_restarts(job) + RunContext.current().restarts


def this_start(job: Job | None) -> Start:
    context = RunContext.current()
    of_torchrun = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)), _torchrun_name(job)
    number = start.number(slurm_restarts(job), (context.restarts, context.launcher), of_torchrun)
    return Start(job_key(job), number)


def _torchrun_name(job: Job | None) -> str:
    """The same for all workers of one torchrun, on all of its nodes, and another for the job's next one."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    is_on_one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    agents_folder = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")[0]
    return tag(os.environ["TORCHELASTIC_RUN_ID"], job.step if job else "", agents_folder * is_on_one_node)


def tidy(text: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", text, flags=re.ASCII).strip("._-")[:80]
