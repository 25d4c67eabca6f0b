"""The cause table, as a pure function."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from preempt.notice import Cause, FailureKind, Notice
from preempt.slurm.job import JobState

AGAIN = 75  # EX_TEMPFAIL
INTERRUPTED = 130
TERMINATED = 143
FAILED = 1

PLAIN_FAILURE = "failed"
MAX_STALLS = 3
_WARNINGS = (Cause.WARNING, Cause.DEADLINE, Cause.REQUESTED)


@dataclasses.dataclass(frozen=True)
class Case:
    """All that the job itself knows about why it ends."""

    notice: Notice | None
    trouble: FailureKind | None = None
    may_requeue: bool = True
    max_requeues: int = 1000
    requeues: int = 0
    stalls: int = 0
    """Attempts in a row that saved no new step, this one included."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "notice": self.notice and self.notice.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Case:
        notice = Notice.from_json(data["notice"]) if data["notice"] else None
        return cls(
            **{**data, "notice": notice, "trouble": FailureKind(data["trouble"]) if data["trouble"] else None}
        )

    @property
    def needs_slurm(self) -> bool:
        """Whether anything that Slurm might say could change the decision."""
        return self.trouble is not FailureKind.ABORTED and not (
            self.trouble is FailureKind.FAILED and self.notice is None
        )


@dataclasses.dataclass(frozen=True)
class Decision:
    code: int
    reason: str
    """Completes "job 812 ..."."""
    requeue: bool = False


def decide(case: Case, standing: JobState) -> Decision:
    """The first row that matches."""
    cause = case.notice and case.notice.cause
    slurm_is_ending_it = standing not in (JobState.RUNNING, JobState.UNKNOWN, JobState.NO_SLURM)
    if case.trouble is FailureKind.ABORTED:
        return Decision(INTERRUPTED, "was aborted by a second Ctrl-C")
    # A launcher answers one worker's failure with SIGTERM for the rest, which is no preemption.
    if case.trouble is FailureKind.FAILED and (
        cause is None or (cause is Cause.TERMINATED and not slurm_is_ending_it)
    ):
        return Decision(FAILED, PLAIN_FAILURE)
    if standing is JobState.CANCELLED:
        return Decision(TERMINATED, "was cancelled")
    if standing is JobState.REQUEUED:
        return Decision(AGAIN, "was preempted or requeued by Slurm")
    if cause is Cause.INTERRUPTED:
        return Decision(INTERRUPTED, "was interrupted")
    if case.notice is not None and not case.notice.requeue:
        return Decision(TERMINATED, "was asked to stop for good")
    reason = _reason_to_come_back(case, standing)
    if reason is None:
        return Decision(TERMINATED, "was terminated")
    if case.requeues >= case.max_requeues:
        return Decision(
            FAILED, f"{reason}, but has used up max_requeues={case.max_requeues}. Raise that to go on"
        )
    if case.stalls >= MAX_STALLS and standing is not JobState.PREEMPTED:
        return Decision(FAILED, f"{reason}, but {case.stalls} attempts in a row have saved no new step")
    return Decision(AGAIN, reason, requeue=case.may_requeue and standing is not JobState.NO_SLURM)


def _reason_to_come_back(case: Case, standing: JobState) -> str | None:
    cause = case.notice and case.notice.cause
    if standing is JobState.PREEMPTED:
        return "was preempted"
    if standing is JobState.TIME_LIMIT:
        return "reached its time limit"
    if case.trouble in (FailureKind.LOST, FailureKind.HUNG):
        return "lost a rank" if case.trouble is FailureKind.LOST else "hangs"
    if cause not in _WARNINGS:
        return None
    if cause is Cause.DEADLINE:
        return "is near its time limit"
    return "got the warning signal" if cause is Cause.WARNING else "was asked to stop"
