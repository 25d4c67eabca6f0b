"""A pass over a stream, or over any other iterable whose indices we cannot reach.

To resume, we load the stream's own `state_dict` if it has one that is whole. If not, we replay the pass: we
load the batches again and drop them. A stream with a state then first gets the one in which the pass began.
"""

from __future__ import annotations

import logging
from typing import Any

from preempt._base.this_rank import rank_and_size
from preempt._data import datasets_streams, plain, rng, seeds
from preempt._data.loader_adapter import LoaderAdapter, is_stateful, is_torchdata
from preempt._data.passes import Pass, PassContext
from preempt._data.rng import State
from preempt._data.source import END, jump
from preempt._torch import private_api as private

TORCHDATA = object()
_LOSSY = "the state of a `datasets` stream leaves out its shuffle buffer"


def find_state_holder(adapter: LoaderAdapter) -> Any:
    """What holds the position: an object with `state_dict`, `TORCHDATA` for its iterator, or None."""
    if not adapter.streams or (adapter.looks_ahead and not adapter.patched):
        return None
    if adapter.core is None:
        return adapter.loader if is_stateful(adapter.loader) else None
    if adapter.custom:
        # With workers its state would lack their random generators, which only a replay brings back.
        has_whole_state = is_stateful(adapter.core) and not adapter.workers and not is_torchdata(adapter.core)
        return adapter.core if has_whole_state else None
    if is_stateful(adapter.dataset) and not adapter.workers and not is_torchdata(adapter.core):
        return adapter.dataset
    if not adapter.patched or not (is_torchdata(adapter.core) or is_stateful(adapter.dataset)):
        return None
    return TORCHDATA if private.torchdata_loader() and private.TORCHDATA.available() else None


