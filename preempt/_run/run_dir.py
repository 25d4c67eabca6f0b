"""Works out where a run's folder is, from the options and from the order of the trainings.

If the user gives `dir` or `name`, the folder follows from those. Otherwise we derive a name from the script,
its arguments and the number of the training, and put that folder into the job's folder. Every rank can do
this alone, and a requeued job comes to the same result.

One script may train several times, and each training needs a folder of its own. Those folders form a
*series*, and `locate` returns the first one whose run has not just finished. That is only a first guess:
`_run/series.py` then compares fingerprints, and may choose another run of the series.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from preempt._base.launch_context import RunContext
from preempt._base.own_files import OwnJson
from preempt._base.scheduler import Job
from preempt._job.state.file_names import tag, tidy
from preempt._job.state.identity import (
    job_folder,
    new_folder,
    this_start,
)
from preempt._run import finished_marker
from preempt.config import Config

IDENTITY = OwnJson("run.json", ("run_id", "script"))
"""The file in a run's folder that says which run this is."""

_ordinals: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
"""For each `RunContext.scope`, the counter of this process's trainings."""


@dataclasses.dataclass(frozen=True)
class RunDir:
    """The folder for a run, and the series that it belongs to."""

    dir: Path
    in_job_folder: bool
    """The path comes from the job's folder, so a requeued job must come to the same path by itself."""
    resume_with: str
    """The value of the option `dir` with which a new job goes on from this folder."""
    is_derived: bool = False
    """The user has given neither a `dir` nor a `name`."""
    first: Path | None = None
    """The folder of the first training, if later trainings get a number. See `in_order`."""
    stem: Path | None = None
    """A later training's folder is this path, followed by its number."""
    pattern: str = ""
    """A regular expression for the names of the other runs of the series, which lie beside `stem`."""

    def in_order(self) -> Iterator[Path]:
        """Yield the folders of the first training, the second, and so on. With a `stem`, there is no end."""
        yield self.first or self.dir
        if self.stem is not None:
            for number in itertools.count(2):
                yield Path(f"{self.stem}{number}")


# The trainings of this process


def script() -> str:
    """Return a short name for the program, such as "train" for `train.py` or `python -m train`."""
    name = RunContext.current().label
    if not name and sys.argv:
        path = Path(sys.argv[0])
        name = path.parent.name if path.stem == "__main__" else path.stem
    return tidy(name) or "python"


def next_ordinal() -> str:
    """Count a new training, and return its number.

    The number is "0" for the first training of a process. In a child of `preempt.spawn`, it begins with the
    number of that call in the parent, as in "2.0".
    """
    scope = RunContext.current().scope
    return f"{scope}{next(_ordinals[scope])}"


def has_had_a_guard() -> bool:
    """Whether this process has counted a training already."""
    return RunContext.current().scope in _ordinals


def first_guard_at() -> float:
    """Return when this program came to its first training. Any run that was opened since is its own."""
    return RunContext.current().first_guard_at or _first_call_at(os.getpid())


@functools.cache
def _first_call_at(_pid: int) -> float:
    """Return the time of the first call. The pid is in the key so that a forked child has its own time."""
    return time.time()


def derived_name(ordinal: str, words: Iterable[str] | None = None) -> str:
    """Return the name for a run that the user has not named: `<script>-<digest of arguments>-<ordinal>`.

    With the digest, each rank can name a new run alone, even while other commands of the job start theirs.
    The digest does not decide which earlier run a training goes on with. `_run/series.py` does that.
    """
    words = words or sys.argv[1:]
    # torch.distributed.launch gives each rank an argument of its own.
    arguments = [word for word in words if not re.match(r"--local[-_]rank=", word)]
    return f"{script()}-{tag(*arguments)}-{ordinal}"


def number_in_sweep(which: str) -> str:
    """Return the job's number from a value of `RunContext.sweep`, or "" outside a sweep."""
    return which.partition("/")[2]


# Choosing the folder


