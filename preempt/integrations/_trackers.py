"""What the adapters for W&B and MLflow share: the tracker's run id, and calls that must not hold a job up."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from preempt import _threads
from preempt._lifecycle.attempt import Attempt
from preempt._lifecycle.observers import Observer
from preempt._log import log
from preempt._outcome import Outcome
from preempt._run.own_files import OwnJson
from preempt.errors import Aborted, Preempted


def _file(tracker: str) -> OwnJson:
    return OwnJson(f"{tracker}-run.json", ("tracker_run_id",))


def stored_id(folder: Path | None, tracker: str) -> str | None:
    """The id that the run in `folder` has in a tracker."""
    found = folder and _file(tracker).read(folder)
    return str(found["tracker_run_id"]) if found else None


class TrackerRun(Observer):
    """Follows one attempt on rank 0, for a tracker's run that outlasts it."""

    def __init__(self, attempt: Attempt, tracker: str, run_id: str) -> None:
        self.attempt, self.tracker = attempt, tracker
        self.outcome: Outcome | None = None
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._latest: Future[Any] | None = None
        self._warned = False
        earlier = stored_id(attempt.dir, tracker)
        self.continues = earlier == run_id
        if earlier not in (None, run_id):
            log.warning(
                "this attempt logs to the %s run %s, and the one before to %s, since it was started before "
                "the guard. Leave its start to the trainer, or use preempt.integrations.%s.",
                *(tracker, run_id, earlier, tracker),
            )
        if not self.continues:
            with contextlib.suppress(OSError):
                _file(tracker).write(attempt.dir, {"tracker_run_id": run_id})
        attempt.observe(self)

    @property
    def is_interrupted(self) -> bool:
        """Whether the job is stopping, so that the tracker's run has neither finished nor failed."""
        is_leaving = isinstance(sys.exc_info()[1], Preempted | Aborted)
        return (
            self.outcome.is_a_stop or is_leaving if self.outcome else self.attempt.has_stopped or is_leaving
        )

    @property
    def is_calling(self) -> bool:
        """Whether this is the thread of `call`."""
        return threading.current_thread().name == "preempt-tracker"

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        self.outcome = outcome

    def call(self, work: Callable[[], Any], patience_s: float, *, in_any_case: bool = False) -> Any:
        """Run `work` on a thread, after all earlier calls. None if it fails, or takes over `patience_s`.

        While an earlier one is overdue, it is not waited for, unless `in_any_case`.
        """
        if self._latest is None:
            _threads.start("tracker", self._run)
        is_behind = self._latest is not None and not self._latest.done()
        future = self._latest = Future()
        self._calls.put((work, future))
        wait([future], patience_s if in_any_case or not is_behind else 0)
        return future.result() if future.done() else None

    def _run(self) -> None:
        while True:
            work, future = self._calls.get()
            result = None
            try:
                result = work()
            except Exception as error:
                if not self._warned:
                    log.warning(
                        "%s has refused or missed a call, and the job goes on: %s", self.tracker, error
                    )
                self._warned = True
            future.set_result(result)
