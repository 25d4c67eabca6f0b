"""Follows where in its loops the script stands, and describes that place for a checkpoint."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt._script import frames, loops, route, scopes, source
from preempt._script.loops import Count, Loop
from preempt._script.route import Role, Round, Route, Stage
from preempt._script.scopes import Scope
from preempt._script.way_back import Place
from preempt.errors import PreemptError


@dataclasses.dataclass(frozen=True)
class Standing:
    """What the guard's own loops know of the place of a save."""

    final: bool = False
    after_loop: bool = False
    """One of them has ended, and no step has come since."""
    cut_short: bool = False
    """The script has left that one with `break`."""
    batches_done: int | None = None
    """In the running pass. None if the loop goes on over several passes."""


class Position:
    """For the thread that has entered the guard."""

    def __init__(self) -> None:
        self._above = list(frames.stack())
        """The frames that were running when the guard was entered."""
        opener = next(
            (each for each in self._above if frames.package_name(each.f_globals) != "contextlib"), None
        )
        self.opener = opener.f_globals if opener else {}
        self._roles: dict[Loop, Role] = {}
        self._home: Route | None = None
        """The route at which we last saw the outermost loop. It keeps that loop's frame alive."""
        self._home_scopes: dict[str, Scope] = {}
        self._step_route: Route | None = None
        self._left: dict[str, Scope] = {}
        """The variables of functions in which a `batches` loop has ended in this epoch."""
        self._loop_lines: dict[str, int] = {}
        self._feeders: dict[str, list[FrameType]] = {}
        """By loader: the script's generators through which its batches pass."""
        self._wrappers: dict[str, list[tuple[str, ast.Call]]] = {}
        """By loader: the counts on the line that has begun to iterate it."""
        self._round_loaders: dict[tuple[Loop, str], Any] = {}
        self.passed: list[Place] = []

    def close(self) -> None:
        self._above, self._home, self._step_route = [], None, None
        self._home_scopes, self._left, self._feeders, self._round_loaders = {}, {}, {}, {}

    def stack(self) -> list[FrameType]:
        """The user's frames from the one with the guard's `with` down to the caller."""
        found = []
        for frame in frames.stack():
            if frames.is_users(frame.f_globals):
                found.append(frame)
                if frame in self._above:
                    return found[::-1]
        return []

    def route(self) -> Route:
        return Route([frame for frame in self.stack() if frame not in self._feeder_frames()], self._roles)

    def _feeder_frames(self) -> list[FrameType]:
        return [frame for each in self._feeders.values() for frame in each]

    def scopes(self) -> dict[str, Scope]:
        """Those of the running functions, and of the ones that a resumed script would have to enter again."""
        stack = self.stack()
        found = scopes.of_frames(stack + [frame for frame in self._feeder_frames() if frame not in stack])
        for name, scope in found.items():
            lines = (self._loop_lines.get(name), *self._home_scopes.get(name, Scope("")).lines)
            scope.lines += tuple(filter(None, lines)) if scope.frame else ()
        return found | {
            name: each for name, each in (self._home_scopes | self._left).items() if name not in found
        }

    # The guard's loops tell us of these.

    def on_iteration(self, name: str, batches: object, *, is_one_pass: bool) -> None:
        """The script has called `iter()` on the batches, or has had `enumerate` or the like do so."""
        self._wrappers[name] = []
        for frame in reversed(self.stack()):
            for call in _counts_around(batches, frame):
                location = f"{frame.f_code.co_filename}:{call.lineno}"
                if source.last_name(call) == "cycle":
                    raise PreemptError(route.of_cycle(location, call))
                in_heads = {
                    each.call for loop in loops.function_of(frame.f_code).loops for each in loop.counts
                }
                if call not in in_heads and not is_one_pass:
                    raise PreemptError(route.lost_count([Count(call, None)], location))
                if call not in in_heads:
                    self._wrappers[name].append((scopes.function_name(frame), call))

    def on_first_round(self, role: Role, name: str = "", *, is_one_pass: bool = True) -> None:
        """One of the guard's loops is asked for its first item. Finds the `for` statement that does so."""
        stack = self.stack()
        self._feeders.pop(name, None)
        feeders: list[FrameType] = []
        while stack[1:] and frames.is_generator(stack[-1]) and not _takes_steps(stack[-1]):
            feeders.insert(0, stack.pop())
        for frame in [*stack[-1:], *feeders]:
            around = loops.function_of(frame.f_code).loops_at(frame.f_lineno or 0)
            if around and not around[-1].is_while and around[-1].head_has(frame.f_lineno or 0):
                self._roles[around[-1]] = role
                refusal = None if is_one_pass else route.lost_count(around[-1].counts, around[-1].location)
                if refusal:
                    raise PreemptError(refusal)
        if role is Role.BATCHES:
            self._feeders[name] = feeders
        self._see(Route(stack, self._roles))

    def check_round(self, name: str, loader: object, has_drawn: Callable[[], bool]) -> None:
        """Only `guard.epochs` can give the top of a round its random numbers again."""
        here = self.route()
        outer = here.stages[0] if here.stages else None
        if outer is None or outer.role is not Role.OWN or not (outer.loop.is_while or outer.loop.only_counts):
            return
        if (outer.loop, name) not in self._round_loaders:
            is_random = has_drawn() or route.draws_at_the_top(here)
            self._round_loaders[outer.loop, name] = [loader] if is_random else []
        elif any(first is not loader for first in self._round_loaders[outer.loop, name]):
            raise PreemptError(route.of_random_rounds(outer.loop))

    def on_batches_end(self, name: str) -> None:
        self._feeders.pop(name, None)
        self._wrappers.pop(name, None)
        for depth, scope in enumerate(scopes.of_frames(self.stack()).values()):
            if scope.frame is not None:
                self._loop_lines[scope.name] = scope.lines[0]
                if depth and scope.name not in self._home_scopes:
                    self._left[scope.name] = scope.left()

    def unfinished_feeder(self) -> Stage | None:
        """The loop of a generator that passes the batches on, if it has more lines below its `yield`."""
        stages = route.stages_of(self._feeder_frames(), self._roles)
        for stage in (each for each in reversed(stages) if each.role is Role.BATCHES):
            body = stage.loop.node.body
            return None if len(body) == 1 and not isinstance(body[0], ast.If | ast.For) else stage
        return None

    def on_epoch_boundary(self) -> None:
        self._left, self._loop_lines = {}, {}

    def on_step(self, here: Route) -> None:
        self._see(here)
        if here.target is not None and here.target.role is Role.OWN:
            self._step_route = here

    def _see(self, here: Route) -> None:
        """Notes the outermost loop. If it is another than before, the script has left that one."""
        if not here.stages:
            return
        outer, before = here.stages[0], self._home and self._home.stages[0]
        if before and (before.loop, before.frame) == (outer.loop, outer.frame):
            return
        if before and before.role is Role.OWN and before.identity() not in (outer.identity(), *self.passed):
            self.passed += (
                [] if before.loop.calls_guard("epochs") or self._had_epochs else [before.identity()]
            )
        self._had_epochs = any(stage.role is Role.EPOCHS for stage in here.stages)
        self._home = Route(here.stack[: here.stack.index(outer.frame) + 1], self._roles)
        self._home_scopes, self._left = scopes.of_frames(self._home.stack), {}

    _had_epochs = False

    # A save.

    def describe(self, standing: Standing, *, is_asked: bool) -> tuple[Role | None, dict[str, Any]]:
        """The role of the loop in which a resumed script goes on, and the notes from which it gets there."""
        here = self.route()
        if standing.final or not here.stages:
            places = self._after_the_loops(standing)
            is_own = any(place["is_goal"] for place in places)
            return (Role.OWN if is_own else None), {"places": places, "passed": self.passed, "wrappers": []}
        if not is_asked:
            self.on_step(here)
        after_loop = is_asked and standing.after_loop
        target = None if after_loop else here.target
        places = [
            _place(
                stage, self._round_in(stage, here, after_loop, is_asked), standing, is_goal=stage is target
            )
            for stage in here.resumable
        ]
        role = target.role if target else None
        left = self._loop_just_left(here) if is_asked and not after_loop else None
        if left is not None:
            places = [{**place, "is_goal": False} for place in places]
            role, places = Role.OWN, [*places, _place(left, Round.OVER, standing, is_goal=True)]
        for stage in route.stages_of(self._feeder_frames(), self._roles):
            if stage.role is Role.BATCHES:
                places.append(_place(stage, Round.NEXT, standing, is_goal=False))
        wrappers = [
            {"function": function, "numbers": {ast.unparse(call): ("done", standing.batches_done)}}
            for found in self._wrappers.values()
            for function, call in found
            if standing.batches_done is not None
        ]
        return role, {"places": places, "passed": self.passed, "wrappers": wrappers}

    def _round_in(self, stage: Stage, here: Route, after_loop: bool, is_asked: bool) -> str:
        if here.is_replayed(stage, around_batches=after_loop):
            return Round.REPLAYED
        if stage is not here.target or after_loop:
            return Round.SAME
        if not is_asked or stage.role is Role.BATCHES:
            return Round.NEXT
        steps = self._step_route
        has_stepped = steps is not None and steps.target is not None and steps.target.loop is stage.loop
        return Round.NEXT if steps and has_stepped and here.comes_after(steps) else Round.SAME

    def _loop_just_left(self, here: Route) -> Stage | None:
        """For a `save()` below one of the script's own loops."""
        steps, depth = self._step_route, len(here.stages)
        if steps is None or len(steps.resumable) <= depth or not here.comes_after(steps):
            return None
        is_inside = all(
            mine.loop is theirs.loop for mine, theirs in zip(here.stages, steps.stages, strict=False)
        )
        return steps.resumable[depth] if is_inside else None

    def _after_the_loops(self, standing: Standing) -> list[Place]:
        """A longer run goes on in the last outermost loop."""
        outer = self._home.stages[0] if self._home else None
        if outer is None or outer.role is not Role.OWN or self._had_epochs:
            return []
        later = [
            loop
            for loop in outer.loop.function.loops
            if loop.node.lineno > outer.loop.node.lineno and loop.calls_guard("step")
            if loop.function.loops_at(loop.node.lineno)[0] is loop
            if loop.node.lineno < (outer.frame.f_lineno or 0) or standing.final
        ]
        last = dataclasses.replace(outer, loop=later[-1]) if later else outer
        if not (last.loop.is_while or last.loop.only_counts):
            return []
        goes_on = standing.final and standing.cut_short and not last.loop.is_while
        where = Round.SAME if goes_on else Round.NEXT if standing.final else Round.OVER
        return [_place(last, where, standing, is_goal=standing.final or not standing.after_loop)]

    def saving_line(self) -> tuple[str, int] | None:
        """Names the `guard.save()` that is being called, in a way that most edits leave alone."""
        for frame in self.stack()[-1:]:
            function = loops.function_of(frame.f_code)
            calls = [node for node in function.nodes if function.file.is_guards(node, "save")]
            return scopes.function_name(frame), sum(node.lineno <= frame.f_lineno for node in calls)  # type: ignore[attr-defined]
        return None


