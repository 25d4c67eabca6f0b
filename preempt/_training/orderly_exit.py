"""The way out when the ranks agree on it: after a stop, or at the end of training.

A stop's exit code is decided at its safe point, so that `Preempted` can carry it. The job is requeued only
once every rank has left the guard's block, since Slurm then begins to kill it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from preempt._base.log import log
from preempt._base.notice import Cause, Failure, Notice, merge
from preempt._base.outcome import Outcome
from preempt._base.scheduler import BEING_KILLED
from preempt._training.coordinator import Coordinator
from preempt._training.finalizer import Finalizer
from preempt._training.lifecycle import Lifecycle
from preempt._training.phases import Finalized, Phase, StopAgreed
from preempt._training.signal_handlers import SignalHandlers
from preempt.errors import Preempted
from preempt.signals._registry import registry


class OrderlyExit:
    def __init__(
        self, lifecycle: Lifecycle, coordinator: Coordinator, finalizer: Finalizer, handlers: SignalHandlers
    ) -> None:
        self._lifecycle, self._coordinator = lifecycle, coordinator
        self._finalizer, self._handlers = finalizer, handlers
        self.decided: Outcome | None = None
        """The outcome of an agreed stop, before the requeue."""

    def meet(self, mine: Notice | None) -> Notice | None:
        """Collective: decide on the ranks' stops, if there are any. An independent rank may have finished."""

        def decide(notices: list[Any]) -> dict[str, Any] | None:
            # Stops that came during the save count too: a Ctrl-C, say, after a warning.
            notice = merge(map(Notice.from_json, filter(None, notices)))
            return self._finalizer.decide(notice).to_json() if notice else None

        if (others := self._coordinator.independent) is not None:
            others.settle()
        decided = self._coordinator.exchange("the stop", mine and mine.to_json(), decide)
        self.decided = Outcome.from_json(decided) if decided else None
        return self.decided.context.notice if self.decided else None

    def stop_error(self, stop: StopAgreed) -> Preempted:
        """What to raise. Collective the first time: rank 0 asks Slurm, and all ranks learn the exit code."""
        life = self._lifecycle
        if self.decided is None:
            for observer in life.observers:
                if not observer.on_stop():
                    life.remember(Notice(Cause.REQUESTED, "the launcher", requeue=False))
            self.meet(life.notice or stop.notice)
        assert self.decided is not None
        outcome, checkpoint = self.decided, self.decided.progress.checkpoint
        cause = (outcome.context.notice or stop.notice).cause
        assert cause is not None
        # With signal=TERM, the signal was a warning only if the job is still running.
        if cause is Cause.WARNING and life.config.signal == "TERM" and outcome.state in BEING_KILLED:
            cause = Cause.TERMINATED
        return Preempted(outcome.code, stop.step, Path(checkpoint) if checkpoint else None, cause)

    def applies(self, error: BaseException | None) -> bool:
        """Whether a block that is left over `error` has stopped or ended its training, and has not failed."""
        life = self._lifecycle
        registry.flush()
        if life.event(Failure) or not isinstance(error, SystemExit | None):
            return False
        if error is None or life.phase is Phase.STOPPING:
            return True
        # sys.exit(0) ends training, unless a signal handler may have called it in the middle of a step.
        if (
            not error.code
            and life.phase is not Phase.FINISHED
            and (name := self._handlers.signal_behind(error))
        ):
            log.warning(
                "sys.exit(0) came from the handler of %s, so the run is not marked finished. "
                "To save and stop, call guard.request_stop(); to end the run, call guard.finish() first.",
                name,
            )
            return False
        return life.managed and not error.code

    def exit(self, error: BaseException | None) -> BaseException | None:
        """Collective, once the run has stopped or finished: finalize, and return what to raise."""
        if stop := self._lifecycle.event(StopAgreed):
            self.stop_error(stop)  # A script that saves by itself has not been given it yet.
            for observer in self._lifecycle.observers:
                observer.before_requeue()
        topic, decided = (
            "the exit after a stop" if stop else "the exit",
            self.decided or self._finalizer.success(),
        )
        self.decided = self._coordinator.final_barrier(
            topic, lambda: self._finalizer.finalize(lambda: decided, for_all_ranks=True)
        )
        self._handlers.run_displaced()  # Before `Finalized`, so that the deadline still bounds them.
        self._lifecycle.post(Finalized(self.decided))
        # A scancel may have changed the exit code since the stop was raised.
        if stop and not (isinstance(error, Preempted) and error.code == self.decided.code):
            return self.stop_error(stop)
        return error
