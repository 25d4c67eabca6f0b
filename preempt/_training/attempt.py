"""`Attempt`: one guard's life on one rank.

`Guard`, the adapters and the tools use this class, and none of the parts behind it. The class builds those
parts, opens and closes them, and passes each call on to the part that does the work.

The training thread makes its calls in this order:

1. `open`, as the guard's block is entered.
2. `resume`, which loads the newest checkpoint. See `resume.py`.
3. A safe point after each step. It may save, or stop the job. See `safe_points.py` and `stop.py`.
4. `finish` and `close`, as the block is left. See `ending.py`, or `failures.py` after an error.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from preempt._base import this_rank
from preempt._base.notice import Notice
from preempt._base.outcome import AGAIN
from preempt._checkpoint.manager import Restored
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._data.cursor import Cursor
from preempt._data.loops.progress import Progress
from preempt._job.ending import listener
from preempt._ranks.gate import Gate
from preempt._run.folder import RunFolder
from preempt._run.run import RunInfo
from preempt._script.script import Script
from preempt._training import fingerprinting, wandb_service
from preempt._training.chores import Chores
from preempt._training.coordinator import RankCoordinator
from preempt._training.deadline_timer import DeadlineTimer
from preempt._training.ending import AttemptEnding
from preempt._training.failures import FailureHandler, cancel_exit_alarm
from preempt._training.fingerprinting import TrainerSetup as TrainerSetup
from preempt._training.hooks import SaveHooks
from preempt._training.observers import Observer
from preempt._training.phases import Closed, Finalized, Phase, Resumed, StopAgreed
from preempt._training.reporting import OutcomeReporter, SavedWork
from preempt._training.requeuer import Requeuer
from preempt._training.resume import Resumer
from preempt._training.run_claim import RunClaim
from preempt._training.safe_points import SafePoints
from preempt._training.saver import Saver
from preempt._training.signal_handlers import SignalHandlers
from preempt._training.state import AttemptState
from preempt._training.stop import Stopper
from preempt._training.watchdog import Watchdog
from preempt._training.watched_processes import WatchedProcesses
from preempt.config import Config
from preempt.errors import PreemptError
from preempt.signals._workers import shielding

_pids_with_an_open_guard: set[int] = set()
"""A flag would not do: a forked child would inherit it, and that child may open a guard of its own."""


class Attempt:
    """The interface behind a guard.

    Only the training thread calls the methods, except for `notify`. Where a method is called collective,
    every rank must call it, and all ranks must make their collective calls in the same order.
    """

    def __init__(self, config: Config, gate: Gate, hooks: SaveHooks) -> None:
        """Build the parts. Each part is given only parts that were built before it."""
        self._pid = os.getpid()
        if self._pid in _pids_with_an_open_guard:
            raise PreemptError("a guard is open already, and guards do not nest. Leave that one first.")
        self.config = config
        self.hooks = hooks
        self._gate = gate
        self._cleanup = contextlib.ExitStack()
        """What must be undone when the guard closes."""

        state = self._state = AttemptState(config, gate)
        folder = self._folder = RunFolder(config, state.job, fingerprinting.at_entry(config))
        script = self.script = Script(
            enabled=config.track == "all",
            ignored=config.ignore.split(","),
            accepts_changes=config.on_change == "continue",
        )
        """Finds and restores the variables of the user's script."""

        # The services.
        signals = self._signals = SignalHandlers(state)
        children = self._children = WatchedProcesses(signals.meanings, signals.last_seen)
        coordinator = self._coordinator = RankCoordinator(state, children)
        saved_work = self._saved_work = SavedWork(state, folder, coordinator)
        reporter = self._reporter = OutcomeReporter(state, folder, saved_work)
        saver = self._saver = Saver(state, folder, script, hooks, coordinator, saved_work, reporter)
        requeuer = self._requeuer = Requeuer(state, folder, saved_work, reporter)

        # The background work. No thread runs until `open` is called.
        self._chores = Chores(state, folder, signals, saver)
        watchdog = self._watchdog = Watchdog(state, signals, coordinator, reporter, saver)
        self._deadline_timer = DeadlineTimer(state, coordinator, saver, requeuer)
        failures = FailureHandler(state, signals, children, coordinator, reporter, saver, requeuer)
        self._failures = failures
        state.set_failure_listener(failures)

        # The work of the training thread.
        claim = self.claim = RunClaim(state, folder, coordinator, script)
        """Checks that the checkpoint belongs to this training."""
        loops = self.loops = Progress(
            self, script, exact=config.exact, on_change=config.on_change, on_epoch_start=self.on_epoch_start
        )
        """`guard.epochs()` and `guard.batches()`. As they run, they call this attempt as an adapter does."""
        resumer = self._resumer = Resumer(
            state, folder, script, loops, coordinator, reporter, saver, failures, claim, self._cleanup
        )
        stopper = Stopper(state, folder, coordinator, saver, requeuer, failures)
        self._safe_points = SafePoints(
            state, folder, script, loops, coordinator, saver, watchdog, failures, claim, resumer, stopper
        )
        self._ending = AttemptEnding(
            state, script, signals, coordinator, saver, requeuer, failures, claim, resumer, stopper
        )

    # The start.

    def open(self) -> None:
        """Take the signals and start the threads. This is collective if the process group is up."""
        state = self._state
        _pids_with_an_open_guard.add(self._pid)
        cancel_exit_alarm()
        try:
            self._cleanup.callback(self.script.close)
            self._cleanup.callback(self.loops.close)
            self._cleanup.enter_context(wandb_service.tolerating_its_death(state.has_notice))
            listener.start(self.config)
            if state.job is not None:
                state.job.prepare()
            if state.is_managed:
                self._take_charge_of_stops()
            for observer in state.observers:
                observer.on_open()
            self._signals.take_forwarded_signals()
            self._cleanup.callback(self._watchdog.start().stop)
            self._cleanup.callback(self._chores.start().stop)
            if this_rank.is_up():
                self._resumer.join_ranks()
        except BaseException:
            self._release()
            raise

    def _take_charge_of_stops(self) -> None:
        """Take the signals, shield new workers from them, watch the time limit, and tell the supervisor."""
        self._signals.install()
        self._cleanup.enter_context(shielding(self._signals.meanings))
        self._deadline_timer.start()
        self._cleanup.callback(self._deadline_timer.stop)
        if self._state.channel is not None:
            self._state.channel.arrive()

    def resume(
        self,
        objects: Mapping[str, object] | None,
        framework_state: Callable[[], dict[str, Any]] | None = None,
        setup: TrainerSetup | None = None,
    ) -> Restored | None:
        """Collective: track `objects`, and load the newest checkpoint into them. Return that checkpoint.

        An adapter also gives `framework_state` and `setup`, which describe what its framework saves.
        """
        return self._resumer.resume(objects, framework_state, setup)

    def ready(self) -> None:
        """Resume with no objects, unless the script has resumed. This is collective the first time."""
        self._resumer.ensure_resumed()

    # Safe points and saves. All of these are collective.

    def step(self) -> None:
        """Count a finished step, and save or stop if that is due. Adapters use this for `Guard.step`."""
        self.advance_to(self.steps + 1)
        if self._gate.steps >= self._gate.limit:
            self.after_step()

    def after_step(self) -> None:
        """The safe point of a step that has been counted and has found the gate closed."""
        self._safe_points.after_step()

    def safe_point(self) -> None:
        """A safe point that is not a step, such as the one between two epochs."""
        self._safe_points.between_steps()

    def should_stop(self) -> bool:
        """Like `after_step`, but return whether to stop. The script then saves and leaves by itself."""
        return self._safe_points.should_stop()

    def save(self, *, keep: bool) -> Path:
        """Save now, and return the checkpoint's folder. With `keep`, that folder is never pruned."""
        return self._safe_points.save(keep=keep)

    def save_before(self, work_s: float | None, *, even_if_quick: bool) -> None:
        """Save before long work, such as a validation. See `SafePoints.save_before_long_work`."""
        self._safe_points.save_before_long_work(work_s, even_if_quick=even_if_quick)

    # The end.

    def finish(self) -> None:
        """Collective: make the final save, and mark the run as finished."""
        self._ending.finish()

    def close(self, error: BaseException | None) -> BaseException | None:
        """Collective: leave the guard's block, and return the exception to raise, if any.

        `error` is the exception that is leaving the block, if there is one.
        """
        if os.getpid() != self._pid:  # A forked child is leaving the block. The attempt is its parent's.
            return error
        self._failures.spare_training_thread()
        try:
            return self._ending.leave_block(error)
        finally:
            self._release()

    def _release(self) -> None:
        """Stop the threads, tell everyone the outcome, and give back the run's folder and the signals."""
        state = self._state
        finalized = state.event(Finalized)
        outcome = finalized.outcome if finalized else None
        try:
            self._cleanup.close()
            if outcome is not None:
                self._reporter.publish(outcome, forced=False)
                if outcome.code != 0:
                    self._children.end_at_exit()
            self._coordinator.close()
            self._folder.close(self.steps, comes_back=outcome is not None and outcome.code == AGAIN)
        finally:
            if state.channel is not None:
                state.channel.leave()
            self._signals.uninstall(outcome)
            listener.take_over(outcome)
            state.post(Closed())
            self._failures.join_threads()
            _pids_with_an_open_guard.discard(self._pid)

    # What the loops, the adapters and the tools tell the attempt.

    def notify(self, notice: Notice) -> None:
        """Ask all ranks to stop or to save. This is safe on any thread, and in a signal handler."""
        self._state.notify(notice)

    def observe(self, observer: Observer) -> None:
        """Tell `observer` of this attempt's events from now on."""
        self._state.observe(observer)

    def watch(self, processes: Iterable[Any]) -> None:
        """Fail the job if one of these child processes dies."""
        self._children.add(processes)

    def cursor(self, loader: Any, name: str, *, prefetched: bool = False) -> Cursor:
        """Return the object that saves and restores the position in a loader that a framework iterates.

        The adapter must save and load the cursor's state, and close the cursor. `Cursor` explains how.
        """
        self.claim.on_trainers_loader(loader, name)
        return Cursor(loader, name=name, prefetched=prefetched, exact=self.config.exact)

    def fix_buckets(self, objects: Iterable[object]) -> None:
        """Make each DDP model among `objects` sum its gradients in the same order in every attempt."""
        self._resumer.fix_buckets(objects)

    def advance_to(self, steps: int) -> None:
        """Raise the step count to `steps`, for steps that have no safe point after them."""
        self._gate.set_steps(max(self.steps, steps))

    def on_epoch_start(self) -> None:
        """An epoch begins."""
        self.claim.on_epoch_start()
        for observer in self._state.observers:
            observer.on_epoch_start()

    def on_batch(self, name: str, batch: Any) -> None:
        """The loader called `name` is about to give this batch to the script."""
        for observer in self._state.observers:
            if observer.every_step:
                observer.on_batch(name, batch)

    def on_loop_end(self) -> None:
        """The outermost loop has run out of batches."""
        self._safe_points.on_loop_end()

    # What they can ask it.

    @property
    def phase(self) -> Phase:
        return self._state.phase

    @property
    def steps(self) -> int:
        """The number of steps done, over all attempts of the run."""
        return self._gate.steps

    @property
    def first_step(self) -> int:
        """The step at which this attempt has resumed."""
        return self._saved_work.first_step

    @property
    def rank(self) -> int:
        return self._state.rank

    @property
    def size(self) -> int:
        """The world size. It is 1 until the ranks have met."""
        return self._state.size

    @property
    def dir(self) -> Path:
        """The run's folder."""
        return self._folder.path()

    @property
    def run(self) -> RunInfo:
        """What rank 0 has found in the run's folder, such as the run's id and this attempt's number."""
        return self._folder.info()

    @property
    def tracked(self) -> Tracked | None:
        """The objects that each checkpoint holds. It is None before the resume."""
        return self._saver.tracked if self._state.has_seen(Resumed) else None

    @property
    def framework_state(self) -> Callable[[], dict[str, Any]] | None:
        """A function that returns the state that an adapter saves in its framework's own files."""
        return self._resumer.framework_state

    @property
    def finished(self) -> bool:
        """Whether this job has finished training, just now or before Slurm started it once more."""
        return self._resumer.is_finished()

    @property
    def has_stopped(self) -> bool:
        """Whether the ranks have agreed to stop."""
        return self._state.has_seen(StopAgreed)

    @property
    def has_notice(self) -> bool:
        """Whether this rank has heard that the job will stop. Slurm may end its processes from then on."""
        return self._state.has_notice()

    @property
    def has_lost_wandb(self) -> bool:
        """Whether wandb's service has died after a notice, so that calls of wandb do nothing."""
        return wandb_service.has_died()

    @property
    def saves_itself(self) -> bool:
        """Whether the script calls `should_stop()`, and so writes its own checkpoints."""
        return self._safe_points.script_saves_itself

    @property
    def save_may_stay(self) -> bool:
        """Whether the checkpoint that is being written may never be pruned."""
        return self._saver.save_may_stay

    def is_own_save_due(self) -> bool:
        """Whether a script that saves by itself should do so now."""
        return self._saver.is_own_save_due()
