"""All that the rest of the library knows of Slurm: which job this is, its state, and how to requeue it.

`Job` is the interface, and `preempt._job.slurm` implements it. Outside Slurm there is no job, and the code
has None in its place.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path


class JobState(str, enum.Enum):
    """What is happening to the job.

    If the components of a heterogeneous job are in different states, the one that comes first here counts.
    """

    REQUEUED = "requeued"
    """The job has been requeued already, and this start of it is being ended."""
    TIME_LIMIT = "time limit"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    """The job has been chosen for preemption, and is in its grace time."""
    RUNNING = "running"
    UNKNOWN = "unknown"
    """The scheduler cannot be reached."""
    NO_SLURM = "no slurm"


BEING_KILLED = (JobState.REQUEUED, JobState.TIME_LIMIT, JobState.CANCELLED)
"""In these states the scheduler has sent its SIGTERM, and SIGKILL follows after `kill_wait_s()`."""
ENDS_UNLESS_REQUEUED = (JobState.PREEMPTED, JobState.TIME_LIMIT)
"""In these states the job may end for good, unless we requeue it."""
BEING_ENDED = (*ENDS_UNLESS_REQUEUED, JobState.REQUEUED)
"""In these states the scheduler is ending this start of a job that should go on."""
USUAL_KILL_WAIT_S = 30.0
"""The default of Slurm's `KillWait`, which is the time between its SIGTERM and its SIGKILL."""


@dataclasses.dataclass(frozen=True)
class JobInfo:
    """What the scheduler says about the job at one moment."""

    state: JobState
    end_time: float | None = None
    """When the scheduler will end the job, as Unix time, if that is known."""
    refusal: str = ""
    """Why the scheduler would not requeue the job, if that is known beforehand."""
    silent: bool = False
    """Whether the state is unknown because the scheduler is busy or paused, and not out of reach for good."""
    was_preempted: bool = False
    """Tells a preemption that cancels the job from a person's `scancel`."""


@dataclasses.dataclass(frozen=True)
class JobSubmission:
    """When and from where a job was submitted, and how it has ended."""

    at: float
    by: str
    """The host and the session from which the job was submitted."""
    ended_at: float | None
    has_completed: bool
    """Whether the job's script has ended with exit code 0, and was never preempted."""


@dataclasses.dataclass(frozen=True)
class RequeueResult:
    """The result of a requeue: the job comes back, or was cancelled, or there is a `problem` to report."""

    comes_back: bool = False
    cancelled: bool = False
    problem: str = ""
    unreachable: bool = False
    """Whether the scheduler gave no answer here, so that a process that can reach it may still try."""


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC):
    """The job in which this process runs."""

    id: str
    """The id under which this job, and no other, is queried and requeued."""
    name: str
    submit_dir: Path
    restarts: int
    """How often the scheduler has started this job before."""
    nodes: str
    first_end_time: float | None = None
    """The end time as it was when the job started. It does not follow a change of the time limit."""
    step: str = ""
    """The job step, which all tasks of one `srun` share. It is empty in the batch script itself."""
    tasks: int = 1
    """How many tasks that step has."""

    @abc.abstractmethod
    def prepare(self) -> int | None:
        """Make sure that the methods below work even after a file system has stalled.

        Return the pid of the child process that was started for that, if there is one.
        """

    @abc.abstractmethod
    def is_batch(self) -> bool:
        """Whether the job is a script that can be started again, and not an interactive allocation."""

    @abc.abstractmethod
    def step_nodes(self) -> list[str]:
        """Return the nodes on which the tasks of this job step run."""

    @abc.abstractmethod
    def query(self, since: float = 0.0, patience_s: float = 0.0) -> JobInfo:
        """Ask the scheduler about the job. While it is silent, ask again for up to `patience_s`.

        A preemption that happened well before the time `since` is over, and does not count.
        """

    @abc.abstractmethod
    def requeue(self, state: JobState, patience_s: float = 0.0) -> RequeueResult:
        """Requeue the job, which was last seen in `state`. A cancelled job stays cancelled."""

    @abc.abstractmethod
    def exclude(self, nodes: Sequence[str]) -> str:
        """Keep the job off `nodes`, if it can run without them. Call this just after a requeue.

        Return why that was not possible, or "".
        """

    @abc.abstractmethod
    def restore_time_limit(self) -> str:
        """Give the job its full time limit back, if the scheduler has cut it to fit this start into a gap.

        Call this just after a requeue. Return why it was not possible, or "".
        """

    @abc.abstractmethod
    def submission(self, other: str = "") -> JobSubmission | None:
        """Describe this job's submission, or that of the job with the id `other`. None if it is not known."""

    @abc.abstractmethod
    def kill_wait_s(self) -> float:
        """Return the time between the scheduler's SIGTERM and its SIGKILL."""
