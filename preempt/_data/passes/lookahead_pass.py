"""A pass over a stream behind one of Accelerate's loaders.

Such a loader loads the next batch before it hands out the current one, to learn whether that is the last. So
the stream is always one batch further than training, and its present state is of no use for a resume. We save
its state from just before the newest request instead.

To resume, we start the loader as in any pass and take its first batch, since the loader may need that one to
fill up its last. Then the stream below the loader gets the saved state, and we make one more request. That
request drops the batch which the loader holds, and loads the right one, just as the newest request did before
the stop.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from preempt._base.this_rank import rank_and_size
from preempt._data import plain
from preempt._data.loaders.parts import is_from
from preempt._data.passes.source import END
from preempt._data.passes.stream_pass import TORCHDATA, StreamPass
from preempt._data.rng import State
from preempt._torch import private_api as private

# A resume makes this many requests in any case. Up to this position, a replay costs no more.
_REQUESTS_TO_RESUME = 2


class _ReplaceableIterator:
    """The `DataLoader`'s iterator as Accelerate's loader sees it. We can put another iterator inside.

    Args:
        inner: The real iterator.
        start_over: Makes another one, in case `inner` has no batch at all. None if that is not to be tried.
    """

    def __init__(self, inner: Any, start_over: Callable[[], Any] | None) -> None:
        self.inner = inner
        self.has_ended = False
        self._start_over = start_over

    def __iter__(self) -> _ReplaceableIterator:
        return self

    def __next__(self) -> Any:
        start_over = self._start_over
        self._start_over = None  # It is only for the first request.
        batch = END if self.has_ended else next(self.inner, END)
        if batch is END and start_over is not None:
            self.inner = start_over()
            batch = next(self.inner, END)
        if batch is END:
            self.has_ended = True
            raise StopIteration
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class LookaheadPass(StreamPass):
    """A `StreamPass` that saves the stream's state from before the newest request."""

    # These have their defaults here, because the constructor of `StreamPass` already calls our methods.
    _replaceable: _ReplaceableIterator | None = None
    _before_request: State | None = None

    def _make_iterator(self) -> Any:
        iterator = super()._make_iterator()
        # A stream may take the end of the last pass for its position, and give no batch. Accelerate's loader
        # would fail on that. So we start the stream again below the loader, and not in `StreamPass.draw`.
        start_over = self._start_over if self._from_last_pass else None
        self._from_last_pass = False
        self._replaceable = _ReplaceableIterator(iterator, start_over)
        return self._replaceable

    def _start_over(self) -> Any:
        self._state_to_load = None
        return self._start_iterator()

    def draw(self) -> Any:
        source = self._source
        iterator = self._replaceable
        if source.drawn and iterator is not None and not source.has_ended:
            self._before_request = {
                "drawn": source.drawn,
                "stream_state": self._stream_state(),
                "stream_ended": iterator.has_ended or bool(private.stream_has_ended(iterator.inner)),
                "isolated_rng": source.isolated_rng and source.isolated_rng.state_dict(),
            }
        return super().draw()

    def state_dict(self, position: int) -> State:
        state = {**self._source.state_dict(), "stream_state": None}
        if self._start_state is not None:
            state["start_state"] = self._start_state
        before = self._before_request
        if before is None and self._saved:  # There was no request since the resume.
            before = self._saved.get("before_request")
        if not before or position <= _REQUESTS_TO_RESUME:
            return state
        if before["drawn"] + 1 == position == self._source.drawn:  # That request gave the newest batch.
            is_usable = before["stream_state"] is not None and self._is_complete(before["stream_state"])
            state["before_request"] = before if is_usable else None
        return state

    def state_for_replay(self) -> Any:
        # Every resume reads the first batch again, so it always needs the state in which the pass began.
        return self.next_stream_state()

    def _replay(self, saved: State, reason: str) -> bool:
        """Move to the start position, by the saved state if there is one, and else by a real replay.

        Behind a `DataLoaderDispatcher` this is a collective, so every rank must resume the pass.
        """
        before = saved.get("before_request")
        rank, size = rank_and_size()
        # Behind a dispatcher, only rank 0 reads the stream, and it sends each batch to the other ranks. All
        # ranks must make equally many requests, so rank 0 decides for all.
        is_dispatched = is_from(self._adapter.loader, "accelerate.", "DataLoaderDispatcher") and size > 1
        has_state = before is not None
        if is_dispatched:
            has_state = _broadcast_from_rank_0(has_state)
        if not has_state:
            return super()._replay(saved, reason)
        reads_the_stream = rank == 0 or not is_dispatched

        def skip(batches: Iterator[Any], _count: int) -> None:
            if before is not None and reads_the_stream:
                self._move_stream_to(before)
            next(batches, None)

        return self._source.replay(saved, self._start, skip)

    def _move_stream_to(self, before: State) -> None:
        """Put a new iterator below Accelerate's loader, which goes on from the state before the request."""
        iterator = self._replaceable
        assert iterator is not None
        # End the old iterator first, since a generator may put the stream back to its start as it ends.
        iterator.inner = iter(())
        self._adapter.close()

        self._state_to_load = plain.decode(before["stream_state"])
        self._mid_pass = True
        for stream in self._patched_streams:
            stream.begin_pass(resumed=True)
        if self._holder is not TORCHDATA:
            self._holder.load_state_dict(self._state_to_load)
        iterator.inner = self._start_iterator_with_first_seed()
        iterator.has_ended = before["stream_ended"]
        isolated = self._source.isolated_rng
        if isolated is not None and before["isolated_rng"]:
            isolated.load_state_dict(before["isolated_rng"])


def _broadcast_from_rank_0(flag: bool) -> bool:
    """Return rank 0's `flag` on every rank. This is a collective."""
    holder = [flag]
    importlib.import_module("accelerate.utils").broadcast_object_list(holder)
    return holder[0]
