"""How an attempt ends, as plain values that ranks, supervisors and commands share."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from preempt._base.notice import Cause, FailureKind, Notice
from preempt._base.scheduler import JobState

AGAIN = 75  # EX_TEMPFAIL
INTERRUPTED = 130
TERMINATED = 143
FAILED = 1


@dataclasses.dataclass(frozen=True)
class ExitContext:
    """All that the job itself knows about why it ends."""

    notice: Notice | None
    failure: FailureKind | None = None
    may_requeue: bool = True
    max_requeues: int = 1000
    requeues: int = 0
    stalls: int = 0
    """Attempts in a row that saved no new step, this one included."""
    is_a_nodes_fault: bool = False

    def is_plain_failure(self, state: JobState) -> bool:
        """Whether the job has failed by itself, with no warning or preemption before."""
        cause = self.notice and self.notice.cause
        # A launcher answers one worker's failure with SIGTERM for the rest, which is no preemption.
        from_a_launcher = state in (JobState.RUNNING, JobState.UNKNOWN, JobState.NO_SLURM)
        return self.failure is FailureKind.FAILED and (
            cause is None or (cause is Cause.TERMINATED and from_a_launcher)
        )


@dataclasses.dataclass(frozen=True)
class AttemptProgress:
    """How far an attempt got."""

    step: int = 0
    checkpoint: str | None = None
    saved_step: int = 0
    progressed: bool = False
    self_saved: bool = False
    run_dir: str | None = None
    attempt: int = 0
    resume_with: str = ""
    token: str = ""
    """Names the attempt in the job's journal."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Every rank, and any supervisor, holds the same one."""

    context: ExitContext
    progress: AttemptProgress
    code: int
    reason: str
    """Completes "job 812 ...". Like `detail` and `problem`, it is only for people to read."""
    detail: str = ""
    """The failure, if there is one."""
    state: JobState = JobState.NO_SLURM
    to_requeue: bool = False
    comes_back: bool = False
    """Slurm has confirmed that it will start the job again."""
    problem: str = ""
    """Why the job is not requeued although it should be."""
    unreachable: bool = False
    """Slurm could not be reached from here. A supervisor that can reach it decides anew."""

    @property
    def is_a_stop(self) -> bool:
        """Neither a finish nor a plain failure, so that `code` is the job's, whatever a wrapper exits."""
        return self.code != 0 and not (self.code == FAILED and self.context.is_plain_failure(self.state))

    def to_json(self) -> dict[str, Any]:
        notice = self.context.notice and self.context.notice.to_json()
        context = {**vars(self.context), "notice": notice}
        return {**vars(self), "context": context, "progress": dict(vars(self.progress))}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Outcome:
        context = dict(data["context"])
        context["notice"] = context["notice"] and Notice.from_json(context["notice"])
        context["failure"] = context["failure"] and FailureKind(context["failure"])
        parts = {"context": ExitContext(**context), "progress": AttemptProgress(**data["progress"])}
        return cls(**{**data, **parts, "state": JobState(data["state"])})
