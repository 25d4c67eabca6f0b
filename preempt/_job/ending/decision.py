"""The cause table, as a pure function, and when a retry takes the place of its requeue."""

from __future__ import annotations

import dataclasses

from preempt._base.launch_context import RunContext
from preempt._base.notice import Cause, FailureKind
from preempt._base.outcome import AGAIN, FAILED, INTERRUPTED, TERMINATED, ExitContext, Outcome
from preempt._base.scheduler import JobState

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


def is_retried(outcome: Outcome) -> bool:
    """Whether a supervisor is to start the command again, so that the job must not be requeued yet."""
    context, state = outcome.context, outcome.state
    if not RunContext.current().retries_left or outcome.code != AGAIN or outcome.comes_back:
        return False
    if context.failure not in (FailureKind.LOST, FailureKind.HUNG):
        return False
    # A launcher answers one worker's death with SIGTERM for the rest.
    if context.notice is not None and context.notice.cause is not Cause.TERMINATED:
        return False
    if state is JobState.NO_SLURM:
        return True
    # The cap must leave a fault that repeats one start on other nodes.
    repeats = context.stalls >= MAX_STALLS - 1 and context.may_requeue
    return state in (JobState.RUNNING, JobState.UNKNOWN) and not repeats and not context.is_a_nodes_fault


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
