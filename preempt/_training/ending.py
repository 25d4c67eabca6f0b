"""The end of an attempt: the final save, and leaving the guard's block.

There are three ways to leave the block, and `leave_block` chooses among them:

- Training is over. The ranks make the final save, and mark the run as finished.
- The ranks have stopped, and `Preempted` is on its way out. When all ranks have come here, their `finally`
  clauses inside the block have run, and rank 0 requeues the job.
- Anything else is a failure, which `failures.py` deals with.

The first two are *orderly*: all ranks take part, and they meet one last time.
"""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from preempt._base.log import log
from preempt._base.notice import Failure
from preempt._base.outcome import Outcome
from preempt._base.waits import waits
from preempt._ranks.event_log import WaitAborted
from preempt._script.script import Script
from preempt._training.coordinator import RankCoordinator, first_true_of_each
from preempt._training.failures import FailureHandler
from preempt._training.phases import Finalized, FinishBegun, Finished, Phase, Resumed, StopAgreed
from preempt._training.requeuer import Requeuer
from preempt._training.resume import Resumer
from preempt._training.run_claim import RunClaim
from preempt._training.saver import Saver
from preempt._training.signal_handlers import SignalHandlers
from preempt._training.state import AttemptState
from preempt._training.stop import Stopper
from preempt.errors import Preempted
from preempt.signals._registry import registry


class _FinalSave(NamedTuple):
    """How the save at the end of training went."""

    why_unsaved: str | None
    """Why there is no checkpoint of the last step, or None if there is one."""
    loop_was_cut_short: bool
    """A signal handler of the script's may have ended the loop early, so the run is not marked finished."""


