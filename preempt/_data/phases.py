"""The phases that the user's loops go through in one attempt.

    NEW ------------------------------------> RUNNING ---> FROZEN
     `--> LOADED --> RESTORING <--> SKIPPING ----^

`Progress` has one phase, and changes it only through `TRANSITIONS`.
"""

from __future__ import annotations

import enum


class LoopPhase(enum.Enum):
    NEW = "No loop has started, and there is no resume point."
    LOADED = "No loop has started, and a checkpoint has given a resume point."
    RESTORING = "The script is on its way to the resume point. Loops that were over are empty."
    SKIPPING = "As RESTORING, and an empty loop has been started but not yet asked for a batch."
    RUNNING = "The loops hand out batches, and their positions follow the script."
    FROZEN = "The job is stopping. Leaving a loop no longer changes any position."


class LoopEvent(enum.Enum):
    LOAD = "A checkpoint with a resume point was loaded."
    START = "The script starts a loop."
    BEGIN_SKIP = "The script was given an empty loop."
    END_SKIP = "The script has found that loop empty."
    FINISH_RESTORE = "The script has reached the resume point, or has gone on by another way."
    FREEZE = "The job is stopping, or the guard closes."


TRANSITIONS = {
    (LoopPhase.NEW, LoopEvent.LOAD): LoopPhase.LOADED,
    (LoopPhase.NEW, LoopEvent.START): LoopPhase.RUNNING,
    (LoopPhase.LOADED, LoopEvent.START): LoopPhase.RESTORING,
    (LoopPhase.LOADED, LoopEvent.FINISH_RESTORE): LoopPhase.NEW,
    (LoopPhase.RESTORING, LoopEvent.BEGIN_SKIP): LoopPhase.SKIPPING,
    (LoopPhase.RESTORING, LoopEvent.FINISH_RESTORE): LoopPhase.RUNNING,
    (LoopPhase.SKIPPING, LoopEvent.END_SKIP): LoopPhase.RESTORING,
    (LoopPhase.SKIPPING, LoopEvent.FINISH_RESTORE): LoopPhase.RUNNING,
    **{(phase, LoopEvent.FREEZE): LoopPhase.FROZEN for phase in LoopPhase},
}
"""An event that has no row for a phase leaves that phase as it is."""

BEFORE_ANY_LOOP = (LoopPhase.NEW, LoopPhase.LOADED)
