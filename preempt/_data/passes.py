"""One pass over a loader, and the ways back into the middle of one.

A pass saves the random state in which it began. To resume, we go back to that state, start the pass again
and move to the saved position. Then we put the generators back, so that the script sees no draw. How we
move depends on the loader:

- `MapPass` runs only the sampler, so the skipped samples are never loaded.
- `UnpatchedMapPass` replays a map-style loader whose iterator we may not, or cannot, make ourselves.
- `counted_pass` has the one for streams that are told how many samples were used.
- `wrapped_pass` has the one for an iterable with a `DataLoader` inside.
- `stream_pass` has the one for all other iterables.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler

from preempt._data import plain, seeds
from preempt._data.loader_adapter import LoaderAdapter, is_stateful
from preempt._data.owned import OwnedState, is_stock
from preempt._data.rng import State
from preempt._data.source import END, Source, jump, read_past


@dataclass(frozen=True)
class PassContext:
    """What all passes over one loader share."""

    name: str
    adapter: LoaderAdapter
    owned: OwnedState
    rank: int
    prefetched: bool
    log_once: Callable[[int, str], None]  # Takes a level, and a sentence about this loader.
    is_lasting: Callable[[object], bool]  # Whether the script keeps this object from one epoch to the next.


class Pass:
    """Yields a loader's batches from `start` on.

    `saved` is a `state_dict()` from `start`; or empty, to get there without one; or None for a new pass.
    """

    def __init__(self, context: PassContext, number: int, start: int, saved: State | None) -> None:
        self._context, self._adapter, self._owned = context, context.adapter, context.owned
        self._start, self._saved = start, saved
        self._salt = hash((number, context.rank))  # Gives each pass and rank its own seeds.
        self._source: Source

    def draw(self) -> Any:
        """The next batch, or `END`."""
        return self._source.draw()

    def state_dict(self, position: int) -> State:
        return self._source.state_dict()

    def next_stream_state(self) -> Any:
        """The state in which a stream will begin its next pass."""
        return None

    def state_for_replay(self) -> Any:
        """`next_stream_state()`, if a resume will have to replay the next pass from it."""
        return None

    def watch_counters(self) -> None:
        """Have the counters saved that this pass has changed."""
        self._owned.save_counters_changed_since(self._source.at_iter)

    def end(self) -> None:
        self._source.close()
        if self._adapter.workers and not self._adapter.persistent:
            self._adapter.close()

    @contextlib.contextmanager
    def _opening(self, *, isolate: bool) -> Iterator[None]:
        """Make the source, in the random state in which this pass first began."""
        with contextlib.nullcontext() if self._saved is None else self._owned.fork_rng():
            if self._saved:
                self._owned.rewind(self._saved["at_iter"])
            self._source = Source(self._owned, isolate=isolate)
            yield

    def _replay(self, saved: State, reason: str) -> bool:
        """Load and drop the batches before the start. Returns whether they came as before the stop."""
        context = self._context
        if self._start:
            context.log_once(logging.INFO, f"replaying {self._start} batches, as {reason}")
        skip = functools.partial(read_past, context.name, show=not context.rank)
        return self._source.replay(saved, self._start, skip)

    def _warn_of_state(self, error: plain.NotPlain) -> None:
        self._context.log_once(
            logging.WARNING,
            f"its state holds {error}, which a checkpoint cannot, so a resumed run will replay the "
            "epoch. Keep to dicts, lists, arrays, tensors, numbers and strings.",
        )

    def _warn_of_difference(self, what: str) -> None:
        self._context.log_once(
            logging.WARNING,
            f"{what} than before the stop, so samples may repeat or be missed in this epoch, and the run is "
            "not bit-exact. Draw from the global generators, or from one that it keeps as an attribute.",
        )


class _SkippingBatchSampler:
    """A `BatchSampler`'s iterator that can skip samples without putting them in batches."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler
        self._samples: Iterator[Any] | None = None

    def __iter__(self) -> _SkippingBatchSampler:
        return self

    def __next__(self) -> list[Any]:
        if self._samples is None:
            self._samples = iter(self._sampler.sampler)
        batch = list(itertools.islice(self._samples, self._sampler.batch_size))
        if len(batch) < (self._sampler.batch_size if self._sampler.drop_last else 1):
            raise StopIteration
        return batch

    def preempt_jump(self, count: int) -> None:
        assert self._samples is not None
        jump(self._samples, count * self._sampler.batch_size)


class _StatefulIndices:
    """Our indices with the state of the sampler's iterator, which torchdata's `state_dict()` asks for."""

    def __init__(self, indices: Iterator[Any], stateful: Any) -> None:
        self._indices = indices
        self.state_dict, self.load_state_dict = stateful.state_dict, stateful.load_state_dict

    def __iter__(self) -> _StatefulIndices:
        return self

    def __next__(self) -> Any:
        return next(self._indices)


