"""Follows where in its loops the script is.

An ordinary step costs nothing here. We look at the script's frames only when one of the guard's loops begins
or ends, at the first step, and at saves. From each frame's line and its source we work out the running loops.
What the frames no longer show, such as the loops that have ended, is remembered in a `Position`.

A *feeder* is a generator of the script's that takes batches from `guard.batches` and yields them to the
training loop. Its frame is not on the stack during a step, so we keep it too.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from preempt._script.introspection import frames, scopes, source, syntax
from preempt._script.introspection.scopes import Scope
from preempt._script.introspection.syntax import Count, Loop
from preempt._script.loops import refusals, route
from preempt._script.loops.notes import Place
from preempt._script.loops.passes import PassCount
from preempt._script.loops.route import Role, Route, RunningLoop
from preempt.errors import PreemptError


@dataclasses.dataclass(frozen=True)
class _StepSite:
    """Where the script has taken a step in one of its own loops.

    We do not keep the `Route`, since that would keep the frames and their tensors alive.
    """

    codes: list[CodeType]
    """The code of each frame of the route."""
    lines: list[int]
    loops: list[Loop]
    """The resumable loops of the route."""
    identities: list[Place]
    """The identity of each of these loops."""

    def is_above(self, here: Route) -> bool:
        """Whether the step's line comes before the current line, in the functions that both go through."""
        shared = sum(frame.f_code is code for frame, code in zip(here.stack, self.codes, strict=False))
        return self.lines[:shared] <= here.lines[:shared]


