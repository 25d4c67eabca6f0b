"""A pass over one of the `counted_streams`, which resumes from the stream's state.

torch asks its workers in turn, and always begins with the first. So where we count the samples ourselves, we
save the position at the start of the newest round, and drop that round's batches on resume.

The state does not hold the workers' random generators, so each batch is seeded by its position, as for a
map-style dataset. It is given to the workers only when they start, so each pass has new workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from preempt._data import plain, rng, seeds, stored
from preempt._data.passes import Pass, PassContext
from preempt._data.rng import State
from preempt._torch import private_api as private


class _NumberedRequests:
    """What torch's iterator gets as its sampler: the stream's own requests, each with its position."""

    def __init__(self, requests: Iterable[Any], salt: int, start: int) -> None:
        self._requests, self._salt, self._start = requests, salt, start

    def __iter__(self) -> Iterator[Any]:
        for position, request in enumerate(self._requests, self._start):
            yield seeds.StreamRequest(request or (), self._salt, position)


class CountedPass(Pass):
    """The source is the loader's batches. `stream_state` is an earlier attempt's `next_stream_state()`."""

    def __init__(
        self, context: PassContext, number: int, start: int, saved: State | None, stream_state: Any
    ) -> None:
        super().__init__(context, number, start, saved)
        adapter = self._adapter
        assert adapter.counted is not None
        self._stream = adapter.counted
        self._batches: Iterator[Any] = iter(())
        self._first_position = 0  # That of the first batch which this attempt loads.
        self._seeds_from: State | None = None  # The random state in which the workers first got their seed.
        if saved and saved.get("start_state"):
            self._load_between_passes(saved["start_state"])
        elif stream_state is not None:
            self._load_between_passes(stream_state)
            adapter.epochs.repeat()
        self._start_state = self.next_stream_state()
        with self._opening(isolate=not adapter.workers), adapter.intercept(self._make_iterator):
            if saved and saved.get("stream_state") is not None:
                self._go_on(saved)
            else:
                self._iterate()
                if saved is not None and not self._replay(saved, "its dataset cannot tell this position"):
                    self._warn_of_difference("it gives other batches")

    def _load_between_passes(self, state: State) -> None:
        self._stream.load_between_passes(stored.decode(stored.COUNTED_STREAM, state))

    def _go_on(self, saved: State) -> None:
        if saved["stream_ended"]:
            self._load_between_passes(saved["stream_state"])
        else:
            self._stream.load(saved["stream_state"])
            self._first_position = self._start_of_round(self._start)
            self._seeds_from = saved["at_iter"]
            self._iterate()
            self._seeds_from = saved["at_first_item"]  # A generator makes torch's iterator only then.
            for _ in itertools.islice(self._batches, self._start - self._first_position):
                pass
        self._source.adopt(saved, self._start)

    def _start_of_round(self, position: int) -> int:
        workers = self._adapter.workers
        if self._stream.loader_counts or not workers:
            return position
        return (position - 1) // workers * workers

    def _iterate(self) -> None:
        adapter = self._adapter
        self._batches = iter(adapter.loader) if adapter.patched else adapter.iterate(self._owned)
        self._source.read_from(self._batches)

    def _make_iterator(self) -> Any:
        adapter = self._adapter
        fields: dict[str, Any] = {}
        if adapter.workers:
            requests = getattr(adapter.core, adapter.sampler_field)
            fields[adapter.sampler_field] = _NumberedRequests(requests, self._salt, self._first_position)
            fields |= {"worker_init_fn": seeds.CountedWorkerInit(adapter.core), "persistent_workers": False}
        copy = adapter.shallow_copy(**fields)
        if self._seeds_from is None:
            return adapter.start(copy, self._owned)
        with self._owned.fork_rng():
            rng.restore(self._seeds_from["rng"])
            return adapter.start(copy, self._owned)

    def draw(self) -> Any:
        if self._source.drawn > self._start:
            return self._source.draw()
        with self._adapter.intercept(self._make_iterator):
            return self._source.draw()

    def state_dict(self, position: int) -> State:
        if self._saved and self._saved.get("stream_state") is not None and position == self._start:
            return self._saved
        state = {**self._source.state_dict(), "start_state": self._start_state, "stream_state": None}
        handed_out = state["drawn"] - state["exhausted"]
        if not (0 < position == handed_out and self._knows_position()):
            return state
        if state["exhausted"] or self._was_last(position):
            return {**state, "stream_state": self.next_stream_state(), "stream_ended": True}
        try:
            own = self._stream.state_after(self._start_of_round(position))
        except plain.NotPlain as error:
            self._warn_of_state(error)
            return state
        return {**state, "stream_state": own, "stream_ended": False}

    def _knows_position(self) -> bool:
        """Whether the stream can be asked, and no loader around it holds back or drops batches."""
        adapter = self._adapter
        counts_are_true = self._stream.loader_counts or not adapter.custom
        return self._stream.tells_position and counts_are_true and not adapter.looks_ahead

    def _was_last(self, position: int) -> bool:
        """At the end of a pass the stream may count itself as in the next one already."""
        adapter = self._adapter
        if self._stream.loader_counts:
            return position == adapter.length()
        return bool(private.stream_has_ended(adapter.iterator if adapter.patched else self._batches))

    def next_stream_state(self) -> Any:
        try:
            return stored.encode(stored.COUNTED_STREAM, self._stream.between_passes())
        except plain.NotPlain as error:
            self._warn_of_state(error)
            return None

    def end(self) -> None:
        self._batches = iter(())
        super().end()
        if self._seeds_from is not None:
            self._stream.forget_position()
