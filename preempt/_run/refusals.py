"""The errors for a training that has come to the wrong run, or that has lost its own.

The functions whose names begin with `refuse_` make a check, and raise. The others only build an error or a
part of its message. In their arguments, `then` is the fingerprint that a run has stored, and `now` is that of
the present training.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.scheduler import Job
from preempt._job.state.job_history import JobHistory
from preempt._job.state.start import Start
from preempt._run import run_dir
from preempt._run.earlier_run import EarlierRun
from preempt._run.fingerprint import SEED, Fingerprint
from preempt._run.run_dir import RunDir
from preempt.config import Config
from preempt.errors import PreemptError

HOW_TO_PROCEED = (
    "Give this training another dir or name. To go on from that run anyway, set on_change='continue'."
)
_MAY_BE_A_TIME = re.compile(r"\d\d[-:_]\d\d[-:_]\d\d|\d{8}")
_MOST_SHOWN = 3


def changes(then: Fingerprint, now: Fingerprint) -> str:
    """Describe the first few differences: those of the identity, or else those of the arguments."""
    differences = list(then.identity_changes(now))
    if not differences:
        differences = list(then.argument_changes(now))
    if not differences:
        return "only one of the two is a sweeper's trial"
    return "; ".join(differences[:_MOST_SHOWN])


def another_training(
    folder: Path, then: Fingerprint, now: Fingerprint, *, is_interrupted: bool = False
) -> PreemptError:
    """Return the error for a training that has come to the run of another one.

    `is_interrupted` says that an earlier start of this job has left that run unfinished.
    """
    finding = f"{changes(then, now)}.{_hint_about_seed(then, now)}"
    if not is_interrupted:
        return PreemptError(f"{folder} holds the run of another training: {finding} {HOW_TO_PROCEED}")
    return PreemptError(
        f"this job has left a run unfinished in {folder}, but has come back with another training: "
        f"{finding} To go on from that run anyway, set on_change='continue'. If the job is meant to begin "
        "other trainings, set abandon_unfinished=true."
    )


def _hint_about_seed(then: Fingerprint, now: Fingerprint) -> str:
    """Return one more sentence if the data may differ only because the script sets no seed, or else ""."""
    has_other_data = any(change.startswith("the data") for change in then.identity_changes(now))
    sets_a_seed = SEED in now.identity
    had_another_seed = then.initial_seed not in (None, now.initial_seed)
    if not has_other_data or sets_a_seed or not had_another_seed:
        return ""
    return (
        " If the script makes or splits its data with torch's generator and sets no seed, begin it with "
        f"torch.manual_seed({then.initial_seed}), which is the seed that this run had."
    )


def two_runs_match(one: Path, its_names: set[str], other: Path, other_names: set[str]) -> PreemptError:
    """Return the error for a training that is equally near to two runs.

    Each set has the names of the values that the training shares with only that run.
    """
    shown = ", ".join(sorted(its_names)[:_MOST_SHOWN])
    other_shown = ", ".join(sorted(other_names)[:_MOST_SHOWN])
    return PreemptError(
        f"this training has {shown} in common with the run in {one}, but {other_shown} with the run in "
        f"{other}, so we cannot tell which of them is its own. Give each training a name of its own. If you "
        "give this one the name of one of these two folders, it goes on with that run."
    )


def refuse_a_siblings_run(run: EarlierRun, training: Fingerprint, job: Job | None, config: Config) -> None:
    """Raise if `run` belongs to another job of the same sweep, or to another task of the same job array.

    The jobs of a sweep are meant to differ. The tasks of an array may share a run if their arguments are
    equal.
    """
    context = RunContext.current()
    runs_sweep_job = run.latest.get("sweep") or ""
    if _are_siblings(context.sweep, runs_sweep_job, "/"):
        raise PreemptError(
            f"{run.dir} holds the run of job {run_dir.number_in_sweep(runs_sweep_job)} of this sweep, and "
            "this job would go on from its weights. Put the swept values in dir, or set it in the config as "
            "preempt.dir, which gives each job a subfolder."
        )
    if job is None or context.link or config.on_change == "continue":
        return
    runs_task = run.latest.get("job") or ""
    if not _are_siblings(job.id, runs_task, "_") or not run.holds_work:
        return
    differences = list(run.fingerprint.argument_changes(training))
    if differences:
        raise PreemptError(
            f"{run.dir} holds the run of array task {runs_task}, and {differences[0]}. Put "
            "$SLURM_ARRAY_TASK_ID in dir. If the tasks are meant to continue one training, set chain=true."
        )


def _are_siblings(one: str, other: str, separator: str) -> bool:
    """Whether two ids differ only after the separator, as the array tasks "812_1" and "812_2" do."""
    if not one or one == other:
        return False
    return one.partition(separator)[0] == other.partition(separator)[0]


def refuse_to_lose_a_run(
    where: RunDir, series: Collection[Path], history: JobHistory, start: Start, config: Config
) -> None:
    """Raise if a requeued job is about to begin a new run in `where`, because it has lost an unfinished one.

    The runs in the folders of `series` have been compared with the training already, so they are left out.
    """
    for note in history.unfinished_runs.values():
        if note.dir in series or not note.holds_work:
            continue
        # A script may remove the folder of a training that it has given up.
        may_be_given_up = config.abandon_unfinished or note.failed
        should_go_on = note.script == run_dir.script() and not may_be_given_up
        if not should_go_on and note.dir != where.dir:
            continue
        run = EarlierRun.read(note.dir)
        if run is None:
            raise PreemptError(
                f"this job was requeued, but its run {note.dir} is gone, and it would train from zero. The "
                "folder may be on a node's own disk, on a file system that is not mounted, or moved. Put it "
                "back, or set dir to a folder that all nodes share. To start over, submit a new job."
            )
        if run.was_interrupted_before(start) and not run.fingerprint.trial:
            _refuse_a_changing_name(where, run.dir)


def _refuse_a_changing_name(where: RunDir, interrupted: Path) -> None:
    """Raise if the new folder `where` seems to be the `interrupted` one, under a name that has changed."""
    finding = f"this job was requeued, but its run {where.dir} is new, while {interrupted} is unfinished."
    if where.in_job_folder:
        if interrupted.parent == where.dir.parent:
            raise PreemptError(
                f"{finding} Its name probably differs on each start, and it would train from zero. Give it a "
                f"fixed name, such as PREEMPT_NAME={interrupted.name} to go on with that run. If the job is "
                "meant to begin other trainings, set abandon_unfinished=true."
            )
        return
    new_parts = set(where.dir.parts) - set(interrupted.parts)
    if any(_MAY_BE_A_TIME.search(part) for part in new_parts):
        raise PreemptError(
            f"{finding} Its dir seems to have the time in it, and it would train from zero. "
            "Leave dir unset, or give it a fixed one, such as that run's to go on with it."
        )
    # The job may only be taking its trainings in another order, so this is no error.
    log.warning("%s If they are one training, it now starts from zero: give it a fixed dir.", finding)
