"""The fixed waits that shape how a job ends. They are no options: only tests change them.

A test sets an attribute of `waits`, or, for other processes, `_PREEMPT_WAITS` to a JSON object of names
and values. Read a wait where it is used, not at import.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence

ENV = "_PREEMPT_WAITS"


@dataclasses.dataclass
class Waits:
    same_press_s: float = 0.5
    """Two SIGINTs this close are one Ctrl-C: a launcher forwards the press that its children have had."""
    head_start_s: float = 1.0
    """The rank that raised exits this much ahead of the others, so that a launcher shows its traceback."""
    forced_exit_s: float = 3.5
    """A rank that has not left its guard this long after a failure is ended by force."""
    gate_s: float = 2.0
    """A rank waits this long or more at a safe point for the others' answers, and then takes another step."""
    roll_call_s: float = 2.5
    """A rank that does not answer a roll call in this time counts as lost."""
    lock_beat_s: float = 2.0
    """Between two heartbeats in a run's lock file."""
    turn_s: float = 2.0
    """A task gives the one before it this long to begin with the job's ending, and then does it itself."""
    silence_s: float = 4.0
    """A task that has begun with it, and is silent for this long, counts as dead."""
    same_signal_s: float = 1.0
    """Slurm signals a job's processes one after another, so ours may come this long after a child's."""
    shared_folder_s: float = 70.0
    """For a folder that one node has made to show on the others."""
    requeue_pauses_s: Sequence[float] = (0.0, 1.0, 3.0)
    """Before each try of `scontrol requeue`."""
    controller_s: float = 1800.0
    """For a silent controller, at the end of a job. If the job's time runs out first, Slurm ends the wait."""
    disk_s: float = 3.0
    """For a small read or write on the way to a requeue. After that the file system counts as stalled."""
    query_retries_s: Sequence[float] = (15, 60, 300, 1800)
    """When to ask for the time limit again. The controller is at its busiest just as a large array starts."""
    guard_after_sigterm_s: float = 20.0
    """A supervisor keeps a SIGTERM this long for a guard that is not open yet."""
    term_to_kill_s: float = 5.0
    """Between a supervisor's SIGTERM and its SIGKILL."""
    linger_s: float = 30.0
    """For what a successful command has left running in the background."""
    save_gap_s: float = 60.0
    """The least time between two periodic saves whose interval we choose."""
    upload_s: float = 3600.0
    """For the `on_commit` hooks, once training has finished."""
    tracker_s: float = 5.0
    """For an experiment tracker, at a stop. The other waits for MLflow are multiples of this one."""
    stall_s: float = 60.0
    """A stretch between two safe points that is shorter than this is never taken for a hang."""
    retry_exit_s: float = 5.0
    """For a command to end by itself, before it is killed so that it can be started again."""
    retry_meeting_s: float = 30.0
    """For the supervisors of all tasks to be ready for that. A node that is not, counts as lost."""
    cheap_s: float = 1.0
    """A save or a validation that is quicker than this is not worth avoiding."""


waits = Waits(**json.loads(os.environ.get(ENV, "{}")))
