"""Passes over a map-style `DataLoader`, which is the common case.

The order of such a pass comes from the sampler alone. So `MapPass` resumes by running only the sampler again,
and it never loads the skipped samples. For that, it gives torch's iterator a stand-in for the sampler, which
takes its indices from our `Source`. `UnpatchedMapPass` is the fallback if we may not, or cannot, make torch's
iterator ourselves. It has to load the skipped batches.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from preempt._data.loaders import seeds
from preempt._data.loaders.loader_adapter import is_stateful
from preempt._data.loaders.owned import is_standard_sampler
from preempt._data.passes.base_pass import Pass, PassContext, PassStart
from preempt._data.passes.source import END, jump
from preempt._data.rng import State


class MapPass(Pass):
    """A pass whose source is the sampler. torch's iterator draws its indices from that source."""

    def __init__(self, context: PassContext, start: PassStart) -> None:
        super().__init__(context, start)
        self._has_iterator = False  # Whether torch's iterator, and with it the source, has been made.
        self._must_seek = start.saved is not None
        with self._adapter.intercept(self._make_iterator):
            self._batches = iter(self._adapter.loader)

    def _make_iterator(self) -> Any:
        """Make torch's iterator, with our sampler and our `worker_init_fn`."""
        adapter = self._adapter
        self._has_iterator = True
        with self._opening(isolate=not is_standard_sampler(adapter.sampler)):
            sampler = _SamplerProxy(adapter.sampler, self._through_source)
            fields: dict[str, Any] = {adapter.sampler_field: sampler}
            copy = adapter.shallow_copy(worker_init_fn=seeds.MapWorkerInit(adapter.dataloader), **fields)
            iterator = adapter.start(copy, self._owned, sampler.without_indices)
            self._seek()
            loads_ahead = self._context.prefetched or adapter.looks_ahead
            if loads_ahead and not adapter.workers:
                seeds.seed_in_main_process(
                    iterator, adapter.dataloader, self._salt, self._start, self._source.ahead
                )
        return iterator

    def _through_source(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Have the source read the sampler's `indices`, and return what torch's iterator reads instead."""
        self._source.read_from(indices)
        return self._indices()

    def _indices(self) -> Iterator[Any]:
        """Yield the index or indices for each batch. A worker also gets what seeds the batch."""
        self._seek()  # With workers, torch asks for indices while it is still making the iterator.
        draw = self._source.draw
        position = self._start
        has_workers = self._adapter.workers > 0
        while (index := draw()) is not END:
            yield (index, self._salt, position) if has_workers else index
            position += 1

    def _seek(self) -> None:
        """Move the sampler to the start position, unless that is done."""
        if not self._must_seek:
            return
        self._must_seek = False
        is_same_order = self._source.replay(self._saved or {}, self._start, jump)
        if not is_same_order:
            self._warn_of_difference("its sampler gives another order")

    def draw(self) -> Any:
        if self._has_iterator:
            return next(self._batches, END)
        # The `__iter__` of Fabric's and Accelerate's loaders is a generator, which makes the iterator only
        # now.
        with self._adapter.intercept(self._make_iterator):
            return next(self._batches, END)

    def state_dict(self, position: int) -> State:
        if not self._has_iterator:
            return dict(self._saved or {})
        return super().state_dict(position)

    def note_changed_counters(self) -> None:
        if self._has_iterator:
            super().note_changed_counters()

    def end(self) -> None:
        self._batches = iter(())
        if self._has_iterator:
            super().end()


class _SamplerProxy:
    """What torch's iterator gets in place of the sampler. Iterating it gives `wrap(iter(sampler))`."""

    def __init__(self, sampler: Any, wrap: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._sampler = sampler
        self._wrap = wrap
        self._is_empty = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # torch calls this twice when it starts workers. A sampler that shuffles in its `__iter__` must see
        # both calls, so we make its iterator even if we will not use it.
        sampler = self._sampler
        indices = _SkippingBatchSampler(sampler) if type(sampler) is BatchSampler else iter(sampler)
        if self._is_empty:
            return iter(())
        if is_stateful(indices):
            return _StatefulIndices(self._wrap(indices), indices)
        return self._wrap(indices)

    @contextlib.contextmanager
    def without_indices(self) -> Iterator[None]:
        """Give no indices while the block runs, so that workers can start without loading anything."""
        self._is_empty = True
        try:
            yield
        finally:
            self._is_empty = False


class _SkippingBatchSampler:
    """Iterates as torch's `BatchSampler` does, but can also skip samples without putting them in batches."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler
        # torch's `BatchSampler` is a generator, so it starts its sampler only at the first request. So do we.
        self._samples: Iterator[Any] | None = None

    def __iter__(self) -> _SkippingBatchSampler:
        return self

    def __next__(self) -> list[Any]:
        if self._samples is None:
            self._samples = iter(self._sampler.sampler)
        batch = list(itertools.islice(self._samples, self._sampler.batch_size))
        smallest_size = self._sampler.batch_size if self._sampler.drop_last else 1
        if len(batch) < smallest_size:
            raise StopIteration
        return batch

    def preempt_jump(self, count: int) -> None:
        """Skip `count` batches. `source.jump` looks for a method of this name."""
        assert self._samples is not None
        jump(self._samples, count * self._sampler.batch_size)


class _StatefulIndices:
    """Our indices, with the state of the sampler's own iterator. torchdata's `state_dict()` asks for that."""

    def __init__(self, indices: Iterator[Any], stateful: Any) -> None:
        self._indices = indices
        self.state_dict = stateful.state_dict
        self.load_state_dict = stateful.load_state_dict

    def __iter__(self) -> _StatefulIndices:
        return self

    def __next__(self) -> Any:
        return next(self._indices)


class UnpatchedMapPass(Pass):
    """A pass that only iterates the loader. Its source is the loader's batches.

    It reads and writes the same state as a `MapPass`, so that either can resume the other. That state
    describes the sampler, which here runs out of our sight. So we leave out the parts that we cannot see.
    """

    def __init__(self, context: PassContext, start: PassStart) -> None:
        super().__init__(context, start)
        adapter = self._adapter
        self._is_wrapped = adapter.loader is not adapter.dataloader  # By Fabric or by Accelerate.
        with self._opening(isolate=not is_standard_sampler(adapter.sampler)):
            self._source.read_from(adapter.iterate(self._owned))
            if start.saved is not None:
                self._replay(self._as_state_of_batches(start.saved), "it is not patched to skip samples")

    def _as_state_of_batches(self, saved: State) -> State:
        """Adapt a state that a `MapPass` may have saved, so that our source can replay it."""
        # A `MapPass` also counts the indices that workers or a wrapper had taken ahead of training.
        most_drawn = self._start + 1 if self._context.prefetched else self._start
        drawn = min(saved.get("drawn", 0), most_drawn)
        exhausted = saved.get("exhausted", False) and drawn == saved["drawn"]
        return self._without_what_differs(saved) | {"drawn": drawn, "exhausted": exhausted}

    def _without_what_differs(self, state: State) -> State:
        """Leave out the entries whose meaning depends on whether a source has indices or batches."""
        state = {**state, "first_batch_digest": None}
        if self._adapter.workers or self._is_wrapped:
            # With workers, the first index is taken inside `iter()`. A wrapper calls `iter()` only at its
            # first batch. Either way nothing comes between the two, so the sampler needs no second snapshot.
            state["at_first_item"] = None
        return state

    def state_dict(self, position: int) -> State:
        state = super().state_dict(position)
        if self._is_wrapped and state["at_first_item"]:
            state["at_iter"] = state["at_first_item"]  # Only then did the wrapper start the sampler.
        return self._without_what_differs(state)