class AttemptEnding:
    """Finishes training and leaves the guard's block. Every rank calls it, on its training thread."""

    def __init__(
        self,
        state: AttemptState,
        script: Script,
        signals: SignalHandlers,
        coordinator: RankCoordinator,
        saver: Saver,
        requeuer: Requeuer,
        failures: FailureHandler,
        claim: RunClaim,
        resumer: Resumer,
        stopper: Stopper,
    ) -> None:
        self._state = state
        self._script = script
        self._signals = signals
        self._coordinator = coordinator
        self._saver = saver
        self._requeuer = requeuer
        self._failures = failures
        self._claim = claim
        self._resumer = resumer
        self._stopper = stopper

    # Leaving the guard's block.

    def leave_block(self, error: BaseException | None) -> BaseException | None:
        """Collective: end the attempt, and return the exception to raise, if any.

        `error` is the exception that is leaving the block, if there is one.
        """
        try:
            if self._is_orderly(error) and not self._has_done_nothing():
                return self._leave_in_order(error)
        except WaitAborted:  # The job has failed meanwhile. That failure now says what to raise.
            error = None
        except BaseException as raised:
            error = raised
        if self._state.phase is Phase.ENTERED and not self._state.stops:
            return error  # The ranks have not met, so no attempt is on record and nobody waits for one.
        return self._failures.leave_block(error)

    def _has_done_nothing(self) -> bool:
        """Whether the script leaves before it has begun to train, as it does after `--help`.

        That must not count as a finished training. Its empty checkpoint would keep the real one out.
        """
        state = self._state
        return state.phase is Phase.ENTERED and not state.stops and not self._saver.has_checkpoint_hooks

    def _is_orderly(self, error: BaseException | None) -> bool:
        """Whether the block is left because training has stopped or ended, and not because it has failed."""
        state = self._state
        registry.flush()
        if state.has_seen(Failure):
            return False
        if error is None:
            return True
        if not isinstance(error, SystemExit):
            return False
        if state.phase is Phase.STOPPING:  # This is `Preempted`, or the script's own exit after a stop.
            return True
        if error.code:
            return False
        # `sys.exit(0)` ends training, unless a signal handler may have called it in the middle of a step.
        if state.phase is not Phase.FINISHED:
            signal_name = self._signals.signal_that_raised(error)
            if signal_name is not None:
                log.warning(
                    "sys.exit(0) came from the handler of %s, so the run is not marked finished. "
                    "To save and stop, call guard.request_stop(); to end the run, call guard.finish() first.",
                    signal_name,
                )
                return False
        # In the other modes we do not see the signals, so any `sys.exit(0)` may have come from a handler.
        return state.is_managed

    def _leave_in_order(self, error: BaseException | None) -> BaseException | None:
        """Finish training unless it has stopped, meet the other ranks, and requeue the job after a stop."""
        state = self._state
        if not state.has_seen(StopAgreed):
            # An independent rank may learn of a stop only now. We raise `Preempted` again further down.
            with contextlib.suppress(Preempted):
                self.finish()
        self._wait_for_commit_hooks()
        state.raise_if_failed()

        stop = state.event(StopAgreed)
        if stop is None:
            self._finalize_together("the exit")
            return error
        self._stopper.ensure_outcome(stop)  # The stop of a script that saves by itself has none yet.
        for observer in state.observers:
            observer.before_requeue()
        outcome = self._finalize_together("the exit after a stop")
        # A `scancel` may have changed the exit code since `Preempted` was raised.
        if isinstance(error, Preempted) and error.code == outcome.code:
            return error
        return self._stopper.make_preempted(stop)

    def _finalize_together(self, topic: str) -> Outcome:
        """The last collective. When all ranks are here, rank 0 records the end, and requeues if needed."""
        planned = self._stopper.outcome or self._requeuer.outcome_of_success()
        outcome = self._coordinator.final_barrier(topic, lambda: self._requeuer.finalize_for_all(planned))
        self._stopper.set_final_outcome(outcome)
        # The script's own signal handlers run before `Finalized`, so the deadline timer still limits them.
        self._signals.run_displaced()
        self._state.post(Finalized(outcome))
        return outcome

    def _wait_for_commit_hooks(self) -> None:
        """Let the `on_commit` hooks complete their uploads, for as long as the job can spare."""
        state = self._state
        began = time.time()

        def must_give_up() -> bool:
            if self._requeuer.requeued_early is not None or state.has_seen(Failure):
                return True
            stop = state.strongest_stop
            if stop is None:
                return time.time() > began + waits.upload_s
            return time.time() > max(began, stop.at) + state.config.lead_s / 4

        self._saver.repeat_unfinished_commit_hooks()
        if state.has_seen(Resumed):
            self._saver.wait_for_commit_hooks(must_give_up)

    # The end of training.

    def finish(self) -> None:
        """Collective: make the final save, and mark the run as finished. It saves only once."""
        state = self._state
        if state.has_seen(StopAgreed):
            self._stopper.raise_preempted()
        if state.fatal_error is not None:
            raise state.fatal_error
        with self._failures.waiting_for_ranks():
            self._check_before_finish()
            if state.has_seen(Finished):
                return
            self._resumer.refuse_skipped_training()
            self._coordinator.check_children()
            state.post_or_raise(FinishBegun())
            final_save = self._save_alone() if state.is_independent else self._save_together()
            state.post_or_raise(Finished())
        if not final_save.loop_was_cut_short:
            self._saver.mark_finished(state.gate.steps)
        self._log_finish(final_save)

    def _check_before_finish(self) -> None:
        """Resume if the script has not, and refuse a result that this training has not produced."""
        state = self._state
        if state.phase is Phase.JOINED and self._coordinator.is_group_destroyed:
            # It is too late to resume, because that needs the process group. There is nothing to save.
            state.post_or_raise(Finished())
        if not state.has_seen(Finished):
            self._resumer.ensure_resumed()
        self._script.before_finish()
        has_stepped = state.gate.steps > self._saver.saved_work.first_step
        others_may_have_stepped = state.is_independent and state.size > 1
        self._claim.before_finish(has_trained=has_stepped or others_may_have_stepped)

    def _save_together(self) -> _FinalSave:
        """Collective: make the final save, unless some rank knows that it cannot take part."""
        saver = self._saver
        steps = self._state.gate.steps
        own_obstacle = saver.why_it_cannot_save()
        own_stop = self._signals.stop_went_to_another_handler()
        obstacle, any_stop = self._coordinator.exchange(
            f"the end of training, after step {steps}", [own_obstacle, own_stop], first_true_of_each
        )
        was_cut_short = bool(any_stop)
        has_nothing_new = was_cut_short and saver.saved_work.saved_step == steps
        if obstacle or has_nothing_new:
            saver.wait()
            return _FinalSave(obstacle, was_cut_short)
        why_unsaved = saver.save_at_the_end("stop" if was_cut_short else "final")
        return _FinalSave(why_unsaved, was_cut_short)

    def _save_alone(self) -> _FinalSave:
        """Make an independent rank's final save, and wait for the others. If one has stopped, stop too."""
        why_unsaved = self._saver.save_at_the_end("final")
        stop = self._stopper.agree_on_outcome(None)
        if stop is not None:
            self._stopper.begin(stop)
            self._stopper.raise_preempted()
        return _FinalSave(why_unsaved, self._signals.stop_went_to_another_handler())

    def _log_finish(self, final_save: _FinalSave) -> None:
        """Tell the user of a stop that came too late, and of a final save that is missing."""
        state = self._state
        late_stop = state.strongest_stop
        if state.rank == 0 and late_stop is not None:
            log.info("training has finished, so the guard no longer needs to stop it for %s", late_stop.what)
        speaks_for_its_save = state.rank == 0 or state.is_independent
        if final_save.why_unsaved and speaks_for_its_save:
            log.error(
                "the last step, %d, has no final checkpoint: %s. The script goes on, so that it can write "
                "its own outputs. If the job is started again, it trains on from its newest checkpoint.",
                state.gate.steps,
                final_save.why_unsaved.rstrip("."),
            )
