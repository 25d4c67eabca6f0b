"""Reads a folder that holds a run, so that `series.py` can decide whether a training may go on with it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from preempt._job.state.start import Start
from preempt._run import finished_marker, record
from preempt._run.fingerprint import Fingerprint
from preempt._run.run_dir import IDENTITY


@dataclasses.dataclass(frozen=True, eq=False)
class EarlierRun:
    """A run as it was when its folder was read. Two of these are equal only if they are the same object."""

    dir: Path
    fingerprint: Fingerprint
    is_numbered: bool
    """Whether we have made up the folder's name, such as `train-2`, for a later training in one `dir`."""
    began_at: float
    """When its first attempt began."""
    latest: dict[str, Any]
    """The "start" event of its latest attempt."""
    start: Start
    """The start of the job to which that attempt belongs."""
    is_finished: bool
    was_given_up: bool
    """Whether it has failed, and the script or its user has moved on."""
    holds_work: bool
    """Whether it has a checkpoint, or its script has saved by itself."""

    @classmethod
    def read(cls, folder: Path) -> EarlierRun | None:
        """Return the run in `folder`, or None if the folder holds none."""
        identity = IDENTITY.read(folder)
        events = record.read(folder)
        if identity is None:
            if not events:
                return None
            identity = {}
        starts = [event for event in events if event["event"] == "start"]
        if not starts:
            starts = [{"at": 0.0}]
        latest = starts[-1]
        saves_itself = any(event["event"] == "own_save" or event.get("self_saved") for event in events)
        return cls(
            dir=folder,
            holds_work=has_checkpoints(folder) or saves_itself,
            fingerprint=Fingerprint.read(identity),
            is_numbered=identity.get("numbered", False),
            began_at=starts[0]["at"],
            latest=latest,
            start=Start(latest.get("key"), latest.get("start", "0")),
            is_finished=finished_marker.read(folder) is not None,
            was_given_up=_was_given_up(events),
        )

    def was_interrupted_before(self, start: Start) -> bool:
        """Whether an earlier start of the same job was interrupted in this run, so that it should go on."""
        if self.is_finished or self.was_given_up:
            return False
        return start.follows(self.start)


def has_checkpoints(folder: Path) -> bool:
    """Whether a run's folder has a checkpoint. With `sync=independent`, each rank has its own subfolder."""
    return any(folder.glob("step-*")) or any(folder.glob("rank-0/step-*"))


def _was_given_up(events: list[dict[str, Any]]) -> bool:
    if not events:
        return False
    last = events[-1]
    if last.get("outcome") != "failed" or last["comes_back"]:
        return False
    if last.get("progressed"):
        return True
    # An attempt that was refused, or that has failed at once, leaves an interrupted run as it was.
    was_interrupted = any(event["event"] == "stop" for event in events)
    return not was_interrupted
