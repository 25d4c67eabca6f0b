"""The interface to this package: one guard's view of the script that has opened it.

In a first attempt, `Script` takes the baseline when the loops start, and a snapshot at each save. A resumed
script runs from its top again, and on its way it passes lines that use what the loops have changed: the top
of the interrupted epoch, and the lines below loops that are over. So the snapshot is applied several times.
At each such line the small values come from a mark, which the earlier attempt has made at the same line. The
last time is at the place where the script had stopped, and there the tracked objects are put back too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from preempt._script import frames, given, loaded, objects, variables
from preempt._script.encoding import Snapshot
from preempt._script.given import Extra, Given
from preempt._script.loaded import LoadedObjects
from preempt._script.position import Position, Standing
from preempt._script.route import Role, Round, Route
from preempt._script.rules import Choice, Rules
from preempt._script.scopes import GIVEN, Scope
from preempt._script.tracing import Tracer, at_next_head
from preempt._script.variables import Variables
from preempt._script.way_back import WayBack
from preempt.checkpoint.state import Tracked
from preempt.errors import PreemptError

# The stored names of the marks.
EPOCH_TOP = "the top of the epoch"
LOOPS_END = "the end of the loops"


class Script:
    """For the training thread. If it is not `enabled`, it sees only what `resume()` is given."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self.position = Position()
        self.awaits_first_step = True
        self.is_on_the_way = False
        """A checkpoint is loaded, and the script has yet to come to the place where that was saved."""
        self.names: dict[str, str] = {}
        """What the saves have found so far, with the names of the classes."""
        self._on_arrival: Callable[[], None] = lambda: None
        self._given, self._tracked, self._rules = Given(), Tracked({}), Rules()
        self._extra = Extra("the script's variables", lambda: self._state, self._load)
        self._state: Any = {}
        self._roots: dict[str, Any] | None = None
        """An adapter's objects, which take the place of the frames."""
        self._variables: Variables | None = None
        self._loops_have_started = self._was_resumed_by_name = self._is_asked = self._is_finished = False
        self._adopted: dict[str, list[str]] = {}
        """By scope: the variables that joined the baseline at the first step."""
        self._marks: dict[str, bytes] = {}
        self._settings: loaded.Settings = {}
        self._is_first_attempt = True
        self._saved: Snapshot | None = None
        self._notes: dict[str, Any] = {}
        self._loaded: LoadedObjects | None = None
        self._way_back: WayBack | None = None
        self._body_end: Tracer | None = None
        self._described: dict[str, Any] = {}

    def close(self) -> None:
        self.stop_waiting()
        self._forget_checkpoint()
        self.position.close()
        self._variables, self._roots, self._given, self._rules = None, None, Given(), Rules()
        self._tracked, self._state, self._extra.trained = Tracked({}), {}, {}

    def disable(self) -> None:
        """For a script that saves by itself."""
        if self.enabled:
            self.enabled = False
            self._forget_checkpoint()

    # `resume()`.

    def track(self, arguments: Mapping[str, Any] | None, *, by_adapter: bool = False) -> Tracked:
        """`arguments` is None if the script has not called `resume()`."""
        self._was_resumed_by_name, self._roots = arguments is not None, {} if by_adapter else None
        if not by_adapter:
            frames.adopt(self.position.opener)
        self._given = given.sort(arguments or {})
        self._tracked = tracked = self._given.track()
        tracked.add_extra(self._extra)
        refilled = {name: obj for name, obj in self._given.pickled.items() if name in self._given.ordinary}
        self._rules = Rules(
            Choice(self._given.ignored),
            Choice(self._given.pickled),
            list(tracked.items.values()),
            saved_by_name=[obj for name, obj in self._given.ordinary.items() if name not in refilled],
        )
        return tracked

    def _load(self, state: Any) -> None:
        if state and self.enabled:
            self._saved, self._notes = variables.from_state(state)

    def begin(self, reload: Callable[[Collection[str]], None] | None, *, finished: bool) -> None:
        """The tracked objects are loaded. `reload` reads some of them again, if there is a checkpoint."""
        self._is_first_attempt, self._is_finished = self._saved is None, finished
        if self._roots is None and self.enabled:
            self._variables = Variables(self._rules, self._scopes())
        if self._saved is None or reload is None:
            self._forget_checkpoint()
            loaded.note_settings(self._tracked, self._settings)
            return
        notes = self._notes
        unsavable = {name: why for name, why in notes["unsavable"].items() if not self._is_left_out(name)}
        if unsavable or (notes["refusal"] and not finished):
            raise PreemptError(
                f"the checkpoint cannot be resumed: {variables.refusal(unsavable) or notes['refusal']}"
            )
        self._marks, self._settings, self.names = notes["marks"], notes["settings"], {}
        self.position.passed = list(notes["passed"])
        self.is_on_the_way = True
        if self._roots is not None:
            return
        self._loaded = LoadedObjects(self._tracked, reload)
        places = [] if finished else notes["places"]
        has_counts = any(place["is_own"] or place["numbers"] for place in places) or notes["wrappers"]
        if has_counts or notes["passed"] or (finished and notes["places"]):
            passed = [*notes["passed"], *notes["places"]] if finished else notes["passed"]
            self._way_back = WayBack(self, places, passed, notes["wrappers"])

    def _is_left_out(self, name: str) -> bool:
        return name.rpartition(".")[2] in self._rules.ignored.names

    def watch(self, roots: Mapping[str, Any], opened: Collection[Any] = ()) -> None:
        """For an adapter, when its loops start. Of `opened`, a framework's own objects, we save the user's part."""
        if not self.enabled:
            return
        self._roots, self._rules.opened = dict(roots), set(map(id, opened))
        for root in roots.values():
            if not objects.is_machinery(type(root)):
                frames.adopt(objects.namespace_of(type(root)))
        self._loops_have_started = False
        self._start_loops(anew=True)

    def _scopes(self) -> dict[str, Scope]:
        if self._roots is not None:
            return {GIVEN: Scope(GIVEN, dict(self._roots))}
        named = {**self._tracked.objects(), **self._given.ordinary}
        return {GIVEN: Scope(GIVEN, named), **self.position.scopes()}

    # The loops.

    def stack(self) -> list[FrameType]:
        return self.position.stack()

    def on_guards_loop(self) -> None:
        """The script begins one of the guard's loops."""
        if self.enabled and not self._loops_have_started:
            here = self.position.route()
            line = here.lines[-1] if here.lines else 0
            around = [
                each
                for each in here.stages
                if each.frame is not here.stack[-1] or not each.loop.head_has(line)
            ]
            self._start_loops(anew=not around, here=here if around else None)

    def _start_loops(self, *, anew: bool, here: Route | None = None) -> None:
        """The baseline of `resume()` is taken `anew`, unless one of the script's own loops has begun already."""
        if self._loops_have_started or not self.enabled:
            return
        self._loops_have_started = True
        schedulers = self._count_schedulers()
        if anew:
            self._variables = Variables(self._rules, self._scopes())
        elif self.is_on_the_way:
            self._adopt(self._notes["adopted"], late=False)
        elif here is not None:
            self._adopt(_made_above_the_loops(here, self._scopes()), late=True)
        if self._is_first_attempt:
            loaded.note_settings(self._tracked, self._settings)
        if self._loaded is not None and not self._is_finished:
            first = {} if self._notes["final"] else self._settings
            self._loaded.accept_overrides(first, has_new_scheduler=self._count_schedulers() > schedulers)
        if self._saved is None and self._variables is not None:
            self._variables.let_go()

    def _count_schedulers(self) -> int:
        nodes = self._variables.baseline.by_address.values() if self._variables else ()
        return sum(issubclass(node.cls, torch.optim.lr_scheduler.LRScheduler) for node in nodes)

    def _adopt(self, names: Mapping[str, list[str]], *, late: bool) -> None:
        assert self._variables is not None
        now, roots, new = self._scopes(), self._variables.baseline.roots, {}
        for scope in names.keys() & now.keys():
            known = roots[scope].entries if scope in roots else {}
            new[scope] = [name for name in names[scope] if name in now[scope].read() and name not in known]
        self._adopted = {scope: found for scope, found in new.items() if found}
        self._variables.extend(now, self._adopted, late=late)

    def lasting_data(self) -> list[Any] | None:
        """The loaders and their like that the script had when its loops began, and still has."""
        if self._variables is None or not self.enabled:
            return None
        return self._variables.compare(self._scopes(), quick=True).data

    def modules(self) -> list[Any]:
        """All that the script had when its loops began."""
        nodes = self._variables.baseline.by_address.values() if self._variables else ()
        found = [node.reference() for node in nodes if issubclass(node.cls, torch.nn.Module)]
        return [*found, *self._tracked.objects().values()]

    def on_iteration(self, name: str, batches: object, loader: object, *, is_one_pass: bool) -> None:
        if not self.enabled:
            return
        if objects.kind_of(loader) in (objects.Kind.OBJECT, objects.Kind.STATEFUL):
            self._rules.loaders[name] = loader
        self.position.on_iteration(name, batches, is_one_pass=is_one_pass)

    def on_first_round(self, role: Role, name: str = "", *, is_one_pass: bool = True) -> None:
        if self.enabled:
            self.position.on_first_round(role, name, is_one_pass=is_one_pass)

    def check_round(self, name: str, loader: object, has_drawn: Callable[[], bool]) -> None:
        if self.enabled:
            self.position.check_round(name, loader, has_drawn)

    def on_batches_end(self, name: str) -> None:
        if self.enabled:
            self.position.on_batches_end(name)

    def begin_epoch(self, *, is_worth_a_mark: bool) -> None:
        if not self.is_on_the_way and self._notes.get("mark") != EPOCH_TOP:
            self._forget_checkpoint()
        self._marks.pop(EPOCH_TOP, None)
        if is_worth_a_mark:
            self.mark(EPOCH_TOP)

    def mark(self, *names: str) -> None:
        """Note the small values at a line that a resumed script will pass again."""
        if self.enabled and self._variables is not None and not self.is_on_the_way and self.stack():
            self._marks |= dict.fromkeys(names, self._variables.mark(self._scopes()))

    def on_first_step(self, *, saves_in_hooks: bool) -> None:
        """Refuses what we can see by now to resume wrongly."""
        self.awaits_first_step = False
        if self.is_on_the_way and self._own_goal():
            raise PreemptError(self._lost_way("has taken a step before it came back to"))
        self.arrive()
        self._forget_checkpoint()
        if not self.enabled or self._variables is None:
            return
        if not (self._was_resumed_by_name or saves_in_hooks):
            self._require_resume()
        if not (self._was_resumed_by_name or self._loops_have_started):
            return self.disable()
        here = self.position.route() if self._roots is None else None
        if here is not None:
            self._start_loops(anew=False, here=here)
            self.position.on_step(here)
        refusal = (here and here.refusal()) or self._variables.refusal(self._scopes())
        if refusal:
            raise PreemptError(refusal)

    def _require_resume(self) -> None:
        assert self._variables is not None
        for node in self._variables.baseline.by_address.values():
            if issubclass(node.cls, torch.optim.Optimizer):
                raise PreemptError(
                    f"the script trains with {node.path[-1]}, and has not called guard.resume(). Call "
                    f"guard.resume(model=..., optimizer={node.path[-1]}) above the loops. A script with its own "
                    "checkpoints calls guard.should_stop() in place of guard.step()."
                )

    def wait_for_end_of_body(self, then: Callable[[], None]) -> bool:
        """If the loop's body has more lines, call `then` once they have run, and return True.

        If the script leaves its loops first, `then` is not called.
        """
        self.stop_waiting()
        here = self.position.route() if self.enabled and self._roots is None else None
        if here is None or here.target is None:
            return False
        feeder = self.position.unfinished_feeder() if here.target.role is Role.BATCHES else None
        if feeder is None and not here.has_lines_below():
            return False
        self._body_end = at_next_head([*here.own_loops_around_target(), here.target], feeder, then)
        return True

    def stop_waiting(self) -> None:
        if self._body_end is not None:
            self._body_end.stop()
            self._body_end = None

    # The way back.

    def pass_by(self, mark: str | None = None) -> None:
        """The script has come to a line before the place of the save."""
        if self.is_on_the_way:
            self._restore(mark, last=False)

    def pass_own_loop(self) -> None:
        self._start_loops(anew=False)
        self.pass_by()

    def arrive_in_own_loop(self) -> None:
        self._start_loops(anew=False)
        self._arrive()
        self.position.on_step(self.position.route())
        self._on_arrival()

    def call_on_arrival(self, callback: Callable[[], None]) -> None:
        """For when the script is back in a loop of its own."""
        self._on_arrival = callback

    def arrive(self) -> None:
        """The script is where the guard's loops, or an adapter's, had been. It may have further to go."""
        if self._own_goal() or (self._is_finished and self._roots is None):
            self.pass_by()
        elif self.is_on_the_way:
            self._arrive()

    def arrive_at_once(self) -> None:
        """For a checkpoint that is from no loop that we know."""
        if self.is_on_the_way and self._roots is None and not self._is_finished:
            self._start_loops(anew=False)
            self._arrive()

    @property
    def awaits_own_loop(self) -> bool:
        return self._own_goal() is not None

    @property
    def had_counted_batches(self) -> bool:
        """Whether something like `islice` counted the batches of the interrupted loop."""
        places = self._notes.get("places", ())
        return bool(self._notes.get("wrappers")) or any(
            each["numbers"] and not each["is_own"] for each in places
        )

    @property
    def is_from_the_end(self) -> bool:
        """Whether the checkpoint is the last one of a run, which this job goes on with."""
        return bool(self._notes.get("final"))

    def _own_goal(self) -> dict[str, Any] | None:
        places = self._notes["places"] if self.is_on_the_way and not self._is_finished else ()
        return next((place for place in places if place["is_goal"]), None)

    def _lost_way(self, what: str) -> str:
        goal = self._own_goal() or {}
        return (
            f"the resumed script {what} the loop in which it had stopped, `{goal['text']}` in "
            f"{goal['function']}, so it would repeat or miss steps. If you have edited the script, undo that. "
            "Otherwise take all steps in loops over guard.epochs() and guard.batches(), and start a new run."
        )

    def _arrive(self) -> None:
        self._put_back_tracked()
        self._restore(self._notes["mark"], last=True)
        self.is_on_the_way = False
        if self._way_back is not None:
            self._way_back.finish()
        if self._notes["saving_line"] is None:
            self._forget_checkpoint()

    def _put_back_tracked(self) -> None:
        if self._loaded is not None:
            self._loaded.put_back()
            self._given.put_back()

    def _restore(self, mark: str | None, *, last: bool) -> None:
        if self._variables is not None and self._saved is not None:
            self._variables.restore(self._saved, self._scopes(), mark=self._marks.get(mark or ""), last=last)

    def _forget_checkpoint(self) -> None:
        self._saved = self._loaded = None
        self.is_on_the_way = False
        self._given.let_go()
        if self._variables is not None and self._loops_have_started:
            self._variables.let_go()
        if self._way_back is not None and not self._way_back.is_finished:
            self._way_back.close()

    def before_finish(self) -> None:
        """The lines below the loops have run, so the script has come as far as it will."""
        if self._own_goal() and not self._notes["final"]:
            raise PreemptError(self._lost_way("has ended without coming back to"))
        if self.is_on_the_way and self._roots is None:
            self._start_loops(anew=False)
            self._notes["mark"] = None
            self._arrive()

    # Saving.

    @contextlib.contextmanager
    def asked_to_save(self) -> Iterator[None]:
        """Around `guard.save()`. If the checkpoint is from this very call, the lines above it have run twice."""
        if self._saved is not None and self._notes["saving_line"] == self.position.saving_line():
            self._put_back_tracked()
            self._restore(None, last=True)
            self._forget_checkpoint()
        self._is_asked = True
        try:
            yield
        finally:
            self._is_asked = False

    def locate(self, standing: Standing) -> Role | None:
        """Before `capture`. Returns the role of the loop at whose head a resumed script is to go on."""
        role, self._described = None, {"places": [], "passed": [], "wrappers": [], "mark": None}
        if self.enabled and self._roots is None:
            role, notes = self.position.describe(standing, is_asked=self._is_asked)
            self._described |= notes
        starts_epoch_again = role is Role.EPOCHS and self._is_asked
        mark = (
            LOOPS_END
            if standing.final and standing.after_loop and role is None
            else EPOCH_TOP
            if starts_epoch_again
            else None
        )
        self._described["mark"] = mark
        return None if starts_epoch_again else role

    @property
    def replays_rounds(self) -> bool:
        """After `locate`: whether a resumed script runs the earlier rounds of its innermost own loop again."""
        own = [place for place in self._described["places"] if place["is_own"]]
        return bool(own) and own[-1]["round"] == Round.REPLAYED

    def capture(self, *, final: bool, must_save: bool) -> list[str]:
        """Takes the snapshot for the save under way, and returns the names that it has for the first time.

        What cannot be resumed is refused now. If we `must_save`, it is refused when the checkpoint is loaded.
        """
        self._state = {}
        if not self.enabled or self._variables is None:
            return []
        has_frames = self._roots is None
        encoding = self._variables.capture(self._scopes())
        refusal = self.position.route().refusal() if has_frames and not final else None
        if (refusal or encoding.unsavable) and not must_save:
            raise PreemptError(refusal or variables.refusal(encoding.unsavable))
        notes = {
            **self._described,
            "final": final,
            "refusal": refusal,
            "unsavable": {} if final else encoding.unsavable,
            "saving_line": self.position.saving_line() if self._is_asked else None,
            "adopted": self._adopted,
            "marks": self._marks,
            "settings": self._settings,
        }
        self._state, self._extra.trained = variables.to_state(encoding.snapshot, notes), encoding.weights
        new = [name for name in encoding.names if name not in self.names]
        self.names |= encoding.names
        return new

    def end_save(self) -> None:
        self._state, self._extra.trained = {}, {}

    def describe_found(self) -> list[str]:
        return [f"{name} ({cls})" if cls else name for name, cls in self.names.items()]


def _made_above_the_loops(here: Route, now: Mapping[str, Scope]) -> dict[str, list[str]]:
    """By scope: the variables that no running loop assigns, in the frames down to the outermost loop's."""
    outermost = here.stack.index(here.stages[0].frame) if here.stages else len(here.stack)
    found = {}
    for name, scope in now.items():
        if scope.frame in here.stack[: outermost + 1]:
            running = [stage.loop for stage in here.stages if stage.frame is scope.frame]
            assigned = set().union(*(loop.variables for loop in running))
            found[name] = [each for each in scope.read() if each not in assigned]
    return found
