"""A pass over a wrapper around a `DataLoader`, such as a prefetcher or a generator that repeats the loader.

We cannot save the state of a wrapper, so on resume it has to run again. But most wrappers remember nothing
except the few batches that they have read ahead, and a count of their passes. So we try three ways back, in
this order. The first two are the "shortcuts".

1. The `DataLoader` goes on from a few batches before its saved position.
2. It goes on from the start of its newest pass, or of the one before if the wrapper reads across the two.
3. The whole pass over the wrapper is replayed. For an endless wrapper that is the whole run.

We accept a shortcut only if the wrapper then gives the same batch as before the stop. Its counters, the
batches that it holds and the random generators must be the same too. If not, we put the wrapper back to its
start and try the next way.

A wrapper that is its own iterator, such as a generator, does not start over in a new pass. So that pass goes
on with the source of the last one.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from preempt._base.log import log
from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import rng, stored
from preempt._data.loaders import wrappers
from preempt._data.loaders.loader_adapter import is_stateful
from preempt._data.passes.base_pass import Pass, PassContext, PassStart
from preempt._data.passes.followed_wrapper import FollowedWrapper, Place, WrapperHistory
from preempt._data.passes.source import END, read_past
from preempt._data.rng import State

_MAX_LOOKAHEAD = 64  # If a wrapper seems to hold back more batches, we assume that it drops or merges them.


class WrappedPass(Pass):
    """A pass whose source is the wrapper's batches.

    Args:
        context: What all passes over this wrapper share.
        start: Where this pass begins.
        inner: The `Cursor` of the `DataLoader` inside.
        carried: The last pass's `next_stream_state()`, if that pass was in an earlier attempt.
        previous: The last pass over this wrapper, if it was in this attempt.
    """

    def __init__(
        self, context: PassContext, start: PassStart, inner: Any, carried: State | None, previous: Pass | None
    ) -> None:
        super().__init__(context, start)
        self._inner = inner
        self._wrapper = self._adapter.loader
        self._offset = 0  # The batches that the source has given in earlier passes.
        self._followed: FollowedWrapper
        self._first_inner_state: State  # The inner cursor's state when the wrapper began.
        # Puts the wrapper back to its start, and returns it. None if that cannot be done.
        self._reset_wrapper: Callable[[], Any] | None

        continued = None  # The earlier pass that has begun this same iterator.
        if isinstance(previous, WrappedPass) and wrappers.is_iterator(self._wrapper):
            continued = previous
            self._reset_wrapper = previous._reset_wrapper
        else:
            self._reset_wrapper = wrappers.make_resetter(self._wrapper, inner.loader)
        if start.saved is None and carried is not None:
            self._load_between_passes(stored.decode(stored.WRAPPER_BETWEEN_PASSES, carried))

        if continued is not None and self._saved is None:
            self._continue_from(continued)
            return
        if continued is not None and self._reset_wrapper is not None:
            # The resumed script has looked at a batch on its way back, and has moved the iterator.
            self._wrapper = self._reset_wrapper()
        self._open()

    def _load_between_passes(self, carried: State) -> None:
        """Take over the state in which the last pass of an earlier attempt ended."""
        unfinished = carried["unfinished"]
        if unfinished:  # The wrapper is an iterator with batches left, so we resume it where that pass ended.
            self._saved = {**unfinished, "offset": unfinished["drawn"]}
            return
        # The outer cursor has already decided about the parts that it can see, so we undo any change of
        # those.
        with self._owned.fork_rng():
            self._inner.load_state_dict(carried["inner_state"], in_place=False)

    def _continue_from(self, previous: WrappedPass) -> None:
        """Read on from the source of the last pass."""
        self._source = previous._source
        self._followed = previous._followed
        self._first_inner_state = previous._first_inner_state
        self._offset = self._source.drawn - self._source.ahead

    def _open(self) -> None:
        """Start the wrapper, and move it to the start position."""
        saved = self._saved
        if saved:
            self._first_inner_state = saved["inner_state"]
            self._offset = saved["offset"]
            self._start += self._offset
        else:
            self._first_inner_state = self._inner.state_dict(between=True)
        with contextlib.ExitStack() as undo:
            if saved is not None:
                # A prefetcher may also draw on the device, with generators that `_opening` does not put back.
                undo.callback(rng.restore, rng.capture())
            with self._opening_and_keeping_counters(isolate=True):
                is_back = self._take_a_shortcut(saved) if saved else False
                if not is_back:
                    self._start_from_the_top()

    def _start_from_the_top(self) -> None:
        """Begin a new pass, or replay the whole of a saved one."""
        if self._saved:
            self._inner.load_state_dict(self._first_inner_state)
        self._followed = FollowedWrapper(self._wrapper, self._inner, self._owned, self._adapter.epochs.epoch)
        self._source.read_from(self._followed)
        if self._saved is None:
            return
        reason = "the state of the wrapper around the DataLoader cannot be reached in a shorter way"
        if not self._replay(self._saved, reason):
            self._warn_of_difference("it gives other batches")

    def _is_unfinished(self) -> bool:
        """Return whether the wrapper is an iterator from which the next pass may read on."""
        return wrappers.is_iterator(self._wrapper) and not self._source.has_ended

    def end(self) -> None:
        if not self._is_unfinished():
            self._inner.end()
            super().end()

    # Saving.

    def state_dict(self, position: int) -> State:
        followed = self._followed
        return {
            **self._source.state_dict(),
            "offset": self._offset,
            "inner_state": self._first_inner_state,
            "wrapper": dict(vars(followed.history)),
            "wrapper_digest": self._digest_wrapper(followed, followed.history),
            "restarts": [stored.encode(stored.RESTART, restart) for restart in self._shortcuts()],
        }

    def next_stream_state(self) -> Any:
        # A wrapper that the script does not keep was made for this pass, and the next pass has a new one.
        goes_on = self._is_unfinished() and self._context.is_lasting(self._adapter.loader)
        state = {
            "inner_state": self._inner.state_dict(between=True),
            "unfinished": self.state_dict(0) if goes_on else None,
        }
        return stored.encode(stored.WRAPPER_BETWEEN_PASSES, state)

    def _layers(self, followed: FollowedWrapper) -> list[Any]:
        return wrappers.layers(self._inner.loader, followed.wrapper, followed.batches)

    def _digest_wrapper(self, followed: FollowedWrapper, history: WrapperHistory) -> int:
        """Return a digest of what the wrapper remembers. `history` says whether that includes batches."""
        layers = self._layers(followed)
        return wrappers.digest_state(layers, with_batches=history.lookahead > 0, handed_out=followed.newest)

    def _shortcuts(self) -> Iterator[State]:
        """Yield the places from which a resume can try to restart the `DataLoader`, the nearest first."""
        followed = self._followed
        history = followed.history
        inner = self._inner
        isolated = self._source.isolated_rng
        limited = wrappers.limited_iterators(self._layers(followed))
        if not history.is_regular or history.lookahead > _MAX_LOOKAHEAD:
            return
        # Nobody can see the count of an `islice`. We can repeat that count only if it covers one inner pass.
        if not all(followed.is_feed(iterator) for iterator in limited):
            return
        if not history.starts or isolated is None:  # The wrapper has not given a batch yet.
            return

        starts = [stored.decode(stored.RESTART, start) for start in history.starts]
        start = starts[-1]
        if inner.position > history.margin and inner.can_skip and not limited:
            yield {
                **start,
                "inner_state": inner.state_dict(inner.position - history.margin),
                # We lack the random state of that place, so we use the present one. If the wrapper draws
                # random numbers, it will then end in another state, and this shortcut is rejected.
                "snapshot": {**start["snapshot"], "rng": isolated.state_dict()["rng"]},
                "given": history.given - history.margin,
                "reference_batch": (history.place, stable_digest(followed.newest_as_given)),
            }
        if start["held_back"] and inner.position < history.margin:
            start = starts[0]  # The wrapper's newest batches may still be from the inner pass before.
        if start["inner_pass"] > 1:  # Going back to the first inner pass would be the whole replay.
            yield {**start, "reference_batch": history.reference_batch}

    # Resuming.

    def _take_a_shortcut(self, saved: State) -> bool:
        """Try the saved shortcuts in turn, and return whether one has led back to the saved position."""
        if self._reset_wrapper is None:
            return False  # We could not undo a try that fails.
        for restart in saved["restarts"]:
            with contextlib.ExitStack() as undo:
                self._prepare_undo(undo)
                try:
                    is_back = self._try_shortcut(saved, stored.decode(stored.RESTART, restart))
                except Exception:
                    # The wrapper may not expect such short passes. A real fault comes again in the replay.
                    log.debug("loader %r: a shortcut failed", self._context.name, exc_info=True)
                    is_back = False
                if is_back:
                    undo.pop_all()
                    return True
            self._wrapper = self._reset_wrapper()
            self._owned.rewind(saved["at_iter"])
        return False

    def _prepare_undo(self, undo: contextlib.ExitStack) -> None:
        """Have `undo` put the `DataLoader` and its dataset back to how they are now."""
        dataset = self._inner.loader.dataset
        if is_stateful(dataset) and not self._inner.loader.num_workers:
            undo.callback(dataset.load_state_dict, dataset.state_dict())
        undo.callback(self._inner.undoer())
        undo.callback(self._inner.close)

    def _try_shortcut(self, saved: State, restart: State) -> bool:
        """Run the wrapper from `restart` to its saved place. If it is then as it was saved, go on with it."""
        goal = WrapperHistory(**saved["wrapper"])
        stand_in = self._load_one_batch(restart) if restart["inner_pass"] > 1 else None
        followed = FollowedWrapper(
            self._wrapper, self._inner, self._owned, self._adapter.epochs.epoch, restart, stand_in
        )
        isolated = rng.IsolatedRng()
        # A framework may have fetched batches that it had not trained on yet, so we keep that many.
        unused: deque[Any] = deque(maxlen=saved["drawn"] - self._start)
        reference_place, reference_digest = restart["reference_batch"]
        digests_there = []

        def run_to(place: Place) -> Iterator[None]:
            """Take batches from the wrapper until it is at `place`, but no more than a whole replay would."""
            for _ in range(saved["drawn"]):
                if followed.history.place >= place:
                    return
                unused.append(isolated.call(next, followed, END))
                if followed.history.place == reference_place:
                    digests_there.append(stable_digest(followed.newest_as_given))
                yield

        # Each earlier inner pass has only the stand-in batch, so these need no progress bar.
        for _ in run_to((restart["inner_pass"], 0, 0)):
            pass
        most_batches = saved["drawn"] - restart["given"] + goal.margin
        read_past(self._context.name, run_to(goal.place), most_batches, show=self._context.rank == 0)

        is_at_goal = followed.history.place == goal.place
        gave_same_batch = digests_there == [reference_digest]
        has_same_memory = self._digest_wrapper(followed, goal) == saved["wrapper_digest"]
        has_same_draws = isolated.has_drawn_as(saved["isolated_rng"])
        if not (is_at_goal and gave_same_batch and has_same_memory and has_same_draws):
            return False
        followed.history = goal
        self._followed = followed
        unused_batches = (batch for batch in unused if batch is not END)
        self._source.read_from(itertools.chain(unused_batches, followed))
        self._source.adopt(saved, self._start)
        return True

    def _load_one_batch(self, restart: State) -> Any:
        """Return a real batch to use as the stand-in, and leave the generators as they are."""
        undo_draws = self._inner.undoer()
        self._inner.load_state_dict(restart["inner_state"])
        batch = next(self._inner.open())
        self._inner.end()
        undo_draws()
        return batch
