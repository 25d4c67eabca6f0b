"""For a Hydra app in a batch job with no supervisor: skip Slurm's extra start of a job that has finished."""

from __future__ import annotations

import atexit
import os
import sys

from preempt._lifecycle import observers
from preempt._outcome import Outcome
from preempt._run import channel, starts
from preempt._run.job import current_job
from preempt.sync.group import likely_rank


class AppMarks(observers.Observer):
    """Leaves the marks that a supervisor would. A process has one, however many apps it runs."""

    def __init__(self) -> None:
        self._marks: starts.CommandMarks | None = None
        self._pid = 0
        self._running = self._failed = self._trained = False

    def begin(self) -> None:
        self._running, job = True, current_job()
        if self._marks is not None or job is None or channel.ENV in os.environ or not job.is_batch():
            return
        self._pid, self._marks = os.getpid(), starts.CommandMarks(job, likely_rank(), sys.argv)
        if self._marks.skips():
            raise SystemExit(0)
        observers.of_every_attempt.append(self)
        atexit.register(self._note_success, self._marks)

    def end(self) -> None:
        self._running = False

    def fail(self) -> None:
        self._failed = True

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        self._trained = outcome.code == 0

    def _note_success(self, marks: starts.CommandMarks) -> None:
        failed = self._running or self._failed or getattr(sys, "last_value", None) is not None
        if os.getpid() == self._pid and not failed:
            marks.note_success(trained=self._trained)
