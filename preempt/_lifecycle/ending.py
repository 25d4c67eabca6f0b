"""Asking Slurm why, and requeueing: the last steps, for guards and supervisors alike."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from preempt._lifecycle import decision
from preempt._lifecycle.decision import Case, decide
from preempt._log import log
from preempt._run.files import once
from preempt._run.record import Record
from preempt.slurm import requeue
from preempt.slurm.job import Job, JobInfo, JobState


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far an attempt got."""

    step: int = 0
    checkpoint: str | None = None
    saved_step: int = 0
    progressed: bool = False
    self_saved: bool = False
    run_dir: str | None = None
    attempt: int = 0
    resume_with: str = ""


@dataclasses.dataclass(frozen=True)
class Ending:
    """How an attempt ends. Every rank, and any supervisor, holds the same one."""

    case: Case
    progress: Progress
    code: int
    reason: str
    detail: str = ""
    """The fault, if there is one."""
    standing: JobState = JobState.NO_SLURM
    to_requeue: bool = False
    comes_back: bool = False
    """Slurm has confirmed that it will start the job again."""
    problem: str = ""
    unsettled: bool = False
    """Slurm could not be reached from here. A supervisor that can reach it decides anew."""

    @property
    def outcome(self) -> str:
        return str(self.case.trouble or ("stopped" if self.case.notice else "finished"))

    @property
    def is_a_stop(self) -> bool:
        """Neither a finish nor a plain failure, so that the code here is the job's, whatever else exits."""
        return self.code != 0 and self.reason != decision.PLAIN_FAILURE

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "case": self.case.to_json(), "progress": vars(self.progress)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Ending:
        parts = {"case": Case.from_json(data["case"]), "progress": Progress(**data["progress"])}
        return cls(**{**data, **parts, "standing": JobState(data["standing"])})


def conclude(job: Job | None, case: Case, progress: Progress, detail: str = "") -> Ending:
    """Ask Slurm what is happening to the job, and decide. One process does this for all."""
    view = JobInfo(JobState.NO_SLURM)
    if job is not None and case.needs_slurm:
        view = job.query(since=case.notice.at if case.notice else time.time())
    decided = decide(case, view.standing)
    refusal = requeue.refusal(view) if decided.requeue else None
    return Ending(
        case,
        progress,
        decided.code,
        decided.reason,
        detail,
        view.standing,
        to_requeue=decided.requeue and refusal is None,
        comes_back=view.standing is JobState.REQUEUED,
        problem=refusal or "",
        unsettled=view.standing is JobState.UNKNOWN,
    )


def carry_out(job: Job | None, ending: Ending) -> Ending:
    """Requeue, if that was decided. One process does this for all."""
    if job is None or not ending.to_requeue:
        return ending
    result = requeue.requeue_job(job, ending.standing)
    ending = dataclasses.replace(
        ending,
        to_requeue=False,
        comes_back=result.comes_back,
        problem=result.problem,
        unsettled=result.unreachable,
    )
    if result.cancelled:
        late = decide(ending.case, JobState.CANCELLED)
        return dataclasses.replace(ending, code=late.code, reason=late.reason, standing=JobState.CANCELLED)
    return ending


def settle(
    job: Job | None, marker: Path | None, decided: Callable[[], Ending], *, supervised: bool
) -> Ending:
    """Decide, requeue and announce, once among all the processes and threads that share `marker`."""

    def work() -> dict[str, Any]:
        ending = carry_out(job, decided())
        _announce(job, ending, supervised=supervised)
        return ending.to_json()

    return Ending.from_json(once(marker, work))


def _announce(job: Job | None, ending: Ending, *, supervised: bool) -> None:
    """Put the ending in the run's record, and in the log if it is news."""
    progress, case = ending.progress, ending.case
    if progress.run_dir is not None:
        Record(Path(progress.run_dir), progress.attempt).add(
            "end",
            step=progress.step,
            outcome=ending.outcome,
            cause=case.notice and case.notice.cause,
            code=ending.code,
            reason=ending.reason,
            detail=ending.detail,
            comes_back=ending.comes_back,
            preempted=ending.standing in (JobState.PREEMPTED, JobState.REQUEUED),
            saved_step=progress.saved_step,
            progressed=progress.progressed,
            self_saved=progress.self_saved,
        )
    if ending.is_a_stop:
        bad = ending.problem and not (supervised and ending.unsettled)
        level = logging.ERROR if ending.code == decision.FAILED else logging.WARNING if bad else logging.INFO
        log.log(level, "%s", describe(job, ending, supervised=supervised))


def describe(job: Job | None, ending: Ending, *, supervised: bool = False) -> str:
    """The ending in one line: "job 812 was preempted; requeued (restart 2)"."""
    text = f"{f'job {job.id}' if job else 'the job'} {ending.reason}"
    if job is not None and ending.comes_back:
        return f"{text}; requeued (restart {job.restarts + 1})"
    if supervised and ending.unsettled:
        return f"{text}; Slurm cannot be reached from here, so the launcher takes over"
    if ending.problem:
        text += f"; not requeued: {ending.problem}"
    if ending.progress.checkpoint is not None:
        text += f". To resume, {ending.progress.resume_with}"
    return text
