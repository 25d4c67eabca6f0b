"""The interface to this package: one guard's view of the script that has opened it.

The attempt and the guard's loops tell a `Script` of what happens: `resume()`, the start of a loop, the first
step, a save. It passes that on to three parts. `Position` follows the loops, `Search` finds what they change,
and in a resumed attempt a `Restoration` puts that back.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint.state import Tracked
from preempt._checkpoint.tree import Keys
from preempt._script import given, loaded, objects, places, refusals, renames, variables
from preempt._script.encoding import Snapshot
from preempt._script.given import Extra, Given
from preempt._script.loaded import LoadedObjects
from preempt._script.notes import EPOCH_TOP, LOOPS_END, Notes, Place
from preempt._script.objects import Category
from preempt._script.places import GuardsLoops
from preempt._script.position import Position
from preempt._script.restoration import Restoration
from preempt._script.route import Role, Round, Route
from preempt._script.search import Search
from preempt._script.structure import Structure
from preempt._script.tracing import Tracer, at_first_own_loop, at_next_head
from preempt.errors import PreemptError


class Script:
    """For the training thread. If it is not `enabled`, it sees only what `resume()` is given."""

    def __init__(
        self, *, enabled: bool, ignored: Collection[str] = (), accepts_changes: bool = False
    ) -> None:
        self.is_enabled, self._ignored, self._accepts_changes = enabled, ignored, accepts_changes
        self._structure = Structure(Tracked({}))
        self._replaced_data: list[Keys] = []
        """The places in which the loops had put another loader or dataset before the checkpoint."""
        self._has_guards_loop = False
        self.position = Position()
        self.awaits_first_step = True
        self.found: dict[str, str] = {}
        """The variables that the saves have found so far, each with the name of its class."""
        self.given, self._tracked = Given(), Tracked({})
        self._extra = Extra("the script's variables", lambda: self._to_save, self._on_load)
        self._to_save: Any = {}
        self._loaded: tuple[Snapshot, Notes] | None = None
        self.search: Search | None = None
        self._restoration: Restoration | None = None
        self._notes = Notes()
        """For the next save."""
        self.has_frames = True
        """False under a framework, whose adapter names the objects to search."""
        self._loops_have_started = self._has_called_resume = self._is_first_attempt = self._is_asked = False
        self._on_arrival: Callable[[bool], None] = lambda _: None
        self._tracer: Tracer | None = None
        self._on_loops_start: Callable[[], None] = lambda: None

    def close(self) -> None:
        """Lets go of all that is the script's. Also for one that turns out to save by itself."""
        self.stop_waiting()
        self._end_restoration()
        self.position.close()
        self.is_enabled = False
        self.search, self._tracked, self.given = None, Tracked({}), Given()
        self._structure, self._replaced_data = Structure(self._tracked), []

    @property
    def _follows_loops(self) -> bool:
        return self.search is not None and self.has_frames

    # `resume()`.

    def track(self, arguments: Mapping[str, Any] | None, *, by_adapter: bool = False) -> Tracked:
        """`arguments` is None if the script has not called `resume()`."""
        self._has_called_resume, self.has_frames = arguments is not None, not by_adapter
        if not by_adapter:
            objects.adopt(self.position.opener)
        self.given = given.sort(arguments or {})
        self.given.ignored = dict.fromkeys(filter(None, self._ignored)) | self.given.ignored
        self._tracked = self.given.track()
        self._tracked.add_extra(self._extra)
        return self._tracked

    def _on_load(self, state: Any) -> None:
        if state and self.is_enabled:
            snapshot, notes = variables.from_state(state)
            self._loaded = snapshot, Notes(**notes)

    def begin(self, reload: Callable[[Collection[str]], None], *, finished: bool) -> None:
        """The tracked objects are loaded. `reload` reads some of them from the checkpoint again."""
        saved, self._loaded = self._loaded, None
        if self.is_enabled:
            roots = {**self._tracked.objects(), **self.given.ordinary} if self.has_frames else {}
            position = self.position if self.has_frames else None
            self.search = Search(self.given.rules_for_the_rest(self._tracked), roots, position)
        if self._follows_loops and not self._accepts_changes:
            self._structure = Structure(self._tracked)
            self._replaced_data = saved[0].replaced_data() if saved else []
        if saved is None or self.search is None:
            self._is_first_attempt = True
            self.given.let_go()
            loaded.note_settings(self._tracked, self._notes.settings)
        else:
            self._begin_restoration(Restoration(*saved, self.search, finished=finished), reload)
        is_followed = self._restoration is not None and self._restoration.follows_lines
        if self._follows_loops and self._has_called_resume and not is_followed:
            self._tracer = at_first_own_loop(self.position, self._start_loops)

    def _begin_restoration(self, restoration: Restoration, reload: Callable[[Collection[str]], None]) -> None:
        self._restoration, notes = restoration, restoration.notes
        self._notes = dataclasses.replace(notes, marks=dict(notes.marks), refusal=None, unsavable={})
        self.position.passed, self.position.passed_batches = list(notes.passed), list(notes.passed_batches)
        if self.has_frames:
            watched = LoadedObjects(self._tracked, reload)
            restoration.follow_script(self.position, watched, self.given, self._at_own_loop)

    def watch(self, roots: Mapping[str, Any], opened: Collection[Any] = ()) -> None:
        """For an adapter, when its loops start. See `Search.start_from`."""
        if self.search is not None:
            self.search.start_from(roots, opened)
            self._loops_have_started = True
            self._let_go_of_baseline()

    # The loops.

    def call_when_loops_start(self, callback: Callable[[], None]) -> None:
        """For the place above the script's first loop that may train, which every attempt passes."""
        self._on_loops_start = callback

    def on_guards_loop(self) -> None:
        """The script begins one of the guard's loops."""
        self._has_guards_loop = True
        if self._follows_loops and not self._loops_have_started:
            self._start_loops(is_in_time=not self.position.route().is_in_a_body())

    def _start_loops(self, *, is_in_time: bool = True) -> None:
        """Takes the baseline, unless that is done. It is not in time if a loop has run already."""
        search, restoration = self.search, self._restoration
        if search is None or self._loops_have_started:
            return
        self._loops_have_started = True
        self.stop_waiting()
        if is_in_time:
            self._on_loops_start()
            search.start_anew()
        if self._is_first_attempt:
            loaded.note_settings(self._tracked, self._notes.settings)
        if restoration is not None and self.is_on_the_way:
            restoration.protect_files()
        if restoration is not None and restoration.loaded is not None and not restoration.is_finished:
            restoration.loaded.accept_overrides({} if restoration.notes.final else self._notes.settings)
        self._let_go_of_baseline()

    def _let_go_of_baseline(self) -> None:
        if self.search is not None and self._loops_have_started and self._restoration is None:
            self.search.variables.let_go()

    def on_iteration(self, name: str, batches: Any, *, may_have_drawn: Callable[[], bool] | None) -> None:
        """The script has called `iter()` on its batches. `may_have_drawn` is for a pass outside any epoch."""
        if self.search is None:
            return
        if objects.category_of(batches.loader) in (Category.OBJECT, Category.STATEFUL):
            self.search.rules.loaders[name] = batches.loader
        self.position.on_iteration(name, batches, is_one_pass=batches.until_step is None)
        if may_have_drawn is not None:
            self.position.check_round(name, batches.loader, may_have_drawn)

    def on_first_round(self, role: Role, name: str = "", *, is_one_pass: bool = True) -> None:
        if self._follows_loops:
            self.position.on_first_round(role, name, is_one_pass=is_one_pass)

    def on_batches_end(self, name: str) -> None:
        if self._follows_loops:
            self.position.on_batches_end(name)

    def begin_epoch(self, *, is_worth_a_mark: bool) -> None:
        restoration = self._restoration
        if restoration and restoration.has_arrived and restoration.notes.mark_on_arrival != EPOCH_TOP:
            self._end_restoration()
        self._structure.refuse_if_changed(only_optimizers=True)
        self._notes.marks.pop(EPOCH_TOP, None)
        if is_worth_a_mark:
            self.mark(EPOCH_TOP)

    def mark(self, *names: str) -> None:
        """Note the small values at a line that a resumed script will pass again."""
        if self.search is not None and not self.is_on_the_way:
            self._notes.marks |= dict.fromkeys(names, self.search.mark())

    def lasting_objects(self) -> list[Any]:
        """What the script had when its loops began and still has, but for its models."""
        return self.search.lasting_objects() if self.search else []

    def modules(self) -> list[Any]:
        """The tracked objects, and the modules that the script had when its loops began."""
        nodes = self.search.nodes_of(torch.nn.Module) if self.search else ()
        return [*self._tracked.objects().values(), *(node.reference() for node in nodes)]

    def may_accumulate(self) -> bool:
        """Whether the script's source lets gradients outlast a `guard.step()`."""
        return self.search is not None and any(
            file.accumulates for file in self.search.variables.baseline.sources()
        )

    def on_first_step(self, *, saves_in_hooks: bool) -> None:
        """Refuses what we can see by now to resume wrongly."""
        self.awaits_first_step = False
        if self._restoration is not None:
            self._restoration.refuse_if_lost("taken a step")
            self.arrive()
            self._end_restoration()
        if self.search is None:
            return
        if not (self._has_called_resume or saves_in_hooks):
            _refuse_optimizers(self.search)
        if not (self._has_called_resume or self._loops_have_started):
            self.close()  # The first round has run before we could take a baseline.
            return
        refusal = None
        if self.has_frames:
            self._start_loops(is_in_time=False)
            here = self.position.route()
            self.position.on_step(here)
            self._structure.refuse_if_changed()
            refusal = self._refusal_of_loops(here) or self.search.lost_data(self._replaced_data)
            if not (refusal or self._accepts_changes):
                lines = self.position.first_lines()
                refusal = refusals.of_unreadable_loops(lines, has_guards_loop=self._has_guards_loop)
        refusal = refusal or variables.refusal(self.search.capture().unsavable)
        if refusal:
            raise PreemptError(refusal)

    def _refusal_of_loops(self, here: Route) -> str | None:
        if self._is_first_attempt and self.position.has_only_a_few_steps(here):
            return None
        return refusals.of_route(here)

    def wait_for_end_of_body(self, then: Callable[[], None]) -> bool:
        """If the loop's body has more lines, call `then` once they have run, and return True.

        If the script leaves its loops first, `then` is not called.
        """
        self.stop_waiting()
        here = self.position.route() if self._follows_loops else None
        if here is None or here.target is None:
            return False
        feeder = self.position.unfinished_feeder() if here.target.role is Role.BATCHES else None
        if feeder is None and not here.has_lines_below():
            return False
        self._tracer = at_next_head([*here.own_loops_around_target(), here.target], feeder, then)
        return True

    def stop_waiting(self) -> None:
        if self._tracer is not None:
            self._tracer.stop()
            self._tracer = None

    # The way back.

    @property
    def is_on_the_way(self) -> bool:
        """Whether a checkpoint is loaded, and the script has yet to come to the place of its save."""
        return self._restoration is not None and not self._restoration.has_arrived

    @property
    def awaits_own_loop(self) -> bool:
        return self._restoration is not None and self._restoration.goal is not None

    @property
    def loaded_notes(self) -> Notes:
        """Empty if there is no checkpoint to come back to."""
        return self._restoration.notes if self._restoration else Notes()

    def is_in_a_passed_loop(self) -> bool:
        """Whether the script is in an outermost loop that it had left before the save."""
        notes = self.loaded_notes
        running = self.position.route().loops[:1] if self.is_on_the_way and notes.places else []
        is_goal = any(each.identity().items() <= notes.places[0].items() for each in running)
        return not is_goal and any(
            each.identity() in (*notes.passed, *notes.passed_batches) for each in running
        )

    def call_on_arrival(self, callback: Callable[[bool], None]) -> None:
        """For when the script is back in a loop of its own. It is told whether the checkpoint is final."""
        self._on_arrival = callback

    def pass_by(self, mark: str = "") -> None:
        """The script has come to a line before the place of the save."""
        if self._restoration is not None and self.is_on_the_way:
            self._restoration.pass_by(mark)

    def _at_own_loop(self, place: Place | None) -> None:
        """The script is at the head of a loop that may train. It has a `place` if we are to lead it in."""
        self._start_loops()
        if place is not None and place["is_goal"]:
            notes = self.loaded_notes
            self._arrive(notes.mark_on_arrival)
            self._on_arrival(notes.final)
            self.position.on_step(self.position.route())
        elif place is not None:
            self.pass_by()

    def arrive(self) -> None:
        """The script is where the guard's loops, or an adapter's, had been. It may have further to go."""
        restoration = self._restoration
        if restoration is None or restoration.has_arrived:
            return
        if restoration.goal is None and not (restoration.is_finished and self.has_frames):
            self._start_loops(is_in_time=False)
            self._arrive(restoration.notes.mark_on_arrival)

    def _arrive(self, mark: str) -> None:
        assert self._restoration is not None and self.search is not None
        if not (self._accepts_changes or self._restoration.is_finished):
            baseline = self.search.variables.baseline
            refusal = renames.refusal(self._restoration.notes.names, baseline, self.search.scopes())
            if refusal:
                raise PreemptError(refusal)
        self._restoration.arrive(mark)
        if self._restoration.notes.saving_line is None:
            self._end_restoration()

    def _end_restoration(self) -> None:
        restoration, self._restoration = self._restoration, None
        if restoration is not None:
            restoration.close()
            self.given.let_go()
            self._let_go_of_baseline()

    def before_finish(self) -> None:
        """The lines below the loops have run, so the script has come as far as it will."""
        self.stop_waiting()
        if self._restoration is not None and self.is_on_the_way and self.has_frames:
            if not self._restoration.notes.final:
                self._restoration.refuse_if_lost("ended")
            self._start_loops(is_in_time=False)
            self._arrive("")

    # Saving.

    @contextlib.contextmanager
    def asked_to_save(self) -> Iterator[None]:
        """Around `guard.save()`. If the checkpoint is from this call, the lines above it have run twice."""
        if self._restoration and self._restoration.notes.saving_line == self.position.saving_line():
            self._restoration.arrive("")
            self._end_restoration()
        self._is_asked = True
        try:
            yield
        finally:
            self._is_asked = False

    def locate(self, loops: GuardsLoops) -> Role | None:
        """Before `capture`. Returns the role of the loop at whose head a resumed script is to go on."""
        if not self._follows_loops:
            return None
        notes = self._notes
        role = places.describe(self.position, loops, notes, is_asked=self._is_asked)
        notes.saving_line = self.position.saving_line() if self._is_asked else None
        notes.mark_on_arrival = LOOPS_END if loops.final and loops.after_loop and role is None else ""
        if role is Role.EPOCHS and self._is_asked:  # The save is at the top of an epoch, which begins again.
            notes.mark_on_arrival = EPOCH_TOP
            return None
        return role

    @property
    def replays_rounds(self) -> bool:
        """After `locate`: whether a resumed script runs the earlier rounds of its innermost own loop."""
        rounds = [place["round"] for place in self._notes.places if place["is_own"]]
        return rounds[-1:] == [Round.REPLAYED]

    @property
    def skips_rest_of_body(self) -> bool:
        """After `locate`: whether a resumed script goes on with the next round of a loop."""
        return any(place["round"] == Round.NEXT for place in self._notes.places)

    @contextlib.contextmanager
    def capturing(self, *, final: bool, must_save: bool) -> Iterator[None]:
        """Around a save, which gets the snapshot.

        What cannot be resumed is refused now. If we `must_save`, it is refused when the checkpoint is loaded.
        """
        if self.search is not None:
            self._capture(self.search, final=final, must_save=must_save)
        try:
            yield
        finally:
            self._to_save, self._extra.trained = {}, {}

    def _capture(self, search: Search, *, final: bool, must_save: bool) -> None:
        encoding = search.capture()
        notes = dataclasses.replace(self._notes, final=final, saved_at=time.time())
        notes.names = renames.names_in_source(search.variables.baseline, encoding.keys)
        if not (final or must_save) and self.position.route().loops:
            self._structure.refuse_if_changed()
        if not final:
            notes.refusal = self._refusal_of_loops(self.position.route()) if self.has_frames else None
            notes.unsavable = encoding.unsavable
        if (notes.refusal or notes.unsavable) and not must_save:
            raise PreemptError(notes.refusal or variables.refusal(notes.unsavable))
        self._to_save = variables.to_state(encoding.snapshot, vars(notes))
        self._extra.trained = encoding.weights
        self.found |= encoding.names


def _refuse_optimizers(search: Search) -> None:
    for node in search.nodes_of(torch.optim.Optimizer):
        name = node.path[-1]
        raise PreemptError(
            f"the script trains with {name}, and has not called guard.resume(). Call "
            f"guard.resume(model=..., optimizer={name}) above the loops. A script with its own checkpoints "
            "calls guard.should_stop() in place of guard.step()."
        )
