"""Follows the user's `epochs` and `batches` loops, saves where they stand, and leads a resumed script back.

Both loops are generators, so we learn when the script enters one, asks it for more, and leaves it. From that
`state_dict` works out the script's position: in a loop, or straight after one. A resumed script runs from
its top again. Until it reaches that position, the loops that were over are empty (see `loops`), and the
random generators are set to what they were at the same line in the first attempt. At the position they get
their saved state. `phases` has the stages of all this, and each loader's own position is in its `Cursor`.
"""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, Protocol

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._checkpoint.digests import stable_digest
from preempt._data import gradients, rng, stored
from preempt._data.batches import Batches
from preempt._data.cursor import Cursors, check_loader
from preempt._data.ddp import fix_buckets
from preempt._data.early_end import EarlyExit
from preempt._data.loop_schedules import LoopSchedules
from preempt._data.loops import OWN_LOOP, BatchLoop, EpochLoop, LoopAction, LoopPosition, ResumePoint
from preempt._data.other_loaders import check_steady_persistent_loaders, steady_persistent_loaders
from preempt._data.phases import BEFORE_ANY_LOOP, TRANSITIONS, LoopEvent, LoopPhase
from preempt._data.source import END
from preempt._script.notes import EPOCH_TOP, LOOPS_END
from preempt._script.places import GuardsLoops
from preempt._script.route import Role, RunningLoop
from preempt._script.script import Script
from preempt._script.settings import source_has
from preempt.errors import ConfigError, PreemptError

_EMPTY_LIMIT = 3  # A script may ask a finished run for the same batches a few times; only a loop goes on.


class Host(Protocol):
    """The guard, as the loops see it."""

    @property
    def steps(self) -> int: ...

    @property
    def finished(self) -> bool:
        """Whether Slurm has started a finished job again."""

    def ready(self) -> None:
        """Called when iteration starts: resumes, if the user has not."""

    def safe_point(self) -> None:
        """The safe point between two epochs. May call `state_dict()` and raise `Preempted`."""

    def on_loop_end(self) -> None:
        """The outermost loop has run out of batches. May call `state_dict()`."""

    def on_batch(self, name: str, batch: Any) -> None:
        """A loop is about to hand out this batch."""


