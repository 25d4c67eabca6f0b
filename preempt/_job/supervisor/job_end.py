"""Decides how a supervised job ends.

Usually a guard has done all the work: it has saved, requeued the job, and reported its outcome. The
supervisor then only passes on that exit code. It has more to do in three cases:

- The guard could not reach Slurm, as in a container. The supervisor asks Slurm, and decides again.
- No guard has reported a stop, because the ranks have crashed or were outside a guard's block. The supervisor
  works out the cause from the exit code, from its own signals, and from what the guards have last told it.
- The processes are still there just before Slurm's kill. The supervisor requeues the job without them.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import signal
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from preempt._base import faults, process_info, this_rank
from preempt._base.faults import Fault
from preempt._base.launch_context import RunContext
from preempt._base.notice import Cause, FailureKind, Notice, merge
from preempt._base.outcome import AGAIN, AttemptProgress, Outcome
from preempt._base.scheduler import BEING_ENDED
from preempt._base.waits import waits
from preempt._job.ending.deadline import Stops
from preempt._job.ending.decision import is_retried
from preempt._job.ending.finalize import (
    context_outside_guard,
    finalize,
    log_in_time,
    query_and_decide,
    question_of_attempt,
    state_after,
)
from preempt._job.state import channel, identity
from preempt._job.state.job import current_job, question_of_step
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import my_turn
from preempt._job.supervisor.server import ChannelServer
from preempt.config import Config
from preempt.signals._registry import name

_CRASH_SIGNALS = (signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)
"""A death by one of these may well be the cluster's fault. NCCL's watchdog aborts, the kernel kills when
memory runs out, and a mapped file that has gone stale causes a bus error."""


@dataclasses.dataclass(frozen=True)
class SupervisedExit:
    """What a supervisor has seen of its processes, once all of them are gone."""

    code: int
    """The exit code, as a shell gives it."""
    signals: set[int]
    """The signals that the supervisor has had."""
    stops: Stops
    has_unread_stop: bool
    """A signal that asks for a stop has come, and no guard has read it."""
    reaper: int
    """The parent of the process whose exit code is `code`."""

    @property
    def killed_by(self) -> int:
        """The signal that `code` stands for. For an ordinary exit code, this is no signal's number."""
        return self.code - 128

    @property
    def has_crashed(self) -> bool:
        return self.killed_by in _CRASH_SIGNALS


class _OpenAttempt(NamedTuple):
    """The last progress report of a guard that has reported no outcome. See `Channel.tell_progress`."""

    so_far: Outcome
    parent: int
    """The pid of the parent of the guard's process."""
    ranks: int
    """The world size."""


class _Diagnosis(NamedTuple):
    """The supervisor's own explanation of why the processes have ended."""

    failure: FailureKind | None
    """None for a plain stop."""
    detail: str = ""
    """A sentence for the log."""


