"""Leads a resumed script back into its own loops: those that do not run over `guard.epochs` or `batches`.

The script runs again from its top, and we follow its lines. At the head of each loop that it had been in, it
gets its variables back, and its count goes on from where it was. A loop with steps that it had left already
is made empty. Once the script has come to the innermost loop, we stop following it.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt._script import counts, exits, frames, loops, route, scopes, source
from preempt._script.counts import StandIn
from preempt._script.loops import Loop
from preempt._script.notes import Place
from preempt._script.position import Position
from preempt._script.route import Round
from preempt._script.tracing import Tracer


class WayBack:
    """Making one begins to follow the script. `Notes` describes the last three arguments.

    `at_head` is called at the head of each loop that may train, with its place if we lead the script in.
    """

    def __init__(
        self,
        position: Position,
        at_head: Callable[[Place | None], None],
        places: list[Place],
        passed: list[Place],
        wrappers: list[Place],
    ) -> None:
        self._position, self._at_head = position, at_head
        self._places, self._passed, self._wrappers = places, passed, wrappers
        self._entered: set[tuple[int, Loop]] = set()
        self._stand_ins: list[StandIn] = []
        self._has_stopped = False
        self._tracer = Tracer(self._on_line, position.stack(), self._follows)

    def stop(self) -> None:
        """The script has arrived. A stand-in on the current line removes itself when it is called."""
        self._has_stopped = True
        self._tracer.stop()

    def abandon(self) -> None:
        self.stop()
        self._remove_stand_ins(lambda _: True)

    def _follows(self, frame: FrameType) -> bool:
        if not frames.is_users(frame.f_globals):
            return False
        function = loops.function_of(frame)
        name = scopes.function_name(frame)
        is_known = any(place["function"] == name for place in (*self._places, *self._passed, *self._wrappers))
        self._entered = {
            entry for entry in self._entered if entry[0] != id(frame) or frames.is_generator(frame)
        }
        return is_known or any(loop.may_train for loop in function.loops)

    def _on_line(self, frame: FrameType) -> None:
        line = frame.f_lineno or 0
        function = loops.function_of(frame)
        self._remove_stand_ins(lambda each: each.frame is frame and not source.spans(each.call, line))
        heads = []
        for loop in function.loops:
            if not loop.has(line):
                self._entered.discard((id(frame), loop))
            elif loop.head_has(line) and (id(frame), loop) not in self._entered:
                self._entered.add((id(frame), loop))
                heads.append(loop)
        due = self._changes_on(line, frame, heads)
        for loop in heads:
            self._enter(loop, frame)
        if self._position.left_out in heads:
            due = self._changes_on(line, frame, heads)
        # Only now: restoring the variables would take a stand-in for one of them.
        for call, change in due:
            if not any(each.call is call and each.is_in_place for each in self._stand_ins):
                self._stand_ins.append(StandIn(frame, call, change))

    def _changes_on(self, line: int, frame: FrameType, heads: list[Loop]) -> list[tuple[ast.Call, Any]]:
        """The counts that this line begins, each with the function that changes its arguments."""
        function, found = loops.function_of(frame), {}
        for wrapper in self._wrappers:
            if wrapper["function"] == scopes.function_name(frame):
                on_line = (node for node in function.nodes if getattr(node, "lineno", 0) == line)
                for call in (node for node in on_line if isinstance(node, ast.Call)):
                    if ast.unparse(call) in wrapper["numbers"]:
                        found[call] = wrapper["numbers"][ast.unparse(call)], Round.NEXT
        for loop in function.loops:
            is_running = (id(frame), loop) in self._entered and loop not in heads
            begins = [
                each for each in loop.counts if each.call.lineno == line or each.call in _in(heads, loop)
            ]
            place = self._place_of(loop, frame) if begins and not is_running else None
            if place is None or place["round"] == Round.REPLAYED:
                continue
            for count in begins:
                saved = _saved_number(count.call, loop, place)
                if saved is not None or (place["round"] == Round.OVER and count.kind != "count"):
                    found[count.call] = saved, place["round"]
        return [
            (call, functools.partial(counts.later_start, source.last_name(call), *how))
            for call, how in found.items()
        ]

    def _enter(self, loop: Loop, frame: FrameType) -> None:
        place = self._place_of(loop, frame)
        if place is None or not place["is_own"] or place["round"] == Round.REPLAYED:
            if loop.may_train and not loop.is_the_guards:
                self._at_head(None)
            return
        self._at_head(place)
        if loop.is_while and loop is self._position.left_out:
            for line in exits.lines_that_leave(loop)[:1]:
                self._jump(line, frame)
        elif loop.is_while and place["round"] == Round.SAME and not isinstance(loop.head, ast.Constant):
            # The script had passed the test of this `while`. By the save it may have become false.
            self._jump(loop.node.body[0].lineno, frame)

    def _jump(self, line: int, frame: FrameType) -> None:
        # Python lets only a traced frame jump, and the tracer has stopped if the script has arrived.
        trace, frame.f_trace = frame.f_trace, lambda *_: None
        with contextlib.suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of variables that have no value yet.
            frame.f_lineno = line  # type: ignore[misc]
        frame.f_trace = trace
        if frame.f_lineno == line and not self._has_stopped:
            self._on_line(frame)  # Python does not tell us of the line that we have jumped to.

    def _place_of(self, loop: Loop, frame: FrameType) -> Place | None:
        if self._position.is_around_the_guard(loop, frame):
            return None
        if loop is self._position.left_out:
            return route.OVER
        stack = self._position.stack()
        above = stack[: stack.index(frame)] if frame in stack else []
        callers = route.caller_texts(above)
        if any(_names(place, loop, frame) and place["callers"] == callers for place in self._passed):
            return route.OVER
        found = next((place for place in self._places if _names(place, loop, frame)), None)
        if found is not None and found["is_own"] and _is_another_call(found["callers"], callers, above):
            return None if found["round"] == Round.REPLAYED else route.OVER
        if found is not None:
            return found
        is_replayed = loop.calls_guard("epochs") or (loop.calls_guard("batches") and self._replays(loop))
        return route.OVER if loop.can_skip_rounds and loop.calls_guard("step") and not is_replayed else None

    def _replays(self, loop: Loop) -> bool:
        """Whether the guard counts the passes of this loop, which is not around the place of the save."""
        here = self._position.route()
        running = (each for each in here.loops if each.loop is loop and self._places)
        is_in_an_epoch = any(place["is_epochs"] for place in self._places)
        return is_in_an_epoch or any(here.is_replayed(each, around_batches=True) for each in running)

    def _remove_stand_ins(self, is_done: Callable[[StandIn], bool]) -> None:
        for stand_in in reversed([*filter(is_done, self._stand_ins)]):
            stand_in.remove()
            self._stand_ins.remove(stand_in)


def _in(heads: list[Loop], loop: Loop) -> list[ast.Call]:
    """The counts in the head of a loop that begins now. The head may have several lines."""
    return source.calls([loop.head]) if loop in heads else []


def _names(place: Place, loop: Loop, frame: FrameType) -> bool:
    """Whether a saved place is this loop, also in a script that has been edited."""
    if place["function"] != scopes.function_name(frame):
        return False
    siblings = loop.function.loops
    alike = [each for each in siblings if each.text == place["text"]]
    if len(alike) == 1:
        return loop is alike[0]
    if len(siblings) == place["of"]:
        return loop is siblings[place["number"]]
    with_steps = [each for each in alike or siblings if each.calls_guard("step")]
    return with_steps == [loop]


def _is_another_call(saved: Any, now: Any, above: list[FrameType]) -> bool:
    """Whether the loop's function was called from another line, which the script still has."""
    for (text, number), current, frame in zip(saved, now, above, strict=False):
        if (text, number) != current:
            return bool(source.read(source.filename_of(frame)).lines.count(text) > number)
    return False


def _saved_number(call: ast.Call, loop: Loop, place: Place) -> tuple[str, int] | None:
    numbers = place["numbers"]
    if ast.unparse(call) in numbers or len(numbers) != len(loop.counts):
        return numbers.get(ast.unparse(call))  # type: ignore[no-any-return]
    position = [count.call for count in loop.counts].index(call)  # Its arguments have been edited.
    return list(numbers.values())[position]  # type: ignore[no-any-return]
