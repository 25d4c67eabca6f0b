"""How an attempt ends, as plain values that ranks, supervisors and commands share.

The job knows why it ends (`ExitContext`) and how far it got (`AttemptProgress`). `_job/ending/finalize.py`
adds what Slurm says, and decides on an `Outcome`: the exit code, and whether the job is requeued.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from preempt._base.notice import Cause, FailureKind, Notice
from preempt._base.scheduler import JobState

# The exit codes.
AGAIN = 75
"""The job has stopped, and should be started again. This is EX_TEMPFAIL of sysexits.h."""
INTERRUPTED = 130
"""What a shell reports for a process that SIGINT has ended."""
TERMINATED = 143
"""What a shell reports for a process that SIGTERM has ended."""
FAILED = 1


@dataclasses.dataclass(frozen=True)
class ExitContext:
    """All that the job itself knows about why it ends, before it asks Slurm."""

    notice: Notice | None
    """The stop that the ranks knew of, if there was one."""
    failure: FailureKind | None = None
    may_requeue: bool = True
    max_requeues: int = 1000
    requeues: int = 0
    """How often the job has been started again so far."""
    stalls: int = 0
    """How many attempts in a row have saved no new step, including this one."""
    is_a_nodes_fault: bool = False

    def is_plain_failure(self, state: JobState) -> bool:
        """Whether the job has failed by itself, with no warning or preemption before."""
        if self.failure is not FailureKind.FAILED:
            return False
        if self.notice is None or self.notice.cause is None:
            return True
        # A launcher answers one worker's failure with SIGTERM for the rest, and that is no preemption.
        slurm_has_sent_nothing = state in (JobState.RUNNING, JobState.UNKNOWN, JobState.NO_SLURM)
        return self.notice.cause is Cause.TERMINATED and slurm_has_sent_nothing


@dataclasses.dataclass(frozen=True)
class AttemptProgress:
    """How far an attempt got."""

    step: int = 0
    checkpoint: str | None = None
    """The folder of the newest checkpoint, if there is one."""
    saved_step: int = 0
    """The step from which the next attempt can go on."""
    progressed: bool = False
    """Whether the attempt has saved a new step."""
    self_saved: bool = False
    """Whether the script saves by itself, so that there is no checkpoint of ours."""
    run_dir: str | None = None
    attempt: int = 0
    """The attempt's number in the run's record."""
    resume_with: str = ""
    """How the user can go on with this run in a new job."""
    token: str = ""
    """Names the attempt in the job's journal."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The decision on how the job ends. Every rank, and any supervisor, holds the same one."""

    context: ExitContext
    progress: AttemptProgress
    code: int
    """The exit code."""
    reason: str
    """Completes the sentence "job 812 ...". Like `detail` and `problem`, it is only for people to read."""
    detail: str = ""
    """The text of the failure, if there is one."""
    state: JobState = JobState.NO_SLURM
    """What Slurm has said about the job."""
    to_requeue: bool = False
    """Whether we should ask Slurm for a requeue."""
    comes_back: bool = False
    """Whether Slurm has confirmed that it will start the job again."""
    problem: str = ""
    """Why the job is not requeued although it should be."""
    unreachable: bool = False
    """Whether Slurm could not be reached from here. A supervisor that can reach it then decides again."""

    @property
    def is_a_stop(self) -> bool:
        """Whether the job has neither finished nor simply failed.

        The job must then exit with `code`, even if a wrapper around the script exits with another.
        """
        if self.code == 0:
            return False
        has_simply_failed = self.code == FAILED and self.context.is_plain_failure(self.state)
        return not has_simply_failed

    def to_json(self) -> dict[str, Any]:
        context = dict(vars(self.context))
        if self.context.notice is not None:
            context["notice"] = self.context.notice.to_json()
        return {**vars(self), "context": context, "progress": dict(vars(self.progress))}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Outcome:
        context = dict(data["context"])
        if context["notice"]:
            context["notice"] = Notice.from_json(context["notice"])
        if context["failure"]:
            context["failure"] = FailureKind(context["failure"])
        fields = dict(data)
        fields["context"] = ExitContext(**context)
        fields["progress"] = AttemptProgress(**data["progress"])
        fields["state"] = JobState(data["state"])
        return cls(**fields)
