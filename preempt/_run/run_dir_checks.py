"""Noticing that a job has come to the wrong folder: a new one after a requeue, or another training's."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from preempt._context import RunContext
from preempt._log import log
from preempt._run import finished_marker, record, run_dir
from preempt._run.files import read_json, write_json
from preempt._run.run_dir import IDENTITY, RunDir
from preempt._scheduler import Job
from preempt.errors import PreemptError

_NOTE = ".stopped-"
_TIME_STAMP = re.compile(r"\d\d[-:_]\d\d[-:_]\d\d|\d{8}")


def note_stopped_run(where: RunDir, job: Job | None) -> None:
    """Note a folder of the user's choosing in the job's own, where the next attempt will look."""
    if not where.in_job_folder and (root := run_dir.job_folder(job)):
        with contextlib.suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
            write_json(root / f"{_NOTE}{run_dir.tag(where.dir)}", {"dir": str(where.dir)})


def refuse_to_start_over(where: RunDir, job: Job | None) -> None:
    """A requeued job whose folder is new may not leave an unfinished run of the same script behind."""
    restart = run_dir.restart_number(job)
    if not restart or os.path.exists(where.dir / IDENTITY):
        return
    if where.in_job_folder:
        others = [identity.parent for identity in sorted(where.dir.parent.glob(f"*/{IDENTITY}"))]
    else:
        root = run_dir.job_folder(job)
        notes = map(read_json, sorted(root.glob(f"{_NOTE}*")) if root else ())
        others = [Path(note["dir"]) for note in notes if note]
    if (other := next((each for each in others if _is_waiting(each, restart)), None)) is None:
        return
    finding = f"this job was requeued, but its run {where.dir} is new, while {other} is unfinished."
    if where.in_job_folder:
        raise PreemptError(
            f"{finding} Its arguments or its name probably differ on each start, and it would train from "
            f"zero. Give it a fixed name, such as PREEMPT_NAME={other.name} to go on with that run."
        )
    if any(map(_TIME_STAMP.search, set(where.dir.parts) - set(other.parts))):
        raise PreemptError(
            f"{finding} Its dir has the time in it, and it would train from zero. "
            "Leave dir unset, or give it a fixed one, such as that run's to go on with it."
        )
    # It may only be taking its trainings in another order.
    log.warning("%s If they are one training, it now starts from zero: give it a fixed dir.", finding)


def _is_waiting(folder: Path, restart: int) -> bool:
    if (read_json(folder / IDENTITY) or {}).get("script") != run_dir.script() or finished_marker.read(folder):
        return False
    events = record.read(folder)
    starts = [event for event in events if event["event"] == "start"]
    # A run that is going on beside us, or whose failure the script caught, is another training.
    given_up = events[-1:] and events[-1].get("outcome") == "failed" and not events[-1]["comes_back"]
    return bool(starts and starts[-1]["restart"] < restart and not given_up)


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
    if job and _are_siblings(job.id, last.get("job"), "_"):
        log.warning(
            "array task %s goes on with the run of task %s, in %s. If they are different trainings, "
            "put $SLURM_ARRAY_TASK_ID in dir.",
            job.id,
            last["job"],
            folder,
        )


def _are_siblings(one: str | None, other: str | None, separator: str) -> bool:
    return bool(
        one and other and one != other and one.partition(separator)[0] == other.partition(separator)[0]
    )
