"""The interface to this package: one guard's view of the script that has opened it.

The attempt and the guard's loops tell a `Script` what happens, and it passes that on to three parts.
`Position` follows the loops, `Search` finds what the loops change, and in a resumed attempt a `Restoration`
puts those changes back.

The calls come in this order:

1. `resume()` calls `track`, loads the checkpoint, and calls `begin`.
2. The script reaches its first loop, and `_start_loops` takes the baseline of its variables.
3. A resumed script is now *on its way* back to the place of the save. The guard's loops call `pass_by` at
   the lines before that place, and `arrive` at the place itself.
4. The first `guard.step()` calls `on_first_step`, which refuses a script that would resume wrongly.
5. Each save calls `locate` and then `capturing`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint.encoding.tree import Keys
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category
from preempt._script.loops import places, refusals
from preempt._script.loops.notes import EPOCH_TOP, LOOPS_END, Notes, Place
from preempt._script.loops.places import GuardsLoops
from preempt._script.loops.position import Position
from preempt._script.loops.route import Role, Round, Route
from preempt._script.loops.tracing import Tracer, at_first_own_loop, at_next_head
from preempt._script.restoration import Restoration
from preempt._script.state import given, loaded, made_data, renames, variables
from preempt._script.state.changes import Changes
from preempt._script.state.given import ExtraState, Given
from preempt._script.state.loaded import LoadedObjects
from preempt._script.state.search import Search
from preempt._script.state.snapshot import Snapshot, from_state, to_state
from preempt._script.state.structure import Structure
from preempt.errors import PreemptError


class Script:
    """Saves and restores the script's variables and its place in its loops.

    Make it as the guard is entered, and use it only on the training thread.

    Args:
        enabled: If false, only the objects that are given to `resume()` are saved.
        ignored: The names of variables and attributes to leave out.
        accepts_changes: Whether the user has set `on_change="continue"`, which turns off some refusals.
    """

    def __init__(
        self, *, enabled: bool, ignored: Collection[str] = (), accepts_changes: bool = False
    ) -> None:
        self.is_enabled = enabled
        self._ignored = ignored
        self._accepts_changes = accepts_changes

        self.position = Position()
        self.given = Given()
        self.search: Search | None = None
        """None before `begin`, and if the script's variables are not saved."""
        self.has_frames = True
        """False under a framework. Its adapter then names the objects to search, and we follow no loops."""
        self.awaits_first_step = True
        self.found: dict[str, str] = {}
        """The variables that the saves have found so far, each with the name of its class."""

        # What has happened so far.
        self._has_called_resume = False
        self._is_first_attempt = False
        self._loops_have_started = False
        self._has_guards_loop = False
        self._is_in_guard_save = False

        # For saving.
        self._tracked = Tracked({})
        self._structure = Structure(self._tracked)
        self._extra = ExtraState("the script's variables", lambda: self._state_to_save, self._on_load)
        """Our part of the checkpoint."""
        self._state_to_save: Any = {}
        self._notes = Notes()
        """The notes for the next save."""
        self._running_loaders: Mapping[str, Any] = {}
        """Kept from `locate` until the save."""

        # For resuming.
        self._loaded: tuple[Snapshot, Notes] | None = None
        """What was read from the checkpoint, until `begin` takes it."""
        self._restoration: Restoration | None = None
        self._replaced_data: list[Keys] = []
        """The paths at which the loops had put another loader or dataset before the checkpoint."""
        self._made_data: dict[Keys, made_data.Record] = {}
        """The data that the loops had made for their loaders. It is kept until the first step."""

        self._tracer: Tracer | None = None
        """Set while we wait for the script to reach the head of a loop."""
        self._on_arrival: Callable[[bool], None] = lambda _: None
        self._on_loops_start: Callable[[], None] = lambda: None

    def close(self) -> None:
        """Stop following the script, and drop all references to its frames and objects.

        This is also called early, if the script turns out to save its checkpoints by itself.
        """
        self.stop_waiting()
        self._end_restoration()
        self.position.close()
        self.is_enabled = False
        self.search = None
        self._tracked = Tracked({})
        self.given = Given()
        self._structure = Structure(self._tracked)
        self._replaced_data = []
        self._made_data = {}

    @property
    def _follows_loops(self) -> bool:
        """Whether this is a plain script whose variables we save, and whose loops we therefore follow."""
        return self.search is not None and self.has_frames

    # During `resume()`.

    def track(self, arguments: Mapping[str, Any] | None, *, by_adapter: bool = False) -> Tracked:
        """Sort the arguments of `resume()`, and return the objects that checkpoints are to hold.

        `arguments` is None if the script has not called `resume()`.
        """
        self._has_called_resume = arguments is not None
        self.has_frames = not by_adapter
        if not by_adapter:
            objects.adopt(self.position.opener)
        self.given = given.sort_arguments(arguments or {})
        ignored_by_option = {name: None for name in self._ignored if name}
        self.given.ignored = ignored_by_option | self.given.ignored
        self._tracked = self.given.track()
        self._tracked.add_extra(self._extra)
        return self._tracked

    def _on_load(self, state: Any) -> None:
        """The checkpoint layer has read our part. It is empty if the earlier attempt had `track="named"`."""
        if state and self.is_enabled:
            snapshot, notes = from_state(state)
            self._loaded = snapshot, Notes(**notes)
            self._made_data = made_data.records_in(state.get("made_data"))

    def begin(self, reload: Callable[[Collection[str]], None], *, finished: bool) -> None:
        """Begin to follow the script. Call this once the tracked objects are loaded.

        Args:
            reload: Reads the tracked objects with the given names from the checkpoint again.
            finished: Whether the training is over already, so that all its loops will be empty.
        """
        saved = self._loaded
        self._loaded = None
        if self.is_enabled:
            self.search = self._new_search()
        if self._follows_loops and not self._accepts_changes:
            self._structure = Structure(self._tracked)
            if saved is not None:
                self._replaced_data = saved[0].replaced_data()

        if saved is None or self.search is None:
            self._is_first_attempt = True
            self.given.release()
            loaded.note_settings(self._tracked, self._notes.settings)
        else:
            snapshot, notes = saved
            self._begin_restoration(Restoration(snapshot, notes, self.search, finished=finished), reload)

        if self._restoration is not None and self._restoration.follows_lines:
            return  # The restoration traces the script already, and tells us when the loops start.
        if self._follows_loops and self._has_called_resume:
            self._tracer = at_first_own_loop(self.position, self._start_loops)

    def _new_search(self) -> Search:
        if not self.has_frames:  # The adapter names its objects later, in `watch`.
            return Search(self.given.rules_for_the_rest(self._tracked), {}, None)
        roots = {**self._tracked.objects(), **self.given.ordinary}
        return Search(self.given.rules_for_the_rest(self._tracked), roots, self.position)

    def _begin_restoration(self, restoration: Restoration, reload: Callable[[Collection[str]], None]) -> None:
        self._restoration = restoration
        # The next save builds on the loaded notes, so whatever will be changed in place is copied.
        notes = restoration.notes
        self._notes = dataclasses.replace(notes, marks=dict(notes.marks), refusal=None, unsavable={})
        self.position.passed = list(notes.passed)
        self.position.passed_batches = list(notes.passed_batches)
        if self.has_frames:
            loaded_objects = LoadedObjects(self._tracked, reload)
            restoration.follow_script(self.position, loaded_objects, self.given, self._at_own_loop)

    def watch(self, roots: Mapping[str, Any], opened: Collection[Any] = ()) -> None:
        """Take the baseline of a framework's objects. An adapter calls this when its loops start.

        `roots` maps names to the objects whose changes are to be saved. `Search.start_from` in
        `state/search.py` describes `opened`.
        """
        if self.search is not None:
            self.search.start_from(roots, opened)
            self._loops_have_started = True
            self._release_baseline_objects()

    # The loops.

    def call_when_loops_start(self, callback: Callable[[], None]) -> None:
        """Have `callback` called just above the first loop that may train, where every attempt passes."""
        self._on_loops_start = callback

    def on_guards_loop(self) -> None:
        """The script begins a loop over `guard.epochs` or `guard.batches`."""
        self._has_guards_loop = True
        if self._follows_loops and not self._loops_have_started:
            self._start_loops(is_in_time=not self.position.route().is_in_a_body())

    def _start_loops(self, *, is_in_time: bool = True) -> None:
        """Do what is due when the script's loops start. Only the first call does anything.

        We are not in time if the body of a loop has run already. A new baseline would then hide what that
        body has changed, so the baseline from `resume()` stays.
        """
        search = self.search
        restoration = self._restoration
        if search is None or self._loops_have_started:
            return
        self._loops_have_started = True
        self.stop_waiting()
        if is_in_time:
            self._on_loops_start()
            search.take_new_baseline()
        if self._is_first_attempt:
            loaded.note_settings(self._tracked, self._notes.settings)
        if restoration is not None:
            if self.is_on_the_way:
                restoration.protect_files()
            restoration.accept_overrides(self._notes.settings)
        self._release_baseline_objects()

    def _release_baseline_objects(self) -> None:
        """Let the script free its objects again, unless a restoration still needs them."""
        if self.search is None or self._restoration is not None:
            return
        if self._loops_have_started:
            self.search.variables.release()

    def on_iteration(self, name: str, batches: Any, *, may_have_drawn: Callable[[], bool] | None) -> None:
        """The script has called `iter()` on the result of `guard.batches`.

        `may_have_drawn` is given only for a pass outside `guard.epochs`. It tells whether the script may
        have drawn random numbers on its way to this pass.
        """
        if self.search is None:
            return
        if objects.category_of(batches.loader) in (Category.OBJECT, Category.STATEFUL):
            self.search.rules.loaders[name] = batches.loader
        self.position.on_iteration(name, batches, is_one_pass=batches.until_step is None)
        if may_have_drawn is not None:
            self.position.check_round(name, batches.loader, may_have_drawn)

    def on_first_round(self, role: Role, name: str = "", *, is_one_pass: bool = True) -> None:
        """One of the guard's loops is asked for its first item."""
        if self._follows_loops:
            self.position.on_first_round(role, name, is_one_pass=is_one_pass)

    def on_batches_end(self, name: str) -> None:
        """The loop over the loader with this name has ended."""
        if self._follows_loops:
            self.position.on_batches_end(name)

    def begin_epoch(self, *, is_worth_a_mark: bool) -> None:
        """The script is at the top of a new epoch of `guard.epochs`."""
        restoration = self._restoration
        if restoration is not None and restoration.has_arrived:
            # A `guard.save()` at the top of the epoch is still to come, and needs the restoration.
            awaits_save = restoration.notes.mark_on_arrival == EPOCH_TOP
            if not awaits_save:
                self._end_restoration()
        self._structure.refuse_if_changed(only_optimizers=True)
        self._notes.marks.pop(EPOCH_TOP, None)
        if is_worth_a_mark:
            self.mark(EPOCH_TOP)

    def mark(self, *names: str) -> None:
        """Copy the small values at a line that a resumed script will pass again, under these names."""
        if self.search is not None and not self.is_on_the_way:
            self._notes.marks |= dict.fromkeys(names, self.search.mark())

    def lasting_objects(self) -> list[Any]:
        """The objects that the script had when its loops started and still has, except for its models."""
        if self.search is None:
            return []
        return self.search.lasting_objects()

    def modules(self) -> list[Any]:
        """The tracked objects, and the torch modules that the script had when its loops started."""
        found = list(self._tracked.objects().values())
        if self.search is not None:
            found += [node.reference() for node in self.search.nodes_of(torch.nn.Module)]
        return found

    def may_accumulate(self) -> bool:
        """Whether the script's source lets gradients outlast a `guard.step()`."""
        if self.search is None:
            return False
        return any(file.accumulates for file in self.search.variables.baseline.sources())

    def on_first_step(self, *, saves_in_hooks: bool) -> None:
        """Check the script at its first `guard.step()`, before much work is spent.

        Raises:
            PreemptError: If we can see by now that the script would resume wrongly.
        """
        self.awaits_first_step = False
        if self._restoration is not None:
            self._restoration.refuse_if_not_back(has_ended=False)
            self.arrive()
            self._end_restoration()
        self._made_data = {}
        if self.search is None:
            return

        if not self._has_called_resume:
            if not saves_in_hooks:
                _refuse_untracked_optimizer(self.search)
            if not self._loops_have_started:
                self.close()  # The first round has run before we could take a baseline.
                return

        if self.has_frames:
            self._check_loops(self.search)
        refusal = variables.refusal(self.search.capture().unsavable)
        if refusal:
            raise PreemptError(refusal)

    def _check_loops(self, search: Search) -> None:
        """Note where the first step is, and raise if the loops around it could not be resumed."""
        self._start_loops(is_in_time=False)
        here = self.position.route()
        self.position.on_step(here)
        self._structure.refuse_if_changed()
        refusal = self._refusal_of_loops(here) or search.refusal_of_replaced_data(self._replaced_data)
        if not refusal and not self._accepts_changes:
            lines = self.position.first_lines()
            refusal = refusals.of_unreadable_loops(lines, has_guards_loop=self._has_guards_loop)
        if refusal:
            raise PreemptError(refusal)

    def _refusal_of_loops(self, here: Route) -> str | None:
        """Why the loops of this route cannot be resumed, or None."""
        if self._is_first_attempt and self.position.has_only_a_few_steps(here):
            return None
        return refusals.of_route(here)

    def wait_for_end_of_body(self, then: Callable[[], None]) -> bool:
        """Put off `then` until the lines below `guard.step()` in the loop's body have run.

        Returns False, and never calls `then`, if there are no such lines. `then` is not called either if
        the script leaves its loops first.
        """
        self.stop_waiting()
        if not self._follows_loops:
            return False
        here = self.position.route()
        if here.target is None:
            return False
        feeder = None
        if here.target.role is Role.BATCHES:
            feeder = self.position.unfinished_feeder()
        if feeder is None and not here.has_lines_below():
            return False
        self._tracer = at_next_head([*here.own_loops_around_target(), here.target], feeder, then)
        return True

    def stop_waiting(self) -> None:
        """Stop waiting for the head of a loop, and remove the trace function."""
        if self._tracer is not None:
            self._tracer.stop()
            self._tracer = None

    # The way back to the place of the save.

    @property
    def is_on_the_way(self) -> bool:
        """Whether a checkpoint is loaded, and the script has not yet reached the place of its save."""
        return self._restoration is not None and not self._restoration.has_arrived

    @property
    def awaits_own_loop(self) -> bool:
        """Whether the place of the save is in one of the script's own loops, and is still ahead."""
        return self._restoration is not None and self._restoration.goal is not None

    @property
    def loaded_notes(self) -> Notes:
        """The notes of the loaded checkpoint. They are empty if there is no place to come back to."""
        if self._restoration is None:
            return Notes()
        return self._restoration.notes

    def is_in_a_passed_loop(self) -> bool:
        """Whether a resumed script is in an outermost loop that had ended before the save."""
        notes = self.loaded_notes
        if not (self.is_on_the_way and notes.places):
            return False
        running = self.position.route().loops
        if not running:
            return False
        outermost = running[0].identity()
        is_around_the_save = outermost.items() <= notes.places[0].items()
        if is_around_the_save:
            return False
        return outermost in notes.passed or outermost in notes.passed_batches

    def call_on_arrival(self, callback: Callable[[bool], None]) -> None:
        """Have `callback` called when the script is back in one of its own loops.

        Its argument says whether the checkpoint is final.
        """
        self._on_arrival = callback

    def pass_by(self, mark: str = "") -> None:
        """Restore the variables at a line before the place of the save, using the mark with this name."""
        if self._restoration is not None and self.is_on_the_way:
            self._restoration.pass_by(mark)

    def _at_own_loop(self, place: Place | None) -> None:
        """A resumed script is at the head of a loop that may train.

        There is a `place` if the checkpoint says where in this loop the script is to go on.
        """
        self._start_loops()
        if place is None:
            return
        if not place["is_goal"]:
            self.pass_by()
            return
        notes = self.loaded_notes  # Read them first, since arriving may end the restoration.
        self._arrive(notes.mark_on_arrival)
        self._on_arrival(notes.final)
        self.position.on_step(self.position.route())

    def arrive(self) -> None:
        """The guard's loops, or a framework's, are back where they had been at the save.

        This completes the restoration, unless the script still has further to go.
        """
        restoration = self._restoration
        if restoration is None or restoration.has_arrived:
            return
        if restoration.goal is not None:
            return  # One of the script's own loops is still ahead.
        if restoration.is_finished and self.has_frames:
            return  # A finished script is back only at the end of the guard's block.
        self._start_loops(is_in_time=False)
        self._arrive(restoration.notes.mark_on_arrival)

    def _arrive(self, mark: str) -> None:
        """Restore everything for the last time."""
        assert self._restoration is not None
        assert self.search is not None
        if not (self._accepts_changes or self._restoration.is_finished):
            baseline = self.search.variables.baseline
            refusal = renames.refusal(self._restoration.notes.names, baseline, self.search.scopes())
            if refusal:
                raise PreemptError(refusal)
        self._restoration.arrive(mark)
        if self._made_data:
            changes = self.search.variables.compare(self.search.scopes())
            for path, loader in made_data.in_variables(changes):
                if path in self._made_data:
                    self._restore_data(changes, path, loader)
        # If a `guard.save()` has written the checkpoint, `asked_to_save` restores once more at that call.
        if self._restoration.notes.saving_line is None:
            self._end_restoration()

    def with_saved_data(self, name: str, loader: Any) -> Any:
        """Return this loader of an interrupted pass, with the data that it had before the stop."""
        path = made_data.RUNNING, name
        if self.search is None or path not in self._made_data:
            return loader
        changes = self.search.variables.compare(self.search.scopes())
        return self._restore_data(changes, path, loader)

    def _restore_data(self, changes: Changes, path: Keys, loader: Any) -> Any:
        record = self._made_data[path]
        return made_data.MadeData(changes).restore(path, loader, record, may_refuse=not self._accepts_changes)

    def _end_restoration(self) -> None:
        restoration = self._restoration
        self._restoration = None
        if restoration is not None:
            restoration.close()
            self.given.release()
            self._release_baseline_objects()

    def before_finish(self) -> None:
        """The training is about to finish, so a resumed script has come as far as it ever will."""
        self.stop_waiting()
        if not self.is_on_the_way or not self.has_frames:
            return
        assert self._restoration is not None
        if not self._restoration.notes.final:
            self._restoration.refuse_if_not_back(has_ended=True)
        self._start_loops(is_in_time=False)
        self._arrive("")

    # Saving.

    @contextlib.contextmanager
    def asked_to_save(self) -> Iterator[None]:
        """Wrap the work of a `guard.save()`.

        If the loaded checkpoint was written by this same call, the lines above it have now run twice. So
        the variables are restored once more.
        """
        restoration = self._restoration
        if restoration is not None and restoration.notes.saving_line == self.position.saving_line():
            restoration.arrive("")
            self._end_restoration()
        self._is_in_guard_save = True
        try:
            yield
        finally:
            self._is_in_guard_save = False

    def locate(self, loops: GuardsLoops) -> Role | None:
        """Note where in its loops the script is, for the next save. Call this before `capturing`.

        Returns the role of the loop at whose head a resumed script is to go on, if there is one.
        """
        if not self._follows_loops:
            return None
        self._running_loaders = loops.running
        notes = self._notes
        role = places.describe(self.position, loops, notes, is_asked=self._is_in_guard_save)
        notes.saving_line = self.position.saving_line() if self._is_in_guard_save else None

        notes.mark_on_arrival = ""
        if role is Role.EPOCHS and self._is_in_guard_save:
            # The script saves at the top of an epoch, so a resumed script begins that epoch again.
            notes.mark_on_arrival = EPOCH_TOP
            return None
        if role is None and loops.final and loops.after_loop:
            notes.mark_on_arrival = LOOPS_END
        return role

    @property
    def replays_rounds(self) -> bool:
        """After `locate`: whether a resumed script repeats the earlier rounds of its innermost own loop."""
        for place in reversed(self._notes.places):
            if place["is_own"]:
                return bool(place["round"] == Round.REPLAYED)
        return False

    @property
    def skips_rest_of_body(self) -> bool:
        """After `locate`: whether a resumed script goes on with the next round of a loop."""
        return any(place["round"] == Round.NEXT for place in self._notes.places)

    @contextlib.contextmanager
    def capturing(self, *, final: bool, must_save: bool) -> Iterator[None]:
        """Take a snapshot of the script's variables, and offer it to the save that runs inside the block.

        Raises:
            PreemptError: If the checkpoint could not be resumed. If we `must_save`, as at a stop, the reason
                is stored instead, and the error comes when the checkpoint is loaded.
        """
        if self.search is not None:
            self._capture(self.search, final=final, must_save=must_save)
        try:
            yield
        finally:
            # The snapshot shares memory with the script's tensors, and must not keep them alive.
            self._state_to_save = {}
            self._running_loaders = {}
            self._extra.trained = {}

    def _capture(self, search: Search, *, final: bool, must_save: bool) -> None:
        """Prepare our part of the checkpoint. A final one is never refused, since the training is over."""
        encoding = search.capture()
        notes = dataclasses.replace(self._notes, final=final, saved_at=time.time())
        notes.names = renames.names_in_source(search.variables.baseline, encoding.keys)

        if not final:
            if not must_save and self.position.route().loops:
                self._structure.refuse_if_changed()
            if self.has_frames:
                notes.refusal = self._refusal_of_loops(self.position.route())
            notes.unsavable = encoding.unsavable
        refusal = notes.refusal or variables.refusal(notes.unsavable)
        if refusal and not must_save:
            raise PreemptError(refusal)

        self._state_to_save = to_state(encoding.snapshot, vars(notes))
        if self.has_frames and not final:
            self._state_to_save["made_data"] = made_data.records_of(encoding.changes, self._running_loaders)
        self._extra.trained = encoding.weights
        self.found |= encoding.names


def _refuse_untracked_optimizer(search: Search) -> None:
    """Raise if the script has an optimizer. This is for a script that has not called `resume()`."""
    optimizers = search.nodes_of(torch.optim.Optimizer)
    if not optimizers:
        return
    name = optimizers[0].path[-1]
    raise PreemptError(
        f"the script trains with {name}, and has not called guard.resume(). Call "
        f"guard.resume(model=..., optimizer={name}) above the loops. A script with its own checkpoints "
        "calls guard.should_stop() in place of guard.step()."
    )
