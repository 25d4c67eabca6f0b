"""`preempt run --retry`: after a crash or a hang, the command starts again on the nodes that the job has.

A retry saves the wait in the queue. While one is left, whoever ends the attempt does not requeue the job
(see `decision.is_retried`). But a retry works only if every task takes part, since the ranks must find each
other again. So each task's supervisor writes into the job's journal whether it is ready. If all are, each
starts its command again. If not, a node is lost or a task cannot go on, and the job is requeued after all.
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
from preempt._job.state import identity
from preempt._job.state.file_names import tag
from preempt._job.state.job import question_of_step
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once
from preempt._job.supervisor.forwarder import SignalForwarder

_LOOKS_PER_SECOND = 20
"""How often all tasks together may look into the journal while their commands run."""


class RetryRound:
    """Decides, for one run of the command, whether the supervisors start it again."""

    def __init__(self, job: Job | None) -> None:
        self._job = job
        self._journal = Journal(job)
        self._start = identity.this_start(job)
        self._tasks = job.tasks if job and job.step else 1
        self._meeting = f"retry-{tag(RunContext.current().command, self._start.number)}"
        """The part of the journal in which the tasks say whether they are ready."""
        self._look_interval_s = self._tasks / _LOOKS_PER_SECOND
        self._looked_at = time.monotonic()
        self._due_since: float | None = None
        """When we have learned that a retry is due."""

    def overdue_s(self, reported: Callable[[], Outcome | None]) -> float:
        """Return for how long the command should have been gone, or a negative number if it may still run.

        Call this often while the command runs. `reported` returns the latest outcome of its guards.
        """
        now = time.monotonic()
        if self._due_since is None and now - self._looked_at > max(1.0, self._look_interval_s):
            self._looked_at = now
            if self._is_due(reported()):
                self._due_since = now
        if self._due_since is None:
            return -math.inf
        return now - self._due_since - waits.retry_exit_s

    def _is_due(self, outcome: Outcome | None) -> bool:
        """Whether our own guard has asked for a retry, or another task is waiting for us to join one."""
        if outcome is not None and is_retried(outcome):
            return True
        if self._job is None or self._tasks <= 1:
            return False
        question = self._question(self._job)
        return any(entry.get("question") == question for entry in self._journal.read_this_start())

    def agrees(self, outcome: Outcome | None, forwarder: SignalForwarder) -> bool:
        """Return whether to start the command again, now that it has ended with `outcome`.

        The supervisor of every task calls this once, and all of them get the same answer. Only a task whose
        training has a single rank decides by itself.
        """
        wants_a_retry = outcome is not None and is_retried(outcome)
        is_ready = wants_a_retry and not forwarder.stops()  # A signal to stop rules out a retry.
        job = self._job
        if job is None or self._tasks == 1:
            return is_ready
        if is_ready and forwarder.end.has_a_lone_rank():
            return True

        # A task that is not ready says so too. The others then need not wait for it.
        was_written = self._journal.add(
            "task", meeting=self._meeting, task=this_rank.task(), node=process_info.host(), is_ready=is_ready
        )
        if not is_ready:
            return False
        if not was_written:
            if this_rank.task() == 0:
                folder = identity.job_folder(job)
                log.error("the tasks cannot meet for a retry, since %s cannot be written", folder)
            return False
        return bool(answer_once(self._journal, self._question(job), lambda: self._wait_for_all_tasks(job)))

    def _question(self, job: Job) -> str:
        return question_of_step(job, "whether all tasks are ready for a retry")

    def _wait_for_all_tasks(self, job: Job) -> bool:
        """Return whether all tasks become ready in time. One task does this for all."""
        deadline = time.monotonic() + waits.retry_meeting_s + self._look_interval_s
        while True:
            by_task = {entry["task"]: entry for entry in self._journal.read_this_start(self._meeting)}
            if not all(entry["is_ready"] for entry in by_task.values()):
                return False
            if len(by_task) == self._tasks:
                # The task that has ended the attempt may not have known of a fault on another node.
                faulty_nodes = fold(self._journal.read_this_start()).faults[self._start.of_command]
                return not faulty_nodes
            if time.monotonic() > deadline:
                ready_nodes = {entry["node"] for entry in by_task.values()}
                self._note_silent_nodes(sorted(set(job.step_nodes()) - ready_nodes))
                return False
            time.sleep(0.05)

    def _note_silent_nodes(self, nodes: list[str]) -> None:
        log.error("the tasks on %s did not come back for a retry", ", ".join(nodes) or "a node")
        if len(nodes) == 1:  # If several are silent, the cause is more likely the network or the disk.
            self._journal.add("silent node", node=nodes[0])
