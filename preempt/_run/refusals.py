"""The errors for a training that has come to the wrong run, or has lost its own."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.scheduler import Job
from preempt._job.state import run_dir
from preempt._job.state.job_history import JobHistory
from preempt._job.state.run_dir import RunDir
from preempt._job.state.start import Start
from preempt._run.earlier_run import EarlierRun
from preempt._run.fingerprint import SEED, Fingerprint
from preempt.config import Config
from preempt.errors import PreemptError

WAYS_OUT = "Give this training another dir or name. To go on from that run anyway, set on_change='continue'."
_MAY_BE_A_TIME = re.compile(r"\d\d[-:_]\d\d[-:_]\d\d|\d{8}")


def changes(then: Fingerprint, now: Fingerprint) -> str:
    found = list(then.identity_changes(now)) or list(then.argument_changes(now))
    return "; ".join(found[:3]) or "only one of the two is a sweeper's trial"


def another_training(
    folder: Path, then: Fingerprint, now: Fingerprint, *, is_interrupted: bool = False
) -> PreemptError:
    """`is_interrupted` if an earlier start of this job has left the run unfinished."""
    finding = f"{changes(then, now)}.{_hint_of_seed(then, now)}"
    if not is_interrupted:
        return PreemptError(f"{folder} holds the run of another training: {finding} {WAYS_OUT}")
    return PreemptError(
        f"this job has left a run unfinished in {folder}, but has come back with another training: "
        f"{finding} To go on from that run anyway, set on_change='continue'. If the job is meant to begin "
        "other trainings, set abandon_unfinished=true."
    )


def _hint_of_seed(then: Fingerprint, now: Fingerprint) -> str:
    has_other_data = any(change.startswith("the data") for change in then.identity_changes(now))
    if not has_other_data or SEED in now.identity or then.initial_seed in (None, now.initial_seed):
        return ""
    return (
        " If the script makes or splits its data with torch's generator and sets no seed, begin it with "
        f"torch.manual_seed({then.initial_seed}), which is the seed that this run had."
    )


def doubt(one: Path, its_names: set[str], other: Path, other_names: set[str]) -> PreemptError:
    """The names are those of the context that the training shares with only one of the two runs."""
    shown, other_shown = (", ".join(sorted(names)[:3]) for names in (its_names, other_names))
    return PreemptError(
        f"this training has {shown} in common with the run in {one}, but {other_shown} with the run in "
        f"{other}. Give each training a name of its own. With the name of one of these two folders, it goes "
        "on with that run."
    )


def of_a_siblings_run(run: EarlierRun, training: Fingerprint, job: Job | None, config: Config) -> None:
    """The jobs of a sweep or an array are meant to differ. Only equal tasks of an array may share a run."""
    context, sweep, task = RunContext.current(), run.latest.get("sweep") or "", run.latest.get("job") or ""
    if _are_siblings(context.sweep, sweep, "/"):
        raise PreemptError(
            f"{run.dir} holds the run of job {run_dir.number_in_sweep(sweep)} of this sweep, and this job "
            "would go on from its weights. Put the swept values in dir, or set it in the config as "
            "preempt.dir, which gives each job a subfolder."
        )
    if job is None or context.link or config.on_change == "continue":
        return
    change = next(run.fingerprint.argument_changes(training), None)
    if _are_siblings(job.id, task, "_") and change and run.holds_work:
        raise PreemptError(
            f"{run.dir} holds the run of array task {task}, and {change}. Put $SLURM_ARRAY_TASK_ID in dir. "
            "If the tasks are meant to continue one training, set chain=true."
        )


def _are_siblings(one: str, other: str, separator: str) -> bool:
    return bool(one) and one != other and one.partition(separator)[0] == other.partition(separator)[0]


def of_lost_runs(
    where: RunDir, series: Collection[Path], history: JobHistory, start: Start, config: Config
) -> None:
    """A requeued job is about to begin a new run. It must not have lost one that is outside the `series`."""
    for note in history.unfinished_runs.values():
        # A script may remove the folder of a training that it has given up.
        is_wanted = note.script == run_dir.script() and not (config.abandon_unfinished or note.failed)
        if note.dir in series or not note.holds_work or not (is_wanted or note.dir == where.dir):
            continue
        run = EarlierRun.read(note.dir)
        if run is None:
            raise PreemptError(
                f"this job was requeued, but its run {note.dir} is gone, and it would train from zero. The "
                "folder may be on a node's own disk, on a file system that is not mounted, or moved. Put it "
                "back, or set dir to a folder that all nodes share. To start over, submit a new job."
            )
        if run.waits_for(start) and not run.fingerprint.trial:
            _of_a_new_name(where, run.dir)


def _of_a_new_name(where: RunDir, interrupted: Path) -> None:
    finding = f"this job was requeued, but its run {where.dir} is new, while {interrupted} is unfinished."
    if where.in_job_folder:
        if interrupted.parent == where.dir.parent:
            raise PreemptError(
                f"{finding} Its name probably differs on each start, and it would train from zero. Give it a "
                f"fixed name, such as PREEMPT_NAME={interrupted.name} to go on with that run. If the job is "
                "meant to begin other trainings, set abandon_unfinished=true."
            )
    elif any(map(_MAY_BE_A_TIME.search, set(where.dir.parts) - set(interrupted.parts))):
        raise PreemptError(
            f"{finding} Its dir seems to have the time in it, and it would train from zero. "
            "Leave dir unset, or give it a fixed one, such as that run's to go on with it."
        )
    else:  # The job may only be taking its trainings in another order.
        log.warning("%s If they are one training, it now starts from zero: give it a fixed dir.", finding)
