"""The fixed waits that shape how a job ends. They are not options, and only tests change them.

A test sets an attribute of `waits`. For other processes, it sets `_PREEMPT_WAITS` to a JSON object of names
and values. So read a wait where it is used, and do not copy it into a constant at import.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence

ENV = "_PREEMPT_WAITS"


@dataclasses.dataclass
class Waits:
    """All values are in seconds."""

    # Signals.
    same_press_s: float = 0.5
    """Two SIGINTs this close are one Ctrl-C, since a launcher forwards a press that its children have had."""
    same_signal_s: float = 1.0
    """Slurm signals a job's processes one after another, so our signal may come this long after a child's."""

    # The ranks.
    gate_s: float = 2.0
    """A rank waits at least this long at a safe point for the others' answers, and then goes on."""
    roll_call_s: float = 2.5
    """A rank that does not answer a roll call in this time counts as lost."""
    stall_s: float = 60.0
    """A stretch between two safe points that is shorter than this is never taken for a hang."""
    head_start_s: float = 1.0
    """The rank that raised exits this much ahead of the others, so that a launcher shows its traceback."""
    forced_exit_s: float = 3.5
    """A rank that has not left its guard this long after a failure is ended by force."""

    # The end of a job, when one task asks Slurm and requeues the job for all of them.
    turn_s: float = 2.0
    """A task gives the task before it this long to begin with that work, and then does it itself."""
    silence_s: float = 4.0
    """A task that has begun with that work, and is then silent for this long, counts as dead."""
    requeue_pauses_s: Sequence[float] = (0.0, 1.0, 3.0)
    """The pause before each try of `scontrol requeue`."""
    controller_s: float = 1800.0
    """How long we wait for Slurm's controller if it is silent. The time limit may end the wait first."""

    # The time limit.
    query_retries_s: Sequence[float] = (15, 60, 300, 1800)
    """When to ask for the time limit again. The controller is at its busiest just as a large array starts."""

    # The file system.
    lock_beat_s: float = 2.0
    """The time between two heartbeats in a run's lock file."""
    shared_folder_s: float = 70.0
    """How long a folder that one node has made may take to appear on the others."""
    disk_s: float = 3.0
    """How long a small read or write may take on the way to a requeue, before the disk counts as stalled."""

    # The supervisor.
    guard_after_sigterm_s: float = 20.0
    """A supervisor keeps a SIGTERM this long for a guard that is not open yet."""
    term_to_kill_s: float = 5.0
    """The time between a supervisor's SIGTERM and its SIGKILL."""
    linger_s: float = 30.0
    """How long it waits for the processes that a successful command has left running in the background."""
    retry_exit_s: float = 5.0
    """How long a command gets to end by itself, before it is killed so that it can be started again."""
    retry_meeting_s: float = 30.0
    """How long the supervisors of all tasks get to be ready for a retry. A late node counts as lost."""

    # Saves, and what follows them.
    save_gap_s: float = 60.0
    """The least time between two periodic saves, if we choose their interval."""
    cheap_s: float = 1.0
    """A save or a validation that is quicker than this is not worth avoiding."""
    upload_s: float = 3600.0
    """How long we wait for the `on_commit` hooks and for W&B, once training has finished."""
    tracker_s: float = 5.0
    """How long we wait for an experiment tracker at a stop. The other waits for MLflow derive from this."""


waits = Waits(**json.loads(os.environ.get(ENV, "{}")))
