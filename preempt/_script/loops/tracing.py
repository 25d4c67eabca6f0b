"""Lets us act between two of the script's lines, in the way that a debugger does.

A `while` loop or a `range` loop never calls us at its head. So we set Python's trace function for a short
time: from `resume()` to the head of such a loop, and from a `guard.step()` to the end of the loop's body if
there is something to save. Tracing is slow, so nothing is traced during ordinary training.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from preempt._script.introspection import frames, syntax
from preempt._script.loops.position import Position
from preempt._script.loops.route import RunningLoop
from preempt._torch import rank_device


def _do_nothing(_frame: FrameType, /) -> None:
    pass


class Tracer:
    """Traces some frames of the current thread, from its creation until `stop`.

    Args:
        on_line: Called before each line of those frames.
        running: The frames to follow that are running already.
        follows: Says whether to follow a frame that begins later.
        on_return: Called when one of the frames ends.
    """

    def __init__(
        self,
        on_line: Callable[[FrameType], None],
        running: Iterable[FrameType],
        follows: Callable[[FrameType], bool] = lambda _: False,
        on_return: Callable[[FrameType], None] = _do_nothing,
    ) -> None:
        self._on_line = on_line
        self._on_return = on_return
        self._follows = follows
        self._pid = os.getpid()
        # A debugger or a coverage tool may be tracing too. It gets its functions back in `stop`.
        self._displaced = sys.gettrace()
        self._running = [(frame, frame.f_trace) for frame in running]
        self._is_active = True
        for frame, _ in self._running:
            frame.f_trace = self._on_event
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """Put back the trace functions that were set before. A second call does nothing."""
        if not self._is_active:
            return
        self._is_active = False
        sys.settrace(self._displaced)
        for frame, displaced in self._running:
            frame.f_trace = displaced
        # The callbacks may hold frames, and with them the script's tensors.
        self._running = []
        self._on_line = _do_nothing
        self._on_return = _do_nothing

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        """Python calls this for each new frame. The result is the trace function for that frame."""
        if os.getpid() != self._pid:  # We are in a loader's worker, which was forked during the tracing.
            self.stop()
        if self._is_active and self._follows(frame):
            return self._on_event
        return None

    def _on_event(self, frame: FrameType, event: str, _argument: Any) -> None:
        """Python calls this for each line of a frame that we follow, and when the frame returns."""
        if not self._is_active:
            return
        if event == "return" and not frames.is_generator(frame):  # A `yield` gives this event too.
            self._on_return(frame)
        if event != "line":
            return
        if rank_device.is_capturing():
            return  # Our callers read the script's tensors, which would break the capture of a CUDA graph.
        try:
            self._on_line(frame)
        except BaseException:
            self.stop()
            raise
        finally:
            frames.prepare_end_of_trace(frame)


def at_next_head(around: list[RunningLoop], feeder: RunningLoop | None, then: Callable[[], None]) -> Tracer:
    """Call `then` when the script next comes to the head of one of the loops `around`.

    The outermost loop comes first in `around`. If the script leaves that loop, `then` is not called.

    A `feeder` is the loop of a generator that passes the batches on to the innermost loop. We then wait for
    the feeder's head in place of the innermost loop's, so that the lines below its `yield` have run too.
    """
    outermost = around[0]
    goals = around if feeder is None else [*around[:-1], feeder]

    def on_line(frame: FrameType) -> None:
        line = frames.line_of(frame)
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
    """Call `then` at the head of the first loop that may train, unless that is one of the guard's loops.

    The guard's loops call us by themselves. Returns None if nothing is traced, because the source shows that
    one of them comes first, or because there is no source.
    """

    def training_loops(frame: FrameType) -> list[syntax.Loop]:
        if not frames.is_users(frame.f_globals):
            return []
        loops = syntax.function_of(frame).loops
        return [loop for loop in loops if loop.may_train and not position.is_around_the_guard(loop, frame)]

    def on_line(frame: FrameType) -> None:
        for loop in training_loops(frame):
            if loop.head_has(frames.line_of(frame)):
                tracer.stop()
                if not loop.is_the_guards:
                    then()
                return

    if not position.has_source():
        return None
    stack = position.stack()
    caller = stack[-1]
    ahead = [loop for loop in training_loops(caller) if loop.node.lineno > caller.f_lineno]
    if ahead and ahead[0].is_the_guards:
        return None
    tracer = Tracer(on_line, stack, lambda frame: bool(training_loops(frame)))
    return tracer
