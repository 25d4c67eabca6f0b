"""Leads a resumed script back into its own loops, which do not run over `guard.epochs` or `guard.batches`.

The script runs again from its top, and we trace its lines. At the head of each loop that was around the save,
it gets its variables back, and the loop's `range` or `enumerate` goes on from where it was. A training loop
that had ended before the save is made empty. Once the script has reached the innermost loop of the save, the
tracing stops.

The script may have been edited since the save, so loops are matched by their text and order, and never by
their line numbers.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from preempt._script.introspection import frames, scopes, source, syntax
from preempt._script.introspection.syntax import Loop
from preempt._script.loops import counts, exits, route
from preempt._script.loops.counts import SavedNumber, StandIn
from preempt._script.loops.notes import Place
from preempt._script.loops.position import Position
from preempt._script.loops.route import Round
from preempt._script.loops.tracing import Tracer

_CountsToMove = dict[ast.Call, tuple[SavedNumber | None, str]]
"""For each call that is to start later: how far it had counted, and the `Round` in which it goes on."""


class WayBack:
    """Traces a resumed script, from its creation until `stop` or `abandon`.

    `at_head` is called at the head of each loop that may train. Its argument is the loop's place, or None if
    we let the loop run as it is. `Notes` describes `places`, `passed` and `wrappers`.
    """

    def __init__(
        self,
        position: Position,
        at_head: Callable[[Place | None], None],
        places: list[Place],
        passed: list[Place],
        wrappers: list[Place],
    ) -> None:
        self._position = position
        self._at_head = at_head
        self._places = places
        self._passed = passed
        self._wrappers = wrappers
        self._entered: set[tuple[int, Loop]] = set()
        """The running loops, each with the id of its frame. A head runs in each round, but we act once."""
        self._stand_ins: list[StandIn] = []
        self._has_stopped = False
        self._tracer = Tracer(self._on_line, position.stack(), self._follows)

    def stop(self) -> None:
        """Stop tracing, because the script has arrived.

        A stand-in for the current line stays in place, and removes itself when it is called.
        """
        self._has_stopped = True
        self._tracer.stop()

    def abandon(self) -> None:
        """Stop tracing although the script has not arrived, and remove all stand-ins."""
        self.stop()
        self._remove_stand_ins(lambda _: True)

    def _follows(self, frame: FrameType) -> bool:
        """Whether to trace a frame that begins now."""
        if not frames.is_users(frame.f_globals):
            return False
        # A new frame may have the id of one that has returned. A generator's frame only goes on.
        if not frames.is_generator(frame):
            self._entered = {entry for entry in self._entered if entry[0] != id(frame)}
        name = scopes.function_name(frame)
        if any(place["function"] == name for place in (*self._places, *self._passed, *self._wrappers)):
            return True
        return any(loop.may_train for loop in syntax.function_of(frame).loops)

    def _on_line(self, frame: FrameType) -> None:
        """The script is about to run a line of this frame."""
        line = frames.line_of(frame)
        self._remove_stand_ins(lambda each: each.frame is frame and not source.spans(each.call, line))
        beginning = self._note_beginning_loops(frame, line)

        to_move = self._counts_to_move(frame, line, beginning)
        for loop in beginning:
            self._enter(loop, frame)
        if self._position.left_out in beginning:  # Entering the loop has shown that it must be empty.
            to_move = self._counts_to_move(frame, line, beginning)

        # The stand-ins come last. Restoring the variables would take one of them for a variable.
        for call, (saved, where) in to_move.items():
            if not any(each.call is call and each.is_in_place for each in self._stand_ins):
                change = functools.partial(counts.later_start, source.last_name(call), saved, where)
                self._stand_ins.append(StandIn(frame, call, change))

    def _note_beginning_loops(self, frame: FrameType, line: int) -> list[Loop]:
        """Update which of the frame's loops are running, and return those that begin on this line."""
        beginning = []
        for loop in syntax.function_of(frame).loops:
            if not loop.has(line):
                self._entered.discard((id(frame), loop))
            elif loop.head_has(line) and (id(frame), loop) not in self._entered:
                self._entered.add((id(frame), loop))
                beginning.append(loop)
        return beginning

    def _counts_to_move(self, frame: FrameType, line: int, beginning: list[Loop]) -> _CountsToMove:
        """The calls of `range`, `enumerate` and the like that this line makes, and that must start later."""
        found = self._wrappers_on(frame, line)
        for loop in syntax.function_of(frame).loops:
            is_beginning = loop in beginning
            if (id(frame), loop) in self._entered and not is_beginning:
                continue
            # The head of a loop may have several lines. A count may also be made on a line above its loop,
            # as in `bar = trange(n)`.
            in_head = source.calls([loop.head]) if is_beginning else []
            due = [count for count in loop.counts if count.call.lineno == line or count.call in in_head]
            if not due:
                continue
            place = self._place_of(loop, frame)
            if place is None or place["round"] == Round.REPLAYED:
                continue
            for count in due:
                saved = _saved_number(count.call, loop, place)
                # `itertools.count` has no end, so no arguments make it empty.
                must_be_empty = place["round"] == Round.OVER and count.kind != "count"
                if saved is not None or must_be_empty:
                    found[count.call] = saved, place["round"]
        return found

    def _wrappers_on(self, frame: FrameType, line: int) -> _CountsToMove:
        """The saved counts around `guard.batches` that this line makes outside the head of a loop."""
        found: _CountsToMove = {}
        for wrapper in self._wrappers:
            if wrapper["function"] != scopes.function_name(frame):
                continue
            for call in syntax.function_of(frame).calls:
                if call.lineno == line and ast.unparse(call) in wrapper["numbers"]:
                    found[call] = wrapper["numbers"][ast.unparse(call)], Round.NEXT
        return found

    def _enter(self, loop: Loop, frame: FrameType) -> None:
        """The script is at the head of this loop, before its first round."""
        place = self._place_of(loop, frame)
        if place is None or not place["is_own"] or place["round"] == Round.REPLAYED:
            # We need not lead the script into this loop. But it may be the first, and a baseline is due.
            if loop.may_train and not loop.is_the_guards:
                self._at_head(None)
            return
        self._at_head(place)

        # A `for` loop is moved by its counts. A `while` loop has none, so it may need a jump.
        if not loop.is_while:
            return
        if loop is self._position.left_out:
            exit_lines = exits.lines_that_leave(loop)
            if exit_lines:
                self._jump(exit_lines[0], frame)
        elif place["round"] == Round.SAME and not isinstance(loop.head, ast.Constant):
            # The script had passed the test of this `while`, which may have become false before the save.
            self._jump(loop.node.body[0].lineno, frame)

    def _jump(self, line: int, frame: FrameType) -> None:
        """Have the frame go on at another line, as a debugger's `jump` does, if Python allows that."""
        # Python lets only a traced frame jump, and our tracer has stopped if the script has just arrived.
        trace = frame.f_trace
        frame.f_trace = lambda *_: None
        with contextlib.suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of variables that have no value yet.
            frame.f_lineno = line  # type: ignore[misc]
        frame.f_trace = trace
        if frame.f_lineno == line and not self._has_stopped:
            self._on_line(frame)  # Python does not tell us of the line that we have jumped to.

    def _place_of(self, loop: Loop, frame: FrameType) -> Place | None:
        """Where in this loop the script is to go on. None means that the loop runs from its start."""
        if self._position.is_around_the_guard(loop, frame):
            return None
        if loop is self._position.left_out:
            return route.OVER

        stack = self._position.stack()
        calling_frames = stack[: stack.index(frame)] if frame in stack else []
        callers = route.caller_texts(calling_frames)
        for place in self._passed:
            if _is_place_of(place, loop, frame) and place["callers"] == callers:
                return route.OVER
        for place in self._places:
            if not _is_place_of(place, loop, frame):
                continue
            if place["is_own"] and _is_another_call(place["callers"], callers, calling_frames):
                # This call of the function comes before the one that was interrupted, so it had ended.
                if place["round"] == Round.REPLAYED:
                    return None
                return route.OVER
            return place

        # The checkpoint does not name this loop. If it trains, it must have ended before the save.
        if self._is_replayed(loop):
            return None
        if loop.can_skip_rounds and loop.calls_guard("step"):
            return route.OVER
        return None

    def _is_replayed(self, loop: Loop) -> bool:
        """Whether a loop that was not around the save must run again, so that the guard counts its passes."""
        if loop.calls_guard("epochs"):
            return True
        if not (loop.calls_guard("batches") and self._places):
            return False
        if any(place["is_epochs"] for place in self._places):
            return True
        here = self._position.route()
        return any(here.is_replayed(each, around_batches=True) for each in here.loops if each.loop is loop)

    def _remove_stand_ins(self, is_done: Callable[[StandIn], bool]) -> None:
        # The newest goes first, since it may have displaced an older stand-in for the same name.
        done = [stand_in for stand_in in self._stand_ins if is_done(stand_in)]
        for stand_in in reversed(done):
            stand_in.remove()
            self._stand_ins.remove(stand_in)


