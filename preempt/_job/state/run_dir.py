"""Where a run's folder is, and which job a process counts as."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import os
import re
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from preempt._base.launch_context import RunContext
from preempt._base.own_files import OwnJson
from preempt._base.scheduler import Job
from preempt._job.state import start
from preempt._job.state.start import Start
from preempt._run import finished_marker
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
    is_derived: bool = False
    """The user has given neither a `dir` nor a `name`."""
    first: Path | None = None
    """The folder of the first training, if later ones get a number. See `in_order`."""
    stem: Path | None = None
    """A later training's folder is this path, followed by its number."""
    pattern: str = ""
    """Matches the names of the other runs of the series, which lie beside `stem`."""

    def in_order(self) -> Iterator[Path]:
        """The folders that one training after another gets."""
        yield self.first or self.dir
        if self.stem is not None:
            yield from (Path(f"{self.stem}{number}") for number in itertools.count(2))


def script() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    stem = path.parent.name if path.stem == "__main__" else path.stem
    return tidy(RunContext.current().label or stem) or "python"


def next_ordinal() -> str:
    """Numbers the trainings of this process, within those of the parent that spawned it."""
    scope = RunContext.current().scope
    return f"{scope}{next(_ordinals[scope])}"


def has_had_a_guard() -> bool:
    return RunContext.current().scope in _ordinals


def first_guard_at() -> float:
    """When this program came to its first training. A run that was opened since then is its own."""
    return RunContext.current().first_guard_at or _first_call_at(os.getpid())


@functools.cache
def _first_call_at(_pid: int) -> float:
    return time.time()


def derived_name(ordinal: str, words: Iterable[str] | None = None) -> str:
    """The digest of the arguments lets each rank name a new run alone, while other commands start theirs.

    It has no say in which run a training goes on with. `series.py` decides that.
    """
    # torch.distributed.launch gives each rank an argument of its own.
    arguments = [word for word in words or sys.argv[1:] if not re.match(r"--local[-_]rank=", word)]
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


def locate(config: Config, job: Job | None, name: str, *, is_a_trial: bool = False) -> RunDir | None:
    """The folder that the order of the trainings suggests, if every rank can work it out alone.

    `name` is used unless the user has set one.
    """
    context = RunContext.current()
    part = context.subfolder
    if config.dir is not None:
        base = Path(context.cwd, config.dir).absolute()
        return _given(RunDir(base / part / (config.name or ""), False, str(base)), config, is_a_trial)
    root = job_folder_in_use(job)
    if root is None:
        return None
    if not config.name:
        return _derived(root / part / name, job)
    if not part:  # A name from code, which all jobs of a sweep may have.
        root /= number_in_sweep(context.sweep)
    return _given(RunDir(root / part / config.name, True, str(root)), config, is_a_trial)


def _derived(first: Path, job: Job | None) -> RunDir:
    """A job may run one script twice with the same arguments, as in `for SEED in 1 2`. That is two runs."""
    command, ordinal, task = re.split(r"-[0-9a-f]{8}-([\d.]+)(?=(?:-task\d+)?$)", first.name)
    # Hydra numbers the jobs of a sweep, and each has a series of its own.
    job_of_sweep = ordinal[: ordinal.find(".") + 1] if RunContext.current().sweep else ""
    pattern = rf"{re.escape(command)}-[0-9a-f]{{8}}-{re.escape(job_of_sweep)}[\d.]+{task}(-run\d+)?"
    series = RunDir(first, True, "", True, first, Path(f"{first}-run"), pattern)

    def is_done(folder: Path) -> bool:
        marked = finished_marker.read(folder)
        return marked is not None and this_start(job).includes(marked[0])

    folder = next(itertools.filterfalse(is_done, series.in_order()))
    return dataclasses.replace(series, dir=folder, resume_with=str(folder))


def _given(where: RunDir, config: Config, is_a_trial: bool) -> RunDir:
    """A later training in a folder that the user has given gets a number, or it would not train.

    A plain guard with a `name` gets none, so that a script can open that run again.
    """
    method = RunContext.current().method
    if config.name and not (method or is_a_trial):
        return where
    stem = Path(f"{where.dir}-") if config.name else where.dir / f"{method or 'train'}-"
    series = dataclasses.replace(where, first=where.dir, stem=stem, pattern=rf"{re.escape(stem.name)}\d+")

    def is_done(folder: Path) -> bool:
        return finished_marker.was_written_since(folder, first_guard_at())

    folder = next(itertools.filterfalse(is_done, series.in_order()))
    return series if folder == where.dir else dataclasses.replace(series, dir=folder, resume_with=str(folder))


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


def this_start(job: Job | None, environ: Mapping[str, str] = os.environ) -> Start:
    """A supervisor gives the `environ` of a process below it, where torchrun may have counted restarts."""
    context = RunContext.current()
    of_torchrun = int(environ.get("TORCHELASTIC_RESTART_COUNT", 0)), _torchrun_name(job, environ)
    number = start.number(slurm_restarts(job), (context.restarts, context.launcher), of_torchrun)
    return Start(job_key(job), number)


def _torchrun_name(job: Job | None, environ: Mapping[str, str]) -> str:
    """The same for all workers of one torchrun, on all of its nodes, and another for the job's next one."""
    if "TORCHELASTIC_RUN_ID" not in environ:
        return ""
    is_on_one_node = environ.get("GROUP_WORLD_SIZE") == "1"
    agents_folder = environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")[0]
    return tag(environ["TORCHELASTIC_RUN_ID"], job.step if job else "", agents_folder * is_on_one_node)


def tidy(text: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", text, flags=re.ASCII).strip("._-")[:80]
