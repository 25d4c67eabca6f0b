"""One guard's work on one rank. `Guard`, adapters and tools use this class, and nothing below it.

The training thread calls these methods in order: `open`, `resume`, a safe point after each step, and
`close`. A signal, a timer or a command only puts a notice in the `Lifecycle`, which closes the gate. The
next safe point then has the ranks agree, saves, and raises `Preempted`.

There are two ways out. `orderly` has the one after a stop or a finish, and `failures` the one for all else.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from preempt._base import this_rank
from preempt._base.log import log
from preempt._base.notice import Failure, FailureKind, Notice, merge
from preempt._base.outcome import AGAIN
from preempt._base.waits import waits
from preempt._checkpoint.manager import Restored
from preempt._checkpoint.state import Tracked
from preempt._data.cursor import Cursor
from preempt._data.ddp import check_even_inputs, fix_buckets, is_in_a_join
from preempt._data.progress import Progress
from preempt._job.ending import listener
from preempt._job.state import run_dir
from preempt._ranks.event_log import WaitAborted
from preempt._ranks.gate import Gate
from preempt._ranks.peers import OutOfStep
from preempt._run.folder import RunFolder
from preempt._run.run import RunInfo
from preempt._script.script import Script
from preempt._torch import rank_device
from preempt._training import hung_exit, wandb_service
from preempt._training.coordinator import Coordinator
from preempt._training.failures import FailureHandler
from preempt._training.finalizer import Finalizer
from preempt._training.fingerprinting import TrainerSetup as TrainerSetup
from preempt._training.fingerprinting import at_entry
from preempt._training.lifecycle import Lifecycle
from preempt._training.monitor import Monitor
from preempt._training.observers import Observer
from preempt._training.orderly_exit import OrderlyExit
from preempt._training.phases import (
    Closed,
    Event,
    Finalized,
    FinishBegun,
    Finished,
    Phase,
    Resumed,
    StopAgreed,
)
from preempt._training.run_claim import RunClaim
from preempt._training.saver import SaveHooks as SaveHooks
from preempt._training.saver import Saver
from preempt._training.signal_handlers import SignalHandlers
from preempt._training.timers import Timers
from preempt._training.watched_processes import Children
from preempt.config import Config
from preempt.errors import CheckpointError, Preempted, PreemptError
from preempt.signals._registry import registry
from preempt.signals._stops import describe_owners
from preempt.signals._workers import shielding

_guarded_pids: set[int] = set()  # Not a flag: a forked child may have a guard of its own.


def _first_of_each(rows: list[list[Any]]) -> list[Any]:
    """The first true value of each column, or None."""
    return [next(filter(None, column), None) for column in zip(*rows, strict=True)]


class Attempt:
    """Methods are for the training thread, except `notify`. Every rank calls the collective ones alike."""

    def __init__(self, config: Config, gate: Gate, hooks: SaveHooks) -> None:
        self._pid = os.getpid()
        if self._pid in _guarded_pids:
            raise PreemptError("a guard is open already, and guards do not nest. Leave that one first.")
        self.config, self.hooks, self._gate = config, hooks, gate
        self._lifecycle: Lifecycle = Lifecycle(config, gate, lambda failure: self._failures.start(failure))
        life = self._lifecycle
        self._folder = RunFolder(config, life.job, at_entry(config))
        self.script = Script(
            enabled=config.track == "all",
            ignored=config.ignore.split(","),
            accepts_changes=config.on_change == "continue",
        )
        self._saver = Saver(life, self._folder, hooks, self.script, lambda: self._coordinator.independent)
        self._handlers = SignalHandlers(life, lambda: self._failures.abort())
        self._children = Children(self._handlers.meanings, self._handlers.last_seen)
        self._coordinator: Coordinator = Coordinator(life, self._children)
        self._finalizer = Finalizer(life, self._folder, self._saver)
        self._orderly = OrderlyExit(life, self._coordinator, self._finalizer, self._handlers)
        self._failures: FailureHandler = FailureHandler(
            life, self._coordinator, self._finalizer, self._handlers, self._children
        )
        self._monitor = Monitor(
            life, self._coordinator, self._folder, self._saver, self._handlers, self._finalizer
        )
        life.observe(self._finalizer)
        self.claim = RunClaim(life, self._folder, self._coordinator, self.script)
        self.loops = Progress(
            self,
            self.script,
            exact=config.exact,
            on_change=config.on_change,
            on_epoch_start=self.on_epoch_start,
        )
        self.framework_state: Callable[[], dict[str, Any]] | None = None
        """The model and optimizers that an adapter saves in its framework's own files."""
        self.saves_itself = self._warned_of_save = self._compares_epochs = False
        self._undo = contextlib.ExitStack()
        self._postponed: Notice | None = None
        """Agreed at a step, and waiting for the lines below that step."""
        self._error: PreemptError | None = None
        """Raised at a safe point. Training that it cut short has not finished, even if it was caught."""
        self._heard_finished = False
        """Whether `finished` was asked and true before the checkpoints were looked at."""
        self._lost_step = 0
        """Where this job had finished, if the checkpoint of that step is lost."""

    @property
    def phase(self) -> Phase:
        return self._lifecycle.phase

    @property
    def steps(self) -> int:
        return self._gate.steps

    @property
    def first_step(self) -> int:
        """Where this attempt has resumed."""
        return self._saver.first_step

    @property
    def rank(self) -> int:
        return self._lifecycle.rank

    @property
    def size(self) -> int:
        return self._lifecycle.size

    @property
    def dir(self) -> Path:
        return self._folder.path()

    @property
    def run(self) -> RunInfo:
        return self._folder.info()

    @property
    def tracked(self) -> Tracked | None:
        return self._saver.tracked if self._lifecycle.event(Resumed) else None

    @property
    def finished(self) -> bool:
        if self._lifecycle.event(Resumed) is None:
            is_marked = self.run.finished_at is not None
            self._heard_finished |= is_marked
            return is_marked
        return self._lifecycle.event(Finished) is not None

    @property
    def has_stopped(self) -> bool:
        return self._lifecycle.event(StopAgreed) is not None

    @property
    def save_may_stay(self) -> bool:
        return self._saver.may_stay

    @property
    def has_notice(self) -> bool:
        """Whether this rank has heard that the job will stop. Slurm may end its processes from then on."""
        finalized = self._lifecycle.event(Finalized)
        return bool(self._lifecycle.stops) or (finalized is not None and finalized.outcome.is_a_stop)

    @property
    def has_lost_wandb(self) -> bool:
        """Whether wandb's service has died after a notice, so that calls of wandb do nothing."""
        return wandb_service.has_died()

    def notify(self, notice: Notice) -> None:
        self._lifecycle.notify(notice)

    def observe(self, observer: Observer) -> None:
        self._lifecycle.observe(observer)

    def watch(self, processes: Iterable[Any]) -> None:
        self._children.add(processes)

    # The start.

    def open(self) -> None:
        """Take the signals and start the threads. Collective if the process group is up."""
        life, undo = self._lifecycle, self._undo
        _guarded_pids.add(self._pid)
        hung_exit.cancel()
        try:
            undo.callback(self.script.close)
            undo.callback(self.loops.close)
            undo.enter_context(wandb_service.death_excused(lambda: self.has_notice))
            listener.start(self.config)
            if life.job is not None:
                life.job.prepare()
            if life.managed:
                self._handlers.install()
                undo.enter_context(shielding(self._handlers.meanings))
                undo.callback(Timers(life, self._coordinator, self._finalizer, self._saver).stop)
            if life.managed and life.channel is not None:
                life.channel.arrive()
            for observer in self._lifecycle.observers:
                observer.on_open()
            undo.enter_context(self._monitor.running())
            if this_rank.is_up():
                self._join()
        except BaseException:
            self._release()
            raise

    def _join(self) -> None:
        if self.phase is Phase.ENTERED:
            self._coordinator.join(self._folder, self._monitor.clock)
            self._finalizer.tell_progress()
            self._announce()
            if self.rank == 0 and self._lifecycle.managed:
                log.info("signals: %s; run folder: %s", describe_owners(self.config.signal), self.dir)

    def _announce(self) -> None:
        can_be_started_again = run_dir.job_folder(self._lifecycle.job) is not None
        if self._folder.held is not None and self._lifecycle.managed and can_be_started_again:
            self._undo.enter_context(self._finalizer.announced())

    def ready(self) -> None:
        """Collective the first time: resume, with no objects, if the script has not."""
        if self._lifecycle.event(Resumed) is None:
            self.resume(None)

    def resume(
        self,
        objects: Mapping[str, object] | None,
        framework_state: Callable[[], dict[str, Any]] | None = None,
        setup: TrainerSetup | None = None,
    ) -> Restored | None:
        """Collective: track `objects`, and load the newest checkpoint into them."""
        if self._lifecycle.event(Resumed):
            raise PreemptError(
                "guard.resume() comes once, with all the objects, before the first step, batch or save."
            )
        tracked = self.script.track(objects, by_adapter=setup is not None)
        self.framework_state = framework_state
        rank_device.choose(tracked.tensors())
        with self._collectively():
            self._raise_if_failed()
            self._join()
            was_a_guess = self._folder.agreed is None
            self.claim.settle(objects and tracked.objects(), setup)
            if was_a_guess:
                self._finalizer.tell_progress()
                self._announce()
            self._coordinator.use_group_once()
            self.loops.before_load(tracked.objects().values())
            restored = self._saver.restore(tracked, self._coordinator.save_peers, self.loops.state_dict)
            if objects is None and restored is not None and self.hooks.before_commit:
                raise PreemptError(
                    f"{restored.path} holds this run's earlier work, which nothing has loaded. "
                    "Call guard.resume() first, and load your files from the folder that it returns."
                )
            self._check_the_finish(restored)
            self.claim.on_restore(restored)
            self.fix_buckets(unwrapped := list(tracked.objects().values()))
            self.loops.begin(unwrapped)
            if restored is not None:
                self.loops.load_state_dict(
                    restored.private, resized=restored.world_size != self._coordinator.save_peers.size
                )
            finished = self._saver.continue_from(restored)
            self._undo.callback(self._saver.close)
            self.script.begin(self._saver.load_again, finished=finished)
            if setup is None:  # An adapter knows by itself when its framework is back.
                self.loops.end_of_resume()
            self._advance(Resumed())
            self._finalizer.tell_progress()
            if finished and self.phase is not Phase.FINISHED:
                self._advance(Finished())
        for observer in self._lifecycle.observers:
            observer.on_resumed()
        return restored

    def _check_the_finish(self, restored: Restored | None) -> None:
        """Collective: a run that is marked finished counts as that only if its result could be loaded."""
        finished_at = self.run.finished_at
        if finished_at is None:
            return
        # A script that has asked `guard.finished` already, and gives us nothing to load, has its own files.
        needs_no_checkpoint = self._heard_finished and not self._saver.tracked.items
        mine = [not self._saver.holds_result(restored), needs_no_checkpoint]
        is_lost, is_needless = self._coordinator.exchange("the final checkpoint", mine, _first_of_each)
        if is_lost and not is_needless:
            self._saver.take_back_the_finish()
            self._lost_step = 0 if self._lifecycle.independent else finished_at  # That is rank 0's step.

    # For adapters, whose frameworks run the loops.

    def cursor(self, loader: Any, name: str, *, prefetched: bool = False) -> Cursor:
        self.claim.on_trainers_loader(loader, name)
        return Cursor(loader, name=name, prefetched=prefetched, exact=self.config.exact)

    def fix_buckets(self, objects: Iterable[object]) -> None:
        if self.config.exact:
            fix_buckets(objects)

    def advance_to(self, steps: int) -> None:
        """Count steps that have no safe point after them."""
        self._gate.set_steps(max(self.steps, steps))

    def on_epoch_start(self) -> None:
        self.claim.on_epoch_start()
        for observer in self._lifecycle.observers:
            observer.on_epoch_start()

    def on_batch(self, name: str, batch: Any) -> None:
        for observer in self._lifecycle.observers:
            if observer.every_step:
                observer.on_batch(name, batch)

    def on_loop_end(self) -> None:
        """An independent rank may now wait for the others in a collective, where it cannot save."""
        if self._lifecycle.independent and self.size > 1 and not self.saves_itself:
            with self._collectively():
                self._saver.save_in_background(even_if_saved=True)

    def save_before(self, work_s: float | None, *, even_if_quick: bool) -> None:
        """Collective: save, so that long work after this safe point, such as a validation, is free to drop.

        `work_s` is how long that has taken so far. There is no save if waiting for the work is quicker.
        """
        if not self._lifecycle.managed:
            return
        save_s, cheap_s = self._saver.save_s, waits.cheap_s
        wanted = work_s is None or (
            save_s < max(work_s, cheap_s) if even_if_quick else work_s > max(save_s, cheap_s)
        )
        with self._collectively():
            if self._coordinator.exchange(f"a validation after step {self.steps}", wanted, any):
                self._meet_to_save()
                self._saver.save_in_background()

    # Safe points. All are collective.

    def step(self) -> None:
        """As `Guard.step`."""
        self.advance_to(self.steps + 1)
        if self._gate.steps >= self._gate.limit:
            self.after_step()

    def after_step(self) -> None:
        """The safe point of a step that has been counted, and has found the gate closed."""
        if rank_device.is_capturing():
            return  # The gate stays closed, so the next step acts.
        self._check_running(is_step=True)
        self._visit(self._scheduled_save(), is_step=True)

    def _scheduled_save(self) -> Notice | None:
        is_due = self._saver.next_scheduled_step(self.steps - 1) == self.steps
        return Notice(None, "save_every_steps", periodic=True) if is_due else None

    def safe_point(self) -> None:
        """A safe point that is no step, as between two epochs."""
        self._check_running(is_step=False)
        if self._compares_epochs:
            with self._collectively():
                check_even_inputs(self._coordinator.exchange("the end of an epoch", self.steps, list))
        if not self.saves_itself:  # Its loop has not been told of a stop, so it has not saved.
            self._gate.count_extra()
            if self._gate.steps >= self._gate.limit:
                self._visit(None, is_step=False)

    def should_stop(self) -> bool:
        """Like `after_step`, but leaves the saving and the leaving to the script."""
        if self.has_stopped and self._orderly.decided is None:
            return True
        if rank_device.is_capturing():
            return False
        self.saves_itself = True
        self.script.close()
        self._saver.leave_saving_to_the_script()
        self._check_running(is_step=True)
        with self._collectively():
            notice = self._agree(self._scheduled_save())
            if notice is not None and notice.cause is not None:
                self._begin_stop(notice, self_saved=True)
                self.loops.freeze()
                return True
        if notice is not None:
            self._saver.ask_the_script()
            self._folder.answer_saves(notice, error="this job saves by itself, with should_stop()")
        self._reopen_gate()
        return False

    def is_own_save_due(self) -> bool:
        return self._saver.tell_the_script()

    def save(self, *, keep: bool) -> Path:
        if self.loops.in_a_step and self.rank == 0 and not self._warned_of_save:
            self._warned_of_save = True
            log.warning(
                "guard.save() came between a batch and its guard.step(), so a run that resumes from it "
                "misses that step and is not exact. Call save() after step()."
            )
        with self._collectively():
            self._meet_to_save()
            saver, line = self._saver, self.script.position.saving_line()
            label = f"guard.save() {line}"
            if self.script.is_on_the_way and saver.checkpoint is not None:
                # The checkpoint is from a later line, so an earlier attempt has made this save.
                if not keep:
                    return saver.checkpoint
                return saver.find_kept(label) or saver.keep(saver.checkpoint, label)
            is_repeated = line is not None and line == self.script.loaded_notes.saving_line
            with self.script.asked_to_save():
                path = saver.checkpoint if is_repeated and saver.checkpoint else saver.save("asked").path
            if keep:
                saver.keep(path, label)
        if self.script.skips_rest_of_body and not self.loops.in_a_step:
            self.script.wait_for_end_of_body(self._save_again)
        return path

    def _save_again(self) -> None:
        """A script that resumed from its own save would miss the lines below it, such as a validation."""
        if self._postponed is None:
            with self._collectively():
                self._saver.save_in_background(even_if_saved=True)
        else:
            self._obey(even_if_saved=True)

    def _meet_to_save(self) -> None:
        if self.has_stopped and self._orderly.decided is not None:
            self._raise_stop()
        self.ready()
        self._coordinator.meet_to_save()
        self._monitor.ignore_this_stretch()

    def _check_running(self, *, is_step: bool) -> None:
        if self.has_stopped:
            self._raise_stop()
        self.ready()
        if self.finished:
            raise PreemptError(
                "this run has finished, so it takes no more steps. Slurm may start a finished job again: "
                "skip training if guard.finished is true."
            )
        if this_rank.rank_and_size()[1] > self.size:
            raise PreemptError(
                "the process group was made after guard.resume(), so each rank would act by itself. "
                "Call init_process_group first."
            )
        self.claim.on_step(saves_itself=self.saves_itself)
        self._saver.repeat_commit_hooks()
        if is_step and self.script.awaits_first_step:
            self._on_first_step()
        for observer in self._lifecycle.observers:
            if is_step and observer.every_step:
                observer.on_step()

    def _on_first_step(self) -> None:
        try:
            self._saver.refuse_dropped_optimizers()
            if not self.saves_itself:
                self._saver.check_room()
            self.script.on_first_step(saves_in_hooks=bool(self.hooks.before_commit))
            if self.size > 1 and not self._lifecycle.independent and is_in_a_join(self.script.modules()):
                with self._collectively():
                    lengths = self._coordinator.exchange("the first step", self.loops.pass_length(), list)
                check_even_inputs(lengths)
                self._compares_epochs = None in lengths
        except PreemptError as error:
            self._error = error
            raise

    def _agree(self, scheduled: Notice | None) -> Notice | None:
        """The notice that all ranks obey at this safe point, if any. All of them have `scheduled`."""
        registry.reclaim()
        registry.flush()
        self._raise_if_failed()
        if self._saver.error is not None:
            raise self._saver.error
        return self._coordinator.verdict(scheduled)

    def _visit(self, scheduled: Notice | None, *, is_step: bool) -> None:
        with self._collectively():
            self._postponed = merge([self._agree(scheduled), self._postponed])
        # A stop must not split the loop's body. If the script leaves its loop, the next safe point acts.
        if self._postponed and is_step and self.script.wait_for_end_of_body(self._obey):
            self._reopen_gate()
        else:
            self._obey()

    def _obey(self, *, even_if_saved: bool = False) -> None:
        notice, self._postponed = self._postponed, None
        self.script.stop_waiting()
        with self._collectively():
            if notice and notice.cause:
                self._save_and_stop(notice)
            elif notice and notice.periodic:
                self._saver.save_in_background(even_if_saved=even_if_saved)
            # A stop that comes during this save need not wait for another step and another save.
            elif notice and self._saver.save_on_request(notice) and (late := self._coordinator.late_stop()):
                self._begin_stop(late)
                self._raise_stop()
        self._reopen_gate()

    def _reopen_gate(self) -> None:
        def is_busy() -> bool:
            registry.flush()
            observed = any(observer.every_step for observer in self._lifecycle.observers)
            running = self.phase is Phase.RUNNING and self._saver.error is None
            is_waiting = (
                self._postponed is not None or self.script.awaits_first_step or self._saver.script_is_saving
            )
            return observed or not running or is_waiting or self._coordinator.agreement.busy

        self._gate.reopen(self._saver.next_scheduled_step(self.steps), is_busy)

    # A stop.

    def _save_and_stop(self, notice: Notice) -> NoReturn:
        self._begin_stop(notice)
        try:
            self._saver.save("stop", notice)
        except CheckpointError as error:
            # Raising the error would let an `except Exception` in the loop train on until the kill.
            self._coordinator.report(FailureKind.FAILED, f"the save failed: {error}")
            raise WaitAborted from None
        self._raise_stop()

    def _begin_stop(self, notice: Notice, *, self_saved: bool = False) -> None:
        self._lifecycle.remember(notice)
        self._advance(StopAgreed(notice, self.steps, self_saved))
        facts = {"cause": notice.cause, "what": notice.what, "rank": notice.rank, "host": notice.host}
        self._folder.record("stop", step=self.steps, notice_at=notice.at, **facts)
        if self.size == 1:
            log.info("%s; stopping after step %d", notice.what, self.steps)
        elif self.rank == 0:
            source = f"{notice.what} on rank {notice.rank} ({notice.host})"
            where = "at their own next steps" if self._lifecycle.independent else f"after step {self.steps}"
            log.info("%s; all %d ranks stop %s", source, self.size, where)

    def _raise_stop(self) -> NoReturn:
        stop = self._lifecycle.event(StopAgreed)
        assert stop is not None
        self._gate.set_steps(stop.step)  # A step after a swallowed stop does not count.
        with self._collectively():
            raise self._orderly.stop_error(stop)

    # The end.

    def finish(self) -> None:
        """Collective: the final save and the finished marker."""
        life, coordinator = self._lifecycle, self._coordinator
        if self.has_stopped:
            self._raise_stop()
        if self._error is not None:
            raise self._error
        with self._collectively():
            if self.phase is Phase.JOINED and coordinator.group_destroyed:
                self._advance(Finished())
            if life.event(Finished) is None:
                self.ready()
            self.script.before_finish()
            others_may_train = life.independent and self.size > 1
            self.claim.before_finish(has_trained=self.steps > self.first_step or others_may_train)
            if life.event(Finished):
                return
            self._refuse_skipped_training()
            coordinator.check_children()
            self._advance(FinishBegun())
            why_unsaved, cut_short = self._finish_alone() if life.independent else self._finish_together()
            self._advance(Finished())
        if not cut_short:
            self._saver.mark_finished(self.steps)
        if self.rank == 0 and life.notice:
            log.info("training has finished, so %s stops nothing here", life.notice.what)
        if why_unsaved and (self.rank == 0 or life.independent):
            log.error(
                "the last step, %d, has no final checkpoint: %s. The script goes on, so that it can write "
                "its own outputs. If the job is started again, it trains on from its newest checkpoint.",
                *(self.steps, why_unsaved.rstrip(".")),
            )

    def _refuse_skipped_training(self) -> None:
        """`guard.finished` can only go by the marker until `resume()` has looked at the checkpoints."""
        if self._heard_finished and self.steps == self.first_step < self._lost_step:
            self._error = CheckpointError(
                "guard.finished was true before guard.resume(), and the script has not trained. But the "
                f"checkpoint of step {self._lost_step} is lost, so its weights are those of step "
                f"{self.steps}. To train the missing steps, {self._folder.how_to_resume()}."
            )
            raise self._error

    def _finish_together(self) -> tuple[str | None, bool]:
        """The final save. Returns why there is none, and whether a signal may have ended the loop."""
        topic, saver = f"the end of training, after step {self.steps}", self._saver
        obstacle = saver.obstacle(group_destroyed=self._coordinator.group_destroyed)
        mine = [obstacle, self._handlers.others_had_a_stop()]
        obstacle, cut_short = self._coordinator.exchange(topic, mine, _first_of_each)
        if obstacle or (cut_short and saver.saved_step == self.steps):
            saver.wait()
            return obstacle, bool(cut_short)
        return saver.save_at_the_end("stop" if cut_short else "final"), bool(cut_short)

    def _finish_alone(self) -> tuple[str | None, bool]:
        """The same for an independent rank. If another has stopped, this one has too, at its end."""
        why_unsaved = self._saver.save_at_the_end("final")
        if notice := self._orderly.meet(None):
            self._begin_stop(notice)
            self._raise_stop()
        return why_unsaved, self._handlers.others_had_a_stop()

    def close(self, error: BaseException | None) -> BaseException | None:
        """Collective: leave the guard's block, over `error` if there is one. Returns what to raise."""
        if os.getpid() != self._pid:
            return error
        self._failures.spare_training_thread()
        try:
            try:
                if self._orderly.applies(error):
                    if not self.has_stopped:
                        with contextlib.suppress(Preempted):  # `exit` raises it again.
                            self.finish()
                    self._saver.await_commit_hooks(lambda: self._finalizer.requeued_early is not None)
                    self._raise_if_failed()
                    return self._orderly.exit(error)
            except WaitAborted:
                error = None
            except BaseException as raised:
                error = raised
            if self.phase is Phase.ENTERED and not self._lifecycle.stops:
                return error  # No attempt is on record, and nobody waits for one.
            return self._failures.watch_exit(self._failures.exit_over(error))
        finally:
            self._release()

    def _release(self) -> None:
        finalized = self._lifecycle.event(Finalized)
        outcome = finalized.outcome if finalized else None
        try:
            self._undo.close()
            if outcome is not None:
                self._finalizer.publish(outcome, forced=False)
            if outcome is not None and outcome.code:
                self._children.end_at_exit()
            self._coordinator.close()
            self._folder.close(self.steps, comes_back=outcome is not None and outcome.code == AGAIN)
        finally:
            if self._lifecycle.channel is not None:
                self._lifecycle.channel.leave()
            self._handlers.uninstall(outcome)
            listener.take_over(outcome)
            self._lifecycle.post(Closed())
            self._failures.join()
            _guarded_pids.discard(self._pid)

    def _raise_if_failed(self) -> None:
        if self._lifecycle.event(Failure):
            raise WaitAborted

    def _advance(self, event: Event) -> None:
        """Only a failure can get in before an event of the training thread's."""
        if not self._lifecycle.post(event):
            self._raise_if_failed()
            raise PreemptError(f"the guard cannot go on with {type(event).__name__}: {self.phase.value}.")

    @contextlib.contextmanager
    def _collectively(self) -> Iterator[None]:
        """Around anything that waits for other ranks: a failure ends the wait, and raises its error."""
        try:
            yield
        except WaitAborted:
            raise self._failures.error() from None
        except PreemptError as error:
            if isinstance(error, OutOfStep) or error is self._saver.error:
                self._error = error
            raise
