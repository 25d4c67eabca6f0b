"""The phases that the script's loops go through in one attempt.

A new run takes the upper way, and a resumed run takes the lower one:

    NEW ------------------------------------> RUNNING ---> FROZEN
     `--> LOADED --> RESTORING <--> SKIPPING ----^

`Progress` is always in one phase. It changes the phase only by looking up an event in `TRANSITIONS`.
"""

from __future__ import annotations

import enum


class LoopPhase(enum.Enum):
    """How far the loops have come. The value of each member says what it means."""

    NEW = "No loop has started, and there is no resume point."
    LOADED = "No loop has started, and a checkpoint has given a resume point."
    RESTORING = "The script is on its way to the resume point. Loops that were over are empty."
    SKIPPING = "As RESTORING, and the script has started an empty loop but has not asked it for a batch yet."
    RUNNING = "The loops hand out batches, and their positions follow the script."
    FROZEN = "The job is stopping. Leaving a loop no longer changes any position."


class LoopEvent(enum.Enum):
    """Something that may change the phase. The value of each member says when it happens."""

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
"""The next phase for each phase and event. If a pair is not listed, the phase stays as it is."""

BEFORE_ANY_LOOP = (LoopPhase.NEW, LoopPhase.LOADED)
