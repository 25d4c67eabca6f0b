"""What a run's folder says to a training that may want to go on with it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from preempt._job.state.run_dir import IDENTITY
from preempt._job.state.start import Start
from preempt._run import finished_marker, record
from preempt._run.fingerprint import Fingerprint


@dataclasses.dataclass(frozen=True, eq=False)
class EarlierRun:
    dir: Path
    fingerprint: Fingerprint
    is_numbered: bool
    """We have made up its name, for a later training in one `dir`."""
    began_at: float
    latest: dict[str, Any]
    """The event with which its latest attempt began."""
    start: Start
    """The start of the job to which that attempt belongs."""
    is_finished: bool
    was_given_up: bool
    """It has failed, and the script or its user has moved on."""
    holds_work: bool

    @classmethod
    def read(cls, folder: Path) -> EarlierRun | None:
        stored, events = IDENTITY.read(folder), record.read(folder)
        starts = [event for event in events if event["event"] == "start"] or [{"at": 0.0}]
        if stored is None and not events:
            return None
        stored = stored or {}
        saves_itself = any(event["event"] == "own_save" or event.get("self_saved") for event in events)
        has_checkpoints = any(folder.glob("step-*")) or any(folder.glob("rank-0/step-*"))
        return cls(
            dir=folder,
            fingerprint=Fingerprint.read(stored),
            is_numbered=stored.get("numbered", False),
            began_at=starts[0]["at"],
            latest=starts[-1],
            start=Start(starts[-1].get("key"), starts[-1].get("start", "0")),
            is_finished=finished_marker.read(folder) is not None,
            was_given_up=_was_given_up(events),
            holds_work=has_checkpoints or saves_itself,
        )

    def waits_for(self, start: Start) -> bool:
        """Whether an earlier start of the same job was interrupted in this run."""
        return start.follows(self.start) and not (self.is_finished or self.was_given_up)


def _was_given_up(events: list[dict[str, Any]]) -> bool:
    last = events[-1] if events else {}
    if last.get("outcome") != "failed" or last["comes_back"]:
        return False
    # An attempt that was refused, or has failed at once, leaves an interrupted run as it was.
    was_stopped = any(event["event"] == "stop" for event in events)
    return bool(last.get("progressed")) or not was_stopped
