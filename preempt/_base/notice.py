"""The two plain values that interrupt training, and that travel between the ranks.

A `Notice` asks for an orderly save or stop: all ranks come to one safe point, and save there. A `Failure`
says that this is no longer possible, for example because a rank has died.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any


class _StrEnum(str, enum.Enum):
    """An enum whose members print as their values. Python has `enum.StrEnum` only from 3.11 on."""

    def __str__(self) -> str:
        return str(self.value)


class Cause(_StrEnum):
    """What asked a job to stop. Each member is also a string, so `cause == "warning"` works."""

    WARNING = "warning"
    """The warning signal came, which Slurm sends ahead of the time limit or of a preemption."""
    DEADLINE = "deadline"
    """The guard's own timer found that the time limit is near."""
    TERMINATED = "terminated"
    """SIGTERM came, for example from a preemption or from `scancel`."""
    INTERRUPTED = "interrupted"
    """The user pressed Ctrl-C."""
    REQUESTED = "requested"
    """The script called `guard.request_stop()`, or the user ran `preempt stop`."""


@dataclasses.dataclass(frozen=True)
class Notice:
    """A request to stop for `cause`, or only to save if `cause` is None."""

    cause: Cause | None
    what: str
    """Where the notice came from, in words for the user, such as "SIGTERM" or "the time limit"."""
    at: float = 0.0
    """When it came. `rank` and `host` say where."""
    rank: int = 0
    host: str = ""
    requeue: bool = True
    """False once anyone has asked for a stop with no requeue."""
    periodic: bool = False
    """Whether this is a save that nobody waits for. Such a save may run in the background, and may fail."""
    requests: tuple[str, ...] = ()
    """The ids of the `preempt save` and `preempt stop` commands that wait for an answer."""

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Notice:
        fields = dict(data)
        fields["cause"] = Cause(data["cause"]) if data["cause"] else None
        fields["requests"] = tuple(data["requests"])
        return cls(**fields)


# The strongest cause comes first. The order is that of the table in `_job/ending/decision.py`, so that the
# strongest notice alone selects the same row of that table as all the notices together would.
_PRIORITY = (Cause.INTERRUPTED, Cause.WARNING, Cause.DEADLINE, Cause.REQUESTED, Cause.TERMINATED, None)


def merge(notices: Iterable[Notice | None]) -> Notice | None:
    """Combine notices into the one that decides. Their order does not matter, and a stop outranks a save.

    The result keeps the waiting requests of all notices, and allows a requeue only if all of them do.
    """
    given = [notice for notice in notices if notice is not None]
    if not given:
        return None
    requests: set[str] = set()
    for notice in given:
        requests.update(notice.requests)
    return dataclasses.replace(
        min(given, key=_strongest_first),
        requeue=all(notice.requeue for notice in given),
        requests=tuple(sorted(requests)),
    )


def _strongest_first(notice: Notice) -> tuple[float, ...]:
    """Sort by cause. Then prefer a stop with no requeue, a save that is waited for, and the earliest."""
    return _PRIORITY.index(notice.cause), notice.requeue, notice.periodic, notice.at, notice.rank


class FailureKind(_StrEnum):
    """Why the ranks of a job cannot stop together at a safe point."""

    FAILED = "failed"
    """The user's code raised, a watched child died, a save failed, or the ranks are out of step."""
    LOST = "lost"
    """A rank vanished, or fell silent."""
    HUNG = "hung"
    """Every rank is alive, but the job makes no progress."""
    LATE = "late"
    """A stop was asked for, but no safe point came in time."""
    ABORTED = "aborted"
    """The user pressed Ctrl-C a second time."""
    NOTHING_TO_SAVE = "nothing to save"
    """A stop came with no work since the checkpoint, and no safe point near. Its outcome is a plain stop."""


class Origin(_StrEnum):
    """How a rank came to know of a failure."""

    RAISED = "raised"
    """The rank's own code raised an exception."""
    CHILD = "child"
    """A child process that the rank watches has died."""
    NOTICED = "noticed"
    """One of our own checks found the failure."""


@dataclasses.dataclass(frozen=True)
class Failure:
    """A reason to end the job without a collective save. Every rank reports the job's first failure."""

    kind: FailureKind
    text: str
    """What has happened, in words for the user."""
    rank: int = 0
    """The rank that failed. If that is not known, the rank that noticed."""
    notice: Notice | None = None
    """The stop that this rank knew of before the failure."""
    origin: Origin = Origin.NOTICED
    node: str = ""
    """The node that may be at fault, if there is one."""
    absent: int = 0
    """How many ranks are known to be gone or frozen, so that nobody needs to wait for them."""
    is_a_nodes_fault: bool = False
    """Whether the error says that the hardware of `node` has failed."""

    def to_json(self) -> dict[str, Any]:
        data = dict(vars(self))
        if self.notice is not None:
            data["notice"] = self.notice.to_json()
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Failure:
        fields = dict(data)
        fields["kind"] = FailureKind(data["kind"])
        fields["origin"] = Origin(data["origin"])
        fields["notice"] = Notice.from_json(data["notice"]) if data["notice"] else None
        return cls(**fields)
