"""Iterates a wrapper, and serves the `DataLoader` inside it from a cursor of its own.

A wrapper is an iterable that the script puts around a `DataLoader`, such as a prefetcher. One "outer" pass
over the wrapper may contain several "inner" passes over the `DataLoader`. Whenever the wrapper calls `iter()`
on the `DataLoader`, it gets a `_Feed` from us, which makes one inner pass. So we see both what the wrapper
takes and what it gives. We note how far it reads ahead, and we note the inner cursor's state at the start of
each inner pass. `wrapped_pass` resumes from these notes.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import stored
from preempt._data.loaders.owned import OwnedState
from preempt._data.passes.source import END
from preempt._data.rng import State
from preempt._torch import private_api as private

Place = tuple[int, int, int]
"""How far a wrapper has come: `(inner_passes, requests, since_request)` of its `WrapperHistory`.

A later place compares as greater. It is a plain tuple because checkpoints hold it.
"""


@dataclass
class WrapperHistory:
    """What we have seen of a wrapper since `iter()` was called on it.

    Attributes:
        inner_passes: How many inner passes it has begun.
        requests: How often it has asked for a batch in the newest one, even if none was left.
        since_request: How often it was asked for a batch itself since its last request.
        taken: The batches that it has taken from the `DataLoader`, in all inner passes.
        given: The batches that it has handed out.
        lookahead: The most batches that it has held back at one time.
        is_regular: It has never given more than it took, and we have served all of its inner passes.
        starts: How the last two inner passes began. Each entry is encoded with `stored.RESTART`.
        reference_batch: The place and the digest of a batch from early in the newest inner pass. A resume
            checks that it gets the same batch at that place.
    """

    inner_passes: int = 0
    requests: int = 0
    since_request: int = 0
    taken: int = 0
    given: int = 0
    lookahead: int = 0
    is_regular: bool = True
    starts: list[State] = field(default_factory=list)
    reference_batch: tuple[Place, int] | None = None

    @property
    def place(self) -> Place:
        return self.inner_passes, self.requests, self.since_request

    @property
    def margin(self) -> int:
        """How many batches the wrapper must take before the last two that it has given are made of these."""
        return self.lookahead + 2


class FollowedWrapper:
    """An iterator over the wrapper's batches, which keeps a `WrapperHistory`.

    Args:
        wrapper: The script's iterable.
        inner: The `Cursor` of the `DataLoader` inside it.
        owned: The generators and counters of the wrapper and its parts.
        epoch: The epoch of the outer pass.
        restart: For a resume, where the `DataLoader` is to go on. It has the names of `stored.RESTART`.
        stand_in: For a resume, the only batch that each inner pass before that place gives. So the wrapper
            can count those passes quickly. Empty passes would be simpler, but many wrappers fail on them.

    Attributes:
        batches: The wrapper's own iterator.
        newest: The batch that it gave last.
        newest_as_given: The same batch. If it is a dict, this is a copy, since scripts often pop its keys.
    """

    def __init__(
        self,
        wrapper: Any,
        inner: Any,
        owned: OwnedState,
        epoch: int,
        restart: State | None = None,
        stand_in: Any = None,
    ) -> None:
        self.wrapper = wrapper
        self.inner = inner
        self.history = WrapperHistory()
        self.newest: Any = None
        self.newest_as_given: Any = None
        self._owned = owned
        self._epoch = epoch
        self._restart = restart
        self._stand_in = stand_in
        self._thread = threading.get_ident()
        self._uses_threads = False  # Whether the wrapper has read the `DataLoader` from another thread.
        self._feed: weakref.ref[_Feed] | None = None  # The feed of the newest inner pass.
        # Inside a `with` block over this, the `DataLoader` gets its iterators from us.
        self._serving = private.IteratorOverride(inner.loader, self._make_iterator)
        with self._serving:
            self.batches: Iterator[Any] = iter(wrapper)

    def __iter__(self) -> FollowedWrapper:
        return self

    def __next__(self) -> Any:
        history = self.history
        try:
            with self._serving:
                batch = next(self.batches)
        finally:
            history.since_request += 1
        history.given += 1
        held_back = history.taken - history.given
        if held_back > history.lookahead:
            history.lookahead = held_back
        elif held_back < 0:
            history.is_regular = False
        # A digest is too slow for every batch, so we take it only for the first few of an inner pass.
        if history.requests <= history.margin and history.is_regular and history.since_request == 1:
            history.reference_batch = history.place, stable_digest(batch)
        self.newest = batch
        self.newest_as_given = dict(batch) if type(batch) is dict else batch
        return batch

    def is_feed(self, iterator: object) -> bool:
        """Return whether the wrapper has got `iterator` from us, for the `DataLoader`."""
        return isinstance(iterator, _Feed)

    def _make_iterator(self) -> Any:
        """Return what the wrapper gets from `iter(loader)`."""
        if self._uses_threads or threading.get_ident() != self._thread:
            return self._unfollowed_pass()
        return _Feed(self)

    def _unfollowed_pass(self) -> Iterator[Any]:
        """Return torch's own iterator. We cannot see what that does, so a resume will replay the wrapper."""
        self.history.is_regular = False
        batches: Iterator[Any] = private.new_iterator(self.inner.loader)
        return batches

    def open_inner_pass(self, feed: _Feed) -> Iterator[Any]:
        """Begin an inner pass, when the wrapper asks `feed` for its first batch."""
        # A cursor swaps the global generators for its own as it loads. So it cannot load in another thread,
        # while training goes on drawing from them.
        if threading.get_ident() != self._thread:
            self._uses_threads = True
        if self._uses_threads or self._has_unfinished_feed(besides=feed):
            return self._unfollowed_pass()

        history = self.history
        self._feed = weakref.ref(feed)
        self.inner.end()
        history.inner_passes += 1
        history.requests = 0
        restart = self._restart
        if restart is None:
            self._note_start()
        elif history.inner_passes < restart["inner_pass"]:
            return iter([copy.copy(self._stand_in)])
        else:
            self._restart = None
            self._stand_in = None
            self._owned.rewind(restart["snapshot"])
            self.inner.load_state_dict(restart["inner_state"])
        # A wrapper that repeats the loader needs a new epoch for each inner pass.
        self.inner.begin(max(self._epoch, self.inner.passes))
        history.requests = self.inner.position
        return _InnerPass(self.inner, self)

    def _has_unfinished_feed(self, besides: _Feed) -> bool:
        """Return whether the wrapper still reads another feed. A cursor can serve only one at a time."""
        if self._feed is None:
            return False
        earlier = self._feed()  # This is None if the wrapper has dropped that feed.
        if earlier is None or earlier is besides:
            return False
        return bool(self.inner.is_open and self.inner.position != self.inner.length())

    def _note_start(self) -> None:
        """Note all that a resume needs to begin again with the inner pass that begins now."""
        history = self.history
        snapshot = self._owned.snapshot()
        start = {
            "inner_pass": history.inner_passes,
            "inner_state": self.inner.state_dict(between=True),
            "snapshot": self._owned.prune_snapshot(snapshot),
            "given": history.given,
            "held_back": history.taken - history.given,
        }
        history.starts = [*history.starts[-1:], stored.encode(stored.RESTART, start)]


class _Feed(private.RestartableIterator):
    """What the wrapper gets from `iter(loader)`. Its inner pass begins only at the first request."""

    def __init__(self, follower: FollowedWrapper) -> None:
        self._follower = follower
        self._batches: Iterator[Any] | None = None

    def restart(self) -> None:
        """Prepare for a new pass. A `DataLoader` with persistent workers uses one iterator for all passes."""
        self._batches = None

    def __iter__(self) -> _Feed:
        return self

    def __len__(self) -> int:
        return len(self._follower.inner)

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._follower.open_inner_pass(self)
        return next(self._batches)


class _InnerPass:
    """The batches of one inner pass. It counts each request in the wrapper's history."""

    def __init__(self, inner: Any, follower: FollowedWrapper) -> None:
        self._inner = inner
        self._follower = follower
        self._number = inner.passes

    def __iter__(self) -> _InnerPass:
        return self

    def __next__(self) -> Any:
        inner = self._inner
        history = self._follower.history
        if inner.passes != self._number or not inner.is_open:  # The cursor has left this pass.
            raise StopIteration
        history.requests += 1
        history.since_request = 0
        batch = inner.draw()
        if batch is END:
            raise StopIteration
        history.taken += 1
        return batch
