"""What we know about the script's loops, and how that goes into a checkpoint and comes out again.

`progress` runs the loops, and keeps the attributes of `ProgressState` up to date. From these attributes,
`state_dict` works out the script's position, which is inside a loop or straight after one. It saves that
position as a `ResumePoint`, together with the random state and the position of each loader.

`load_state_dict` cannot restore all of this at once, because a resumed script runs from its first line again.
On its way the script may draw random numbers, for a random split of the data, say. So at each line that we
can see, we set the generators to what they were at the same line in the first attempt. They get their saved
state only when the script reaches the resume point. Until then, we keep the loaded checkpoint in `_saved`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Protocol

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._data import gradients, rng, stored
from preempt._data.loops.early_end import EarlyExit
from preempt._data.loops.loop_schedules import LoopSchedules
from preempt._data.loops.phases import TRANSITIONS, LoopEvent, LoopPhase
from preempt._data.loops.resume_point import OWN_LOOP, BatchLoop, EpochLoop, LoopPosition, ResumePoint
from preempt._data.named_cursors import NamedCursors
from preempt._script.identity.settings import source_has
from preempt._script.loops.places import GuardsLoops
from preempt._script.loops.route import Role, RunningLoop
from preempt._script.script import Script


class Host(Protocol):
    """What the loops need from the guard."""

    @property
    def steps(self) -> int:
        """The number of steps that the run has taken, over all attempts."""

    @property
    def finished(self) -> bool:
        """Whether Slurm has started a job again whose run had finished."""

    def ready(self) -> None:
        """Resume, if the script has not called `resume()`. This is called whenever a loop starts."""

    def safe_point(self) -> None:
        """Offer the safe point between two epochs. The host may call `state_dict()` and raise `Preempted`."""

    def on_loop_end(self) -> None:
        """Note that the outermost loop has run out of batches. The host may call `state_dict()`."""

    def on_batch(self, name: str, batch: Any) -> None:
        """Note that the loop over the loader `name` is about to hand out this batch."""


class _PlaceToResume(NamedTuple):
    """Where a script that resumes from the checkpoint will go on."""

    position: LoopPosition | None
    """None if the script is in none of the loops, and not straight after one."""
    epochs: EpochLoop
    repeated_steps: int = 0
    """The steps that it will take a second time, because their epoch starts again."""


class ProgressState:
    """The half of `Progress` that holds the state of the loops, saves it and loads it.

    `resume()` calls `before_load`, `begin`, `load_state_dict` if there is a checkpoint, and `end_of_resume`.
    """

    def __init__(self, host: Host, script: Script, *, exact: bool, on_change: str) -> None:
        self._host = host
        self._script = script
        script.call_on_arrival(self._arrive_in_own_loop)
        self._phase = LoopPhase.NEW
        self._objects: list[Any] = []  # What `resume()` tracks. We save the gradients of its optimizers.
        lasting = script.lasting_objects if script.is_enabled else None
        self._cursors = NamedCursors(exact=exact, lasting=lasting)
        self._schedules = LoopSchedules(script, may_refuse=on_change == "refuse")
        self._early_exit = EarlyExit(script.position, on_change)

        # The loaded checkpoint and its resume point, until the script has reached that point.
        self._saved: rng.State = {}
        self._point: ResumePoint | None = None
        # The loaded checkpoint if it is a finished run's last one, until a new epoch begins.
        self._loaded_final: rng.State | None = None
        # The loaded checkpoint if it was saved in a loop of the script's own, until the script is back there.
        self._saved_in_own_loop: rng.State | None = None
        # Whether the script has come back to such a loop, and has got its saved random state there.
        self._rng_is_restored = False

        # The state of the global random generators at the lines that a resumed script passes again.
        self._first_rng: rng.State = {}  # At the first attempt's `resume()`.
        self._epoch_rng: rng.State = {}  # At the top of the current epoch's body.
        self._rng_after: dict[str, rng.State] = {}  # Below each loop that has ended.
        self._final_rng: rng.State = {}  # At the end of a run that this job has finished in an earlier start.

        self._epochs = EpochLoop()
        self._running: dict[str, BatchLoop] = {}  # The `batches` loops that are running, by name.
        # The running loop that drew a batch first. The others are zipped with it, or are read in its body.
        self._outermost: BatchLoop | None = None
        self._last_exit: LoopPosition | None = None  # Where the script last left an epoch or outermost loop.
        self._ended_loops: Counter[str] = Counter()  # The `batches` loops that have ended outside any epoch.
        self._per_epoch: set[str] = set()  # The loaders that the script iterates anew in each epoch.

        # Each of these is the step count at which something last happened.
        self._counted_at = 0  # Steps were added to the epoch's record.
        self._handed_at = -1  # A batch was handed out.
        self._accumulating_at = -1  # A loop ended, and its last batches had not led to a step yet.

    def _advance(self, event: LoopEvent) -> None:
        """Go to the phase that follows `event`."""
        self._phase = TRANSITIONS.get((self._phase, event), self._phase)
        if event is LoopEvent.FINISH_RESTORE:
            self._point = None
            self._saved = {}

    def _count_steps(self) -> None:
        """Add the steps since the last call to the epoch's record, if a `batches` loop was running."""
        if self._outermost is not None:
            self._epochs.add_tracked_steps(self._host.steps - self._counted_at)
        self._counted_at = self._host.steps

    # Saving.

    def state_dict(self, *, final: bool = False) -> rng.State:
        """Return this rank's state. `final` marks a run's last save, from which a longer run may go on."""
        if self._resume_point() is not None:
            # The script is still on its way back, so the loaded checkpoint is still the truth.
            return stored.encode(stored.PROGRESS, self._saved)
        loaded = self._untouched_final()
        if final and loaded:
            # This job had nothing to train, so a longer one must go on from the same place.
            return stored.encode(stored.PROGRESS, loaded)
        return stored.encode(stored.PROGRESS, self._capture(final=final))

    def _capture(self, *, final: bool) -> rng.State:
        """Return the state as it is now, under the names on the left side of `stored.PROGRESS`."""
        self._count_steps()
        rng_now = rng.capture()
        loaders = self._cursors.state_dict(self._loaders_between_passes())
        loops = self._describe_loops(final=final)
        loops.running.update({name: self._cursors[name].loader for name in self._running})
        place = self._find_place(self._script.locate(loops), rng_now, final=final)

        position = place.position
        point = None
        if position is not None:
            if final and position.name is not None and position.consumed is not None:
                # A longer run would not have left the loop by `break` here, so it goes on in this pass.
                loaders[position.name] = self._cursors[position.name].state_dict(position.consumed)
            point = self._make_resume_point(position, place.epochs, final=final).state_dict()

        epochs = place.epochs
        early_exit = None
        waiting_gradients = self._capture_waiting_gradients()
        if final:
            epochs = replace(epochs, left_by_break=False)  # `early_exit` decides whether a new job trains on.
            early_exit = self._early_exit.describe(has_cut_a_pass=loops.cut_short)
        return {
            "steps": self._host.steps,
            "rng": rng_now,
            "first_rng": self._first_rng,
            "epoch_rng": self._epoch_rng if epochs.in_progress else {},
            "rng_after": dict(self._rng_after),
            "gradients": waiting_gradients,
            "epoch_loop": asdict(epochs),
            "ended_loops": dict(self._ended_loops),
            "loaders": loaders,
            "resume_point": point,
            "untracked_steps": place.repeated_steps,
            "early_exit": early_exit,
            **self._schedules.progress_state(),
        }

    def _loaders_between_passes(self) -> set[str]:
        """Return the names of the loaders whose pass is over because their epoch is over."""
        if self._epochs.in_progress:
            return set()
        running_outside_epochs = {loop.name for loop in self._running.values() if loop.epoch is None}
        return self._per_epoch - running_outside_epochs

    def _describe_loops(self, *, final: bool) -> GuardsLoops:
        """Describe the guard's loops for `_script`, which saves the script's own loops around them."""
        loop = self._outermost
        if loop is not None:
            batches_done = self._cursors[loop.name].position if loop.until_step is None else None
            return GuardsLoops(final=final, after_loop=False, cut_short=False, batches_done=batches_done)
        left = self._exit_at_this_step()
        cut_short = left is not None and left.consumed is not None
        return GuardsLoops(final=final, after_loop=left is not None, cut_short=cut_short, batches_done=None)

    def _exit_at_this_step(self) -> LoopPosition | None:
        """Return where the script has left an epoch or an outermost loop, if it has taken no step since."""
        if self._last_exit is not None and self._last_exit.steps == self._host.steps:
            return self._last_exit
        return None

    def _find_place(self, role: Role | None, rng_now: rng.State, *, final: bool) -> _PlaceToResume:
        """Work out where a resumed script will go on. `role` is the kind of loop that the script is in."""
        steps = self._host.steps
        epochs = self._epochs
        loop = self._outermost
        if loop is not None and role is not Role.EPOCHS:
            in_loop = LoopPosition(steps, rng_now, loop.name, loop.until_step, after_loop=False)
            return _PlaceToResume(in_loop, epochs)
        if role is Role.OWN and not final:
            return _PlaceToResume(LoopPosition(steps, rng_now, OWN_LOOP, after_loop=False), epochs)
        if role is Role.EPOCHS and epochs.in_progress:
            # The body of the epoch has ended in a step, so the next epoch comes next.
            return _PlaceToResume(LoopPosition(steps, rng_now), epochs.following(steps))

        left = self._exit_at_this_step()
        if left is not None:
            was_a_whole_pass = left.name is not None and left.consumed is None and left.until_step is None
            if final and was_a_whole_pass:
                left = replace(left, rng=rng_now)  # A longer run also runs the code below a whole pass.
            return _PlaceToResume(left, epochs)

        untracked = epochs.untracked_steps(steps)
        if untracked == 1 and epochs.untracked_before in (None, 1):
            # The script takes one step in each epoch. A step comes last in the body, so the epoch is done.
            return _PlaceToResume(LoopPosition(steps, rng_now), epochs.following(steps))
        if epochs.in_progress:
            # We cannot tell where in the epoch the script is, so the epoch will start again.
            not_begun = replace(epochs, in_progress=False, ended_loops={})
            return _PlaceToResume(LoopPosition(steps, self._epoch_rng), not_begun, repeated_steps=untracked)
        return _PlaceToResume(None, epochs)

    def _make_resume_point(self, position: LoopPosition, epochs: EpochLoop, *, final: bool) -> ResumePoint:
        passes = self._script.position.passes
        # A longer run must not take a last pass with no loop around it for its next round.
        repeats_last_pass = final and passes.ends_with_a_lone_pass
        replays = self._script.replays_rounds or repeats_last_pass
        return ResumePoint.at(
            position,
            epochs,
            self._ended_loops,
            final=final,
            replays=replays,
            passes=passes.of(position.name or ""),
        )

    def _capture_waiting_gradients(self) -> dict[int, Any]:
        """Return the gradients if the script is in the middle of an accumulation, and else nothing."""
        if self._accumulating_at == self._host.steps:
            return gradients.capture(self._objects)
        # Some scripts call `guard.step()` for every batch, and step the optimizer only for some of them.
        if self._script.may_accumulate() and gradients.are_waiting(self._objects):
            return gradients.capture(self._objects)
        return {}

    def _untouched_final(self) -> rng.State:
        """Return the loaded checkpoint if it is a finished run's and this job has not trained, else `{}`."""
        loaded = self._loaded_final
        if not loaded:
            return {}
        has_trained = loaded["steps"] != self._host.steps or self._handed_at >= 0
        return {} if has_trained else loaded

    # Loading, at `resume()`.

    def before_load(self, objects: Iterable[Any]) -> None:
        """Look at the tracked objects while they are still as the script has built them."""
        self._schedules.track(objects)

    def begin(self, objects: list[Any]) -> None:
        """Note the tracked objects and the random state. Call this before `load_state_dict`."""
        self._objects = objects
        self._first_rng = rng.capture()

    def load_state_dict(self, state: rng.State, *, resized: bool) -> None:
        """Take over a checkpoint. If `resized`, it is rank 0's, from a job with another number of ranks."""
        saved = stored.decode(stored.PROGRESS, state)
        rank = rank_and_size()[0]
        if resized:
            _adapt_to_new_world_size(saved, rank)
        self._cursors.load_state_dict(saved["loaders"])
        self._schedules.load_progress_state(saved)
        self._saved = saved
        self._first_rng = saved["first_rng"]
        self._ended_loops = Counter(saved["ended_loops"])
        self._rng_after = dict(saved.get("rng_after", {}))
        epochs = saved["epoch_loop"]
        self._epochs = EpochLoop(**{**epochs, "ended_loops": dict(epochs["ended_loops"])})

        self._restore_rng_above_loops(saved)
        if saved["resume_point"]:
            self._point = ResumePoint.from_state(saved["resume_point"])
            self._advance(LoopEvent.LOAD)
        else:
            self._restore_gradients()
        if saved["untracked_steps"] and rank == 0:
            log.warning(
                "epoch %d starts again, so %d of its steps are repeated and the run is not bit-exact. To "
                "avoid that, take each step in a `for` loop over guard.batches(loader).",
                self._epochs.epoch,
                saved["untracked_steps"],
            )

    def _restore_rng_above_loops(self, saved: rng.State) -> None:
        """Set the global generators for the lines between `resume()` and the first loop."""
        if not saved["resume_point"]:
            rng.restore(saved["rng"])
            return
        if self._host.finished and source_has("finished", "finish"):
            # A script that asks whether it has finished may never come to its loops.
            rng.restore(saved["rng"])
            return
        # Above its loops the script must draw what the first attempt drew there, for a random split, say.
        rng.restore(self._first_rng)
        if self._host.finished:
            self._final_rng = saved["rng"]

    def end_of_resume(self) -> None:
        """Finish the load. Call this once `_script` has got its own part of the checkpoint too."""
        self._schedules.look_for_schedulers()
        if self._script.loaded_notes.final:
            self._loaded_final = self._saved or None
        if self._script.awaits_own_loop:
            self._saved_in_own_loop = self._saved
            rng.restore(self._first_rng)
        elif self._point is None or self._point.position.name == OWN_LOOP:
            # There is no loop to wait for, so the script goes on from here.
            self._script.arrive()
            if self._point is not None:
                self._finish_restore()

    # Reaching the resume point.

    def _resume_point(self) -> ResumePoint | None:
        """Return the point that the script has yet to reach, or None.

        A script that takes a step before it gets there has gone another way, so we give the point up.
        """
        if self._point is not None and self._point.position.steps != self._host.steps:
            self._advance(LoopEvent.FINISH_RESTORE)
        return self._point

    def _finish_restore(self) -> None:
        """Restore the rest of the checkpoint, at a resume point after a loop or between two epochs."""
        point = self._resume_point()
        if point is None:
            return
        self._script.arrive()
        rng.restore(point.position.rng)
        self._restore_gradients()
        self._last_exit = point.position
        self._advance(LoopEvent.FINISH_RESTORE)

    def _arrive_in_own_loop(self, is_final: bool) -> None:
        """Restore the rest of the checkpoint. This is called when the script is back in its own loop."""
        saved = self._saved_in_own_loop
        assert saved is not None
        self._saved_in_own_loop = None
        for name in self._running.keys() & saved["loaders"].keys():
            # The script holds an iterator over this loader. On its way back it may have taken a batch from
            # that iterator, so we load the loader's position again.
            self._cursors[name].load_state_dict(saved["loaders"][name])
            self._cursors[name].begin()
        self._saved = saved
        self._restore_gradients()
        rng.restore(saved["rng"])
        point = self._resume_point()
        if point is not None and point.position.name == OWN_LOOP:
            self._advance(LoopEvent.FINISH_RESTORE)
        self._rng_is_restored = not is_final

        loops = self._script.position.route().loops
        if is_final and loops and self._stays_ended(loops[0]):
            self._script.position.leave_out(loops[0])
        else:
            self._schedules.follow_if_without_loaders()

    def _restore_final_rng(self) -> None:
        """Give the code below the loops of a finished run the random state that the run ended with, once."""
        final_rng = self._final_rng
        self._final_rng = {}
        rng.restore(final_rng)

    def _restore_gradients(self) -> None:
        """Restore the saved gradients. We do so late, as scripts call `zero_grad()` above their loops."""
        saved = self._saved["gradients"]
        if saved:
            gradients.restore(self._objects, saved)
            self._accumulating_at = self._host.steps

    def _stays_ended(self, running: RunningLoop | None) -> bool:
        """Return whether the script had left this loop early, and would leave it again in this job."""
        saved_exit = self._untouched_final().get("early_exit")
        return self._early_exit.would_recur(running, saved_exit, self._host.steps)


def _adapt_to_new_world_size(saved: rng.State, rank: int) -> None:
    """Change rank 0's state in place, so that this rank of a job with another size can go on from it."""
    if rank != 0:
        # With rank 0's random state, all ranks would draw the same dropout masks.
        rng.branch(saved["rng"], rank)
        saved["rng"] = rng.capture()
        if saved["resume_point"]:
            saved["resume_point"]["position"]["rng"] = saved["rng"]
    saved["gradients"] = {}  # They were only rank 0's share of an accumulation.
    saved["loaders"] = NamedCursors.resized(saved["loaders"])
