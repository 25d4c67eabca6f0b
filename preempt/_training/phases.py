"""The phases of an attempt, and the events that lead from one to the next, as a pure table."""

from __future__ import annotations

import dataclasses
import enum

from preempt._base.notice import Failure, Notice
from preempt._base.outcome import Outcome


class Phase(enum.Enum):
    ENTERED = "the guard holds the signals, and the ranks have not met"
    JOINED = "the ranks have met, and watch each other"
    RUNNING = "the state is restored, and safe points are expected"
    STOPPING = "the ranks have agreed to stop"
    FINISHING = "the final save is under way"
    FINISHED = "training is over for good"
    FAILING = "the ranks cannot reach an agreed end"
    EXITING = "the outcome is final, and the guard cleans up"
    CLOSED = "the guard has let go of everything"


@dataclasses.dataclass(frozen=True)
class Joined:
    rank: int
    size: int


class Resumed: ...


@dataclasses.dataclass(frozen=True)
class StopAgreed:
    notice: Notice
    step: int
    self_saved: bool
    """The script has heard of the stop from `should_stop()`, and saves by itself."""


class FinishBegun: ...


class Finished: ...


@dataclasses.dataclass(frozen=True)
class Finalized:
    outcome: Outcome


class Closed: ...


Event = Joined | Resumed | StopAgreed | FinishBegun | Finished | Failure | Finalized | Closed

_CLOSE: dict[type, Phase] = {
    Closed: Phase.CLOSED
}  # Before EXITING, only over an error at the start, or in ours.
_FAIL = {Failure: Phase.FAILING, **_CLOSE}
_END = {StopAgreed: Phase.STOPPING, FinishBegun: Phase.FINISHING, Finished: Phase.FINISHED}
TRANSITIONS: dict[Phase, dict[type, Phase]] = {
    Phase.ENTERED: {Joined: Phase.JOINED, **_FAIL},
    # Finished with no resume: the process group was destroyed first, so there is nothing to mark.
    Phase.JOINED: {Resumed: Phase.RUNNING, Finished: Phase.FINISHED, **_FAIL},
    # Finished with no final save: Slurm has started a finished job once more.
    Phase.RUNNING: {**_END, **_FAIL},
    # A script may catch the error of a final save, and go on.
    Phase.FINISHING: {**_END, **_FAIL},
    Phase.STOPPING: {Finalized: Phase.EXITING, **_FAIL},
    # Resumed: a script that has finished with no resume may still save.
    Phase.FINISHED: {Resumed: Phase.FINISHED, Finalized: Phase.EXITING, **_FAIL},
    Phase.FAILING: {Finalized: Phase.EXITING, **_CLOSE},
    Phase.EXITING: _CLOSE,
    Phase.CLOSED: {},
}


def next_phase(phase: Phase, event: Event) -> Phase | None:
    """None if the event comes too late, as a second failure does."""
    return TRANSITIONS[phase].get(type(event))
