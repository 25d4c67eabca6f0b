"""One pass over a loader, and the ways back into the middle of one.

A pass saves the random state in which it began. To resume, we go back to that state, start the pass again
and move to the saved position. Then we put the generators back, so that the script sees no draw. How we
move depends on the loader:

- `MapPass` runs only the sampler, so the skipped samples are never loaded.
- `StreamPass` loads the stream's own `state_dict` if it has one. If not, it replays the pass: it loads the
  batches again and drops them.
- `UnpatchedMapPass` replays a map-style loader whose iterator we may not, or cannot, make ourselves.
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

from preempt import _torch_private as private
from preempt._exact import plain, rng, seeds
from preempt._exact.loader_adapter import LoaderAdapter, is_stateful, is_torchdata
from preempt._exact.owned import OwnedState, is_stock
from preempt._exact.rng import State
from preempt._exact.source import END, Source, jump, read_past

_TORCHDATA = object()


@dataclass(frozen=True)
class PassContext:
    """What all passes over one loader share."""

    name: str
    adapter: LoaderAdapter
    owned: OwnedState
    rank: int
    prefetched: bool
    log_once: Callable[[int, str], None]  # Takes a level, and a sentence about this loader.


def begin_pass(context: PassContext, number: int, start: int, saved: State | None, stream_state: Any) -> Pass:
    """The right kind of pass for the loader. `stream_state` is the last pass's `next_stream_state()`."""
    adapter = context.adapter
    if adapter.streams or adapter.custom or not adapter.transparent:
        return StreamPass(context, number, start, saved, stream_state)
    return (MapPass if adapter.patched else UnpatchedMapPass)(context, number, start, saved)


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