class Position:
    """What we know of the script's place in its loops. Make it as the guard is entered."""

    def __init__(self) -> None:
        self._lines_at_entry = {frame: frames.line_of(frame) for frame in frames.stack()}
        """The frames that were running when the guard was entered, each with the line that it was at."""
        self.opener = self._find_opener()
        """The globals of the module that has entered the guard."""
        self.passed: list[Place] = []
        """The script's own outermost loops that have ended. A resumed script finds them empty."""
        self.passed_batches: list[Place] = []
        """The outermost loops over `guard.batches` that have ended."""
        self.passes = PassCount()
        self.left_out: Loop | None = None
        """The script's own loop that a new job makes empty, because the script had ended it early."""

        self._roles: dict[Loop, Role] = {}
        """The loop statements that have turned out to run over `guard.epochs` or `guard.batches`."""
        self._step_site: _StepSite | None = None

        self._outermost: RunningLoop | None = None
        """The latest loop that had no loop around it. Its frame stays alive, for the final save."""
        self._outermost_has_epochs = False
        self._outer_scopes: dict[str, Scope] = {}
        """The scopes of the functions that lead to that loop."""

        self._ended_scopes: dict[str, Scope] = {}
        """The variables of the inner functions in which a `guard.batches` loop has ended in this epoch."""
        self._loop_lines: dict[str, int] = {}
        """By scope: the line at which such a loop has ended. A resumed script may come in there."""

        self._feeders: dict[str, list[FrameType]] = {}
        """By loader name: the frames of its feeders."""
        self._wrappers: dict[str, list[tuple[str, ast.Call]]] = {}
        """By loader name: see `wrappers`."""
        self._first_loaders: dict[tuple[Loop, str], list[Any]] = {}
        """By own loop and loader name: the loader of the first round, if that one may be random."""

    def _find_opener(self) -> dict[str, Any]:
        for frame in self._lines_at_entry:
            if frames.package_name(frame.f_globals) != "contextlib":  # An `ExitStack` may have entered it.
                return frame.f_globals
        return {}

    def close(self) -> None:
        """Drop all references to the script's frames and objects."""
        self._lines_at_entry = {}
        self._outermost = None
        self._outer_scopes = {}
        self._ended_scopes = {}
        self._feeders = {}
        self._first_loaders = {}

    # Where the script is now.

    def stack(self) -> list[FrameType]:
        """The user's frames, from the one with the guard's `with` down to our caller."""
        found = []
        for frame in frames.user_frames():
            found.append(frame)
            if frame in self._lines_at_entry:
                break
        return found[::-1]

    def first_lines(self) -> dict[FrameType, int]:
        """For each frame of the `stack`: its line when the guard was entered, or 0 if it began later."""
        return {frame: self._lines_at_entry.get(frame, 0) for frame in self.stack()}

    def has_source(self) -> bool:
        """Whether we can read the source of any of the running functions."""
        return any(syntax.function_of(frame).body for frame in self.stack())

    def route(self) -> Route:
        """The loops around the current line, without those of feeders."""
        feeders = self._feeder_frames()
        return self._route([frame for frame in self.stack() if frame not in feeders])

    def _route(self, stack: list[FrameType]) -> Route:
        """The route through these frames. A loop around the guard is no part of this training."""
        running = route.running_loops(stack, self._roles)
        return Route(stack, [each for each in running if not self.is_around_the_guard(each.loop, each.frame)])

    def is_around_the_guard(self, loop: Loop, frame: FrameType) -> bool:
        """Whether the guard's `with` is inside this loop, as in a loop over seeds with a guard for each."""
        return loop.has(self._lines_at_entry.get(frame, 0))

    def has_only_a_few_steps(self, here: Route) -> bool:
        """Whether the only loop that trains runs over constants, as in `for lr in (0.1, 0.01):`.

        Hardly any work is at stake then, so a refusal can wait until such a script is really resumed.
        """
        training = []
        for frame in here.stack:
            for loop in _loops_of(frame):
                if loop.may_train and not self.is_around_the_guard(loop, frame):
                    training.append(loop)
        if len(training) != 1 or [each.loop for each in here.loops] != training:
            return False
        head = training[0].head
        if not isinstance(head, ast.Tuple | ast.List):
            return False
        return all(type(item) is ast.Constant for item in head.elts)

    def _feeder_frames(self) -> list[FrameType]:
        return [frame for of_loader in self._feeders.values() for frame in of_loader]

    def feeders(self) -> list[RunningLoop]:
        """The loops over `guard.batches` that are running inside feeders."""
        running = route.running_loops(self._feeder_frames(), self._roles)
        return [each for each in running if each.role is Role.BATCHES]

    def unfinished_feeder(self) -> RunningLoop | None:
        """The loop of the innermost feeder, if its body has more in it than a `yield`."""
        feeders = self.feeders()
        if not feeders:
            return None
        body = feeders[-1].loop.node.body
        if len(body) > 1 or isinstance(body[0], ast.If | ast.For):
            return feeders[-1]
        return None

    def wrappers(self) -> list[tuple[str, ast.Call]]:
        """The counts around running batches that are not in a loop's head, each with its function's name.

        An example is the call in `numbered = enumerate(guard.batches(loader))`.
        """
        return [wrapper for of_loader in self._wrappers.values() for wrapper in of_loader]

    def scopes(self) -> dict[str, Scope]:
        """The scopes of the running functions, and of those that a resumed script would enter again."""
        stack = self.stack()
        waiting_feeders = [frame for frame in self._feeder_frames() if frame not in stack]
        found = scopes.of_frames(stack + waiting_feeders)
        for name, scope in found.items():
            if name in self._loop_lines:
                scope.lines += (self._loop_lines[name],)
            if name in self._outer_scopes:
                scope.lines += self._outer_scopes[name].lines
        for name, scope in (self._outer_scopes | self._ended_scopes).items():
            found.setdefault(name, scope)
        return found

    # The guard's loops tell us of these events.

    def on_iteration(self, name: str, batches: object, *, is_one_pass: bool) -> None:
        """The script has called `iter()` on the batches, or `enumerate` or the like has done so for it.

        Notes the `wrappers` on the current line, and raises `PreemptError` if one could not be resumed.
        """
        self._wrappers[name] = []
        for frame in self.stack():
            for call in _counts_around(batches, frame):
                location = f"{source.filename_of(frame)}:{call.lineno}"
                if source.last_name(call) == "cycle":
                    raise PreemptError(refusals.of_cycle(location, call))
                if _is_in_a_loops_head(call, frame):
                    continue  # The place of that loop has its number.
                if not is_one_pass:
                    raise PreemptError(refusals.of_lost_count([Count(call, None)], location))
                self._wrappers[name].append((scopes.function_name(frame), call))

    def check_round(self, name: str, loader: object, may_have_drawn: Callable[[], bool]) -> None:
        """Raise `PreemptError` if each round of the script's own loop makes its batches from random numbers.

        A resumed script could not draw these again. Only `guard.epochs` restores the random state for the
        top of a round. Call this when a pass over `loader` begins outside `guard.epochs`.
        """
        here = self.route()
        if not here.is_in_a_body() or here.loops[0].role is not Role.OWN:
            return
        outer = here.loops[0].loop

        if (outer, name) in self._first_loaders:
            if any(first is not loader for first in self._first_loaders[outer, name]):
                raise PreemptError(refusals.of_random_rounds(outer))
            return

        # This is the first round. Random numbers do no harm if each round uses the same loader, and we can
        # only tell that in the second round.
        is_random = False
        if outer.can_skip_rounds:
            picks_loaders = any(here.is_replayed(each, around_batches=True) for each in here.loops[1:-1])
            if picks_loaders and refusals.draws_at_the_top(here):
                raise PreemptError(refusals.of_random_rounds(outer))
            is_random = may_have_drawn() or refusals.draws_at_the_top(here)
        self._first_loaders[outer, name] = [loader] if is_random else []

    def on_first_round(self, role: Role, name: str, *, is_one_pass: bool) -> None:
        """One of the guard's loops is asked for its first item. Find the `for` statement that is asking."""
        stack = self.stack()
        feeders: list[FrameType] = []
        while len(stack) > 1 and _is_a_feeder(stack[-1]):
            feeders.insert(0, stack.pop())
        for frame in [*stack[-1:], *feeders]:
            self._assign_role(frame, role, is_one_pass=is_one_pass)

        here = self._route(stack)
        if role is Role.BATCHES:
            self._feeders[name] = feeders
            is_countable = is_one_pass and not feeders
            self.passes.begin_pass(name, here if is_countable else Route([], []))
        self._note_outermost(here)

    def _assign_role(self, frame: FrameType, role: Role, *, is_one_pass: bool) -> None:
        """Give the role to the `for` loop whose head the frame is at."""
        for loop in _loops_of(frame):
            if loop.is_while or not loop.head_has(frames.line_of(frame)):
                continue
            self._roles[loop] = role
            if not is_one_pass:
                refusal = refusals.of_lost_count(loop.counts, loop.location)
                if refusal:
                    raise PreemptError(refusal)

    def on_batches_end(self, name: str) -> None:
        """The loop over this loader has ended. Keep the variables of its function, which may return now.

        A resumed script runs the same epoch again with this loop empty, and the lines below the loop then
        need what the loop had worked out.
        """
        self._feeders.pop(name, None)
        self._wrappers.pop(name, None)
        for depth, scope in enumerate(scopes.of_frames(self.stack()).values()):
            if scope.frame is None:
                continue
            self._loop_lines[scope.name] = scope.lines[0]
            if depth > 0 and scope.name not in self._outer_scopes:
                self._ended_scopes[scope.name] = scope.after_return()

    def on_epoch_boundary(self) -> None:
        """An epoch has ended, so a resumed script will not enter its functions again."""
        self._ended_scopes = {}
        self._loop_lines = {}

    def on_step(self, here: Route) -> None:
        """Note the place of a step. This is called at the first step and at saves, and not at every step."""
        self._note_outermost(here)
        if here.target is not None and here.target.role is Role.OWN:
            self._step_site = _StepSite(
                codes=[frame.f_code for frame in here.stack],
                lines=here.lines,
                loops=[running.loop for running in here.resumable],
                identities=[running.identity() for running in here.resumable],
            )

    def _note_outermost(self, here: Route) -> None:
        """Note the outermost running loop. If it is another one than before, the earlier one has ended."""
        if not here.loops:
            return
        outer = here.loops[0]
        before = self._outermost
        if before is not None:
            if before.loop is outer.loop and before.frame is outer.frame:
                return
            self._note_passed(before, outer)
        self._outermost = outer
        self._outermost_has_epochs = any(each.role is Role.EPOCHS for each in here.loops)
        self._outer_scopes = scopes.of_frames(here.stack[: here.stack.index(outer.frame) + 1])
        self._ended_scopes = {}

    def _note_passed(self, ended: RunningLoop, successor: RunningLoop) -> None:
        """List an outermost loop that has ended, so that a resumed script finds it empty."""
        if ended.role is Role.BATCHES:
            passed = self.passed_batches
        elif ended.role is Role.OWN and not self._outermost_has_epochs:
            passed = self.passed
        else:
            return  # A resumed script runs this loop again, and `guard.epochs` is empty in it.
        identity = ended.identity()
        if identity != successor.identity() and identity not in passed:
            passed.append(identity)

    # For a save that is not at the end of a loop's body.

    def has_stepped_in_round(self, here: Route) -> bool:
        """Whether the current line comes after the step, in the body of the route's target."""
        if here.target is None or here.target.role is Role.BATCHES:
            return True
        site = self._step_site
        if site is None:
            return False
        return site.loops[-1] is here.target.loop and site.is_above(here)

    def loop_just_left(self, here: Route) -> Place | None:
        """The script's own training loop that stands above the current line in the same body, if any."""
        site = self._step_site
        depth = len(here.loops)
        if site is None or not site.is_above(here):
            return None
        if len(site.loops) <= depth:  # The step was in no deeper loop than the current line.
            return None
        is_in_same_body = site.loops[:depth] == [running.loop for running in here.loops]
        if not is_in_same_body:
            return None
        return site.identities[depth]

    @property
    def outermost(self) -> RunningLoop | None:
        """The latest loop that had no loop around it. It may have ended."""
        return self._outermost

    def leave_out(self, running: RunningLoop) -> None:
        """Make the loop empty whose head the script is at.

        If the head tests a flag, as in `while not done:`, we flip the flag. Otherwise `WayBack` ends the
        loop.
        """
        self.left_out = running.loop
        values = frames.variables(running.frame)
        flags = running.loop.flags & source.names(running.loop.head) & values.keys()
        frames.assign(running.frame, {name: not values[name] for name in flags})

    def last_own_loop(self) -> RunningLoop | None:
        """The last outermost loop that trains, if it is the script's own and we can resume inside it.

        We do not see every step. So a later loop may have run without our notice, and we look in the source.
        """
        outer = self._outermost
        if outer is None or outer.role is not Role.OWN or self._outermost_has_epochs:
            return None
        # The function that has entered the guard may have more loops below the guard's block.
        has_the_with = outer.frame in self._lines_at_entry
        last = outer.loop
        for loop in _loops_of(outer.frame):
            is_later = loop.node.lineno > (last.node.end_lineno or 0)
            if not (is_later and loop.calls_guard("step")):
                continue
            if not has_the_with or loop.block is outer.loop.block:
                last = loop
        if not last.can_skip_rounds:
            return None
        return dataclasses.replace(outer, loop=last)

    def saving_line(self) -> tuple[str, int] | None:
        """Name the `guard.save()` that is being called, in a way that most edits leave alone.

        The result is the name of its function, and its number among the saves in that function.
        """
        stack = self.stack()
        if not stack:
            return None
        frame = stack[-1]
        function = syntax.function_of(frame)
        saves = [call for call in function.calls if function.file.is_guards(call.func, "save")]
        number = sum(call.lineno <= frames.line_of(frame) for call in saves)
        return scopes.function_name(frame), number


