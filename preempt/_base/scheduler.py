"""All that the lifecycle knows of a scheduler: which job this is, its state and end time, and requeue.

`preempt._job.slurm` implements it. With no scheduler, the job is None.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path


class JobState(str, enum.Enum):
    """What is happening to the job. If the components of a job differ, the first state here counts."""

    REQUEUED = "requeued"
    TIME_LIMIT = "time limit"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    """In grace time."""
    RUNNING = "running"
    UNKNOWN = "unknown"
    """The scheduler cannot be reached."""
    NO_SLURM = "no slurm"


BEING_KILLED = (JobState.REQUEUED, JobState.TIME_LIMIT, JobState.CANCELLED)
"""The scheduler has sent its SIGTERM, and SIGKILL follows after `kill_wait_s()`."""
ENDS_UNLESS_REQUEUED = (JobState.PREEMPTED, JobState.TIME_LIMIT)
BEING_ENDED = (*ENDS_UNLESS_REQUEUED, JobState.REQUEUED)
"""The scheduler is ending this start of a job that should go on."""
USUAL_KILL_WAIT_S = 30.0


@dataclasses.dataclass(frozen=True)
class JobInfo:
    state: JobState
    end_time: float | None = None
    refusal: str = ""
    """Why the scheduler would not requeue the job, if that is known beforehand."""
    silent: bool = False
    """The state is unknown because the scheduler is busy or paused, and not out of reach for good."""
    was_preempted: bool = False
    """Tells a preemption that cancels the job from a person's scancel."""


@dataclasses.dataclass(frozen=True)
class JobSubmission:
    at: float
    by: str
    """The host and the session from which the job was submitted."""
    ended_at: float | None
    has_completed: bool
    """Its script has ended with 0, and was never preempted."""


@dataclasses.dataclass(frozen=True)
class RequeueResult:
    """Either the job will come back, or was cancelled, or there is a `problem` to tell the user."""

    comes_back: bool = False
    cancelled: bool = False
    problem: str = ""
    unreachable: bool = False
    """The scheduler gave no answer here, so a process that can reach it may still try."""


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC):
    id: str
    """The id under which this job, and nothing else, is queried and requeued."""
    name: str
    submit_dir: Path
    restarts: int
    nodes: str
    first_end_time: float | None = None
    """The end time as it was at the start. It does not follow a change of the limit."""
    step: str = ""
    """The same for the tasks that one command of the job's script has started. Empty in the script."""
    tasks: int = 1
    """How many those are."""

    @abc.abstractmethod
    def prepare(self) -> int | None:
        """Make the calls below work even once a file system stalls. Returns the pid of a child that helps."""

    @abc.abstractmethod
    def is_batch(self) -> bool:
        """Whether the job is a script that can be started again, and not an interactive allocation."""

    @abc.abstractmethod
    def step_nodes(self) -> list[str]:
        """The nodes of this step's tasks."""

    @abc.abstractmethod
    def query(self, since: float = 0.0, patience_s: float = 0.0) -> JobInfo:
        """Ask the scheduler, and for up to `patience_s` ask again while it is silent.

        A preemption well before the time `since` is history, and is not counted.
        """

    @abc.abstractmethod
    def requeue(self, state: JobState, patience_s: float = 0.0) -> RequeueResult:
        """Requeue the job, which was last seen in `state`. A cancelled job stays cancelled."""

    @abc.abstractmethod
    def exclude(self, nodes: Sequence[str]) -> str:
        """Just after a requeue: keep the job off these nodes, if it can run without. Returns why not."""

    @abc.abstractmethod
    def restore_time_limit(self) -> str:
        """Just after a requeue: undo a cut that let this start fit into a gap. Returns why not."""

    @abc.abstractmethod
    def submission(self, other: str = "") -> JobSubmission | None:
        """That of this job, or of the one with the id `other`. None if the scheduler does not tell."""

    @abc.abstractmethod
    def kill_wait_s(self) -> float:
        """The time between the scheduler's SIGTERM and its SIGKILL."""
