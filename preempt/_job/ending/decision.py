"""Decides how a job ends: with which exit code, and whether it is requeued or retried.

`decide` is the table of causes in docs/failures.md. It is a pure function, so it is tested as a table too.
"""

from __future__ import annotations

import dataclasses

from preempt._base.launch_context import RunContext
from preempt._base.notice import Cause, FailureKind
from preempt._base.outcome import AGAIN, FAILED, INTERRUPTED, TERMINATED, ExitContext, Outcome
from preempt._base.scheduler import JobState

MAX_STALLS = 3
"""A job gives up after this many attempts in a row that have saved no new step. It might loop for ever."""


@dataclasses.dataclass(frozen=True)
class Decision:
    """One row of the table of causes."""

    code: int
    """The exit code."""
    reason: str
    """Completes the sentence "job 812 ..." in the log."""
    requeue: bool = False
    """Whether we must call `scontrol requeue`. A job can exit with 75 without that."""


def decide(context: ExitContext, state: JobState) -> Decision:
    """Decide how a job ends, from what it knows itself and from its `state` in Slurm.

    The first rule that matches wins. The rules that keep a job from coming back are thus at the top.
    """
    notice = context.notice
    if context.failure is FailureKind.ABORTED:
        return Decision(INTERRUPTED, "was aborted by a second Ctrl-C")
    if context.is_plain_failure(state):
        return Decision(FAILED, "failed")
    if state is JobState.CANCELLED:
        return Decision(TERMINATED, "was cancelled")
    if state is JobState.REQUEUED:
        return Decision(AGAIN, "was preempted or requeued by Slurm")
    if notice is not None and notice.cause is Cause.INTERRUPTED:
        return Decision(INTERRUPTED, "was interrupted")
    if notice is not None and not notice.requeue:
        return Decision(TERMINATED, "was asked to stop for good")

    reason = _reason_to_come_back(context, state)
    if reason is None:
        return Decision(TERMINATED, "was terminated")
    if context.requeues >= context.max_requeues:
        limit = f"max_requeues={context.max_requeues}"
        return Decision(FAILED, f"{reason}, but has used up {limit}. Raise that to go on")
    # A preemption is not the job's fault, so it is requeued even if it has made no progress.
    if context.stalls >= MAX_STALLS and state is not JobState.PREEMPTED:
        return Decision(FAILED, f"{reason}, but {context.stalls} attempts in a row have saved no new step")
    return Decision(AGAIN, reason, requeue=context.may_requeue and state is not JobState.NO_SLURM)


def _reason_to_come_back(context: ExitContext, state: JobState) -> str | None:
    """Return why the job should run again, or None if it should not, as after a stranger's SIGTERM."""
    if state is JobState.PREEMPTED:
        return "was preempted"
    if state is JobState.TIME_LIMIT:
        return "reached its time limit"
    if context.failure is FailureKind.LOST:
        return "lost a rank"
    if context.failure is FailureKind.HUNG:
        return "hangs"

    cause = context.notice.cause if context.notice else None
    if cause is Cause.DEADLINE:
        return "is near its time limit"
    if cause is Cause.WARNING:
        return "got the warning signal"
    if cause is Cause.REQUESTED:
        return "was asked to stop"
    return None


def is_retried(outcome: Outcome) -> bool:
    """Whether `preempt run --retry` is to start the command again, so that the job must not be requeued."""
    context = outcome.context
    if not RunContext.current().retries_left:
        return False
    if outcome.code != AGAIN or outcome.comes_back:
        return False
    if context.failure not in (FailureKind.LOST, FailureKind.HUNG):
        return False
    # A request to stop rules out a retry. SIGTERM does not, because a launcher answers the death of one
    # worker by sending SIGTERM to the rest.
    if context.notice is not None and context.notice.cause is not Cause.TERMINATED:
        return False
    if outcome.state is JobState.NO_SLURM:
        return True
    if outcome.state not in (JobState.RUNNING, JobState.UNKNOWN) or context.is_a_nodes_fault:
        return False
    # If a fault keeps coming back, the last start before `MAX_STALLS` should get other nodes.
    needs_other_nodes = context.stalls >= MAX_STALLS - 1 and context.may_requeue
    return not needs_other_nodes