class StreamPass(Pass):
    """The source is the loader's batches.

    Args:
        stream_state: The last pass's `next_stream_state()`, if that pass was in an earlier attempt.
        previous: Its `state_for_replay()`, if it was in this one.
    """

    def __init__(
        self,
        context: PassContext,
        number: int,
        start: int,
        saved: State | None,
        stream_state: Any,
        previous: Any,
    ) -> None:
        super().__init__(context, number, start, saved)
        adapter = self._adapter
        self._holder = find_state_holder(adapter)
        self._before_newest: State | None = None  # The state before the newest batch, if it is prefetched.
        self._has_iterator = False
        self._streams = [] if self._holder is None else datasets_streams.find(adapter.stream)
        own_state = saved.get("stream_state") if saved and self._holder is not None else None
        self._mid_pass = own_state is not None and self._is_whole(own_state)
        if saved and not self._mid_pass:
            stream_state = saved.get("start_state")
        self._start_state = previous if stream_state is None else stream_state
        self._from_last_pass = stream_state is not None and not self._mid_pass
        # The state to load is from the middle of this pass, or from the end of the last one, or None.
        restarts = self._from_last_pass and not datasets_streams.goes_on(adapter.stream)
        state = own_state if self._mid_pass else stream_state
        self._state = plain.decode(datasets_streams.rewound(state) if restarts else state)
        self._followed = (
            datasets_streams.follow(adapter.stream) if self._streams and not adapter.workers else []
        )
        for stream in self._followed:
            stream.begin_pass(resumed=self._mid_pass)
        if saved is None and any(map(datasets_streams.is_lossy, self._streams)):
            context.log_once(logging.INFO, f"a resumed run may have to read the epoch again, as {_LOSSY}")
        listed = type(adapter.loader) in (list, tuple, range)
        in_workers = adapter.workers and adapter.transparent and not adapter.custom
        with self._opening(isolate=not (listed or in_workers)), adapter.intercept(self._make_iterator):
            if self._state is not None and self._holder is not None and self._holder is not TORCHDATA:
                self._holder.load_state_dict(self._state)
                if self._from_last_pass:
                    adapter.epochs.repeat()
                for stream in self._followed if restarts else ():
                    stream.drop_loaded_state()  # `rewound` cannot see into a pickled state.
            self._iterate()
            if saved and self._mid_pass:
                self._source.adopt(saved, start)
            elif saved is not None:
                same = self._source.replay(saved, start, jump) if listed else self._replay(saved, self._why())
                if not same:
                    self._warn_of_difference("it gives other batches")
            counters = {} if saved is None else self._owned.unsaved_counters()
        if counters:
            self._owned.restore(counters)  # The checkpoint lacks them, so they stay as the replay left them.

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

    def _is_whole(self, state: Any) -> bool:
        return datasets_streams.is_whole(state, self._streams)

    def _why(self) -> str:
        """Why this pass is replayed."""
        adapter = self._adapter
        if not self._saved:
            return "the saved position cannot be used as it is"
        if "start_state" in self._saved or not self._is_whole(self._saved.get("stream_state")):
            return _LOSSY if self._streams else f"{_LOSSY}, and we cannot see whether this one has any"
        if adapter.looks_ahead and self._holder is not None:
            return "the checkpoint has no state of its dataset for this place"
        if (adapter.looks_ahead and not adapter.patched) or (adapter.core is not None and adapter.custom):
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
        if self._holder is TORCHDATA:
            return self._start_with_torchdata()
        if not adapter.persistent:
            return adapter.start(adapter.shallow_copy(), self._owned)
        # Reseed persistent workers for each pass. Their generators cannot be saved, and would otherwise go
        # on from where the last pass left them.
        first = adapter.worker_start_state
        has_old_seeds = first is not None and not first.get("seeds_stay_alike")
        init = seeds.StreamWorkerInit(adapter.core, rank_and_size()[1], has_old_seeds=has_old_seeds)
        return self._start_or_restart(adapter.shallow_copy(worker_init_fn=init))

    def _start_or_restart(self, copy: Any) -> Any:
        message = seeds.NewPassMessage(self._salt, self._adapter.passes_of_workers)
        return self._adapter.start(copy, self._owned, message=message)

    def _start_with_torchdata(self) -> Any:
        """Only a `StatefulDataLoader` can fetch the state from workers, so a plain loader is run as one."""
        adapter = self._adapter
        init = seeds.StatefulWorkerInit(adapter.core, from_last_pass=self._from_last_pass)
        fields: dict[str, Any] = {"worker_init_fn": init}
        if not is_torchdata(adapter.core):
            fields |= {"kind": private.torchdata_loader(), "snapshot_every_n_steps": 1}
        copy = adapter.shallow_copy(start_state=self._state, **fields)
        if self._state is not None and not self._from_last_pass:
            return adapter.start_mid_pass(copy, self._owned)
        if self._from_last_pass and not adapter.persistent:
            with self._owned.fork_rng():  # Making an iterator hands the dataset its state.
                private.new_iterator(copy)
            adapter.epochs.repeat()
        return self._start_or_restart(copy)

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
            if batch is END and not self._start:
                # The stream took the end of the last pass for its position. Start it again.
                self._state = None
                rng.restore(source.at_iter["rng"])
                isolate = source.isolated_rng is not None
                with self._opening(isolate=isolate), self._adapter.intercept(self._make_iterator):
                    self._iterate()
                    return self._source.draw()
        return batch

    def _stream_state(self) -> Any:
        iterator = self._adapter.iterator
        if self._holder is not TORCHDATA:
            state = None if self._holder is None else self._holder.state_dict()
        elif iterator is None or not seeds.holds_position(state := private.torchdata_state(iterator)):
            return None
        try:
            return plain.encode(state)
        except plain.NotPlain as error:
            self._warn_of_state(error)
            return None

    def _snapshot(self) -> State:
        # A dataset's state is of use only if we can also tell whether the dataset has run out.
        adapter = self._adapter
        ended = private.stream_has_ended(adapter.iterator if adapter.patched else self._batches)
        usable = self._source.drawn and (adapter.patched or adapter.core is None or ended is not None)
        state = self._stream_state() if usable else None
        return {**self._source.state_dict(), "stream_state": state, "stream_ended": bool(ended)}

    def state_dict(self, position: int) -> State:
        state = self._state_at(position)
        own = state.get("stream_state")
        if own is not None and self._is_whole(own):
            return state
        if own is None and self._start_state is None:
            return state
        return {**state, "stream_state": None, "start_state": self._start_state}  # The replay begins from it.

    def _state_at(self, position: int) -> State:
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

    def state_for_replay(self) -> Any:
        return self.next_stream_state() if any(map(datasets_streams.is_lossy, self._streams)) else None

    def end(self) -> None:
        self._batches = iter(())
        left_over = self._source.drawn > 1 and any(stream.is_left_over for stream in self._followed)
        if left_over and datasets_streams.keeps_an_iterator(self._adapter.stream):
            self._context.log_once(
                logging.WARNING,
                f"it reads on from the last pass, and {_LOSSY}, so a resumed run repeats samples. Iterate "
                "the stream anew in each pass, or use one pass with until_step.",
            )
        for stream in self._followed:
            stream.close()
        super().end()