def _place(stage: Stage, where: str, standing: Standing, *, is_goal: bool) -> Place:
    done = standing.batches_done if stage.role is Role.BATCHES else None
    return {
        **stage.identity(),
        "round": where,
        "numbers": {} if where == Round.OVER else route.numbers_of(stage, done),
        "is_own": stage.role is Role.OWN,
        "is_epochs": stage.role is Role.EPOCHS,
        "is_goal": is_goal and stage.role is Role.OWN,
    }


def _takes_steps(frame: FrameType) -> bool:
    return any(loop.calls_guard("step") for loop in loops.function_of(frame.f_code).loops)


def _counts_around(batches: object, frame: FrameType) -> list[ast.Call]:
    """The calls on the current line that count these batches, or repeat them."""

    def takes_them(nodes: list[ast.expr]) -> bool:
        parts = (each for node in nodes for each in ast.walk(node))
        return any(
            source.last_name(each) == "batches" or source.value_of(each, frame) is batches for each in parts
        )

    function, found = loops.function_of(frame.f_code), []
    for call in function.counting_calls:
        if not source.spans(call, frame.f_lineno or 0):
            continue
        if source.last_name(call) != "zip":
            found += [call] if takes_them(call.args[:1]) else []
        elif takes_them(call.args):
            inner = (each for each in call.args if isinstance(each, ast.Call))
            found += [each for each in inner if source.last_name(each) in loops.RANGES]
    ends = Loop(ast.While(ast.Constant(True), [], []), function)
    return [
        call
        for call in found
        if isinstance(call, ast.Call) and not any(map(ends.follows_progress, loops.ends_of(call)))
    ]
