"""`preempt run --retry`: after a crash or a hang, the command starts again on the nodes that the job has.

While a retry is left, whoever ends the attempt leaves the job as it is (`decision.is_retried`). The
supervisors of the step's tasks then meet in the job's journal. If all of them come, each starts its command
again. If not, a node is lost or a task cannot go on, and the job is requeued after all.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from preempt._base import process_info, this_rank
from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.outcome import Outcome
from preempt._base.scheduler import Job
from preempt._base.waits import waits
from preempt._job.ending.decision import is_retried
from preempt._job.state import run_dir
from preempt._job.state.job import question_of_step
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once
from preempt._job.supervisor.forwarder import SignalForwarder


class RetryRound:
    """One run of the command, in the supervisor that may start it again."""

    def __init__(self, job: Job | None) -> None:
        self._job, self._journal, self._start = job, Journal(job), run_dir.this_start(job)
        self._tasks = job.tasks if job and job.step else 1
        self._meeting = f"retry-{run_dir.tag(RunContext.current().command, self._start.number)}"
        self._looked_at, self._due_since = time.monotonic(), math.inf

    def overdue_s(self, reported: Callable[[], Outcome | None]) -> float:
        """For how long the command should have been gone. Call it often, while the command runs."""
        now = time.monotonic()
        # All tasks together look at the shared disk twenty times a second at most.
        if self._due_since == math.inf and now - self._looked_at > max(1.0, self._tasks / 20):
            self._looked_at, outcome = now, reported()
            if (outcome and is_retried(outcome)) or (self._job and self._others_wait(self._job)):
                self._due_since = now
        return now - self._due_since - waits.retry_exit_s

    def agrees(self, outcome: Outcome | None, forwarder: SignalForwarder) -> bool:
        """Once the command has ended: whether to start it again."""
        is_ready = outcome is not None and is_retried(outcome) and not forwarder.stops()
        job = self._job
        if job is None or self._tasks == 1 or (is_ready and forwarder.end.has_a_lone_rank()):
            return is_ready
        task = {"task": this_rank.task(), "node": process_info.host(), "is_ready": is_ready}
        has_come = self._journal.add("task", meeting=self._meeting, **task)
        if is_ready and not has_come and this_rank.task() == 0:
            log.error(
                "the tasks cannot meet for a retry, since %s cannot be written", run_dir.job_folder(job)
            )
        if not (is_ready and has_come):
            return False
        return bool(answer_once(self._journal, self._question(job), lambda: self._await_all_tasks(job)))

    def _question(self, job: Job) -> str:
        return question_of_step(job, "whether all tasks are ready for a retry")

    def _others_wait(self, job: Job) -> bool:
        entries = self._journal.read_this_start() if self._tasks > 1 else []
        return any(entry.get("question") == self._question(job) for entry in entries)

    def _await_all_tasks(self, job: Job) -> bool:
        deadline = time.monotonic() + waits.retry_meeting_s + self._tasks / 20
        while True:
            tasks = {each["task"]: each for each in self._journal.read_this_start(self._meeting)}.values()
            if not all(task["is_ready"] for task in tasks):
                return False
            if len(tasks) == self._tasks:
                # The task that ended the attempt may not have known of another node's fault.
                return not fold(self._journal.read_this_start()).faults[self._start.of_command]
            if time.monotonic() > deadline:
                self._blame(sorted(set(job.step_nodes()) - {task["node"] for task in tasks}))
                return False
            time.sleep(0.05)

    def _blame(self, silent_nodes: list[str]) -> None:
        log.error("the tasks on %s did not come back for a retry", ", ".join(silent_nodes) or "a node")
        if len(silent_nodes) == 1:
            self._journal.add("silent node", node=silent_nodes[0])