def _loops_of(frame: FrameType) -> list[Loop]:
    return syntax.function_of(frame).loops


def _is_a_feeder(frame: FrameType) -> bool:
    """Whether the frame is a generator that passes batches on, and takes no steps itself."""
    return frames.is_generator(frame) and not any(loop.calls_guard("step") for loop in _loops_of(frame))


def _is_in_a_loops_head(call: ast.Call, frame: FrameType) -> bool:
    return any(call is count.call for loop in _loops_of(frame) for count in loop.counts)


def _counts_around(batches: object, frame: FrameType) -> list[ast.Call]:
    """The calls on the frame's current line that count these batches, or repeat them.

    Calls whose bounds the script works out from its progress are left out, since they resume by themselves.
    """
    function = syntax.function_of(frame)
    found = []
    for call in function.counting_calls:
        if not source.spans(call, frames.line_of(frame)):
            continue
        if source.last_name(call) != "zip":
            if _mention(call.args[:1], batches, frame):
                found.append(call)
        elif _mention(call.args, batches, frame):
            # In `zip(range(n), batches)` it is the `range` that counts.
            found += [argument for argument in call.args if syntax.is_range_call(argument)]
    return [call for call in found if not any(map(function.follows_progress, _bounds_of(call)))]


def _mention(arguments: list[ast.expr], batches: object, frame: FrameType) -> bool:
    """Whether one of the arguments calls `guard.batches`, or reads a variable that holds these batches."""
    if any(source.last_name(call) == "batches" for call in source.calls(arguments)):
        return True
    parts = (part for argument in arguments for part in ast.walk(argument))
    return any(source.value_of(part, frame) is batches for part in parts)


def _bounds_of(call: ast.Call) -> list[ast.expr]:
    """The arguments that say where a count begins or ends."""
    if syntax.is_range_call(call):
        return call.args
    return syntax.ends_of(call)
