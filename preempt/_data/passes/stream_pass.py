"""A pass over a stream (an `IterableDataset`), or over any other iterable whose indices we cannot reach.

There are two ways to resume such a pass:

- If the stream has a `state_dict`, and that state is complete, we load it.
- Otherwise we replay the pass: we load its batches again and drop them. If the stream has a state, it first
  gets the one in which the pass began.

A stream may also carry something over from one pass to the next. So after a stop between two passes, it gets
the state in which the last pass ended. Some streams then think that they are still at that end, and give no
batch. `StreamPass.draw` notices this, and starts them again.
"""

from __future__ import annotations

from typing import Any

from preempt._base.this_rank import rank_and_size
from preempt._data import plain, rng
from preempt._data.loaders import datasets_streams, seeds
from preempt._data.loaders.loader_adapter import LoaderAdapter, is_stateful, is_torchdata
from preempt._data.passes.base_pass import Pass, PassContext, PassStart
from preempt._data.passes.source import END, jump
from preempt._data.rng import State
from preempt._torch import private_api as private

TORCHDATA = object()
"""Stands for the iterator of torchdata's `StatefulDataLoader`, which collects the states of its workers."""

_BUFFER_IS_NOT_SAVED = "the state of a `datasets` stream leaves out its shuffle buffer"


def find_state_holder(adapter: LoaderAdapter) -> Any:
    """Return what holds the stream's position: an object with a `state_dict`, or `TORCHDATA`, or None."""
    if not adapter.is_stream:
        return None
    if adapter.looks_ahead and not adapter.is_patched:
        return None  # The stream is a batch ahead of training, and only a `LookaheadPass` can allow for that.
    dataloader = adapter.dataloader
    if dataloader is None:
        return adapter.loader if is_stateful(adapter.loader) else None

    is_in_this_process = not adapter.workers and not is_torchdata(dataloader)
    if adapter.has_own_iter:
        # With workers, its state would lack their random generators. Only a replay brings those back.
        if is_stateful(dataloader) and is_in_this_process:
            return dataloader
        return None
    if is_stateful(adapter.dataset) and is_in_this_process:
        return adapter.dataset
    if not adapter.is_patched:
        return None
    has_state = is_torchdata(dataloader) or is_stateful(adapter.dataset)
    if has_state and private.torchdata_loader() and private.TORCHDATA.available():
        return TORCHDATA
    return None