class _SamplerProxy:
    """What torch's iterator gets as its sampler. It yields `wrap(iter(sampler))`."""

    def __init__(self, sampler: Any, wrap: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._sampler, self._wrap = sampler, wrap
        self._empty = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # torch calls this twice when it starts workers. A sampler that shuffles here must see both calls.
        sampler = self._sampler
        items = _SkippingBatchSampler(sampler) if type(sampler) is BatchSampler else iter(sampler)
        if self._empty:
            return iter(())
        return _StatefulIndices(self._wrap(items), items) if is_stateful(items) else self._wrap(items)

    @contextlib.contextmanager
    def without_indices(self) -> Iterator[None]:
        self._empty = True
        try:
            yield
        finally:
            self._empty = False


class MapPass(Pass):
    """A map-style `DataLoader`. The source is its sampler, and torch's iterator draws from that."""

    def __init__(self, context: PassContext, number: int, start: int, saved: State | None) -> None:
        super().__init__(context, number, start, saved)
        self._has_iterator, self._must_seek = False, saved is not None
        with self._adapter.intercept(self._make_iterator):
            self._batches = iter(self._adapter.loader)

    def _make_iterator(self) -> Any:
        adapter, self._has_iterator = self._adapter, True
        with self._opening(isolate=not is_stock(adapter.sampler)):
            sampler = _SamplerProxy(adapter.sampler, self._through_source)
            fields: dict[str, Any] = {adapter.sampler_field: sampler}
            copy = adapter.shallow_copy(worker_init_fn=seeds.MapWorkerInit(adapter.core), **fields)
            iterator = adapter.start(copy, self._owned, sampler.without_indices)
            self._seek()
            if not adapter.workers and (self._context.prefetched or adapter.looks_ahead):
                seeds.seed_in_main_process(
                    iterator, adapter.core, self._salt, self._start, self._source.ahead
                )
        return iterator

    def _through_source(self, items: Iterator[Any]) -> Iterator[Any]:
        self._source.read_from(items)
        return self._indices()

    def _indices(self) -> Iterator[Any]:
        self._seek()  # With workers, torch asks for indices while it is still making the iterator.
        draw, position, to_workers = self._source.draw, self._start, self._adapter.workers
        while (index := draw()) is not END:
            yield (index, self._salt, position) if to_workers else index
            position += 1

    def _seek(self) -> None:
        if self._must_seek:
            self._must_seek = False
            if not self._source.replay(self._saved or {}, self._start, jump):
                self._warn_of_difference("its sampler gives another order")

    def draw(self) -> Any:
        if self._has_iterator:
            return next(self._batches, END)
        # A wrapper's `__iter__` is a generator, which makes the iterator only now.
        with self._adapter.intercept(self._make_iterator):
            return next(self._batches, END)

    def state_dict(self, position: int) -> State:
        return super().state_dict(position) if self._has_iterator else dict(self._saved or {})

    def watch_counters(self) -> None:
        if self._has_iterator:
            super().watch_counters()

    def end(self) -> None:
        self._batches = iter(())
        if self._has_iterator:
            super().end()


class UnpatchedMapPass(Pass):
    """A map-style `DataLoader` that is only iterated. The source is its batches.

    It reads and writes the state of a `MapPass`, so that either can resume the other. That state describes
    the sampler, which here runs out of our sight, so the parts that we cannot see are left out.
    """

    def __init__(self, context: PassContext, number: int, start: int, saved: State | None) -> None:
        super().__init__(context, number, start, saved)
        adapter = self._adapter
        self._wrapped = adapter.loader is not adapter.core
        with self._opening(isolate=not is_stock(adapter.sampler)):
            self._source.read_from(adapter.iterate(self._owned))
            if saved is not None:
                # A `MapPass` also counts the indices that workers or a wrapper took ahead of training.
                drawn = min(saved.get("drawn", 0), start + context.prefetched)
                exhausted = saved.get("exhausted", False) and drawn == saved["drawn"]
                state = self._of_sampler(saved) | {"drawn": drawn, "exhausted": exhausted}
                self._replay(state, "it is not patched to skip samples")

    def _of_sampler(self, state: State) -> State:
        # Workers take their first index inside `iter()`, and a wrapper calls `iter()` at its first batch.
        # Either way nothing comes between the two, so the sampler needs no second snapshot.
        together = self._adapter.workers or self._wrapped
        return {**state, "first_batch_digest": None, **({"at_first_item": None} if together else {})}

    def state_dict(self, position: int) -> State:
        state = super().state_dict(position)
        if self._wrapped:
            state["at_iter"] = state["at_first_item"] or state["at_iter"]
        return self._of_sampler(state)