class StreamPass(Pass):
    """Any other iterable. The source is its batches."""

    def __init__(
        self, context: PassContext, number: int, start: int, saved: State | None, stream_state: Any
    ) -> None:
        super().__init__(context, number, start, saved)
        adapter = self._adapter
        self._holder = self._find_state_holder()
        self._before_newest: State | None = None  # The state before the newest batch, if it is prefetched.
        self._has_iterator = False
        # The stream's state is from the middle of this pass, or from the end of the last one, or None.
        self._mid_pass = bool(saved and saved.get("stream_state") is not None and self._holder is not None)
        self._from_last_pass = stream_state is not None and not self._mid_pass
        self._state = plain.decode(saved["stream_state"] if saved and self._mid_pass else stream_state)
        listed = type(adapter.loader) in (list, tuple, range)
        in_workers = adapter.workers and adapter.transparent and not adapter.custom
        with self._opening(isolate=not (listed or in_workers)), adapter.intercept(self._make_iterator):
            if self._state is not None and self._holder is not None and self._holder is not _TORCHDATA:
                self._holder.load_state_dict(self._state)
                if self._from_last_pass:
                    adapter.set_epoch(adapter.epoch)  # The state may hold the last pass's epoch.
            self._iterate()
            if saved and self._mid_pass:
                self._source.adopt(saved, start)
            elif saved is not None:
                same = self._source.replay(saved, start, jump) if listed else self._replay(saved, self._why())
                if not same:
                    self._warn_of_difference("it gives other batches")

    def _iterate(self) -> None:
        adapter = self._adapter
        if adapter.patched:
            self._batches = iter(adapter.loader)
        else:
            self._batches = iter(()) if self._ended_before_stop else adapter.iterate(self._owned)
        self._source.read_from(self._batches)

    @property
    def _ended_before_stop(self) -> bool:
        """Whether the stream ran out as it filled a short last batch. Asked for more, it might start over."""
        return bool(self._mid_pass and self._saved and self._saved["stream_ended"])

    def _find_state_holder(self) -> Any:
        """What holds the position: an object with `state_dict`, `_TORCHDATA` for its iterator, or None."""
        adapter = self._adapter
        if adapter.looks_ahead or not adapter.streams:
            return None
        if adapter.core is None:
            return adapter.loader if is_stateful(adapter.loader) else None
        if adapter.custom:
            return None
        if is_stateful(adapter.dataset) and not adapter.workers and not is_torchdata(adapter.core):
            return adapter.dataset
        if not adapter.patched or not (is_torchdata(adapter.core) or is_stateful(adapter.dataset)):
            return None
        return _TORCHDATA if private.torchdata_loader() and private.TORCHDATA.available() else None

    def _why(self) -> str:
        """Why this pass is replayed."""
        adapter = self._adapter
        if not self._saved:
            return "the saved position cannot be used as it is"
        if adapter.looks_ahead or (adapter.core is not None and adapter.custom):
            return f"a {type(adapter.loader).__name__} does not tell where its dataset stands"
        if adapter.core is not None and is_stateful(adapter.dataset) and not adapter.patched:
            return "it is not patched to read the state of its dataset"
        if adapter.workers and is_stateful(adapter.dataset) and self._holder is None:
            return "its state is in the workers. Install torchdata to resume at once."
        return "it has no saved state. Give the dataset state_dict and load_state_dict to resume at once."

    def _make_iterator(self) -> Any:
        self._has_iterator = True
        if not (self._mid_pass and self._saved):
            return self._start_iterator()
        with self._owned.fork_rng():  # Under a wrapper this runs only at the first batch, after `_opening`.
            rng.restore(self._saved["at_iter"]["rng"])
            iterator = self._start_iterator()
        if self._ended_before_stop:
            private.end_stream(iterator)
        return iterator

    def _start_iterator(self) -> Any:
        adapter = self._adapter
        if self._holder is _TORCHDATA:
            return self._start_with_torchdata()
        if not adapter.persistent:
            return adapter.start(adapter.shallow_copy(), self._owned)
        # Reseed persistent workers for each pass. Their generators cannot be saved, and would otherwise go
        # on from where the last pass left them.
        copy = adapter.shallow_copy(worker_init_fn=seeds.WorkerInit(adapter.core))
        return adapter.start(copy, self._owned, message=seeds.ReseedMessage(self._salt))

    def _start_with_torchdata(self) -> Any:
        """Only a `StatefulDataLoader` can fetch the state from workers, so a plain loader is run as one."""
        adapter = self._adapter
        fields: dict[str, Any] = {"worker_init_fn": seeds.StatefulWorkerInit(adapter.core)}
        if not is_torchdata(adapter.core):
            fields |= {"kind": private.torchdata_loader(), "snapshot_every_n_steps": 1}
        copy = adapter.shallow_copy(start_state=self._state, **fields)
        if self._state is not None and not self._from_last_pass:
            return adapter.start_mid_pass(copy, self._owned)
        if self._from_last_pass and not adapter.persistent:
            with self._owned.fork_rng():  # Making an iterator hands the dataset its state.
                private.new_iterator(copy)
            adapter.set_epoch(adapter.epoch)
        return adapter.start(copy, self._owned)

    def draw(self) -> Any:
        source = self._source
        if self._context.prefetched and self._holder is not None and source.drawn and not source.ahead:
            self._before_newest = self._snapshot()
        if self._has_iterator or not self._adapter.patched:
            batch = source.draw()
        else:
            with self._adapter.intercept(self._make_iterator):
                batch = source.draw()
        if self._from_last_pass:
            self._from_last_pass = False
            if batch is END:  # The stream took the end of the last pass for its position. Start it again.
                self._state = None
                rng.restore(source.at_iter["rng"])
                isolate = source.isolated_rng is not None
                with self._opening(isolate=isolate), self._adapter.intercept(self._make_iterator):
                    self._iterate()
                    return self._source.draw()
        return batch

    def _stream_state(self) -> Any:
        iterator = self._adapter.iterator
        if self._holder is not _TORCHDATA:
            state = None if self._holder is None else self._holder.state_dict()
        elif iterator is None or not seeds.holds_position(state := iterator.state_dict()):
            return None
        try:
            return plain.encode(state)
        except plain.NotPlain as error:
            self._context.log_once(
                logging.WARNING,
                f"its state holds {error}, which a checkpoint cannot, so a resumed run will replay the "
                "epoch. Keep to dicts, lists, arrays, tensors, numbers and strings.",
            )
            return None

    def _snapshot(self) -> State:
        # A dataset's state is of use only if we can also tell whether the dataset has run out.
        adapter = self._adapter
        ended = private.stream_has_ended(adapter.iterator if adapter.patched else self._batches)
        usable = self._source.drawn and (adapter.patched or adapter.core is None or ended is not None)
        state = self._stream_state() if usable else None
        return {**self._source.state_dict(), "stream_state": state, "stream_ended": bool(ended)}

    def state_dict(self, position: int) -> State:
        if self._saved and self._saved.get("stream_state") is not None and position == self._start:
            return self._saved
        if position == self._source.drawn:
            return self._snapshot()
        state, earlier = self._source.state_dict(), self._before_newest
        if earlier is None or earlier["stream_state"] is None or position != earlier["drawn"]:
            return state
        if state["isolated_rng"]:
            state["isolated_rng"]["rng"] = earlier["isolated_rng"]["rng"]
        return {**state, "stream_state": earlier["stream_state"], "stream_ended": earlier["stream_ended"]}

    def next_stream_state(self) -> Any:
        return None if self._adapter.workers and not self._adapter.persistent else self._stream_state()

    def end(self) -> None:
        self._batches = iter(())
        super().end()