def _is_place_of(place: Place, loop: Loop, frame: FrameType) -> bool:
    """Whether a saved place names this loop. The script may have been edited since."""
    if place["function"] != scopes.function_name(frame):
        return False
    siblings = loop.function.loops
    with_same_text = [each for each in siblings if each.text == place["text"]]
    if len(with_same_text) == 1:
        return loop is with_same_text[0]
    if len(siblings) == place["of"]:  # No loop has been added or removed.
        return loop is siblings[place["number"]]
    candidates = with_same_text or siblings
    return [each for each in candidates if each.calls_guard("step")] == [loop]


def _is_another_call(saved: Any, now: Any, calling_frames: list[FrameType]) -> bool:
    """Whether the loop's function is called from another line than at the save.

    `saved` and `now` are from `route.caller_texts`. If the script no longer has the saved line, that line
    has been edited, and we take the current call for the saved one.
    """
    for (text, number), current, frame in zip(saved, now, calling_frames, strict=False):
        if (text, number) != current:
            return bool(source.of_frame(frame).lines.count(text) > number)
    return False


def _saved_number(call: ast.Call, loop: Loop, place: Place) -> SavedNumber | None:
    """How far this count in the loop's head had come at the save."""
    numbers: dict[str, SavedNumber] = place["numbers"]
    text = ast.unparse(call)
    if text in numbers:
        return numbers[text]
    if len(numbers) != len(loop.counts):
        return None
    # The arguments of the call have been edited, so we go by its position in the head.
    position = [count.call for count in loop.counts].index(call)
    return list(numbers.values())[position]
