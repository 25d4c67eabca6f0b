"""A pass over a stream behind one of Accelerate's loaders, which holds the next batch while it gives one.

So the stream is always a batch further than training, and we save its state from just before the newest
request. To resume, the loader is started as in any pass and gives its first batch, which it may need to fill
up its last. Then the stream below it gets the saved state, and one more request drops the batch in hand and
loads the right one, just as the newest request did before the stop.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from preempt._base.this_rank import rank_and_size
from preempt._data import plain, rng
from preempt._data.parts import is_from
from preempt._data.rng import State
from preempt._data.source import END
from preempt._data.stream_pass import TORCHDATA, StreamPass
from preempt._torch import private_api as private

_REQUESTS_TO_RESUME = 2


class _Switch:
    """The `DataLoader`'s iterator, as the loader around it sees it. We can put another in its place."""

    def __init__(self, inner: Any, start_over: Any) -> None:
        self.inner, self.has_ended, self._start_over = inner, False, start_over

    def __iter__(self) -> _Switch:
        return self

    def __next__(self) -> Any:
        start_over, self._start_over = self._start_over, None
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
    _switch: _Switch | None = None
    _before_request: State | None = None

    def _make_iterator(self) -> Any:
        # The loader would fail on a stream that took the end of the last pass for its position.
        iterator = super()._make_iterator()
        self._switch = _Switch(iterator, self._start_over if self._from_last_pass else None)
        self._from_last_pass = False
        return self._switch

    def _start_over(self) -> Any:
        self._state = None
        return self._start_iterator()

    def draw(self) -> Any:
        source = self._source
        if source.drawn and self._switch is not None and not source.has_ended:
            self._before_request = {
                "drawn": source.drawn,
                "stream_state": self._stream_state(),
                "stream_ended": self._switch.has_ended or bool(private.stream_has_ended(self._switch.inner)),
                "isolated_rng": source.isolated_rng and source.isolated_rng.state_dict(),
            }
        return super().draw()

    def state_dict(self, position: int) -> State:
        state = {**self._source.state_dict(), "stream_state": None}
        if self._start_state is not None:
            state["start_state"] = self._start_state
        before = self._before_request or (self._saved or {}).get("before_request")
        if (
            before
            and before["drawn"] + 1 == position == self._source.drawn
            and position > _REQUESTS_TO_RESUME
        ):
            is_usable = before["stream_state"] is not None and self._is_whole(before["stream_state"])
            state["before_request"] = before if is_usable else None
        return state

    def state_for_replay(self) -> Any:
        return self.next_stream_state()

    def _replay(self, saved: State, reason: str) -> bool:
        before = saved.get("before_request")
        rank, size = rank_and_size()
        dispatches = is_from(self._adapter.loader, "accelerate.", "DataLoaderDispatcher") and size > 1
        jumps = [before is not None]
        if dispatches:  # Rank 0 alone reads the stream, and each request is a collective.
            importlib.import_module("accelerate.utils").broadcast_object_list(jumps)
        if not jumps[0]:
            return super()._replay(saved, reason)

        def skip(items: Iterator[Any], _count: int) -> None:
            if before is not None and not (dispatches and rank):
                self._move_to(before)
            next(items, None)

        return self._source.replay(saved, self._start, skip)

    def _move_to(self, before: State) -> None:
        switch, isolated = self._switch, self._source.isolated_rng
        assert switch is not None and self._saved
        switch.inner = iter(())
        self._adapter.close()  # First: a generator may put the stream back to its start as it ends.
        self._state, self._mid_pass = plain.decode(before["stream_state"]), True
        for stream in self._followed:
            stream.begin_pass(resumed=True)
        if self._holder is not TORCHDATA:
            self._holder.load_state_dict(self._state)
        with self._owned.fork_rng():
            rng.restore(self._saved["at_iter"]["rng"])
            switch.inner, switch.has_ended = self._start_iterator(), before["stream_ended"]
        if isolated is not None and before["isolated_rng"]:
            isolated.load_state_dict(before["isolated_rng"])