class Progress:
    """The loops of one guard. Make it when the guard is entered, and `close()` it on the way out."""

    def __init__(
        self,
        host: Host,
        script: Script,
        *,
        exact: bool = True,
        on_change: str = "refuse",
        on_epoch_start: Callable[[], None] = lambda: None,
    ) -> None:
        self._host, self._script, self._exact = host, script, exact
        self._on_epoch_start = on_epoch_start
        script.call_on_arrival(self._arrive_in_own_loop)
        self._phase = LoopPhase.NEW
        self._objects: list[Any] = []
        self._cursors = Cursors(exact=exact, lasting=script.lasting_objects if script.is_enabled else None)
        self._saved: rng.State = {}  # The loaded checkpoint, until its resume point is reached.
        self._point: ResumePoint | None = None
        self._loaded_final: rng.State | None = None  # A finished run's last state, until an epoch begins.
        self._first_rng: rng.State = {}  # As it was at the first attempt's `resume()`.
        self._final_rng: rng.State = {}  # That of a run which this job has finished, until its first loop.

        self._epochs = EpochLoop()
        self._epoch_loops_met = 0
        self._current_epoch: EpochLoop | None = None  # The one whose body the script is in.
        self._epoch_rng: rng.State = {}  # As it was at the top of that body.
        self._rng_after: dict[str, rng.State] = {}  # As it was below each loop that has ended.

        self._running: dict[str, BatchLoop] = {}
        # The running loop that drew a batch first. Others are zipped with it, or are iterators in its body.
        self._outermost: BatchLoop | None = None
        self._last_exit: LoopPosition | None = None  # Where the newest outermost loop or epoch was left.
        self._ended_loops: Counter[str] = Counter()  # `batches` loops outside any epoch that are over.
        self._per_epoch: set[str] = set()  # Loaders that the script iterates anew in each epoch.
        self._empty_loops: Counter[tuple[str, int | None]] = Counter()  # Those given to a finished run.
        self._at_own_loop: rng.State | None = None  # The loaded checkpoint, if it is from such a loop.
        self._has_its_rng = False  # The script has come back to such a loop, and has its random state.
        self._epochs_have_loops = True  # Else no checkpoint is from the middle of an epoch.

        self._schedules = LoopSchedules(script, may_refuse=on_change == "refuse")
        self._early_exit = EarlyExit(script.position, on_change)

        # The step count at the newest time that:
        self._counted_at = 0  # steps were added to the epoch's record;
        self._handed_at = -1  # a batch was handed out;
        self._accumulating_at = -1  # a loop ended with batches that had no step yet.

        self._undo = contextlib.ExitStack()
        self._undo.callback(self._schedules.close)
        if exact:
            self._undo.enter_context(steady_persistent_loaders(lambda: host.steps))

    def epochs(self, n: int, start: int = 0) -> Iterator[int]:
        return self._run_epochs(_count("epochs(n)", n), _count("epochs(start=)", start))

    def batches(self, loader: Any, *, name: str = "train", until_step: int | None = None) -> Batches:
        check_loader(loader)
        if not isinstance(name, str):
            raise ConfigError(f"name={name!r} must be a string, such as 'train'")
        until = None if until_step is None else _count("until_step", until_step)
        return Batches(self._iterate, loader, name, until)

    def before_load(self, objects: Iterable[Any]) -> None:
        """Called at `resume()`, while what it tracks is still as the script has built it."""
        self._schedules.track(objects)

    def begin(self, objects: list[Any]) -> None:
        """Called at `resume()`, with what it tracks, before any `load_state_dict`."""
        self._objects, self._first_rng = objects, rng.capture()
        if self._exact:
            check_steady_persistent_loaders()

    @property
    def in_a_step(self) -> bool:
        """Whether a running loop has handed out a batch since the last step."""
        return self._handed_at == self._host.steps and self._outermost is not None

    def freeze(self) -> None:
        """The job is stopping (`should_stop()` said so): a `break` from now on gives up no batch or epoch."""
        self._advance(LoopEvent.FREEZE)

    def close(self) -> None:
        self.freeze()
        self._restore_final_rng()
        self._running, self._outermost = {}, None
        with self._undo:
            self._cursors.close()

    def _advance(self, event: LoopEvent) -> None:
        self._phase = TRANSITIONS.get((self._phase, event), self._phase)
        if event is LoopEvent.FINISH_RESTORE:
            self._point, self._saved = None, {}

    # Saving and restoring.

    def state_dict(self, *, final: bool = False) -> rng.State:
        """This rank's state. `final` marks the last save of a run, from which a longer one may go on."""
        if self._resume_point():
            return stored.encode(stored.PROGRESS, self._saved)
        loaded = self._untouched_final()
        if final and loaded:
            # This job had nothing to train, so a longer one must go on from the same place.
            return stored.encode(stored.PROGRESS, loaded)
        self._count_steps()
        steps, epochs, now = self._host.steps, self._epochs, rng.capture()
        outside_epochs = {loop.name for loop in self._running.values() if loop.epoch is None}
        loaders = self._cursors.state_dict(set() if epochs.in_progress else self._per_epoch - outside_epochs)
        loops = self._describe_loops(final=final)
        position, untracked, role = None, 0, self._script.locate(loops)
        if (loop := self._outermost) is not None and role is not Role.EPOCHS:
            position = LoopPosition(steps, now, loop.name, loop.until_step, after_loop=False)
        elif role is Role.OWN and not final:
            position = LoopPosition(steps, now, OWN_LOOP, after_loop=False)
        elif role is Role.EPOCHS and epochs.in_progress:  # The epoch's body has ended in a step.
            position, epochs = LoopPosition(steps, now), epochs.following(steps)
        elif self._last_exit is not None and self._last_exit.steps == steps:
            position = self._last_exit
            if final and position.name is not None and position.consumed is not None:
                # A longer run would not have left the loop by `break` here, so it goes on in this pass.
                loaders[position.name] = self._cursors[position.name].state_dict(position.consumed)
            elif final and position.name is not None and position.until_step is None:
                position = replace(position, rng=now)  # A longer run, too, runs the code after a whole pass.
        elif epochs.untracked_steps(steps) == 1 and epochs.untracked_before in (None, 1):
            # The script takes one step an epoch. A step comes last in its loop's body, so the epoch is done.
            position, epochs = LoopPosition(steps, now), epochs.following(steps)
        elif epochs.in_progress:
            # We cannot tell where in the epoch the script is, so the epoch will start again.
            position, untracked = LoopPosition(steps, self._epoch_rng), epochs.untracked_steps(steps)
            epochs = replace(epochs, in_progress=False, ended_loops={})
        passes = self._script.position.passes
        point = position and ResumePoint.at(
            position,
            epochs,
            self._ended_loops,
            final=final,
            replays=self._script.replays_rounds or (final and passes.ends_with_a_lone_pass),
            passes=passes.of(position.name or ""),
        )
        has_gradients = self._accumulating_at == steps or self._steps_inside_an_accumulation()
        state = {
            "steps": steps,
            "rng": now,
            "first_rng": self._first_rng,
            "epoch_rng": self._epoch_rng if epochs.in_progress else {},
            "rng_after": dict(self._rng_after),
            "gradients": gradients.capture(self._objects) if has_gradients else {},
            "epoch_loop": asdict(replace(epochs, left_by_break=False) if final else epochs),
            "ended_loops": dict(self._ended_loops),
            "loaders": loaders,
            "resume_point": point and point.state_dict(),
            "untracked_steps": untracked,
            "early_exit": self._early_exit.describe(has_cut_a_pass=loops.cut_short) if final else None,
            **self._schedules.progress_state(),
        }
        return stored.encode(stored.PROGRESS, state)

    def _untouched_final(self) -> rng.State:
        """The loaded checkpoint, if it is a finished run's and this job has not trained since. Else empty."""
        loaded = self._loaded_final
        return loaded if loaded and loaded["steps"] == self._host.steps and self._handed_at < 0 else {}

    def _steps_inside_an_accumulation(self) -> bool:
        return self._script.may_accumulate() and gradients.are_waiting(self._objects)

    def _describe_loops(self, *, final: bool) -> GuardsLoops:
        loop, left = self._outermost, self._last_exit
        after_loop = loop is None and left is not None and left.steps == self._host.steps
        return GuardsLoops(
            final=final,
            after_loop=after_loop,
            cut_short=after_loop and left is not None and left.consumed is not None,
            batches_done=self._cursors[loop.name].position if loop and loop.until_step is None else None,
        )

    def pass_length(self) -> int | None:
        """The batches in the running pass. None if that is unknown, and 0 if `until_step` ends the loop."""
        loop = self._outermost
        return self._cursors[loop.name].length() if loop and loop.until_step is None else 0

    def load_state_dict(self, state: rng.State, *, resized: bool) -> None:
        """If `resized`, the state is rank 0's, from a job with another number of ranks."""
        saved, rank = stored.decode(stored.PROGRESS, state), rank_and_size()[0]
        point, epochs = saved["resume_point"], saved["epoch_loop"]
        if resized and rank:
            rng.branch(saved["rng"], rank)
            saved["rng"] = rng.capture()
            if point:
                point["position"]["rng"] = saved["rng"]
        if resized:
            saved |= {"gradients": {}, "loaders": Cursors.resized(saved["loaders"])}
        self._cursors.load_state_dict(saved["loaders"])
        self._schedules.load_progress_state(saved)
        self._saved, self._first_rng = saved, saved["first_rng"]
        self._ended_loops, self._rng_after = Counter(saved["ended_loops"]), dict(saved.get("rng_after", {}))
        self._epochs = EpochLoop(**{**epochs, "ended_loops": dict(epochs["ended_loops"])})
        # Above its loops the script must draw what the first attempt drew there, for a random split, say.
        # A script that asks whether it has finished may never come to them.
        comes_to_its_loops = point and not (self._host.finished and source_has("finished", "finish"))
        rng.restore(self._first_rng if comes_to_its_loops else saved["rng"])
        if comes_to_its_loops and self._host.finished:
            self._final_rng = saved["rng"]
        if point:
            self._point = ResumePoint.from_state(point)
            self._advance(LoopEvent.LOAD)
        else:
            self._restore_gradients()
        if saved["untracked_steps"] and not rank:
            log.warning(
                "epoch %d starts again, so %d of its steps are repeated and the run is not bit-exact: they "
                "were not taken in a `for` loop over guard.batches(loader)",
                self._epochs.epoch,
                saved["untracked_steps"],
            )

    def end_of_resume(self) -> None:
        """Called once the script's own part of the checkpoint is known too."""
        self._schedules.look_for_schedulers()
        if self._script.loaded_notes.final:
            self._loaded_final = self._saved or None
        if self._script.awaits_own_loop:
            self._at_own_loop = self._saved
            rng.restore(self._first_rng)
        elif self._point is None or self._point.position.name == OWN_LOOP:
            self._script.arrive()
            if self._point is not None:
                self._finish_restore()

    def _arrive_in_own_loop(self, is_final: bool) -> None:
        saved, self._at_own_loop = self._at_own_loop, None
        assert saved is not None
        for name in self._running.keys() & saved["loaders"].keys():
            # The script holds this loop's iterator. It may have taken a batch ahead, which is restored now.
            self._cursors[name].load_state_dict(saved["loaders"][name])
            self._cursors[name].begin()
        self._saved = saved
        self._restore_gradients()
        rng.restore(saved["rng"])
        point = self._resume_point()
        if point is not None and point.position.name == OWN_LOOP:
            self._advance(LoopEvent.FINISH_RESTORE)
        self._has_its_rng = not is_final
        running = next(iter(self._script.position.route().loops), None)
        if is_final and running is not None and self._stays_ended(running):
            self._script.position.leave_out(running)
        else:
            self._schedules.follow_if_without_loaders()

    def _resume_point(self) -> ResumePoint | None:
        """The point that the script has yet to reach. A script that takes a step first has passed it by."""
        if self._point is not None and self._point.position.steps != self._host.steps:
            self._advance(LoopEvent.FINISH_RESTORE)
        return self._point

    def _finish_restore(self) -> None:
        """The script has reached a resume point that lies after a loop or between two epochs."""
        if (point := self._resume_point()) is not None:
            self._script.arrive()
            rng.restore(point.position.rng)
            self._restore_gradients()
            self._last_exit = point.position
            self._advance(LoopEvent.FINISH_RESTORE)

    def _restore_final_rng(self) -> None:
        saved, self._final_rng = self._final_rng, {}
        rng.restore(saved)

    def _restore_gradients(self) -> None:
        """Called as late as possible, since many scripts call `zero_grad()` above their loops."""
        if saved := self._saved["gradients"]:
            gradients.restore(self._objects, saved)
            self._accumulating_at = self._host.steps

    def _stays_ended(self, running: RunningLoop | None) -> bool:
        return self._early_exit.would_recur(
            running, self._untouched_final().get("early_exit"), self._host.steps
        )

    # The loops.

    def _start_loop(self) -> bool:
        """Returns whether there is anything to train."""
        self._host.ready()
        if self._exact and self._phase in BEFORE_ANY_LOOP:
            fix_buckets(())  # For a model that was wrapped after `resume()`.
        is_first_loop = self._phase in BEFORE_ANY_LOOP
        if is_first_loop:
            self._cursors.begin_loops()
        self._advance(LoopEvent.START)
        self._script.on_guards_loop()
        self._restore_final_rng()
        if is_first_loop:
            self._schedules.look_for_schedulers()
        return not self._host.finished

    def _count_steps(self) -> None:
        if self._outermost is not None:
            self._epochs.track(self._host.steps - self._counted_at)
        self._counted_at = self._host.steps

    def _run_epochs(self, n: int, start: int) -> Iterator[int]:
        has_work, script = self._start_loop(), self._script
        ordinal, self._epoch_loops_met = self._epoch_loops_met, self._epoch_loops_met + 1
        end = f"the end of epochs loop {ordinal}"  # The stored name of a mark.
        script.on_first_round(Role.EPOCHS)
        if not has_work or ordinal < self._epochs.ordinal:  # This loop was over before the stop.
            return self._pass_by(end, mark=end)
        if ordinal > self._epochs.ordinal:
            self._epochs = EpochLoop(ordinal, start)
            self._early_exit.forget()
        elif (point := self._resume_point()) and point.position.name is None:
            self._finish_restore()
            self._cursors.resume_between_epochs()
            if self._stays_ended(self._script.position.outermost):
                self._epochs = replace(self._epochs, left_by_break=True)
        with self._marking_the_end(end):
            yield from self._count_epochs(ordinal, n)

    @contextlib.contextmanager
    def _marking_the_end(self, name: str) -> Iterator[None]:
        """Around an outermost loop, which the script may leave with `break`."""
        with contextlib.suppress(GeneratorExit):
            yield
        if self._phase is not LoopPhase.FROZEN:
            self._script.mark(name, LOOPS_END)
            self._rng_after[name] = rng.capture()

    def _pass_by(self, end: str, *, mark: str) -> None:
        """The lines below a loop that was over may draw what the next one needs, such as a fold's split."""
        self._script.pass_by(mark)
        if self._resume_point() and not self._host.finished:
            rng.restore(self._rng_after.get(end, {}))

    def _count_epochs(self, ordinal: int, n: int) -> Iterator[int]:
        while (epochs := self._epochs).ordinal == ordinal and epochs.epoch < n and not epochs.left_by_break:
            if not epochs.in_progress:
                self._cross_epoch_boundary(last_exit=None)
                epochs.begin(self._host.steps)
                self._loaded_final = None
                self._on_epoch_start()
                self._script.begin_epoch(is_worth_a_mark=self._epochs_have_loops)
            elif self._resume_point():
                self._script.pass_by(EPOCH_TOP)
                rng.restore(self._saved["epoch_rng"])
            if not self._script.is_on_the_way:
                self._schedules.follow_if_without_loaders()
            self._current_epoch, self._epoch_rng, left_by_break = epochs, rng.capture(), True
            try:
                yield epochs.epoch
                left_by_break = False
            finally:
                if self._phase is not LoopPhase.FROZEN and self._epochs is epochs:
                    self._epochs_have_loops = (
                        bool(epochs.ended_loops) or self._host.steps > epochs.began_at + 1
                    )
                    self._cross_epoch_boundary(LoopPosition(self._host.steps, rng.capture()))
                    self._epochs = epochs.following(self._host.steps, left_by_break=left_by_break)
                    if left_by_break:
                        self._early_exit.note()
            if self._phase is LoopPhase.FROZEN:
                return
            if self._epochs.epoch < n:
                self._host.safe_point()

    def _cross_epoch_boundary(self, last_exit: LoopPosition | None) -> None:
        self._count_steps()
        self._last_exit, self._current_epoch, self._outermost = last_exit, None, None
        self._script.position.on_epoch_boundary()
        self._advance(LoopEvent.FINISH_RESTORE)

    def _iterate(self, batches: Batches, *, numbered: bool) -> Iterator[Any]:
        """Start a `batches` loop."""
        name, until = batches.name, batches.until_step
        if not self._start_loop():
            self._empty_loops[name, until] += 1
            if self._empty_loops[name, until] > _EMPTY_LIMIT:
                raise PreemptError(
                    f"this run finished at step {self._host.steps}, so guard.batches() is empty, and the "
                    "loop around it would never end. Check guard.finished, or loop over guard.epochs()."
                )
            return self._run_empty(LoopAction.SKIP, name)
        is_a_round = until is None and self._current_epoch is None and self._outermost is None
        self._script.on_iteration(name, batches, may_have_drawn=self._has_drawn if is_a_round else None)
        had_counts = self._script.loaded_notes.counts_batches
        if (earlier := self._running.get(name)) is not None:
            self._end_loop(earlier, None)
        if (point := self._resume_point()) is not None:
            is_alike = is_a_round and name == point.position.name and not self._epochs.in_progress
            action = LoopAction.SKIP if is_alike and self._script.is_in_a_passed_loop() else None
            action = action or point.meet(
                name,
                until,
                self._epochs,
                epoch_loops_met=self._epoch_loops_met,
                in_epoch=self._current_epoch is not None,
                mid_pass=self._cursors.saved_mid_pass(name),
                zipped_with_empty=self._phase is LoopPhase.SKIPPING,
            )
            if action is LoopAction.PEEK:
                peeked = self._cursors.bind(name, batches.loader).open()
                return enumerate(peeked) if numbered else peeked
            if action is not LoopAction.RUN:
                if action is not LoopAction.SKIP:
                    self._cursors.restore(name, batches.loader, in_place=True)
                self._advance(LoopEvent.BEGIN_SKIP)
                return self._run_empty(action, name)
            # Now, and not at the first batch: the script may draw numbers between `iter()` and `next()`.
            if name == point.position.name:
                self._script.arrive()
            if not (self._has_its_rng or self._script.awaits_own_loop):
                rng.restore(point.position.rng)
            self._restore_gradients()
        if until is not None and until <= self._host.steps:
            return iter(())
        cursor, epoch = self._cursors.restore(name, batches.loader, in_place=False), self._current_epoch
        if not cursor.is_open:
            cursor.begin(self._epochs.epoch if epoch and until is None else None)
        if until is not None:
            self._per_epoch.discard(name)
        elif epoch and self._outermost is None:
            self._per_epoch.add(name)
        loop = self._running[name] = BatchLoop(
            name, until, epoch, -1 if cursor.position else self._host.steps
        )
        running = self._run_batches(loop, numbered)
        next(running)  # Its `finally` must run even if the script drops it unused.
        if point is not None and name == point.position.name and had_counts:
            self._enter(loop)  # `islice` may have no batch left to ask for.
        return running

    def _enter(self, loop: BatchLoop) -> None:
        """The script uses this loop, so it is no iterator that is made and dropped."""
        self._count_steps()
        if not self._script.awaits_own_loop:
            self._script.arrive()
            self._advance(LoopEvent.FINISH_RESTORE)
        from_elsewhere = self._current_epoch is not None and loop.epoch is not self._epochs
        if self._outermost is None and self._running.get(loop.name) is loop and not from_elsewhere:
            self._outermost = loop

    def _has_drawn(self) -> bool:
        """Whether the first attempt has drawn random numbers since `resume()`."""
        return self._host.steps == 0 and stable_digest(rng.capture()) != stable_digest(self._first_rng)

    def _run_empty(self, action: LoopAction, name: str) -> Iterator[Any]:
        self._advance(LoopEvent.END_SKIP)
        self._script.on_first_round(Role.BATCHES, name)
        if self._ended_loops[name]:
            self._script.position.passes.end_pass(is_whole=True)
        if action is LoopAction.SKIP_AND_FINISH:
            self._finish_restore()
        else:
            self._pass_by(self._end_of(name), mark="" if self._current_epoch else self._end_of(name))
        self._script.on_batches_end(name)
        yield from ()

    def _end_of(self, name: str) -> str:
        """The stored name for the line below a `batches` loop."""
        return f"the end of {name}" + (" in an epoch" if self._current_epoch else "")

    def _run_batches(self, loop: BatchLoop, numbered: bool) -> Iterator[Any]:
        host, running, name, until = self._host, self._running, loop.name, loop.until_step
        schedules = self._schedules
        cursor, consumed, handed_at, earlier_at = self._cursors[name], None, -1, -1
        try:
            yield None
            self._enter(loop)
            self._script.on_first_round(Role.BATCHES, name, is_one_pass=until is None)
            is_alone = loop is self._outermost and self._current_epoch is None
            if is_alone and self._stays_ended(self._script.position.outermost):
                consumed = cursor.position
            while consumed is None and (until is None or host.steps < until):
                if running.get(name) is not loop:
                    raise PreemptError(
                        f"the loader {name!r} was started again while this loop still ran. Give each loader "
                        "its own name: guard.batches(loader, name=...)."
                    )
                batch = cursor.draw()
                if batch is END:
                    if until is None:
                        break
                    if not cursor.position:
                        raise PreemptError(
                            f"the loader {name!r} gave no batch at step {host.steps}, so until_step={until} "
                            "cannot be reached. Pass a loader that is not empty and can be iterated again."
                        )
                    cursor.begin()
                    continue
                steps = host.steps
                if loop is self._outermost:
                    if cursor.position == 1 and loop.epoch is None:
                        self._on_epoch_start()
                    schedules.on_batch(steps)
                    if schedules.has_to_follow and not self._script.is_on_the_way:
                        schedules.follow_at_batch(loop, cursor)
                host.on_batch(name, batch)
                earlier_at, handed_at = handed_at, steps
                self._handed_at = handed_at
                yield (cursor.position - 1, batch) if numbered else batch
                del batch
        except GeneratorExit:
            consumed = cursor.position - (handed_at == host.steps)
            # A `break` or a `zip` has usually dropped the last batch unused. But in a pass that accumulates,
            # gradients can only be from that batch.
            accumulates = loop.began_at < 0 or host.steps - loop.began_at < max(consumed, 1)
            if not (handed_at == host.steps and accumulates and gradients.are_waiting(self._objects)):
                handed_at = earlier_at
            if loop is self._outermost and self._current_epoch is None and handed_at >= 0:
                self._early_exit.note()
            raise
        finally:
            if handed_at == host.steps:
                self._accumulating_at = handed_at
            if running.get(name) is loop and self._phase is not LoopPhase.FROZEN:
                self._end_loop(loop, consumed)
        if not running and self._current_epoch is None and self._phase is not LoopPhase.FROZEN:
            host.on_loop_end()

    def _end_loop(self, loop: BatchLoop, consumed: int | None) -> None:
        self._count_steps()
        del self._running[loop.name]
        steps = self._host.steps
        if self._resume_point():  # The script dropped this loop unused, so a later one needs the position.
            self._cursors.keep_for_later(loop.name)
        if loop.until_step is None:
            self._cursors[loop.name].end()
        self._script.on_batches_end(loop.name)
        if loop is self._outermost and self._current_epoch is None:
            self._script.mark(self._end_of(loop.name), LOOPS_END)
        if loop is self._outermost:
            self._outermost = None
            self._last_exit = LoopPosition(
                steps, rng.capture(), loop.name, loop.until_step, consumed=consumed
            )
            self._rng_after[self._end_of(loop.name)] = self._last_exit.rng
            if steps > loop.began_at:
                self._script.position.passes.end_pass(is_whole=consumed is None)
            if loop.until_step is None and self._current_epoch is not None:
                self._epochs.count_ended(loop.name)
            elif loop.until_step is None and steps > loop.began_at:
                self._ended_loops[loop.name] += 1


def _count(what: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= 0:
            return operator.index(value)
    raise ConfigError(f"{what} takes a whole number, 0 or more, not {value!r}")
