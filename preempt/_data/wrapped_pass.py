"""A pass over a wrapper around a `DataLoader`, such as a prefetcher or a generator that repeats the loader.

We cannot save a wrapper's state, so on resume it has to run again. But most wrappers remember nothing except
the few batches that they read ahead, and a count of their passes. So we try these ways back, in this order:

1. The inner loader goes on a few batches before its saved position.
2. It goes on from the start of its newest pass, or of the one before if the wrapper reads across the two.
3. The whole outer pass is replayed. For an endless wrapper that is the whole run.

A shortcut is accepted only if the wrapper then gives the same batch as before the stop, and its counters,
the batches that it holds and the random generators are the same too. If not, we start the wrapper again.

A wrapper that is its own iterator does not start over in a new outer pass, so that pass goes on with the
last one's source.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from preempt._base.log import log
from preempt._checkpoint.digests import stable_digest
from preempt._data import rng, stored, wrappers
from preempt._data.followed_wrapper import FollowedWrapper, Place, WrapperHistory
from preempt._data.loader_adapter import is_stateful
from preempt._data.passes import Pass, PassContext
from preempt._data.rng import State
from preempt._data.source import END, read_past

_MAX_LOOKAHEAD = 64  # A wrapper that holds back more is taken to drop or to merge batches.


class WrappedPass(Pass):
    """The source is the wrapper's batches.

    Args:
        inner: The `Cursor` of the `DataLoader` inside.
        carried: The last pass's `next_stream_state()`, if that pass was in an earlier attempt.
        previous: The last pass over this wrapper in this attempt.
    """

    def __init__(
        self,
        context: PassContext,
        number: int,
        start: int,
        saved: State | None,
        inner: Any,
        carried: State | None,
        previous: Pass | None,
    ) -> None:
        super().__init__(context, number, start, saved)
        self._inner, self._wrapper = inner, self._adapter.loader
        self._followed: FollowedWrapper
        self._start_wrapper: Callable[[], Any] | None
        self._first_inner_state: State
        self._offset = 0  # The batches that the source gave in earlier passes.
        goes_on = isinstance(previous, WrappedPass) and wrappers.is_iterator(self._wrapper)
        if not goes_on:
            self._start_wrapper = wrappers.starter(self._wrapper, inner.loader)
        if saved is None and carried is not None:
            self._take_over(stored.decode(stored.WRAPPER_BETWEEN_PASSES, carried))
        if goes_on:
            assert isinstance(previous, WrappedPass)
            self._start_wrapper = previous._start_wrapper
            if self._saved is None:
                self._source, self._followed = previous._source, previous._followed
                self._first_inner_state = previous._first_inner_state
                self._offset = self._source.drawn - self._source.ahead
                return
            if self._start_wrapper is not None:  # The script has looked at a batch on its way back.
                self._wrapper = self._start_wrapper()
        self._open()

    def _take_over(self, carried: State) -> None:
        if carried["unfinished"]:
            self._saved = {**carried["unfinished"], "offset": carried["unfinished"]["drawn"]}
            return
        with self._owned.fork_rng():  # The outer cursor has decided about the parts that it can see.
            self._inner.load_state_dict(carried["inner_state"], in_place=False)

    def _open(self) -> None:
        saved = self._saved
        self._first_inner_state = saved["inner_state"] if saved else self._inner.state_dict(between=True)
        self._offset = saved["offset"] if saved else 0
        self._start += self._offset
        with contextlib.ExitStack() as undo:
            if saved is not None:
                undo.callback(rng.restore, rng.capture())  # A prefetcher may also draw on the device.
            with self._opening(isolate=True):
                if not (saved and self._take_a_shortcut(saved)):
                    self._start_from_the_top()
                counters = {} if saved is None else self._owned.unsaved_counters()
        if counters:
            self._owned.restore(counters)  # The checkpoint lacks them, so they stay as the replay left them.

    def _start_from_the_top(self) -> None:
        if self._saved:
            self._inner.load_state_dict(self._first_inner_state)
        self._followed = FollowedWrapper(self._wrapper, self._inner, self._owned, self._adapter.epochs.epoch)
        self._source.read_from(self._followed)
        reason = "the state of the wrapper around the DataLoader cannot be reached in a shorter way"
        if self._saved is not None and not self._replay(self._saved, reason):
            self._warn_of_difference("it gives other batches")

    # Saving.

    def state_dict(self, position: int) -> State:
        followed = self._followed
        return {
            **self._source.state_dict(),
            "offset": self._offset,
            "inner_state": self._first_inner_state,
            "wrapper": dict(vars(followed.history)),
            "wrapper_digest": self._digest(followed, followed.history),
            "restarts": [stored.encode(stored.RESTART, each) for each in self._restarts()],
        }

    def _layers(self, followed: FollowedWrapper) -> list[Any]:
        return wrappers.layers(self._inner.loader, followed.wrapper, followed.batches)

    def _digest(self, followed: FollowedWrapper, history: WrapperHistory) -> int:
        layers = self._layers(followed)
        return wrappers.digest_state(layers, with_batches=history.lookahead > 0, handed_out=followed.newest)

    def _restarts(self) -> Iterator[State]:
        """The shortcuts that a resume can try, the shortest first."""
        followed, inner = self._followed, self._inner
        history, isolated = followed.history, self._source.isolated_rng
        limited = wrappers.limited_iterators(self._layers(followed))
        is_known = (
            history.is_regular and history.lookahead <= _MAX_LOOKAHEAD and all(map(followed.is_feed, limited))
        )
        if not (is_known and history.starts and isolated):
            return
        starts = [stored.decode(stored.RESTART, each) for each in history.starts]
        start = starts[-1]
        if inner.position > history.margin and inner.can_skip and not limited:
            yield {
                **start,
                "inner_state": inner.state_dict(inner.position - history.margin),
                # If the wrapper draws random numbers, these will have moved by the end, and the try fails.
                "snapshot": {**start["snapshot"], "rng": isolated.state_dict()["rng"]},
                "given": history.given - history.margin,
                "witness": (history.place, stable_digest(followed.newest_as_given)),
            }
        if start["held_back"] and inner.position < history.margin:
            start = starts[0]
        if start["inner_pass"] > 1:
            yield {**start, "witness": history.witness}

    def _is_unfinished(self) -> bool:
        return wrappers.is_iterator(self._wrapper) and not self._source.has_ended

    def next_stream_state(self) -> Any:
        # A wrapper that the script does not keep was made for this pass, and the next pass has a new one.
        goes_on = self._is_unfinished() and self._context.is_lasting(self._adapter.loader)
        state = {
            "inner_state": self._inner.state_dict(between=True),
            "unfinished": self.state_dict(0) if goes_on else None,
        }
        return stored.encode(stored.WRAPPER_BETWEEN_PASSES, state)

    def end(self) -> None:
        if not self._is_unfinished():
            self._inner.end()
            super().end()

    # Resuming.

    def _take_a_shortcut(self, saved: State) -> bool:
        if self._start_wrapper is None:
            return False
        for restart in saved["restarts"]:
            with contextlib.ExitStack() as undo:
                self._prepare_to_start_over(undo)
                try:
                    is_back = self._try(saved, stored.decode(stored.RESTART, restart))
                except Exception:
                    # The wrapper may not expect such short passes. A true fault comes again in the replay.
                    log.debug("loader %r: a shortcut failed", self._context.name, exc_info=True)
                    is_back = False
                if is_back:
                    undo.pop_all()
                    return True
            self._wrapper = self._start_wrapper()
            self._owned.rewind(saved["at_iter"])
        return False

    def _prepare_to_start_over(self, undo: contextlib.ExitStack) -> None:
        dataset = self._inner.loader.dataset
        if is_stateful(dataset) and not self._inner.loader.num_workers:
            undo.callback(dataset.load_state_dict, dataset.state_dict())
        undo.callback(self._inner.undoer())
        undo.callback(self._inner.close)

    def _try(self, saved: State, restart: State) -> bool:
        goal = WrapperHistory(**saved["wrapper"])
        stand_in = self._load_one_batch(restart) if restart["inner_pass"] > 1 else None
        followed = FollowedWrapper(
            self._wrapper, self._inner, self._owned, self._adapter.epochs.epoch, restart, stand_in
        )
        isolated = rng.IsolatedRng()
        # A framework may have fetched a batch that it had yet to train on.
        unused: deque[Any] = deque(maxlen=saved["drawn"] - self._start)
        witness_place, witness = restart["witness"]
        digests = []

        def run_to(place: Place) -> Iterator[None]:
            for _ in range(saved["drawn"]):
                if followed.history.place >= place:
                    return
                unused.append(isolated.call(next, followed, END))
                if followed.history.place == witness_place:
                    digests.append(stable_digest(followed.newest_as_given))
                yield

        deque(run_to((restart["inner_pass"], 0, 0)), maxlen=0)
        count = saved["drawn"] - restart["given"] + goal.margin
        read_past(self._context.name, run_to(goal.place), count, show=not self._context.rank)
        found = followed.history.place, digests, self._digest(followed, goal)
        has_same_draws = isolated.has_drawn_as(saved["isolated_rng"])
        if found != (goal.place, [witness], saved["wrapper_digest"]) or not has_same_draws:
            return False
        followed.history, self._followed = goal, followed
        self._source.read_from(itertools.chain((each for each in unused if each is not END), followed))
        self._source.adopt(saved, self._start)
        return True

    def _load_one_batch(self, restart: State) -> Any:
        undo_draws = self._inner.undoer()
        self._inner.load_state_dict(restart["inner_state"])
        batch = next(self._inner.open())
        self._inner.end()
        undo_draws()
        return batch
