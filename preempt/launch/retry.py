"""`preempt run --retry`: after a crash or a hang, the command starts again on the nodes that the job has.

While a retry is left, whoever ends the attempt leaves the job as it is (`decision.is_retried`). The
supervisors of the step's tasks then meet in the job's folder. If all of them come, each starts its command
again. If not, a node is lost or a task cannot go on, and one of them requeues the job after all.
"""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Callable
from typing import Any

from preempt import _process
from preempt._context import RunContext
from preempt._lifecycle.decision import is_retried
from preempt._lifecycle.finalize import finalize, query_and_decide
from preempt._log import log
from preempt._outcome import Outcome
from preempt._run import retries, run_dir
from preempt._run.files import once
from preempt._scheduler import Job
from preempt._waits import waits
from preempt.launch.forwarder import SignalForwarder
from preempt.notice import merge
from preempt.sync import group

_UP, _READY, _GONE = "up", "ready", "gone"


class RetryRound:
    """One run of the command, in the supervisor that may start it again."""

    def __init__(self, job: Job | None) -> None:
        self._job = job
        self._tasks = job.tasks if job and job.step else 1
        self._marks = retries.of_round(job) if job and self._tasks > 1 else None
        self._looked_at, self._due_since = time.monotonic(), math.inf
        if self._marks is not None:
            self._marks.add(_UP, group.task(), _process.host())

    def overdue_s(self, reported: Callable[[], Outcome | None]) -> float:
        """For how long the command should have been gone. Call it often, while the command runs."""
        now = time.monotonic()
        # All tasks together look at the shared disk twenty times a second at most.
        if self._due_since == math.inf and now - self._looked_at > max(1.0, self._tasks / 20):
            self._looked_at, outcome = now, reported()
            if (outcome and is_retried(outcome)) or (self._marks and self._marks.read(_READY)):
                self._due_since = now
        return now - self._due_since - waits.retry_exit_s

    def agrees(self, outcome: Outcome | None, forwarder: SignalForwarder) -> bool:
        """Once the command has ended: whether to start it again."""
        had_a_stop = bool(forwarder.stops())
        ready = outcome is not None and is_retried(outcome) and not had_a_stop
        if self._marks is not None and not (ready and forwarder.end.has_a_lone_rank()):
            self._marks.add(_READY if ready else _GONE, group.task())
            ready = ready and once(self._marks.folder / ".verdict", self._await_the_others)["all"]
        if ready and self._job is not None:
            retries.note_retry(self._job)
        return ready

    def _await_the_others(self) -> dict[str, Any]:
        assert self._marks is not None and self._job is not None
        deadline = time.monotonic() + waits.retry_meeting_s + self._tasks / 20
        while len(ready := self._marks.read(_READY)) < self._tasks:
            if self._marks.read(_GONE):
                return {"all": False}
            if time.monotonic() > deadline:
                missing = {node for task, node in self._marks.read(_UP) if [task] not in ready}
                log.error(
                    "the tasks on %s did not come back for a retry", ", ".join(sorted(missing)) or "a node"
                )
                if len(missing) == 1:
                    retries.note_faulty_node(self._job, missing.pop())
                return {"all": False}
            time.sleep(0.05)
        return {"all": True}

    def give_up(self, outcome: Outcome | None, forwarder: SignalForwarder) -> Outcome | None:
        """There is no retry. Decide anew, and requeue, if that was left out for its sake."""
        if outcome is None or not is_retried(outcome):
            return outcome
        os.environ.update(RunContext.current().to_env(retries_left=0))
        job, notice = self._job, merge([outcome.context.notice, *forwarder.stops().values()])
        context = dataclasses.replace(outcome.context, notice=notice)
        marker = run_dir.requeue_marker(job, f"no-retry-{job.step}") if job and job.step else None

        def decide() -> Outcome:
            return query_and_decide(job, context, outcome.progress, outcome.detail)

        final = finalize(
            job, marker, decide, supervised=not forwarder.is_outermost, config=forwarder.end.config
        )
        forwarder.report(final)
        return final