class StreamPass(Pass):
    """A pass whose source is the loader's batches.

    Args:
        context: What all passes over this loader share.
        start: Where this pass begins.
        stream_state: The last pass's `next_stream_state()`, if that pass was in an earlier attempt.
        replay_state: The last pass's `state_for_replay()`, if that pass was in this attempt.
    """

    def __init__(self, context: PassContext, start: PassStart, stream_state: Any, replay_state: Any) -> None:
        super().__init__(context, start)
        adapter = self._adapter
        self._holder = find_state_holder(adapter)
        self._has_iterator = False  # Whether we have made torch's iterator.
        self._before_newest: State | None = None  # The state before the newest batch, if that is prefetched.
        self._hf_streams = [] if self._holder is None else datasets_streams.find(adapter.stream)

        # Choose the state to load. It is from the middle of this pass, or from the end of the last, or None.
        mid_pass_state = None if self._holder is None else self._saved_stream_state()
        self._mid_pass = mid_pass_state is not None and self._is_complete(mid_pass_state)
        if start.saved and not self._mid_pass:
            stream_state = start.saved.get("start_state")
        self._from_last_pass = stream_state is not None and not self._mid_pass
        state = mid_pass_state if self._mid_pass else stream_state
        # A `datasets` stream starts over in each pass, unless the dataset around it keeps its iterator.
        starts_over = self._from_last_pass and not datasets_streams.continues_across_passes(adapter.stream)
        if starts_over:
            state = datasets_streams.rewound(state)
        self._state_to_load = plain.decode(state)
        # The stream's state at the start of this pass. If a resume has to replay, it will begin from this.
        self._start_state = replay_state if stream_state is None else stream_state

        self._patch_hf_streams()
        self._open(starts_over=starts_over)

    # Starting the pass.

    def _patch_hf_streams(self) -> None:
        """Patch the `datasets` streams that run in this process. A worker patches its own copies."""
        self._patched_streams: list[datasets_streams.PatchedStream] = []
        if self._hf_streams and not self._adapter.workers:
            self._patched_streams = datasets_streams.patch(self._adapter.stream)
        for stream in self._patched_streams:
            stream.begin_pass(resumed=self._mid_pass)
        if self._saved is None and self._has_lossy_stream():
            self._context.log.info(
                f"a resumed run may have to read the epoch again, as {_BUFFER_IS_NOT_SAVED}"
            )

    def _open(self, *, starts_over: bool) -> None:
        """Give the stream its state, start the loader, and move to the start position."""
        adapter = self._adapter
        loads_only_in_workers = adapter.workers and adapter.passes_each_batch_on and not adapter.has_own_iter
        may_draw_here = not (adapter.is_plain_sequence or loads_only_in_workers)
        with (
            self._opening_and_keeping_counters(isolate=may_draw_here),
            adapter.intercept(self._make_iterator),
        ):
            self._load_state(starts_over=starts_over)
            self._iterate()
            if self._saved is not None:
                self._move_to_start(self._saved)

    def _load_state(self, *, starts_over: bool) -> None:
        if self._state_to_load is None or self._holder is None:
            return
        if self._holder is TORCHDATA:
            return  # Its iterator gets the state when it is made.
        self._holder.load_state_dict(self._state_to_load)
        if self._from_last_pass:
            self._adapter.epochs.repeat()
        if starts_over:
            for stream in self._patched_streams:
                stream.drop_loaded_state()  # `rewound` cannot see into a state that the dataset has pickled.

    def _iterate(self) -> None:
        """Call `iter()` on the loader, and have the source read from the result."""
        adapter = self._adapter
        if adapter.is_patched:
            self._batches = iter(adapter.loader)
        elif self._ended_before_stop:
            self._batches = iter(())
        else:
            self._batches = adapter.iterate(self._owned)
        self._source.read_from(self._batches)

    def _move_to_start(self, saved: State) -> None:
        if self._mid_pass:  # The stream's own state has brought it there.
            self._source.adopt(saved, self._start)
            return
        if self._adapter.is_plain_sequence:
            is_same = self._source.replay(saved, self._start, jump)
        else:
            is_same = self._replay(saved, self._reason_for_replay())
        if not is_same:
            self._warn_of_difference("it gives other batches")

    @property
    def _ended_before_stop(self) -> bool:
        """Whether the stream ran out as it filled a short last batch. If asked again, it might start over."""
        if not self._mid_pass:
            return False
        assert self._saved is not None
        return bool(self._saved["stream_ended"])

    def _is_complete(self, state: Any) -> bool:
        """Return whether the stream can go on from `state` without losing samples."""
        return datasets_streams.is_complete(state, self._hf_streams)

    def _has_lossy_stream(self) -> bool:
        return any(datasets_streams.is_lossy(stream) for stream in self._hf_streams)

    def _reason_for_replay(self) -> str:
        """Return the end of a message that says why this pass is replayed, and how to avoid that."""
        adapter = self._adapter
        if not self._saved:
            return "the saved position cannot be used as it is"
        if "start_state" in self._saved or not self._is_complete(self._saved.get("stream_state")):
            if self._hf_streams:
                return _BUFFER_IS_NOT_SAVED
            return f"{_BUFFER_IS_NOT_SAVED}, and we cannot see whether this one has any"
        if adapter.looks_ahead and self._holder is not None:
            return "the checkpoint has no state of its dataset for this place"
        has_dataloader = adapter.dataloader is not None
        may_hold_batches = adapter.looks_ahead and not adapter.is_patched
        may_change_batches = has_dataloader and adapter.has_own_iter
        if may_hold_batches or may_change_batches:
            return f"a {type(adapter.loader).__name__} does not tell where its dataset stands"
        if has_dataloader and is_stateful(adapter.dataset):
            if not adapter.is_patched:
                return "it is not patched to read the state of its dataset"
            if adapter.workers and self._holder is None:
                return "its state is in the workers. Install torchdata to resume at once."
        return "it has no saved state. Give the dataset state_dict and load_state_dict to resume at once."

    # Making torch's iterator, for a loader that is patched.

    def _make_iterator(self) -> Any:
        """Make the iterator at the moment when the `DataLoader` would make its own."""
        self._has_iterator = True
        if not self._mid_pass:
            return self._start_iterator()
        iterator = self._start_iterator_with_first_seed()
        if self._ended_before_stop:
            private.end_stream(iterator)
        return iterator

    def _start_iterator_with_first_seed(self) -> Any:
        """Start the iterator of a resumed pass, so that it draws the seed that it drew before the stop.

        `_opening` sets the same random state, but under a wrapper this runs later, at the first batch.
        """
        assert self._saved
        with self._owned.fork_rng():
            rng.restore(self._saved["at_iter"]["rng"])
            return self._start_iterator()

    def _start_iterator(self) -> Any:
        adapter = self._adapter
        if self._holder is TORCHDATA:
            return self._start_with_torchdata()
        if not adapter.has_persistent_workers:
            return adapter.start(adapter.shallow_copy(), self._owned)
        # We seed persistent workers anew for each pass. Their generators cannot be saved, and would otherwise
        # go on from where the last pass has left them.
        first_start = adapter.worker_start_state
        has_old_seeds = first_start is not None and not first_start.get("seeds_stay_alike")
        init = seeds.StreamWorkerInit(adapter.dataloader, rank_and_size()[1], has_old_seeds=has_old_seeds)
        return self._start_or_restart(adapter.shallow_copy(worker_init_fn=init))

    def _start_or_restart(self, copy: Any) -> Any:
        """Start the workers, or tell persistent ones that a new pass begins."""
        message = seeds.NewPassMessage(self._salt, self._adapter.passes_of_workers)
        return self._adapter.start(copy, self._owned, message=message)

    def _start_with_torchdata(self) -> Any:
        """Run the loader as a `StatefulDataLoader`, since only that can fetch the state from workers."""
        adapter = self._adapter
        init = seeds.StatefulWorkerInit(adapter.dataloader, from_last_pass=self._from_last_pass)
        fields: dict[str, Any] = {"worker_init_fn": init}
        if not is_torchdata(adapter.dataloader):
            fields |= {"kind": private.torchdata_loader(), "snapshot_every_n_steps": 1}
        copy = adapter.shallow_copy(start_state=self._state_to_load, **fields)
        if self._state_to_load is not None and not self._from_last_pass:
            return adapter.start_mid_pass(copy, self._owned)
        if self._from_last_pass and not adapter.has_persistent_workers:
            # Making an iterator hands the dataset its state. That brings back the last pass's epoch too, so
            # we drop this iterator, and set the epoch again before we make the real one.
            with self._owned.fork_rng():
                private.new_iterator(copy)
            adapter.epochs.repeat()
        return self._start_or_restart(copy)

    # Running the pass.

    def draw(self) -> Any:
        source = self._source
        # A caller that prefetches may stop before it has trained on this batch, so it needs the state before.
        if self._context.prefetched and self._holder is not None and source.drawn and not source.ahead:
            self._before_newest = self._snapshot()
        if self._has_iterator or not self._adapter.is_patched:
            batch = source.draw()
        else:  # A wrapper's `__iter__` is a generator, which makes torch's iterator only now.
            with self._adapter.intercept(self._make_iterator):
                batch = source.draw()
        if self._from_last_pass:
            self._from_last_pass = False
            if batch is END and self._start == 0:
                return self._start_again_and_draw()
        return batch

    def _start_again_and_draw(self) -> Any:
        """Start a stream again that has taken the end of the last pass for its position in this one."""
        self._state_to_load = None
        rng.restore(self._source.at_iter["rng"])
        isolate = self._source.isolated_rng is not None
        with self._opening(isolate=isolate), self._adapter.intercept(self._make_iterator):
            self._iterate()
            return self._source.draw()

    def end(self) -> None:
        self._batches = iter(())
        gave_batches = self._source.drawn > 1
        used_old_iterator = gave_batches and any(
            stream.is_lossy_and_not_begun for stream in self._patched_streams
        )
        if used_old_iterator and datasets_streams.keeps_an_iterator(self._adapter.stream):
            self._context.log.warning(
                f"it reads on from the last pass, and {_BUFFER_IS_NOT_SAVED}, so a resumed run repeats "
                "samples. Iterate the stream anew in each pass, or use one pass with until_step."
            )
        for stream in self._patched_streams:
            stream.close()
        super().end()

    # Saving.

    def state_dict(self, position: int) -> State:
        state = self._state_at(position)
        stream_state = state.get("stream_state")
        if stream_state is not None and self._is_complete(stream_state):
            return state
        if stream_state is None and self._start_state is None:
            return state
        # A resume will replay the pass, and the stream must then begin in the state that it began in now.
        return {**state, "stream_state": None, "start_state": self._start_state}

    def _state_at(self, position: int) -> State:
        """Return the source's state, with the stream's state after `position` batches if we know that."""
        if self._saved and self._has_saved_stream_state_for(position):
            return self._saved
        if position == self._source.drawn:
            return self._snapshot()
        state = self._source.state_dict()
        earlier = self._before_newest
        if earlier is None or earlier["stream_state"] is None:
            return state
        if position != earlier["drawn"]:
            return state
        # The newest batch was only prefetched, so a resume must load it again, with the same random numbers.
        if state["isolated_rng"]:
            state["isolated_rng"]["rng"] = earlier["isolated_rng"]["rng"]
        return {**state, "stream_state": earlier["stream_state"], "stream_ended": earlier["stream_ended"]}

    def _snapshot(self) -> State:
        """Return the state of the source and of the stream as they are now."""
        adapter = self._adapter
        ended = private.stream_has_ended(adapter.iterator if adapter.is_patched else self._batches)
        # A dataset's state is of use only if we can also tell whether the dataset has run out.
        can_tell_end = adapter.is_patched or adapter.dataloader is None or ended is not None
        state = None
        if self._source.drawn and can_tell_end:
            state = self._stream_state()
        return {**self._source.state_dict(), "stream_state": state, "stream_ended": bool(ended)}

    def _stream_state(self) -> Any:
        """Return a copy of the stream's own state, or None if it has none that a checkpoint can hold."""
        if self._holder is None:
            return None
        if self._holder is TORCHDATA:
            iterator = self._adapter.iterator
            if iterator is None:
                return None
            state = private.torchdata_state(iterator)
            if not seeds.holds_position(state):
                return None
        else:
            state = self._holder.state_dict()
        try:
            return plain.encode(state)
        except plain.NotPlain as error:
            self._warn_of_state(error)
            return None

    def next_stream_state(self) -> Any:
        if self._adapter.workers and not self._adapter.has_persistent_workers:
            return None  # The next pass has new workers, which get new copies of the dataset.
        return self._stream_state()

    def state_for_replay(self) -> Any:
        return self.next_stream_state() if self._has_lossy_stream() else None
