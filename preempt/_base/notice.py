"""The plain values that travel between ranks: a notice to save or stop, and a failure."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any


class _Word(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


class Cause(_Word):
    """What asked a job to stop."""

    WARNING = "warning"
    DEADLINE = "deadline"
    TERMINATED = "terminated"
    INTERRUPTED = "interrupted"
    REQUESTED = "requested"


@dataclasses.dataclass(frozen=True)
class Notice:
    """A request to stop for `cause`, or only to save if `cause` is None."""

    cause: Cause | None
    what: str
    """Its source in the user's words: "SIGTERM", "the time limit"."""
    at: float = 0.0
    rank: int = 0
    host: str = ""
    requeue: bool = True
    """False once anyone has asked for a stop with no requeue."""
    periodic: bool = False
    """A save that nobody waits for: it may run in the background, and may fail."""
    requests: tuple[str, ...] = ()
    """The `preempt save` and `preempt stop` commands that wait for an answer."""

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Notice:
        cause = Cause(data["cause"]) if data["cause"] else None
        return cls(**{**data, "cause": cause, "requests": tuple(data["requests"])})


# In the order of the cause table, so that the strongest notice selects the same row as all of them would.
_STRENGTH = (Cause.INTERRUPTED, Cause.WARNING, Cause.DEADLINE, Cause.REQUESTED, Cause.TERMINATED, None)


def merge(notices: Iterable[Notice | None]) -> Notice | None:
    """Fold notices into the one that decides, whatever their order. A stop outranks a save."""
    given = [notice for notice in notices if notice is not None]
    if not given:
        return None
    first = min(given, key=lambda n: (_STRENGTH.index(n.cause), n.requeue, n.periodic, n.at, n.rank))
    return dataclasses.replace(
        first,
        requeue=all(notice.requeue for notice in given),
        requests=tuple(sorted({request for notice in given for request in notice.requests})),
    )


class FailureKind(_Word):
    """Why a job cannot reach an agreed stop."""

    FAILED = "failed"
    """The user's code raised, a watched child died, a save failed, or the ranks are out of step."""
    LOST = "lost"
    """A rank vanished, or fell silent."""
    HUNG = "hung"
    """Every rank is alive, but the job makes no progress."""
    LATE = "late"
    """A stop was asked for, but no safe point came in time."""
    ABORTED = "aborted"
    """A second Ctrl-C."""
    NOTHING_TO_SAVE = "nothing to save"
    """A stop came with no work since the checkpoint, and no safe point near. Its outcome is a plain stop."""


class Origin(_Word):
    """How a rank came to know of a failure."""

    RAISED = "raised"
    """Its own code raised an exception."""
    CHILD = "child"
    """A child that it watches died."""
    NOTICED = "noticed"
    """The library saw it."""


@dataclasses.dataclass(frozen=True)
class Failure:
    """An end with no collective save. The first one of a job is the one that every rank reports."""

    kind: FailureKind
    text: str
    rank: int = 0
    """The rank that failed, or else the one that noticed."""
    notice: Notice | None = None
    """The stop that this rank knew of before the failure."""
    origin: Origin = Origin.NOTICED
    node: str = ""
    """The node that may be at fault, if there is one."""
    absent: int = 0
    """How many ranks are known to be gone or frozen, so that nobody needs to wait for them."""
    is_a_nodes_fault: bool = False
    """The error says that the hardware of `node` has failed."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "notice": self.notice and self.notice.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Failure:
        notice = Notice.from_json(data["notice"]) if data["notice"] else None
        kind, origin = FailureKind(data["kind"]), Origin(data["origin"])
        return cls(**{**data, "kind": kind, "notice": notice, "origin": origin})
