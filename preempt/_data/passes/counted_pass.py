"""A pass over a stream of litdata or MosaicML, which resumes from the stream's state.

Such a stream must be told how many samples were used (see `counted_streams`). Either the package's own loader
counts them, or we do. torch asks its workers for batches in turn, and always begins with the first worker. So
where we count, we save the position at the start of the newest round of workers. A resume then loads the
batches of that round again, and drops them.

The stream's state does not hold the random generators of the workers. So each batch is seeded by its
position, as for a map-style dataset. Workers get the state only when they start, so each pass has new
workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from preempt._data import plain, rng, stored
from preempt._data.loaders import seeds
from preempt._data.passes.base_pass import Pass, PassContext, PassStart
from preempt._data.rng import State
from preempt._torch import private_api as private


class _NumberedRequests:
    """What torch's iterator gets in place of its sampler: the same requests, each with its position added."""

    def __init__(self, requests: Iterable[Any], salt: int, start: int) -> None:
        self._requests = requests
        self._salt = salt
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        for position, request in enumerate(self._requests, self._start):
            yield seeds.StreamRequest(request or (), self._salt, position)  # With no batch size it is None.


class CountedPass(Pass):
    """A pass whose source is the loader's batches.

    `stream_state` is the last pass's `next_stream_state()`, if that pass was in an earlier attempt.
    """

    def __init__(self, context: PassContext, start: PassStart, stream_state: Any) -> None:
        super().__init__(context, start)
        adapter = self._adapter
        assert adapter.counted is not None
        self._stream = adapter.counted
        self._batches: Iterator[Any] = iter(())
        self._first_position = 0  # The position of the first batch that this attempt loads.
        # If the stream has got a saved position: the snapshot in which the workers first got their seed.
        self._seeds_from: State | None = None

        saved = start.saved
        if saved and saved.get("start_state"):
            self._load_between_passes(saved["start_state"])
        elif stream_state is not None:
            self._load_between_passes(stream_state)
            adapter.epochs.repeat()
        self._start_state = self.next_stream_state()

        with self._opening(isolate=not adapter.workers), adapter.intercept(self._make_iterator):
            if saved and self._saved_stream_state() is not None:
                self._go_on_from_state(saved)
            else:
                self._start_from_the_top()

    def _load_between_passes(self, state: State) -> None:
        self._stream.load_between_passes(stored.decode(stored.COUNTED_STREAM, state))

    def _start_from_the_top(self) -> None:
        """Begin a new pass, or replay a saved one that has no state of the stream."""
        self._iterate()
        if self._saved is None:
            return
        is_same = self._replay(self._saved, "its dataset cannot tell this position")
        if not is_same:
            self._warn_of_difference("it gives other batches")

    def _go_on_from_state(self, saved: State) -> None:
        """Resume the pass from the stream's saved state."""
        if saved["stream_ended"]:  # No batch is left, and the state is the one for the next pass.
            self._load_between_passes(saved["stream_state"])
        else:
            self._stream.load(saved["stream_state"])
            self._first_position = self._start_of_round(self._start)
            self._seeds_from = saved["at_iter"]
            self._iterate()
            # If the loader's `__iter__` is a generator, torch's iterator is made only at the first batch.
            self._seeds_from = saved["at_first_item"]
            for _ in itertools.islice(self._batches, self._start - self._first_position):
                pass
        self._source.adopt(saved, self._start)

    def _start_of_round(self, position: int) -> int:
        """Return the position that the stream's state is saved for, if `position` batches are done."""
        workers = self._adapter.workers
        if self._stream.loader_counts or not workers:
            return position
        return (position - 1) // workers * workers

    def _iterate(self) -> None:
        """Call `iter()` on the loader, and have the source read from the result."""
        adapter = self._adapter
        self._batches = iter(adapter.loader) if adapter.is_patched else adapter.iterate(self._owned)
        self._source.read_from(self._batches)

    def _make_iterator(self) -> Any:
        """Make torch's iterator, with workers that seed each batch and that end with the pass."""
        adapter = self._adapter
        fields: dict[str, Any] = {}
        if adapter.workers:
            requests = getattr(adapter.dataloader, adapter.sampler_field)
            fields[adapter.sampler_field] = _NumberedRequests(requests, self._salt, self._first_position)
            fields["worker_init_fn"] = seeds.CountedWorkerInit(adapter.dataloader)
            fields["persistent_workers"] = False
        copy = adapter.shallow_copy(**fields)
        if self._seeds_from is None:
            return adapter.start(copy, self._owned)
        with self._owned.fork_rng():
            rng.restore(self._seeds_from["rng"])
            return adapter.start(copy, self._owned)

    def draw(self) -> Any:
        if self._source.drawn > self._start:
            return self._source.draw()
        # This is the first batch of this attempt, so the loader may make torch's iterator only now.
        with self._adapter.intercept(self._make_iterator):
            return self._source.draw()

    def state_dict(self, position: int) -> State:
        if self._saved and self._has_saved_stream_state_for(position):
            return self._saved
        # With no `stream_state`, a resume replays the pass from `start_state`.
        state = {**self._source.state_dict(), "start_state": self._start_state, "stream_state": None}
        # `drawn` also counts the request that found the end.
        handed_out = state["drawn"] - 1 if state["exhausted"] else state["drawn"]
        is_after_newest_batch = 0 < position == handed_out
        if not is_after_newest_batch or not self._knows_position():
            return state
        if state["exhausted"] or self._was_last_batch(position):
            return {**state, "stream_state": self.next_stream_state(), "stream_ended": True}
        try:
            stream_state = self._stream.state_after(self._start_of_round(position))
        except plain.NotPlain as error:
            self._warn_of_state(error)
            return state
        return {**state, "stream_state": stream_state, "stream_ended": False}

    def _knows_position(self) -> bool:
        """Return whether the stream can tell its position, and no loader holds back or drops its batches."""
        adapter = self._adapter
        if adapter.looks_ahead:
            return False
        if adapter.has_own_iter and not self._stream.loader_counts:
            return False  # We count the loader's batches, and those may not be the stream's.
        return self._stream.tells_position

    def _was_last_batch(self, position: int) -> bool:
        """Return whether the pass has no batch left. The stream may then count itself as in the next one."""
        adapter = self._adapter
        if self._stream.loader_counts:
            return position == adapter.length()
        iterator = adapter.iterator if adapter.is_patched else self._batches
        return bool(private.stream_has_ended(iterator))

    def next_stream_state(self) -> Any:
        try:
            return stored.encode(stored.COUNTED_STREAM, self._stream.between_passes())
        except plain.NotPlain as error:
            self._warn_of_state(error)
            return None

    def end(self) -> None:
        self._batches = iter(())
        super().end()
        if self._seeds_from is not None:  # The next pass must not start from the loaded position again.
            self._stream.forget_position()
