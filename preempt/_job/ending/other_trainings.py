"""Finds the trainings that run side by side in one job, and asks them to stop.

A batch script may start several trainings at once, such as one for each GPU. A requeue ends them all, so the
training that wants one first waits until the others have saved. Each training announces itself in the job's
journal, and is asked to stop in the same way as by the command `preempt stop`.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from preempt._base import process_info
from preempt._base.json_files import read_json
from preempt._base.threads import Timebox
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Entry, Journal
from preempt._run import lock, requests


class _SeenHeartbeat(NamedTuple):
    content: object
    """What the run's lock file held."""
    first_seen_at: float
    """By our own monotonic clock, since the clock of another node may differ."""


class OtherTrainings:
    """The job's live trainings. The caller must have told the journal that its own training has left."""

    def __init__(self, journal: Journal, silence_s: float) -> None:
        """A training on another node counts as dead once its heartbeat has stood still for `silence_s`."""
        self._journal = journal
        self._silence_s = silence_s
        self._disk = Timebox()
        self._heartbeats: dict[str, _SeenHeartbeat] = {}
        """The latest heartbeat of each run, by its folder."""
        self._asked: set[str] = set()
        """The folders of the runs that have been asked to stop."""

    def ask_to_stop(self) -> list[str]:
        """Ask each live training to stop, and return their folders. Call it again until none is left.

        Each training is asked only once. If the disk has stalled, the result is empty: they cannot save.
        """
        announced = fold(self._journal.read_this_start()).live_trainings.values()
        # Only the latest attempt of a run counts. A killed one never said that it left, but was retried.
        by_folder = {training["dir"]: training for training in announced}

        def ask_all() -> list[str]:
            return [folder for folder, training in by_folder.items() if self._ask_if_alive(training)]

        return self._disk.run(ask_all) or []

    def _ask_if_alive(self, training: Entry) -> bool:
        """Ask one training to stop, and return whether it is still alive."""
        folder = training["dir"]
        process_state = process_info.state(training["process"])
        heartbeat = read_json(lock.path(Path(folder))) or {}
        if process_state in process_info.GONE or heartbeat.get("released"):
            return False

        if folder not in self._asked:
            # If the request cannot be written, Slurm's own signal may still make the training save.
            with contextlib.suppress(OSError):
                requests.send(Path(folder), training["attempt"], "stop", requeue=True)
                self._asked.add(folder)

        seen = self._heartbeats.get(folder)
        if seen is None or seen.content != heartbeat:
            seen = _SeenHeartbeat(heartbeat, time.monotonic())
            self._heartbeats[folder] = seen
        if process_state is not None:
            return True  # It runs on this node, where we can see its process.
        return time.monotonic() - seen.first_seen_at < self._silence_s
