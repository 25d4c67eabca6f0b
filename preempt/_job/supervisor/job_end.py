"""How a supervised job ends: as its guards have said, or else as its exit code and its signals show."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import signal
import time
from collections.abc import Iterable
from typing import Any

from preempt._base import faults, process_info, this_rank
from preempt._base.faults import Fault
from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.notice import Cause, FailureKind, Notice, merge
from preempt._base.outcome import AGAIN, AttemptProgress, Outcome
from preempt._base.scheduler import BEING_ENDED
from preempt._base.threads import Timebox
from preempt._base.waits import waits
from preempt._job.ending.deadline import Stops
from preempt._job.ending.decision import is_retried
from preempt._job.ending.finalize import (
    context_outside_guard,
    finalize,
    query_and_decide,
    question_of_attempt,
    state_after,
)
from preempt._job.state import channel, run_dir
from preempt._job.state.job import current_job, question_of_step
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import my_turn
from preempt._job.supervisor.server import Hub
from preempt.config import Config
from preempt.signals._registry import name

# NCCL's watchdog aborts, the kernel kills for memory, and a mapped file that has gone stale is a bus error.
_CRASHES = (signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)


@dataclasses.dataclass(frozen=True)
class Exit:
    """What a supervisor has seen of its processes, once all are gone."""

    code: int
    signals: set[int]
    stops: Stops
    has_unread_stop: bool
    """A stop signal has come that no guard has read."""
    reaper: int
    """The parent of the process whose exit code is `code`."""


class JobEnd:
    def __init__(self, config: Config, hub: Hub, *, is_outermost: bool, is_command: bool) -> None:
        """`is_command` for `preempt run`. The caller of `spawn` may have its own answer to a crash."""
        self._config, self._hub, self._job = config, hub, current_job()
        self._is_outermost, self._is_command = is_outermost, is_command
        self._early: Outcome | None = None
        self._is_a_nodes_fault = False

    def _options(self) -> dict[str, Any] | None:
        hub = self._hub
        options: dict[str, Any] | None = hub.entry(channel.OPTIONS, local_only=True) or hub.entry(
            channel.OPTIONS
        )
        return options

    @property
    def config(self) -> Config:
        """With what the script has set."""
        return Config(self._config, **self._options() or {})

    def has_a_lone_rank(self) -> bool:
        """Whether this supervisor's guards are known to share no process group with other tasks."""
        return {entry["ranks"] for entry in self._hub.entries(channel.OPEN).values()} == {1}

    def reported(self, *, local_only: bool = False) -> Outcome | None:
        """The latest outcome of a guard, unless that is a success which leaves another run stopped."""
        found = self._hub.entry(channel.OUTCOME, local_only=local_only)
        if found is not None and not found["code"]:
            found = next(iter(self._hub.entries(channel.STOP, local_only=local_only).values()), found)
        return Outcome.from_json(found) if found else None

    def requeue_now(self, notice: Notice | None) -> None:
        """Slurm is about to kill the job, and its processes are still there, perhaps frozen or stalled."""
        reported = self.reported(local_only=True)
        if reported is not None and reported.is_a_stop:
            if reported.unreachable or is_retried(reported):
                self._early = self._finalize(reported, None, at_once=True)
            return
        unended = self._unended(local_only=True)
        failure, detail = (FailureKind.LATE, "the guard did not stop in time") if unended else (None, "")
        outcome = self._undecided(notice, failure, detail, unended, reported)
        self._early = self._finalize(outcome, None, at_once=True)

    def finalize(self, seen: Exit) -> Outcome | None:
        """How the job ends, or None if no guard has said, and the exit code says it all. May requeue."""
        self._hub.read_folder()
        outcome = self._early or self.reported()
        ours = None if outcome is not None and outcome.is_a_stop else self._without_a_guard(seen, outcome)
        outcome = ours or outcome
        if outcome is not None and outcome.unreachable and (self._job or self._is_outermost):
            outcome = self._finalize(outcome, self._question("how the supervisors end"))
        if ours is not None and ours.detail and this_rank.task() == 0:  # No guard has said it.
            level = logging.ERROR if ours.context.failure else logging.INFO
            Timebox().run(functools.partial(log.log, level, "%s", ours.detail))
        return outcome

    def give_up_retry(self, outcome: Outcome, stops: Iterable[Notice]) -> Outcome:
        """The requeue was left out for the sake of a retry, and there is none. Decide anew."""
        os.environ.update(RunContext.current().to_env(retries_left=0))
        context = dataclasses.replace(outcome.context, notice=merge([outcome.context.notice, *stops]))
        return self._finalize(
            dataclasses.replace(outcome, context=context), self._question("how no retry ends")
        )

    def _without_a_guard(self, seen: Exit, reported: Outcome | None) -> Outcome | None:
        unended = self._unended()
        notice = merge(seen.stops.values())
        if seen.code == AGAIN:
            notice = merge([notice, Notice(Cause.REQUESTED, "exit code 75", time.time())])
        failed = reported is not None and reported.code != 0 and not unended
        if seen.code == AGAIN or (notice and seen.code - 128 in (*seen.signals, signal.SIGKILL)):
            failure, detail = FailureKind.FAILED if failed and seen.code != AGAIN else None, ""
        elif detail := self._fault(seen, unended, failed) or "":
            failure = FailureKind.LOST
        elif notice and self._job and seen.code:
            failure = FailureKind.FAILED
        elif notice and self._was_cut_short(seen):
            failure, detail = None, f"the command exited 0 after {notice.what}, and may not have finished"
        else:
            return None
        outcome = self._undecided(notice, failure, detail, unended, reported)
        if unended is None:
            return outcome
        # A rank that is still alive knows more than we do, so our turn comes after its own.
        is_lone = unended["ranks"] == 1
        head_start = waits.head_start_s / waits.turn_s if failure else 0
        turn = 0 if is_lone else my_turn() + head_start
        shared = self._finalize(outcome, question_of_attempt(outcome.progress), turn=turn)
        return shared if shared.code else outcome

    def _fault(self, seen: Exit, unended: dict[str, Any] | None, failed: bool) -> str | None:
        """What has ended the command, if that was no error of its own, and it can be started again."""
        killed = seen.code - 128 in _CRASHES
        # A wrapper or a launcher hides the signal. With neither between us, the script has called os._exit.
        if unended and (killed or unended["parent"] != seen.reaper) and run_dir.job_folder(self._job):
            # NCCL's watchdog aborts the ranks that wait, and not the one that they wait for.
            if self._job and unended["ranks"] != 1 and seen.code - 128 != signal.SIGABRT:
                Journal(self._job).add("death", node=process_info.host())
            how = f"was killed by {name(seen.code - 128)}" if killed else "died with no exception"
            return f"a rank {how} after step {unended['outcome']['progress']['step']}"
        if not (seen.code and self._is_command and self._job and self._job.is_batch()):
            return None
        errors = [entry["text"] for entry in self._hub.entries(channel.ERROR).values()]
        for text in errors:
            if (fault := faults.of_text(text)).is_the_clusters:
                if fault is Fault.NODE:
                    self._is_a_nodes_fault = True
                    Journal(self._job).add("faulty node", node=process_info.host())
                return fault.explain(text.splitlines()[0][:300])
        has_left = self._hub.entries(channel.COMPLETE) or self._hub.entries(channel.EXITING)
        if killed and not (failed or errors or has_left):
            return f"the command was killed by {name(seen.code - 128)}"
        return None

    def _was_cut_short(self, seen: Exit) -> bool:
        """Whether an exit with 0 may be a handler's answer to Slurm's signal, and not the end of the work."""
        job, is_complete = self._job, bool(self._hub.entries(channel.COMPLETE))
        if job is None or not job.is_batch() or is_complete or not seen.has_unread_stop:
            return False
        return state_after(job, seen.stops) in BEING_ENDED

    def _unended(self, *, local_only: bool = False) -> dict[str, Any] | None:
        """The last word of a guard whose attempt has no outcome."""
        ended = self._hub.entries(channel.ENDED, local_only=local_only)
        for run, entry in self._hub.entries(channel.OPEN, local_only=local_only).items():
            if entry["outcome"]["progress"]["attempt"] > ended.get(run, {"attempt": -1})["attempt"]:
                return dict(entry)
        return None

    def _undecided(
        self,
        notice: Notice | None,
        failure: FailureKind | None,
        detail: str,
        unended: dict[str, Any] | None,
        reported: Outcome | None,
    ) -> Outcome:
        """An outcome that Slurm has yet to be asked about."""
        options, config = self._options(), self.config
        last = Outcome.from_json(unended["outcome"]) if unended else reported
        progress = last.progress if last else AttemptProgress()
        # A script with no guard, or one that owns the signals, may have saved in a way of its own.
        asked_itself = notice is not None and notice.cause is Cause.REQUESTED
        would_know = failure is FailureKind.LOST or bool(
            options and config.mode == "managed" and not asked_itself
        )
        if unended and last:
            notice, stalls = merge([notice, last.context.notice]), last.context.stalls if would_know else 0
            context = dataclasses.replace(
                last.context, notice=notice, failure=failure, may_requeue=config.requeue, stalls=stalls
            )
        else:
            stalled = would_know and not progress.progressed
            context = context_outside_guard(self._job, config, notice, failure, stalled=stalled)
            detail = detail or ("the script was outside its guard" if last and not last.code else "")
        context = dataclasses.replace(context, is_a_nodes_fault=self._is_a_nodes_fault)
        return dataclasses.replace(query_and_decide(None, context, progress, detail), unreachable=True)

    def _finalize(
        self, outcome: Outcome, question: str | None, *, turn: float | None = None, at_once: bool = False
    ) -> Outcome:
        def decide() -> Outcome:
            context = outcome.context
            if not at_once and fold(Journal(self._job).read_this_start()).requeue_was_declined:
                context = dataclasses.replace(context, may_requeue=False)
            return query_and_decide(self._job, context, outcome.progress, outcome.detail)

        return finalize(
            self._job,
            self.config,
            decide,
            question=question,
            supervised=not self._is_outermost,
            turn=turn,
            run_folder=outcome.progress.run_dir,
            at_once=at_once,
        )

    def _question(self, topic: str) -> str | None:
        """For the supervisors of one step's tasks. One below another may lack Slurm's commands."""
        if self._job is None or not self._job.step:
            return None
        return question_of_step(self._job, topic if self._is_outermost else f"{topic} below another")