def locate(config: Config, job: Job | None, name: str, *, is_a_trial: bool = False) -> RunDir | None:
    """Return the folder that the order of the trainings suggests.

    `name` comes from `derived_name`, and is used unless the user has set `dir` or `name`. The result is None
    if there is neither a `dir` nor a job's folder. One rank must then `invent` a folder for all.
    """
    context = RunContext.current()
    if config.dir is not None:
        base = Path(context.cwd, config.dir).absolute()
        folder = base / context.subfolder / (config.name or "")
        return _in_given_series(
            RunDir(folder, in_job_folder=False, resume_with=str(base)), config, is_a_trial
        )

    root = _job_folder_in_use(job)
    if root is None:
        return None
    if not config.name:
        return _in_derived_series(root / context.subfolder / name, job)
    if not context.subfolder:
        root /= number_in_sweep(context.sweep)  # All jobs of a sweep may have the same name in their code.
    folder = root / context.subfolder / config.name
    return _in_given_series(RunDir(folder, in_job_folder=True, resume_with=str(root)), config, is_a_trial)


def invent(config: Config) -> RunDir:
    """Return a new folder, for a run that has no `dir` and belongs to no job."""
    root = new_folder(script())
    return RunDir(root / (config.name or ""), in_job_folder=False, resume_with=str(root))


def _job_folder_in_use(job: Job | None) -> Path | None:
    """Like `job_folder`, but also finds the runs of a job that `scontrol` has renamed. Reads the disk."""
    folder = job_folder(job)
    if folder is None or job is None:
        return folder
    if not job.restarts or RunContext.current().root:
        return folder
    if _holds_a_run(folder):
        return folder
    for other in folder.parent.glob(f"*-{job.id}"):
        if _holds_a_run(other):
            return other
    return folder


def _holds_a_run(folder: Path) -> bool:
    return any(folder.glob("*/*record.jsonl")) or any(folder.glob("*/*/*record.jsonl"))


def _in_derived_series(first: Path, job: Job | None) -> RunDir:
    """Return the next folder of the series that begins with the derived name `first`.

    A job may run one script twice with the same arguments, as in `for SEED in 1 2; do python train.py; done`.
    Those are two runs, and the second one's name ends with "-run2".
    """
    script_name, ordinal, task_suffix = re.split(r"-[0-9a-f]{8}-([\d.]+)(?=(?:-task\d+)?$)", first.name)
    sweep_prefix = ""
    if RunContext.current().sweep:
        # Hydra numbers the jobs of a sweep, and each has a series of its own. The ordinal begins with that.
        sweep_prefix = ordinal[: ordinal.find(".") + 1]
    pattern = (
        rf"{re.escape(script_name)}-[0-9a-f]{{8}}-{re.escape(sweep_prefix)}[\d.]+{task_suffix}(-run\d+)?"
    )
    series = RunDir(
        first,
        in_job_folder=True,
        resume_with="",
        is_derived=True,
        first=first,
        stem=Path(f"{first}-run"),
        pattern=pattern,
    )

    def has_finished_in_this_start(folder: Path) -> bool:
        marker = finished_marker.read(folder)
        return marker is not None and this_start(job).includes(marker[0])

    folder = _first_free_folder(series, has_finished_in_this_start)
    return dataclasses.replace(series, dir=folder, resume_with=str(folder))


def _in_given_series(given: RunDir, config: Config, is_a_trial: bool) -> RunDir:
    """Return the folder that the user has `given`, or a numbered one if this program has finished that run.

    Without the number, a program's second training would find a finished run, and would not train. But a
    plain guard with a `name` never gets a number, so that a script can open that run again.
    """
    trainer_method = RunContext.current().method
    is_a_plain_guard = not trainer_method and not is_a_trial
    if config.name and is_a_plain_guard:
        return given

    # Later trainings go to "<dir>/<name>-2", or with no name to "<dir>/fit-2" or "<dir>/train-2".
    label = trainer_method or "train"
    stem = Path(f"{given.dir}-") if config.name else given.dir / f"{label}-"
    series = dataclasses.replace(given, first=given.dir, stem=stem, pattern=rf"{re.escape(stem.name)}\d+")

    def has_finished_in_this_program(folder: Path) -> bool:
        return finished_marker.was_written_since(folder, first_guard_at())

    folder = _first_free_folder(series, has_finished_in_this_program)
    if folder == given.dir:
        return series
    return dataclasses.replace(series, dir=folder, resume_with=str(folder))


def _first_free_folder(series: RunDir, is_taken: Callable[[Path], bool]) -> Path:
    folders = series.in_order()
    folder = next(folders)
    while is_taken(folder):
        folder = next(folders)
    return folder
