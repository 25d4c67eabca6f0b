"""Lets us act between two of the script's lines, in the way that a debugger does.

A `while` or a `range` loop never calls us at its head. So we set Python's trace function for a short time:
from `resume()` to the head of such a loop, and from a `guard.step()` to the end of the loop's body if there
is something to save. While training runs, nothing is traced.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from preempt._script import frames, loops
from preempt._script.position import Position
from preempt._script.route import RunningLoop
from preempt._torch import rank_device


def _nothing(_frame: FrameType, /) -> None:
    pass


class Tracer:
    """Calls `on_line(frame)` before each line of some frames, until `stop`. For one thread.

    Args:
        running: The frames to follow that are running already.
        follows: Says whether to follow a frame that begins later.
        on_return: Called when one of the frames ends.
    """

    def __init__(
        self,
        on_line: Callable[[FrameType], None],
        running: Iterable[FrameType],
        follows: Callable[[FrameType], bool] = lambda _: False,
        on_return: Callable[[FrameType], None] = _nothing,
    ) -> None:
        self._on_return = on_return
        self._on_line, self._follows, self._pid = on_line, follows, os.getpid()
        self._displaced = sys.gettrace()  # That of a debugger, or of a coverage tool.
        self._running = [(frame, frame.f_trace) for frame in running]
        self._is_active = True
        for frame, _ in self._running:
            frame.f_trace = self._on_event
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if not self._is_active:
            return
        self._is_active = False
        sys.settrace(self._displaced)
        for frame, displaced in self._running:
            frame.f_trace = displaced
        self._running, self._on_line, self._on_return = [], _nothing, _nothing  # They may hold frames.

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if os.getpid() != self._pid:  # A loader's worker has been forked meanwhile.
            self.stop()
        return self._on_event if self._is_active and self._follows(frame) else None

    def _on_event(self, frame: FrameType, event: str, _argument: Any) -> None:
        if event == "return" and self._is_active and not frames.is_generator(frame):
            self._on_return(frame)
        if event != "line" or not self._is_active:
            return
        if rank_device.is_capturing():
            return  # Our callers read the script's tensors, which would break the graph.
        try:
            self._on_line(frame)
        except BaseException:
            self.stop()
            raise
        finally:
            frames.prepare_end_of_trace(frame)


def at_next_head(around: list[RunningLoop], feeder: RunningLoop | None, then: Callable[[], None]) -> Tracer:
    """Call `then` when the script next comes to the head of one of these loops, unless it leaves them all.

    The outermost comes first. If a `feeder` gives the innermost its items, its head counts for that one's.
    """
    outermost = around[0]
    goals = around if feeder is None else [*around[:-1], feeder]

    def on_line(frame: FrameType) -> None:
        line = frame.f_lineno or 0
        if any(running.frame is frame and running.loop.head_has(line) for running in goals):
            tracer.stop()
            then()
        elif frame is outermost.frame and not outermost.loop.has(line):
            tracer.stop()

    def on_return(frame: FrameType) -> None:
        if frame is outermost.frame:
            tracer.stop()

    tracer = Tracer(on_line, {running.frame for running in (*around, *goals)}, on_return=on_return)
    return tracer


def at_first_own_loop(position: Position, then: Callable[[], None]) -> Tracer | None:
    """Call `then` at the head of the first loop that may train, unless that is one of the guard's."""

    def candidates(frame: FrameType) -> list[loops.Loop]:
        found = loops.function_of(frame).loops if frames.is_users(frame.f_globals) else ()
        return [each for each in found if each.may_train and not position.is_around_the_guard(each, frame)]

    def on_line(frame: FrameType) -> None:
        for loop in candidates(frame):
            if loop.head_has(frame.f_lineno or 0):
                tracer.stop()
                return None if loop.is_the_guards else then()
        return None

    stack = position.stack()
    ahead = [loop for frame in stack[-1:] for loop in candidates(frame) if loop.node.lineno > frame.f_lineno]
    if not position.has_source() or (ahead and ahead[0].is_the_guards):
        return None
    tracer = Tracer(on_line, stack, lambda frame: bool(candidates(frame)))
    return tracer
