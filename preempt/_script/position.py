"""Follows where in its loops the script stands. It looks only when a loop begins or ends, and at saves."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from preempt._script import frames, loops, refusals, route, scopes, source
from preempt._script.loops import Count, Loop
from preempt._script.notes import Place
from preempt._script.passes import PassCount
from preempt._script.route import Role, Route, RunningLoop
from preempt._script.scopes import Scope
from preempt.errors import PreemptError


@dataclasses.dataclass(frozen=True)
class _StepSite:
    """Where the script has taken a step in a loop of its own. A `Route` would keep the frames alive."""

    codes: list[CodeType]
    lines: list[int]
    loops: list[Loop]
    identities: list[Place]

    def is_above(self, here: Route) -> bool:
        """Whether the step's line comes first, in the innermost function that both go through."""
        shared = sum(frame.f_code is code for frame, code in zip(here.stack, self.codes, strict=False))
        return self.lines[:shared] <= here.lines[:shared]


class Position:
    """Make it as the guard is entered."""

    def __init__(self) -> None:
        self._above = {frame: frame.f_lineno or 0 for frame in frames.stack()}
        """The frames that were running then, each with its line."""
        callers = (frame.f_globals for frame in self._above)
        self.opener = next((each for each in callers if frames.package_name(each) != "contextlib"), {})
        self.passed: list[Place] = []
        self.passed_batches: list[Place] = []
        self.passes = PassCount()
        self._roles: dict[Loop, Role] = {}
        self._outermost: RunningLoop | None = None
        """The latest loop that had none around it. Its frame stays alive, for the final save."""
        self._outermost_has_epochs = False
        self._outer_scopes: dict[str, Scope] = {}
        self._step_site: _StepSite | None = None
        self._left: dict[str, Scope] = {}
        """The variables of the functions in which a `batches` loop has ended in this epoch."""
        self._loop_lines: dict[str, int] = {}
        self._feeders: dict[str, list[FrameType]] = {}
        """By loader: the script's generators through which its batches pass."""
        self._wrappers: dict[str, list[tuple[str, ast.Call]]] = {}
        """By loader: the counts on the lines that have begun to iterate it."""
        self._first_loaders: dict[tuple[Loop, str], list[Any]] = {}
        self.left_out: Loop | None = None
        """The loop of the script's own that a new job makes empty, since the script had ended it."""

    def close(self) -> None:
        self._above, self._outermost = {}, None
        self._outer_scopes, self._left, self._feeders, self._first_loaders = {}, {}, {}, {}

    def stack(self) -> list[FrameType]:
        """The user's frames from the one with the guard's `with` down to the caller."""
        found = []
        for frame in frames.user_frames():
            found.append(frame)
            if frame in self._above:
                break
        return found[::-1]

    def first_lines(self) -> dict[FrameType, int]:
        """For each frame of the `stack`: its line when the guard was entered, or 0 if it began later."""
        return {frame: self._above.get(frame, 0) for frame in self.stack()}

    def has_source(self) -> bool:
        return any(loops.function_of(frame).body for frame in self.stack())

    def route(self) -> Route:
        feeders = self._feeder_frames()
        return self._route([frame for frame in self.stack() if frame not in feeders])

    def _route(self, stack: list[FrameType]) -> Route:
        running = route.running_loops(stack, self._roles)
        return Route(stack, [each for each in running if not self.is_around_the_guard(each.loop, each.frame)])

    def is_around_the_guard(self, loop: Loop, frame: FrameType) -> bool:
        """Such as a loop over seeds, of which each has a guard of its own."""
        return loop.has(self._above.get(frame, 0))

    def has_only_a_few_steps(self, here: Route) -> bool:
        """Whether the only loop that trains is one over a few values that are written out in its head.

        No work is at stake then, so we can wait with a refusal until such a script is really resumed.
        """
        training = [
            loop
            for frame in here.stack
            for loop in _loops_of(frame)
            if loop.may_train and not self.is_around_the_guard(loop, frame)
        ]
        if len(training) != 1 or [each.loop for each in here.loops] != training:
            return False
        head = training[0].head
        return isinstance(head, ast.Tuple | ast.List) and all(
            type(each) is ast.Constant for each in head.elts
        )

    def _feeder_frames(self) -> list[FrameType]:
        return [frame for each in self._feeders.values() for frame in each]

    def feeders(self) -> list[RunningLoop]:
        running = route.running_loops(self._feeder_frames(), self._roles)
        return [each for each in running if each.role is Role.BATCHES]

    def unfinished_feeder(self) -> RunningLoop | None:
        """The loop of a generator that passes the batches on, if it has more lines than its `yield`."""
        for feeder in self.feeders()[-1:]:
            body = feeder.loop.node.body
            if len(body) > 1 or isinstance(body[0], ast.If | ast.For):
                return feeder
        return None

    def wrappers(self) -> list[tuple[str, ast.Call]]:
        return [each for found in self._wrappers.values() for each in found]

    def scopes(self) -> dict[str, Scope]:
        """Those of the running functions, and of the ones that a resumed script would enter again."""
        stack = self.stack()
        found = scopes.of_frames(stack + [frame for frame in self._feeder_frames() if frame not in stack])
        for name, scope in found.items():
            if name in self._loop_lines:
                scope.lines += (self._loop_lines[name],)
            if name in self._outer_scopes:
                scope.lines += self._outer_scopes[name].lines
        return found | {
            name: each for name, each in (self._outer_scopes | self._left).items() if name not in found
        }

    # The guard's loops tell us of these.

    def on_iteration(self, name: str, batches: object, *, is_one_pass: bool) -> None:
        """The script has called `iter()` on the batches, or has had `enumerate` or the like do so."""
        self._wrappers[name] = []
        for frame in self.stack():
            for call in _counts_around(batches, frame):
                location = f"{source.filename_of(frame)}:{call.lineno}"
                if source.last_name(call) == "cycle":
                    raise PreemptError(refusals.of_cycle(location, call))
                if any(call is count.call for loop in _loops_of(frame) for count in loop.counts):
                    continue
                if not is_one_pass:
                    raise PreemptError(refusals.of_lost_count([Count(call, None)], location))
                self._wrappers[name].append((scopes.function_name(frame), call))

    def check_round(self, name: str, loader: object, may_have_drawn: Callable[[], bool]) -> None:
        """Only `guard.epochs` can give the top of a round its random numbers again."""
        here = self.route()
        if not here.is_in_a_body() or here.loops[0].role is not Role.OWN:
            return
        outer = here.loops[0].loop
        if (outer, name) not in self._first_loaders:
            picks_loaders = any(here.is_replayed(each, around_batches=True) for each in here.loops[1:-1])
            if outer.can_skip_rounds and picks_loaders and refusals.draws_at_the_top(here):
                raise PreemptError(refusals.of_random_rounds(outer))
            is_random = outer.can_skip_rounds and (may_have_drawn() or refusals.draws_at_the_top(here))
            self._first_loaders[outer, name] = [loader] if is_random else []
        elif any(first is not loader for first in self._first_loaders[outer, name]):
            raise PreemptError(refusals.of_random_rounds(outer))

    def on_first_round(self, role: Role, name: str, *, is_one_pass: bool) -> None:
        """One of the guard's loops is asked for its first item. Finds the `for` statement that does so."""
        stack = self.stack()
        feeders: list[FrameType] = []
        while stack[1:] and _only_passes_on(stack[-1]):
            feeders.insert(0, stack.pop())
        for frame in [*stack[-1:], *feeders]:
            line = frame.f_lineno or 0
            for loop in (each for each in _loops_of(frame) if each.head_has(line) and not each.is_while):
                self._roles[loop] = role
                refusal = None if is_one_pass else refusals.of_lost_count(loop.counts, loop.location)
                if refusal:
                    raise PreemptError(refusal)
        here = self._route(stack)
        if role is Role.BATCHES:
            self._feeders[name] = feeders
            self.passes.begin_pass(name, Route([], []) if feeders or not is_one_pass else here)
        self._note_outermost(here)

    def on_batches_end(self, name: str) -> None:
        self._feeders.pop(name, None)
        self._wrappers.pop(name, None)
        for depth, scope in enumerate(scopes.of_frames(self.stack()).values()):
            if scope.frame is not None:
                self._loop_lines[scope.name] = scope.lines[0]
                if depth and scope.name not in self._outer_scopes:
                    self._left[scope.name] = scope.after_return()

    def on_epoch_boundary(self) -> None:
        self._left, self._loop_lines = {}, {}

    def on_step(self, here: Route) -> None:
        self._note_outermost(here)
        if here.target is not None and here.target.role is Role.OWN:
            codes = [frame.f_code for frame in here.stack]
            identities = [each.identity() for each in here.resumable]
            self._step_site = _StepSite(codes, here.lines, [each.loop for each in here.resumable], identities)

    def _note_outermost(self, here: Route) -> None:
        """If it is another loop than before, the script has left that one."""
        outer, before = next(iter(here.loops), None), self._outermost
        if outer is None or (before and (before.loop, before.frame) == (outer.loop, outer.frame)):
            return
        can_be_emptied = before is not None and before.role is Role.OWN and not self._outermost_has_epochs
        if before and can_be_emptied and before.identity() not in (outer.identity(), *self.passed):
            self.passed.append(before.identity())
        is_one_pass = before is not None and before.role is Role.BATCHES
        if before and is_one_pass and before.identity() not in (outer.identity(), *self.passed_batches):
            self.passed_batches.append(before.identity())
        self._outermost = outer
        self._outermost_has_epochs = any(each.role is Role.EPOCHS for each in here.loops)
        self._outer_scopes = scopes.of_frames(here.stack[: here.stack.index(outer.frame) + 1])
        self._left = {}

    # For a save that is not at the end of a loop's body.

    def has_stepped_in_round(self, here: Route) -> bool:
        """Whether the current line comes after the step in the body of the target."""
        if here.target is None or here.target.role is Role.BATCHES:
            return True
        site = self._step_site
        return site is not None and site.loops[-1] is here.target.loop and site.is_above(here)

    def loop_just_left(self, here: Route) -> Place | None:
        """The loop of the script's own that stands above the current line, in the same body."""
        site, depth = self._step_site, len(here.loops)
        if site is None or len(site.loops) <= depth or not site.is_above(here):
            return None
        return site.identities[depth] if site.loops[:depth] == [each.loop for each in here.loops] else None

    @property
    def outermost(self) -> RunningLoop | None:
        """The latest loop that had none around it. It may have ended."""
        return self._outermost

    def leave_out(self, running: RunningLoop) -> None:
        """The script is at the head of this loop. Its flags may end it. If not, `WayBack` does."""
        self.left_out, values = running.loop, frames.variables(running.frame)
        flags = running.loop.flags & source.names(running.loop.head) & values.keys()
        frames.assign(running.frame, {name: not values[name] for name in flags})

    def last_own_loop(self) -> RunningLoop | None:
        """The last outermost loop, if it is the script's own. We may not have seen it run."""
        outer = self._outermost
        if outer is None or outer.role is not Role.OWN or self._outermost_has_epochs:
            return None
        last = outer.loop
        for loop in _loops_of(outer.frame):
            if loop.node.lineno > (last.node.end_lineno or 0) and loop.calls_guard("step"):
                is_in_the_guard = outer.frame not in self._above or loop.block is outer.loop.block
                last = loop if is_in_the_guard else last
        return dataclasses.replace(outer, loop=last) if last.can_skip_rounds else None

    def saving_line(self) -> tuple[str, int] | None:
        """Names the `guard.save()` that is being called, in a way that most edits leave alone."""
        for frame in self.stack()[-1:]:
            function = loops.function_of(frame)
            calls = (node for node in function.nodes if isinstance(node, ast.Call))
            saves = [call for call in calls if function.file.is_guards(call.func, "save")]
            return scopes.function_name(frame), sum(call.lineno <= (frame.f_lineno or 0) for call in saves)
        return None


