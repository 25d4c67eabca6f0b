"""Trainings that run side by side in one job. A requeue ends them all, so it waits until each has saved."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from preempt._base import process_info
from preempt._base.json_files import read_json
from preempt._base.threads import Timebox
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Entry, Journal
from preempt._run import lock, requests


class OtherTrainings:
    """The job's live trainings, as seen by one that wants to requeue it and has told the journal so."""

    def __init__(self, journal: Journal, silence_s: float) -> None:
        """One on another node counts as dead once its heartbeat has stood still for `silence_s`."""
        self._journal, self._silence_s, self._disk = journal, silence_s, Timebox()
        self._heartbeats: dict[str, tuple[object, float]] = {}
        """The latest of each run, and when it was first seen."""
        self._asked: set[str] = set()

    def ask_to_stop(self) -> list[str]:
        """Returns the folders of those that are still at work. Each is asked only once."""
        live = fold(self._journal.read_this_start()).live_trainings.values()
        # An attempt that was killed has never said that it left, but a retry has taken its place.
        latest = {training["dir"]: training for training in live}
        return self._disk.run(lambda: [run for run, training in latest.items() if self._ask(training)]) or []

    def _ask(self, training: Entry) -> bool:
        run, state = training["dir"], process_info.state(training["process"])
        heartbeat = read_json(lock.path(Path(run))) or {}
        if state in process_info.GONE or heartbeat.get("released"):
            return False
        with contextlib.suppress(OSError):  # Slurm's own signal may yet make it save.
            if run not in self._asked:
                requests.send(Path(run), training["attempt"], "stop", requeue=True)
                self._asked.add(run)
        if run not in self._heartbeats or self._heartbeats[run][0] != heartbeat:
            self._heartbeats[run] = heartbeat, time.monotonic()
        return state is not None or time.monotonic() - self._heartbeats[run][1] < self._silence_s
