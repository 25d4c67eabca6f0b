"""Carries out a stop on which the ranks have agreed: save, ask Slurm why, and raise `Preempted`.

The exit code is decided here, at the safe point, so that `Preempted` can carry it. The job is not requeued
here, because Slurm begins to kill a job as soon as it is requeued, and the script's `finally` clauses have
yet to run. `ending.py` requeues it when every rank has left the guard's block.
"""

from __future__ import annotations

from typing import Any, NoReturn

from preempt._base.log import log
from preempt._base.notice import Cause, FailureKind, Notice, merge
from preempt._base.outcome import Outcome
from preempt._base.scheduler import BEING_KILLED
from preempt._ranks.event_log import WaitAborted
from preempt._run.folder import RunFolder
from preempt._training.coordinator import RankCoordinator
from preempt._training.failures import FailureHandler
from preempt._training.phases import StopAgreed
from preempt._training.requeuer import Requeuer
from preempt._training.saver import Saver
from preempt._training.state import AttemptState
from preempt.errors import CheckpointError, Preempted, preempted_from


class Stopper:
    """The steps of a stop. Every rank calls the same methods, on its training thread."""

    def __init__(
        self,
        state: AttemptState,
        folder: RunFolder,
        coordinator: RankCoordinator,
        saver: Saver,
        requeuer: Requeuer,
        failures: FailureHandler,
    ) -> None:
        self._state = state
        self._folder = folder
        self._coordinator = coordinator
        self._saver = saver
        self._requeuer = requeuer
        self._failures = failures
        self.outcome: Outcome | None = None
        """How the job ends, once the ranks have decided that. The requeue may still change it."""

    def save_and_stop(self, notice: Notice) -> NoReturn:
        """Collective: save a checkpoint, and raise `Preempted`."""
        self.begin(notice)
        try:
            self._saver.save("stop", notice)
        except CheckpointError as error:
            # If we raised this error, an `except Exception` in the loop could train on until Slurm's kill.
            self._coordinator.report_failure(FailureKind.FAILED, f"the save failed: {error}")
            raise WaitAborted from None
        self.raise_preempted()

    def begin(self, notice: Notice, *, self_saved: bool = False) -> None:
        """Enter the phase STOPPING, and write that in the record and the log."""
        steps = self._state.gate.steps
        self._state.remember(notice)
        self._state.post_or_raise(StopAgreed(notice, steps, self_saved))
        self._folder.record(
            "stop",
            step=steps,
            notice_at=notice.at,
            cause=notice.cause,
            what=notice.what,
            rank=notice.rank,
            host=notice.host,
        )
        self._log_stop(notice, steps)

    def _log_stop(self, notice: Notice, steps: int) -> None:
        state = self._state
        if state.size == 1:
            log.info("%s; stopping after step %d", notice.what, steps)
        elif state.rank == 0:
            source = f"{notice.what} on rank {notice.rank} ({notice.host})"
            where = "at their own next steps" if state.is_independent else f"after step {steps}"
            log.info("%s; all %d ranks stop %s", source, state.size, where)

    def raise_preempted(self) -> NoReturn:
        """Raise `Preempted` for the agreed stop. This is collective the first time."""
        stop = self._state.event(StopAgreed)
        assert stop is not None
        # If the script has caught `Preempted` and taken another step, that step does not count.
        self._state.gate.set_steps(stop.step)
        with self._failures.waiting_for_ranks():
            self.ensure_outcome(stop)
            raise self.make_preempted(stop)

    def ensure_outcome(self, stop: StopAgreed) -> None:
        """Decide how the job ends after `stop`, unless that is known. This is collective the first time."""
        if self.outcome is not None:
            return
        state = self._state
        for observer in state.observers:
            may_requeue = observer.on_stop()
            if not may_requeue:
                state.remember(Notice(Cause.REQUESTED, "the launcher", requeue=False))
        self.agree_on_outcome(state.strongest_stop or stop.notice)

    def agree_on_outcome(self, own_stop: Notice | None) -> Notice | None:
        """Collective: gather the stops of all ranks, let rank 0 ask Slurm, and set `outcome` on all ranks.

        `own_stop` is None on an independent rank that has finished its part. Return the stop that decides
        the outcome, or None if no rank has one.
        """
        independent_ranks = self._coordinator.independent_ranks
        if independent_ranks is not None:
            independent_ranks.settle()
        own_json = own_stop.to_json() if own_stop else None
        decided = self._coordinator.exchange("the stop", own_json, self._decide_on_rank_0)
        if decided is None:
            self.outcome = None
            return None
        self.outcome = Outcome.from_json(decided)
        return self.outcome.context.notice

    def _decide_on_rank_0(self, stops_of_ranks: list[Any]) -> dict[str, Any] | None:
        """Return the outcome for the strongest stop of all ranks, as JSON. Return None if there is none."""
        # Stops that came during the save count too, such as a Ctrl-C after Slurm's warning.
        strongest = merge([Notice.from_json(stop) for stop in stops_of_ranks if stop])
        if strongest is None:
            return None
        return self._requeuer.decide(strongest).to_json()

    def set_final_outcome(self, outcome: Outcome) -> None:
        """Replace the planned outcome by the one after the requeue."""
        self.outcome = outcome

    def make_preempted(self, stop: StopAgreed) -> Preempted:
        """Return the exception that ends the script. The outcome must be known."""
        outcome = self.outcome
        assert outcome is not None
        notice = outcome.context.notice or stop.notice
        cause = notice.cause
        assert cause is not None
        # With signal=TERM, a SIGTERM was a warning only if Slurm is not killing the job yet.
        warning_was_sigterm = cause is Cause.WARNING and self._state.config.signal == "TERM"
        if warning_was_sigterm and outcome.state in BEING_KILLED:
            cause = Cause.TERMINATED
        return preempted_from(outcome, stop.step, cause)