def _loops_of(frame: FrameType) -> list[Loop]:
    return loops.function_of(frame).loops


def _only_passes_on(frame: FrameType) -> bool:
    """Whether it is a generator that gives batches to the training loop, and is not that loop itself."""
    return frames.is_generator(frame) and not any(loop.calls_guard("step") for loop in _loops_of(frame))


def _counts_around(batches: object, frame: FrameType) -> list[ast.Call]:
    """The calls on the current line that count these batches, or repeat them."""

    def takes_them(nodes: list[ast.expr]) -> bool:
        parts = [each for node in nodes for each in ast.walk(node)]
        is_called_here = any(
            isinstance(each, ast.Call) and source.last_name(each) == "batches" for each in parts
        )
        return is_called_here or any(source.value_of(each, frame) is batches for each in parts)

    function, found = loops.function_of(frame), []
    for call in function.counting_calls:
        if not source.spans(call, frame.f_lineno or 0):
            continue
        if source.last_name(call) != "zip" and takes_them(call.args[:1]):
            found.append(call)
        elif source.last_name(call) == "zip" and takes_them(call.args):
            inner = (each for each in call.args if isinstance(each, ast.Call))
            found += [each for each in inner if source.last_name(each) in loops.RANGES]
    return [call for call in found if not any(map(function.follows_progress, _bounds_of(call)))]


def _bounds_of(call: ast.Call) -> list[ast.expr]:
    return call.args if source.last_name(call) in loops.RANGES else loops.ends_of(call)