class JobEnd:
    """Ends the job's start for one supervisor."""

    def __init__(
        self, config: Config, server: ChannelServer, *, is_outermost: bool, is_command: bool
    ) -> None:
        """`is_command` is true for `preempt run`. The caller of `spawn` may handle a crash in its own way."""
        self._config = config
        self._server = server
        self._job = current_job()
        self._is_outermost = is_outermost
        self._is_command = is_command
        self._early_outcome: Outcome | None = None
        """The outcome of `requeue_now`, if that has ended the job already."""
        self._is_a_nodes_fault = False

    # What the guards have reported

    def reported(self, *, local_only: bool = False) -> Outcome | None:
        """Return the latest outcome of a guard. If that is a success, the stop of another run goes first.

        With `local_only`, this does not touch the shared disk, and so misses the guards on other nodes.
        """
        entry = self._server.entry(channel.OUTCOME, local_only=local_only)
        if entry is None:
            return None
        if entry["code"] == 0:
            stops = list(self._server.entries(channel.STOP, local_only=local_only).values())
            if stops:
                entry = stops[0]
        return Outcome.from_json(entry)

    def has_a_lone_rank(self) -> bool:
        """Whether the guards below this supervisor are known to share no process group with other tasks."""
        world_sizes = {entry["ranks"] for entry in self._server.entries(channel.OPEN).values()}
        return world_sizes == {1}

    def _open_attempt(self, *, local_only: bool = False) -> _OpenAttempt | None:
        """Return an attempt that has begun and has reported no outcome, if there is one."""
        ended = self._server.entries(channel.ENDED, local_only=local_only)
        for run, entry in self._server.entries(channel.OPEN, local_only=local_only).items():
            so_far = Outcome.from_json(entry["outcome"])
            if run not in ended or so_far.progress.attempt > ended[run]["attempt"]:
                return _OpenAttempt(so_far, entry["parent"], entry["ranks"])
        return None

    def _scripts_options(self) -> dict[str, Any]:
        """Return the options that the script has sent. There are none if it has never made a guard."""
        options = self._server.entry(channel.OPTIONS, local_only=True)
        if not options:  # Only now do we read the disk, which may have stalled.
            options = self._server.entry(channel.OPTIONS)
        return options or {}

    def _scripts_config(self) -> Config:
        """Return our own options, with the script's laid over them."""
        return Config(self._config, **self._scripts_options())

    # The three ways to end the job

    def finalize(self, seen: SupervisedExit) -> Outcome | None:
        """Return how the job ends, now that its processes are gone. This may requeue the job.

        The result is None if no guard has reported, and the exit code says all that there is to say.
        """
        self._server.read_folder()
        outcome = self._early_outcome or self.reported()
        own_outcome = None
        if outcome is None or not outcome.is_a_stop:
            own_outcome = self._end_without_a_guard(seen, outcome)
            outcome = own_outcome or outcome

        if outcome is None:
            return None

        # Outside Slurm there is nobody to ask, and we leave the last word to the outermost supervisor.
        may_decide = self._job is not None or self._is_outermost
        if outcome.unreachable and may_decide:
            outcome = self._decide_and_finalize(outcome, self._question("how the supervisors end"))
        if own_outcome is not None:
            _log_detail(own_outcome)
        return outcome

    def requeue_now(self, notice: Notice | None) -> None:
        """Requeue the job because Slurm is about to kill it. Its processes may be frozen or stalled."""
        reported = self.reported(local_only=True)
        if reported is not None and reported.is_a_stop:
            guard_has_left_it_to_us = reported.unreachable or is_retried(reported)
            if guard_has_left_it_to_us:
                self._early_outcome = self._decide_and_finalize(reported, None, at_once=True)
            return

        attempt = self._open_attempt(local_only=True)
        diagnosis = _Diagnosis(None)
        if attempt is not None:
            diagnosis = _Diagnosis(FailureKind.LATE, "the guard did not stop in time")
        outcome = self._draft_outcome(notice, diagnosis, attempt, reported)
        self._early_outcome = self._decide_and_finalize(outcome, None, at_once=True)

    def give_up_retry(self, outcome: Outcome, stops: Iterable[Notice]) -> Outcome:
        """Decide again, because the requeue was left out for the sake of a retry that will not happen."""
        os.environ.update(RunContext.current().to_env(retries_left=0))
        notice = merge([outcome.context.notice, *stops])
        outcome = dataclasses.replace(outcome, context=dataclasses.replace(outcome.context, notice=notice))
        return self._decide_and_finalize(outcome, self._question("how no retry ends"))

    # Working out what has happened

    def _end_without_a_guard(self, seen: SupervisedExit, reported: Outcome | None) -> Outcome | None:
        """Return our own outcome for processes that have reported no stop, or None if they need none.

        If a guard was open, its attempt is finalized here. Otherwise the result is only a draft.
        """
        attempt = self._open_attempt()
        notice = merge(seen.stops.values())
        if seen.code == AGAIN:
            notice = merge([notice, Notice(Cause.REQUESTED, "exit code 75", time.time())])
        guard_has_failed = False
        if attempt is None and reported is not None:  # With an open attempt, the report is an older one's.
            guard_has_failed = reported.code != 0
        diagnosis = self._diagnose(seen, notice, attempt, guard_has_failed)
        if diagnosis is None:
            return None
        draft = self._draft_outcome(notice, diagnosis, attempt, reported)
        if attempt is None:
            return draft

        turn = 0.0
        if attempt.ranks != 1:
            turn = my_turn()
            if diagnosis.failure is not None:
                # A rank that is still alive knows more than we do, so our turn comes after its own.
                turn += waits.head_start_s / waits.turn_s
        shared = self._decide_and_finalize(draft, question_of_attempt(draft.progress), turn=turn)
        # The other ranks may have finished with 0, which does not explain the end of our processes.
        return shared if shared.code != 0 else draft

    def _diagnose(
        self,
        seen: SupervisedExit,
        notice: Notice | None,
        attempt: _OpenAttempt | None,
        guard_has_failed: bool,
    ) -> _Diagnosis | None:
        """Explain the exit. None means that the command has simply finished, or failed by its own fault."""
        if seen.code == AGAIN:
            return _Diagnosis(None)
        died_of_the_stop = notice is not None and seen.killed_by in (*seen.signals, signal.SIGKILL)
        if died_of_the_stop:
            return _Diagnosis(FailureKind.FAILED if guard_has_failed else None)

        crash = self._death_of_a_rank(seen, attempt) or self._crash_outside_a_guard(seen, guard_has_failed)
        if crash:
            return _Diagnosis(FailureKind.LOST, crash)
        if notice is None:
            return None
        if self._job is not None and seen.code != 0:
            return _Diagnosis(FailureKind.FAILED)  # It came after a signal, so Slurm's state will decide.
        if self._may_have_left_early(seen):
            return _Diagnosis(None, f"the command exited 0 after {notice.what}, and may not have finished")
        return None

    def _death_of_a_rank(self, seen: SupervisedExit, attempt: _OpenAttempt | None) -> str | None:
        """Describe a rank's death inside its guard, if that has happened and the job can be started again."""
        if attempt is None:
            return None
        # A wrapper or a launcher hides the signal that has killed a rank. If we have neither between us and
        # the rank, and see no such signal, then the script has called `os._exit` on purpose.
        if not seen.has_crashed and attempt.parent == seen.reaper:
            return None
        if identity.job_folder(self._job) is None:
            return None

        # SIGABRT says nothing about this node: NCCL's watchdog aborts the ranks that wait, not the late one.
        points_at_this_node = attempt.ranks != 1 and seen.killed_by != signal.SIGABRT
        if self._job is not None and points_at_this_node:
            Journal(self._job).add("death", node=process_info.host())
        how = f"was killed by {name(seen.killed_by)}" if seen.has_crashed else "died with no exception"
        return f"a rank {how} after step {attempt.so_far.progress.step}"

    def _crash_outside_a_guard(self, seen: SupervisedExit, guard_has_failed: bool) -> str | None:
        """Describe what has ended the command of a batch job, if that was no error of the command's own."""
        if seen.code == 0 or not self._is_command:
            return None
        if self._job is None or not self._job.is_batch():
            return None

        errors = [entry["text"] for entry in self._server.entries(channel.ERROR).values()]
        for text in errors:
            fault = faults.of_text(text)
            if fault is Fault.NODE:
                self._is_a_nodes_fault = True
                Journal(self._job).add("faulty node", node=process_info.host())
            if fault.blames_the_cluster:
                return fault.explain(text.splitlines()[0][:300])

        if not seen.has_crashed:
            return None
        if guard_has_failed or errors:
            return None  # The crash has followed an error of the script's own, which would happen again.
        if self._server.entries(channel.COMPLETE) or self._server.entries(channel.EXITING):
            return None  # The script had done its work, and has crashed on its way out.
        return f"the command was killed by {name(seen.killed_by)}"

    def _may_have_left_early(self, seen: SupervisedExit) -> bool:
        """Whether an exit with 0 may be a handler's answer to Slurm's signal, and not the end of the work."""
        is_complete = bool(self._server.entries(channel.COMPLETE))
        if is_complete or not seen.has_unread_stop:
            return False
        if self._job is None or not self._job.is_batch():
            return False
        return state_after(self._job, seen.stops) in BEING_ENDED

    # Deciding

    def _draft_outcome(
        self,
        notice: Notice | None,
        diagnosis: _Diagnosis,
        attempt: _OpenAttempt | None,
        reported: Outcome | None,
    ) -> Outcome:
        """Build an outcome without asking Slurm. It is marked `unreachable`, so that it is decided again."""
        has_made_a_guard = bool(self._scripts_options())
        config = self._scripts_config()
        failure, detail = diagnosis

        # A start counts as stalled only if we would have known of a save. A script that has no guard, owns
        # the signals, or has itself asked to run again may have saved in a way of its own.
        asked_to_run_again = notice is not None and notice.cause is Cause.REQUESTED
        guard_does_the_saving = has_made_a_guard and config.mode == "managed" and not asked_to_run_again
        knows_of_all_saves = guard_does_the_saving or failure is FailureKind.LOST

        if attempt is not None:
            progress = attempt.so_far.progress
            guards_context = attempt.so_far.context
            context = dataclasses.replace(
                guards_context,
                notice=merge([notice, guards_context.notice]),
                failure=failure,
                may_requeue=config.requeue,
                stalls=guards_context.stalls if knows_of_all_saves else 0,
            )
        else:
            progress = reported.progress if reported else AttemptProgress()
            stalled = knows_of_all_saves and not progress.progressed
            context = context_outside_guard(self._job, config, notice, failure, stalled=stalled)
            guard_has_finished = reported is not None and reported.code == 0
            if guard_has_finished and not detail:
                detail = "the script was outside its guard"
        context = dataclasses.replace(context, is_a_nodes_fault=self._is_a_nodes_fault)
        return dataclasses.replace(query_and_decide(None, context, progress, detail), unreachable=True)

    def _decide_and_finalize(
        self, draft: Outcome, question: str | None, *, turn: float | None = None, at_once: bool = False
    ) -> Outcome:
        """Ask Slurm, decide on the facts in `draft`, and act on that. `finalize` explains the arguments."""

        def decide() -> Outcome:
            context = draft.context
            # With `at_once`, there is no time to read the journal.
            if not at_once and fold(Journal(self._job).read_this_start()).requeue_was_declined:
                context = dataclasses.replace(context, may_requeue=False)
            return query_and_decide(self._job, context, draft.progress, draft.detail)

        return finalize(
            self._job,
            self._scripts_config(),
            decide,
            question=question,
            supervised=not self._is_outermost,
            turn=turn,
            run_folder=draft.progress.run_dir,
            at_once=at_once,
        )

    def _question(self, topic: str) -> str | None:
        """Return the `question` that the supervisors of this step's tasks share, or None outside a step."""
        if self._job is None or not self._job.step:
            return None
        if not self._is_outermost:
            # An inner supervisor may lack Slurm's commands, so the outer one must not reuse its answer.
            topic = f"{topic} below another"
        return question_of_step(self._job, topic)


def _log_detail(outcome: Outcome) -> None:
    """Log what has happened to the processes, since no guard has done that. Task 0 speaks for all."""
    if not outcome.detail or this_rank.task() != 0:
        return
    level = logging.ERROR if outcome.context.failure else logging.INFO
    log_in_time(level, "%s", outcome.detail)
