"""Runs the loops over `guard.epochs()` and `guard.batches()`, and leads a resumed script back into them.

Both loops are generators. So we learn when the script enters one, when it asks for the next item, and when it
leaves: a `break` drops the generator, and Python then raises `GeneratorExit` inside it. At each of these
moments we update the attributes from which `progress_state` makes a checkpoint.

A resumed script runs from its first line again. Until it reaches its resume point, the loops that were over
before the stop are empty. `resume_point` has the rules for that, and `phases` has the stages of the way back.
The batches come from the loader's `Cursor`, which knows the position inside a pass.
"""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import gradients, rng
from preempt._data.ddp import fix_buckets
from preempt._data.loaders.loader_checks import check_loader
from preempt._data.loaders.other_loaders import steady_persistent_loaders, warn_if_loaders_cannot_be_steadied
from preempt._data.loops.batches import Batches
from preempt._data.loops.phases import BEFORE_ANY_LOOP, LoopEvent, LoopPhase
from preempt._data.loops.progress_state import Host, ProgressState
from preempt._data.loops.resume_point import BatchLoop, EpochLoop, LoopAction, LoopPosition, ResumePoint
from preempt._data.passes.source import END
from preempt._script.loops.notes import EPOCH_TOP, LOOPS_END
from preempt._script.loops.route import Role
from preempt._script.script import Script
from preempt.errors import ConfigError, PreemptError

# A script may ask a finished run for the same batches a few times. If it goes on asking, it is in a loop.
_MOST_EMPTY_LOOPS = 3


