"""The cause table, as a pure function."""

from __future__ import annotations

import dataclasses

from preempt._outcome import AGAIN, FAILED, INTERRUPTED, TERMINATED, ExitContext
from preempt._scheduler import JobState
from preempt.notice import Cause, FailureKind

MAX_STALLS = 3
_WARNINGS = (Cause.WARNING, Cause.DEADLINE, Cause.REQUESTED)


@dataclasses.dataclass(frozen=True)
class Decision:
    code: int
    reason: str
    """Completes "job 812 ..."."""
    requeue: bool = False


def decide(context: ExitContext, state: JobState) -> Decision:
    """The first row that matches."""
    cause = context.notice and context.notice.cause
    if context.failure is FailureKind.ABORTED:
        return Decision(INTERRUPTED, "was aborted by a second Ctrl-C")
    if context.is_plain_failure(state):
        return Decision(FAILED, "failed")
    if state is JobState.CANCELLED:
        return Decision(TERMINATED, "was cancelled")
    if state is JobState.REQUEUED:
        return Decision(AGAIN, "was preempted or requeued by Slurm")
    if cause is Cause.INTERRUPTED:
        return Decision(INTERRUPTED, "was interrupted")
    if context.notice is not None and not context.notice.requeue:
        return Decision(TERMINATED, "was asked to stop for good")
    reason = _reason_to_come_back(context, state)
    if reason is None:
        return Decision(TERMINATED, "was terminated")
    if context.requeues >= context.max_requeues:
        return Decision(
            FAILED, f"{reason}, but has used up max_requeues={context.max_requeues}. Raise that to go on"
        )
    if context.stalls >= MAX_STALLS and state is not JobState.PREEMPTED:
        return Decision(FAILED, f"{reason}, but {context.stalls} attempts in a row have saved no new step")
    return Decision(AGAIN, reason, requeue=context.may_requeue and state is not JobState.NO_SLURM)


def _reason_to_come_back(context: ExitContext, state: JobState) -> str | None:
    cause = context.notice and context.notice.cause
    if state is JobState.PREEMPTED:
        return "was preempted"
    if state is JobState.TIME_LIMIT:
        return "reached its time limit"
    if context.failure in (FailureKind.LOST, FailureKind.HUNG):
        return "lost a rank" if context.failure is FailureKind.LOST else "hangs"
    if cause not in _WARNINGS:
        return None
    if cause is Cause.DEADLINE:
        return "is near its time limit"
    return "got the warning signal" if cause is Cause.WARNING else "was asked to stop"
