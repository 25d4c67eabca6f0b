"""Noticing that a job has come to the wrong folder: a new one after a requeue, or another training's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from preempt import _process
from preempt._context import RunContext
from preempt._log import log
from preempt._run import channel, finished_marker, record, run_dir
from preempt._run.job_history import UnfinishedRun, fold
from preempt._run.journal import Journal
from preempt._run.run_dir import IDENTITY, RunDir
from preempt._run.start import repeats
from preempt._scheduler import Job
from preempt._script import callers
from preempt._threads import Timebox
from preempt.errors import PreemptError

_abandoned: set[Path] = set()
TIME_STAMP = re.compile(r"\d\d[-:_]\d\d[-:_]\d\d|\d{8}")


def holds_a_run(folder: Path) -> bool:
    return IDENTITY.read(folder) is not None or bool(record.read(folder))


def refuse_a_containers_own_disk(where: RunDir, job: Job | None) -> None:
    """A container that hides the submit folder may offer a temporary one under the same name."""
    supervisors_folder = Path(channel.folder_of_supervisor() or "")
    is_in_a_container = RunContext.current().mounts not in ("", _process.mounts())
    if job is None or not is_in_a_container or run_dir.slurm_folder(job) != supervisors_folder.parent:
        return
    if Timebox().run(supervisors_folder.exists) is False and (
        where.in_job_folder or _is_temporary(where.dir)
    ):
        raise PreemptError(
            f"this process does not see the submit folder {job.submit_dir}, so its run in {where.dir} would "
            "be gone after a requeue. Bind that folder into the container, or set dir to one that is bound."
        )


def _is_temporary(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs", "overlay")


def _unfinished_runs(job: Job | None) -> list[UnfinishedRun]:
    return list(fold(Journal(job).read()).unfinished_runs.values())


def refuse_to_start_over(where: RunDir, job: Job | None, *, abandon: bool) -> None:
    """A requeued job whose folder is new may not have lost a run, or leave one of the same script behind."""
    if not run_dir.restart_number(job) or holds_a_run(where.dir):
        return
    for note in _unfinished_runs(job):
        # A script may remove the folder of a training that it has given up.
        is_needed = note.dir == where.dir or (
            note.script == run_dir.script() and not (abandon or note.failed)
        )
        if note.holds_work and is_needed and not holds_a_run(note.dir):
            raise PreemptError(
                f"this job was requeued, but its run {note.dir} is gone, and it would train from zero. The "
                "folder may be on a node's own disk, on a file system that is not mounted, or moved. Put it "
                "back, or set dir to a folder that all nodes share. To start over, submit a new job."
            )
    other = next(filter(_is_of_this_script, waiting_beside(where, job)), None)
    if other is None:
        return
    finding = f"this job was requeued, but its run {where.dir} is new, while {other} is unfinished."
    is_a_trial = where.in_job_folder and callers.trial_parameters() is not None
    if abandon or (is_a_trial and "origin" not in (IDENTITY.read(other) or {})):
        if other not in _abandoned:
            why = "abandon_unfinished is set" if abandon else "it does not say which trial it belongs to"
            log.warning("%s That one is left as it is, since %s.", finding, why)
        _abandoned.add(other)
    elif is_a_trial:
        raise PreemptError(
            f"{finding} The sweeper has picked another trial. Run the interrupted one again first, with the "
            "same parameters, or set abandon_unfinished=true to give it up."
        )
    elif where.in_job_folder:
        raise PreemptError(
            f"{finding} Its arguments, name or settings probably differ on each start, and it would train "
            f"from zero. Give it a fixed name, such as PREEMPT_NAME={other.name} to go on with that run. If "
            "it is meant to start others, as a sweep's agent does, set abandon_unfinished=true."
        )
    elif any(map(TIME_STAMP.search, set(where.dir.parts) - set(other.parts))):
        raise PreemptError(
            f"{finding} Its dir has the time in it, and it would train from zero. "
            "Leave dir unset, or give it a fixed one, such as that run's to go on with it."
        )
    else:  # It may only be taking its trainings in another order.
        log.warning("%s If they are one training, it now starts from zero: give it a fixed dir.", finding)


def waiting_beside(where: RunDir, job: Job | None) -> Iterator[Path]:
    """The job's waiting runs of the same kind as `where`: in the job's folder, or in the user's."""
    if where.in_job_folder:
        return waiting_runs(sorted(where.dir.parent.glob("*")), job)
    root = run_dir.job_folder_in_use(job)
    return waiting_runs((note.dir for note in _unfinished_runs(job) if root not in note.dir.parents), job)


def waiting_runs(folders: Iterable[Path], job: Job | None) -> Iterator[Path]:
    """Those that an earlier start of the job has left unfinished."""
    for folder in folders:
        events = [] if finished_marker.read(folder) else record.read(folder)
        starts = [event for event in events if event["event"] == "start"]
        # A run that is going on beside us, or whose failure the script caught, is another training.
        given_up = events[-1:] and events[-1].get("outcome") == "failed" and not events[-1]["comes_back"]
        if starts and repeats(run_dir.this_start(job).number, starts[-1].get("start", "")) and not given_up:
            yield folder


def _is_of_this_script(folder: Path) -> bool:
    return (IDENTITY.read(folder) or {}).get("script") == run_dir.script()


def check_for_siblings(folder: Path, events: list[dict[str, Any]], job: Job | None) -> None:
    """Was the folder's last attempt another job of the same sweep or array?"""
    last: dict[str, Any] = next((event for event in reversed(events) if event["event"] == "start"), {})
    if _are_siblings(RunContext.current().sweep, last.get("sweep"), "/"):
        raise PreemptError(
            f"{folder} holds the run of job {run_dir.number_in_sweep(last['sweep'])} of this sweep, and this "
            "job would go on from its weights. Put the swept values in dir, or set it in the config as "
            "preempt.dir, which gives each job a subfolder."
        )
    # No error: a chain of array tasks is a common way to go on with one training.
    if job and not RunContext.current().link and _are_siblings(job.id, last.get("job"), "_"):
        log.warning(
            "array task %s goes on with the run of task %s, in %s. If they are different trainings, "
            "put $SLURM_ARRAY_TASK_ID in dir. If they are one, set chain=true.",
            job.id,
            last["job"],
            folder,
        )


def _are_siblings(one: str | None, other: str | None, separator: str) -> bool:
    return bool(
        one and other and one != other and one.partition(separator)[0] == other.partition(separator)[0]
    )
