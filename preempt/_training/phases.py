"""The phases of an attempt, and the events that lead from one phase to the next.

This module is only a table. `AttemptState` holds the current phase, and changes it by this table.

The three usual paths are:

- Training ends: ENTERED, JOINED, RUNNING, FINISHING, FINISHED, EXITING, CLOSED.
- The job is stopped: ENTERED, JOINED, RUNNING, STOPPING, EXITING, CLOSED.
- Something fails: any phase before EXITING, and then FAILING, EXITING, CLOSED.
"""

from __future__ import annotations

import dataclasses
import enum

from preempt._base.notice import Failure, Notice
from preempt._base.outcome import Outcome


class Phase(enum.Enum):
    """Where an attempt is in its life. Each value says what the phase means, for use in messages."""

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
    """The ranks have met, so this process knows its rank and the world size."""

    rank: int
    size: int


class Resumed:
    """The newest checkpoint is loaded, or the run has none."""


@dataclasses.dataclass(frozen=True)
class StopAgreed:
    """The ranks have agreed to stop after `step`, because of `notice`."""

    notice: Notice
    step: int
    self_saved: bool
    """The script has heard of the stop from `should_stop()`, and saves by itself."""


class FinishBegun:
    """Training has come to its end, and the final save begins."""


class Finished:
    """This job has nothing left to train."""


@dataclasses.dataclass(frozen=True)
class Finalized:
    """The exit code is fixed, and the job has been requeued if it is to come back."""

    outcome: Outcome


class Closed:
    """The guard has stopped its threads and given back the signals."""


Event = Joined | Resumed | StopAgreed | FinishBegun | Finished | Failure | Finalized | Closed

# A guard is normally closed from EXITING. It is closed from an earlier phase only after an error at its
# start, or after an error in our own code.
_CLOSE: dict[type, Phase] = {Closed: Phase.CLOSED}
_FAIL_OR_CLOSE = {Failure: Phase.FAILING, **_CLOSE}
_END_TRAINING = {StopAgreed: Phase.STOPPING, FinishBegun: Phase.FINISHING, Finished: Phase.FINISHED}

TRANSITIONS: dict[Phase, dict[type, Phase]] = {
    Phase.ENTERED: {Joined: Phase.JOINED, **_FAIL_OR_CLOSE},
    # `Finished` comes with no resume if the process group was destroyed first. There is nothing to mark then.
    Phase.JOINED: {Resumed: Phase.RUNNING, Finished: Phase.FINISHED, **_FAIL_OR_CLOSE},
    # `Finished` comes with no final save if Slurm has started a finished job once more.
    Phase.RUNNING: {**_END_TRAINING, **_FAIL_OR_CLOSE},
    # A script may catch the error of a final save and go on, so training can end a second time.
    Phase.FINISHING: {**_END_TRAINING, **_FAIL_OR_CLOSE},
    Phase.STOPPING: {Finalized: Phase.EXITING, **_FAIL_OR_CLOSE},
    # `Resumed` is allowed here because a script that has finished with no resume may still save.
    Phase.FINISHED: {Resumed: Phase.FINISHED, Finalized: Phase.EXITING, **_FAIL_OR_CLOSE},
    Phase.FAILING: {Finalized: Phase.EXITING, **_CLOSE},
    Phase.EXITING: _CLOSE,
    Phase.CLOSED: {},
}
"""For each phase: the kinds of event that it accepts, and the phase to which each of them leads."""


def next_phase(phase: Phase, event: Event) -> Phase | None:
    """Return the phase after `event`, or None if the event comes too late, as a second failure does."""
    return TRANSITIONS[phase].get(type(event))