class Progress(ProgressState):
    """The loops of one guard. Make it when the guard is entered, and call `close()` when it is left.

    Args:
        host: The guard.
        script: What follows the script's variables and its own loops.
        exact: The option `exact`. If it is false, no loader and no DDP model is patched.
        on_change: The option `on_change`.
        on_epoch_start: Called when an epoch begins, or a pass that is outside any epoch.
    """

    def __init__(
        self,
        host: Host,
        script: Script,
        *,
        exact: bool = True,
        on_change: str = "refuse",
        on_epoch_start: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(host, script, exact=exact, on_change=on_change)
        self._exact = exact
        self._on_epoch_start = on_epoch_start
        self._epoch_loops_met = 0  # How many `epochs` loops the script has started in this attempt.
        self._current_epoch: EpochLoop | None = None  # The epoch whose body the script is in.
        # False if the last epoch had no loop inside. No checkpoint is then from the middle of an epoch.
        self._epochs_have_loops = True
        # How often a finished run has given an empty loop, by the loader's name and `until_step`.
        self._empty_loops: Counter[tuple[str, int | None]] = Counter()

        self._undo = contextlib.ExitStack()
        self._undo.callback(self._schedules.close)
        if exact:
            self._undo.enter_context(steady_persistent_loaders(lambda: host.steps))

    def epochs(self, n: int, start: int = 0) -> Iterator[int]:
        """Check the arguments of `guard.epochs()` at once, and return the loop."""
        return self._run_epochs(_whole_number("epochs(n)", n), _whole_number("epochs(start=)", start))

    def batches(self, loader: Any, *, name: str = "train", until_step: int | None = None) -> Batches:
        """Check the arguments of `guard.batches()` at once, and return the object to loop over."""
        check_loader(loader)
        if not isinstance(name, str):
            raise ConfigError(f"name={name!r} must be a string, such as 'train'")
        if until_step is not None:
            until_step = _whole_number("until_step", until_step)
        return Batches(self._start_batches, loader, name, until_step)

    def begin(self, objects: list[Any]) -> None:
        super().begin(objects)
        if self._exact:
            warn_if_loaders_cannot_be_steadied()

    @property
    def in_a_step(self) -> bool:
        """Whether a running loop has handed out a batch since the last step."""
        return self._handed_at == self._host.steps and self._outermost is not None

    def pass_length(self) -> int | None:
        """Return the number of batches in the running pass, or None if its loader has no length.

        The result is 0 if no loop is running, or if `until_step` ends the loop.
        """
        loop = self._outermost
        if loop is None or loop.until_step is not None:
            return 0
        return self._cursors[loop.name].length()

    def freeze(self) -> None:
        """Keep all positions as they are, because the job is stopping.

        A script may `break` out of its loops after `should_stop()`. That must not count as giving up the
        rest of the pass or the epoch.
        """
        self._advance(LoopEvent.FREEZE)

    def close(self) -> None:
        """End the loaders' workers, and undo all patches."""
        self.freeze()
        self._restore_final_rng()
        self._running = {}
        self._outermost = None
        with self._undo:
            self._cursors.close()

    # What both kinds of loop share.

    def _prepare_for_loop(self) -> None:
        """Do what must come before any loop. The first loop of an attempt has the most to do."""
        self._host.ready()
        is_first_loop = self._phase in BEFORE_ANY_LOOP
        if is_first_loop:
            if self._exact:
                fix_buckets(())  # The script may have wrapped its model in DDP after `resume()`.
            self._cursors.begin_loops()
        self._advance(LoopEvent.START)
        self._script.on_guards_loop()
        self._restore_final_rng()
        if is_first_loop:
            self._schedules.look_for_schedulers()

    def _pass_ended_loop(self, end: str, *, mark: str) -> None:
        """Bring the script to the line below a loop that was over before the stop.

        The lines there may draw numbers that the next loop needs, such as the split for the next fold. So
        they get the random state that was saved under the name `end`, and the variables saved under `mark`.
        """
        self._script.pass_by(mark)
        if self._resume_point() is not None and not self._host.finished:
            rng.restore(self._rng_after.get(end, {}))

    # The loop over epochs.

    def _run_epochs(self, n: int, start: int) -> Iterator[int]:
        """Yield the epochs from `start`, or from the saved epoch, up to `n`."""
        self._prepare_for_loop()
        is_finished = self._host.finished
        ordinal = self._epoch_loops_met
        self._epoch_loops_met += 1
        end = f"the end of epochs loop {ordinal}"  # Checkpoints hold this name.
        self._script.on_first_round(Role.EPOCHS)
        if is_finished or ordinal < self._epochs.ordinal:  # This loop was over before the stop.
            self._pass_ended_loop(end, mark=end)
            return
        if ordinal > self._epochs.ordinal:  # No earlier attempt has come as far as this loop.
            self._epochs = EpochLoop(ordinal, start)
            self._early_exit.forget()
        else:
            self._resume_if_between_epochs()

        try:
            yield from self._count_epochs(ordinal, n)
        except GeneratorExit:
            # The script has left the loop with `break` or an error. We note the end inside this handler,
            # because another rank's failure does not interrupt us here. Python would only print that error.
            self._note_end_of_epochs(end)
            raise
        self._note_end_of_epochs(end)

    def _note_end_of_epochs(self, end: str) -> None:
        """Keep what the lines below the loop see, since a resumed script runs them again."""
        if self._phase is not LoopPhase.FROZEN:
            self._script.mark(end, LOOPS_END)
            self._rng_after[end] = rng.capture()

    def _resume_if_between_epochs(self) -> None:
        """Finish the restore if the script had stopped between two epochs of the loop that it starts now."""
        point = self._resume_point()
        if point is None or point.position.name is not None:
            return
        self._finish_restore()
        self._cursors.resume_between_epochs()
        if self._stays_ended(self._script.position.outermost):
            self._epochs = replace(self._epochs, left_by_break=True)

    def _count_epochs(self, ordinal: int, n: int) -> Iterator[int]:
        """Yield the numbers of the epochs that are left, with a safe point between each two."""
        while True:
            epochs = self._epochs
            if epochs.ordinal != ordinal:
                return  # The script has begun another `epochs` loop in the meantime.
            if epochs.epoch >= n or epochs.left_by_break:
                return
            self._enter_epoch(epochs)
            left_by_break = True  # It stays true if the `yield` raises `GeneratorExit`.
            try:
                yield epochs.epoch
                left_by_break = False
            finally:
                if self._phase is not LoopPhase.FROZEN and self._epochs is epochs:
                    self._leave_epoch(epochs, left_by_break=left_by_break)
            if self._phase is LoopPhase.FROZEN:
                return
            if self._epochs.epoch < n:
                self._host.safe_point()

    def _enter_epoch(self, epochs: EpochLoop) -> None:
        """Prepare for the body of a new epoch, or of the interrupted one."""
        if not epochs.in_progress:
            self._cross_epoch_boundary(last_exit=None)
            epochs.begin(self._host.steps)
            self._loaded_final = None
            self._on_epoch_start()
            self._script.begin_epoch(is_worth_a_mark=self._epochs_have_loops)
        elif self._resume_point() is not None:
            # The lines above the `batches` loop run again, and must see what they saw the first time.
            self._script.pass_by(EPOCH_TOP)
            rng.restore(self._saved["epoch_rng"])
        if not self._script.is_on_the_way:
            self._schedules.follow_if_without_loaders()
        self._epoch_rng = rng.capture()
        self._current_epoch = epochs

    def _leave_epoch(self, epochs: EpochLoop, *, left_by_break: bool) -> None:
        """Note that the body of an epoch has ended, and make the record for the next epoch."""
        steps = self._host.steps
        self._epochs_have_loops = bool(epochs.ended_loops) or steps > epochs.began_at + 1
        self._cross_epoch_boundary(LoopPosition(steps, rng.capture()))
        self._epochs = epochs.following(steps, left_by_break=left_by_break)
        if left_by_break:
            self._early_exit.note()

    def _cross_epoch_boundary(self, last_exit: LoopPosition | None) -> None:
        """Do what the start and the end of an epoch have in common."""
        self._count_steps()
        self._last_exit = last_exit
        self._current_epoch = None
        self._outermost = None
        self._script.position.on_epoch_boundary()
        self._advance(LoopEvent.FINISH_RESTORE)

    # Starting a loop over batches.

    def _start_batches(self, batches: Batches, *, numbered: bool) -> Iterator[Any]:
        """Return the iterator for a `batches` loop. This runs when the script calls `iter()`."""
        name = batches.name
        until_step = batches.until_step
        self._prepare_for_loop()
        if self._host.finished:
            self._refuse_endless_asking(name, until_step)
            return self._run_empty(LoopAction.SKIP, name)

        # A lone pass is inside none of the guard's loops. It may be a round of a loop of the script's own.
        is_lone_pass = until_step is None and self._current_epoch is None and self._outermost is None
        self._script.on_iteration(name, batches, may_have_drawn=self._has_drawn if is_lone_pass else None)
        counts_batches = self._script.loaded_notes.counts_batches  # The notes are gone once it has arrived.
        earlier_loop = self._running.get(name)
        if earlier_loop is not None:
            self._end_batch_loop(earlier_loop, consumed=None)

        point = self._resume_point()
        if point is not None:
            action = self._choose_action(point, batches, is_lone_pass=is_lone_pass)
            if action is not LoopAction.RUN:
                return self._loop_before_resume_point(action, batches, numbered=numbered)
            self._restore_for_interrupted_loop(point, name)
        if until_step is not None and until_step <= self._host.steps:
            return iter(())

        loop = self._begin_batch_loop(batches)
        generator = self._run_batches(loop, numbered)
        # Run it up to its first `yield`, so that its `finally` block runs even if the script drops it unused.
        next(generator)
        is_interrupted_loop = point is not None and name == point.position.name
        if is_interrupted_loop and counts_batches:
            # We cannot wait for the first request: an `islice` around the loop may have none left to make.
            self._enter_batch_loop(loop)
        return generator

    def _refuse_endless_asking(self, name: str, until_step: int | None) -> None:
        """Raise if the script keeps asking a finished run for batches, as `while step < n` would for ever."""
        self._empty_loops[name, until_step] += 1
        if self._empty_loops[name, until_step] > _MOST_EMPTY_LOOPS:
            raise PreemptError(
                f"this run finished at step {self._host.steps}, so guard.batches() is empty, and the "
                "loop around it would never end. Check guard.finished, or loop over guard.epochs()."
            )

    def _has_drawn(self) -> bool:
        """Return whether the script has drawn random numbers between `resume()` and the run's first step."""
        return self._host.steps == 0 and stable_digest(rng.capture()) != stable_digest(self._first_rng)

    def _choose_action(self, point: ResumePoint, batches: Batches, *, is_lone_pass: bool) -> LoopAction:
        """Decide what becomes of a loop that the script starts on its way to the resume point."""
        # An earlier loop of the script's own may hold a pass that looks just like the interrupted one. Only
        # `_script` can tell the two apart, by their places in the source.
        is_like_goal = is_lone_pass and batches.name == point.position.name and not self._epochs.in_progress
        if is_like_goal and self._script.is_in_a_passed_loop():
            return LoopAction.SKIP
        return point.meet(
            batches.name,
            batches.until_step,
            self._epochs,
            epoch_loops_met=self._epoch_loops_met,
            in_epoch=self._current_epoch is not None,
            mid_pass=self._cursors.saved_mid_pass(batches.name),
            zipped_with_empty=self._phase is LoopPhase.SKIPPING,
        )

    def _loop_before_resume_point(
        self, action: LoopAction, batches: Batches, *, numbered: bool
    ) -> Iterator[Any]:
        """Return the iterator for a loop that does not train: it was over, or it only looks at a batch."""
        if action is LoopAction.PEEK:
            peeked = self._cursors.bind(batches.name, batches.loader).open()
            return enumerate(peeked) if numbered else peeked
        if action is not LoopAction.SKIP:
            self._cursors.restore(batches.name, batches.loader, in_place=True)
        self._advance(LoopEvent.BEGIN_SKIP)
        return self._run_empty(action, batches.name)

    def _restore_for_interrupted_loop(self, point: ResumePoint, name: str) -> None:
        """Restore the script's variables, the random state and the gradients.

        This cannot wait for the first batch, since the script may draw numbers between `iter()` and `next()`.
        """
        if name == point.position.name:
            self._script.arrive()
        own_loop_restores_rng = self._rng_is_restored or self._script.awaits_own_loop
        if not own_loop_restores_rng:
            rng.restore(point.position.rng)
        self._restore_gradients()

    def _begin_batch_loop(self, batches: Batches) -> BatchLoop:
        """Open the loader's pass, and record the loop as running."""
        name = batches.name
        loader = batches.loader
        if self._cursors.saved_mid_pass(name):
            loader = self._script.with_saved_data(name, loader)
        cursor = self._cursors.restore(name, loader, in_place=False)
        is_pass_of_an_epoch = self._current_epoch is not None and batches.until_step is None
        if not cursor.is_open:
            cursor.begin(self._epochs.epoch if is_pass_of_an_epoch else None)
        if batches.until_step is not None:
            self._per_epoch.discard(name)
        elif is_pass_of_an_epoch and self._outermost is None:
            self._per_epoch.add(name)
        began_at = self._host.steps if cursor.position == 0 else -1
        loop = BatchLoop(name, batches.until_step, self._current_epoch, began_at)
        self._running[name] = loop
        return loop

    def _enter_batch_loop(self, loop: BatchLoop) -> None:
        """Note that the script really uses this loop. Until now it could have dropped the iterator unused."""
        self._count_steps()
        if not self._script.awaits_own_loop:
            self._script.arrive()
            self._advance(LoopEvent.FINISH_RESTORE)
        # An iterator that was made before this epoch is only read in its body, and is not the epoch's loop.
        is_older_than_epoch = self._current_epoch is not None and loop.epoch is not self._epochs
        if is_older_than_epoch:
            return
        is_still_running = self._running.get(loop.name) is loop
        if is_still_running and self._outermost is None:
            self._outermost = loop

    # Running a loop over batches.

    def _run_empty(self, action: LoopAction, name: str) -> Iterator[Any]:
        """Yield nothing, in place of a loop that was over. This runs when the script asks for a batch."""
        self._advance(LoopEvent.END_SKIP)
        self._script.on_first_round(Role.BATCHES, name)
        if self._ended_loops[name]:
            self._script.position.passes.end_pass(is_whole=True)
        if action is LoopAction.SKIP_AND_FINISH:
            self._finish_restore()
        else:
            end = self._name_of_end(name)
            # The variables are noted only at the end of a loop that is outside any epoch.
            self._pass_ended_loop(end, mark=end if self._current_epoch is None else "")
        self._script.on_batches_end(name)
        yield from ()

    def _name_of_end(self, name: str) -> str:
        """Return the name under which checkpoints know the line below a `batches` loop."""
        if self._current_epoch is None:
            return f"the end of {name}"
        return f"the end of {name} in an epoch"

    def _run_batches(self, loop: BatchLoop, numbered: bool) -> Iterator[Any]:
        """Yield None once, for `_start_batches`, and then the batches.

        The `while` loop runs for every batch. To keep it fast, it reads local variables where it can, and
        it is not split into smaller methods.
        """
        host = self._host
        running = self._running
        schedules = self._schedules
        name = loop.name
        until_step = loop.until_step
        cursor = self._cursors[name]
        consumed = None  # If the loop is cut short: the batches of this pass that have led to a step.
        handed_at = -1  # The step count when the newest batch was handed out.
        previous_handed_at = -1  # The same for the batch before it.
        try:
            yield None
            self._enter_batch_loop(loop)
            self._script.on_first_round(Role.BATCHES, name, is_one_pass=until_step is None)
            if self._is_outside_all_others(loop) and self._stays_ended(self._script.position.outermost):
                consumed = cursor.position  # The script had left this loop for good, so it gets no batch.
            while consumed is None and (until_step is None or host.steps < until_step):
                if running.get(name) is not loop:
                    raise _started_again_error(name)
                batch = cursor.draw()
                if batch is END:
                    if until_step is None:
                        break
                    if not cursor.position:
                        raise _no_batch_error(name, host.steps, until_step)
                    cursor.begin()  # With `until_step`, the loop starts the next epoch itself.
                    continue
                steps = host.steps
                if loop is self._outermost:
                    if cursor.position == 1 and loop.epoch is None:
                        self._on_epoch_start()
                    schedules.on_batch(steps)
                    if schedules.has_to_follow and not self._script.is_on_the_way:
                        schedules.follow_at_batch(loop, cursor)
                host.on_batch(name, batch)
                previous_handed_at = handed_at
                handed_at = steps
                self._handed_at = steps
                yield (cursor.position - 1, batch) if numbered else batch
                del batch  # Otherwise we would keep its memory while the next batch is loaded.
        except GeneratorExit:  # The script has left the loop with `break` or `return`, or a `zip` has ended.
            newest_has_no_step = handed_at == host.steps
            consumed = cursor.position - 1 if newest_has_no_step else cursor.position
            # A `break` or a `zip` usually drops the newest batch unused, and then we forget that batch. But
            # if this pass accumulates gradients and some are waiting, the script may have used it.
            may_have_used_newest = newest_has_no_step and self._is_accumulating(loop, consumed)
            if not may_have_used_newest:
                handed_at = previous_handed_at
            if self._is_outside_all_others(loop) and handed_at >= 0:
                self._early_exit.note()
            raise
        finally:
            if handed_at == host.steps:
                self._accumulating_at = handed_at
            if running.get(name) is loop and self._phase is not LoopPhase.FROZEN:
                self._end_batch_loop(loop, consumed)
        is_in_no_loop = not running and self._current_epoch is None
        if is_in_no_loop and self._phase is not LoopPhase.FROZEN:
            host.on_loop_end()

    def _is_outside_all_others(self, loop: BatchLoop) -> bool:
        """Return whether this loop is neither inside an epoch nor inside another `batches` loop."""
        return loop is self._outermost and self._current_epoch is None

    def _is_accumulating(self, loop: BatchLoop, consumed: int) -> bool:
        """Return whether this loop may take several batches for one step, and gradients are waiting."""
        steps_are_unknown = loop.began_at < 0
        has_fewer_steps_than_batches = self._host.steps - loop.began_at < max(consumed, 1)
        if steps_are_unknown or has_fewer_steps_than_batches:
            return gradients.are_waiting(self._objects)
        return False

    def _end_batch_loop(self, loop: BatchLoop, consumed: int | None) -> None:
        """Record that a loop is over. `consumed` is None unless the script has cut it short."""
        self._count_steps()
        del self._running[loop.name]
        if self._resume_point() is not None:
            # The script has dropped this loop unused, so a later loop needs the loader's saved position.
            self._cursors.keep_for_later(loop.name)
        if loop.until_step is None:
            self._cursors[loop.name].end()
        self._script.on_batches_end(loop.name)
        if loop is self._outermost:
            self._leave_outermost_loop(loop, consumed)

    def _leave_outermost_loop(self, loop: BatchLoop, consumed: int | None) -> None:
        """Note the position below the loop, and count the loop so that a resumed script will skip it."""
        steps = self._host.steps
        end = self._name_of_end(loop.name)
        if self._current_epoch is None:
            self._script.mark(end, LOOPS_END)
        self._outermost = None
        self._last_exit = LoopPosition(steps, rng.capture(), loop.name, loop.until_step, consumed=consumed)
        self._rng_after[end] = self._last_exit.rng

        has_trained = steps > loop.began_at
        if has_trained:
            self._script.position.passes.end_pass(is_whole=consumed is None)
        if loop.until_step is not None:
            return  # The step count alone shows that such a loop is over.
        if self._current_epoch is not None:
            self._epochs.count_ended(loop.name)
        elif has_trained:
            self._ended_loops[loop.name] += 1


def _started_again_error(name: str) -> PreemptError:
    return PreemptError(
        f"the loader {name!r} was started again while this loop still ran. Give each loader its own name: "
        "guard.batches(loader, name=...)."
    )


def _no_batch_error(name: str, step: int, until_step: int) -> PreemptError:
    return PreemptError(
        f"the loader {name!r} gave no batch at step {step}, so until_step={until_step} cannot be reached. "
        "Pass a loader that is not empty and can be iterated again."
    )


def _whole_number(what: str, value: Any) -> int:
    """Return `value` as an `int`, or raise `ConfigError`. NumPy's and torch's integers are accepted too."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= 0:
            return operator.index(value)
    raise ConfigError(f"{what} takes a whole number, 0 or more, not {value!r}")
