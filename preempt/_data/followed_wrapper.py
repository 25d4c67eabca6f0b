"""Iterates a wrapper, and serves the `DataLoader` inside it from a cursor of its own.

Whenever the wrapper calls `iter()` on that loader, it gets a `_Feed`, which makes one inner pass. So we see
what the wrapper takes and what it gives. We note how far it reads ahead, and the inner cursor's state at the
start of each inner pass. `wrapped_pass` resumes from those.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from preempt._checkpoint.digests import stable_digest
from preempt._data import stored
from preempt._data.owned import OwnedState
from preempt._data.rng import State
from preempt._data.source import END
from preempt._torch import private_api as private

Place = tuple[int, int, int]
"""The inner pass, the requests made in it, and the batches that the wrapper has given since the last one."""


@dataclass
class WrapperHistory:
    """What we have seen of a wrapper since `iter()` was called on it."""

    inner_passes: int = 0
    requests: int = 0  # In the newest inner pass, the one that ended it included.
    since_request: int = 0
    taken: int = 0  # Batches that it took from the inner loader, in all passes.
    given: int = 0
    lookahead: int = 0  # The most that it has held back.
    is_regular: bool = True  # It has never given more than it took, or read two passes at once.
    starts: list[State] = field(default_factory=list)  # Of the last two inner passes, as `stored.RESTART`.
    witness: tuple[Place, int] | None = None  # The digest of a batch from early in the newest inner pass.

    @property
    def place(self) -> Place:
        return self.inner_passes, self.requests, self.since_request

    @property
    def margin(self) -> int:
        """After this many inner batches, the two newest outer ones are made of them."""
        return self.lookahead + 2


class _Feed(private.RestartableIterator):
    """What the wrapper gets from `iter(loader)`. Its pass begins at the first request."""

    def __init__(self, follower: FollowedWrapper) -> None:
        self._follower = follower
        self._batches: Iterator[Any] | None = None

    def restart(self) -> None:
        self._batches = None

    def __iter__(self) -> _Feed:
        return self

    def __len__(self) -> int:
        return len(self._follower.inner)

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._follower.open_inner_pass(self)
        return next(self._batches)


class FollowedWrapper:
    """The wrapper's batches.

    Args:
        inner: The `Cursor` of the `DataLoader` inside.
        epoch: The outer pass's.
        restart: For a resume: where the inner loader goes on, as `stored.RESTART`. Each earlier inner pass
            gives only `stand_in`, so that the wrapper can count it. Not nothing: many wrappers fail on that.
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
        self.wrapper, self.inner, self.history = wrapper, inner, WrapperHistory()
        self.newest: Any = None  # The newest batch.
        self.newest_as_given: Any = None  # The same, safe from a script that takes keys out of it.
        self._owned, self._epoch, self._restart, self._stand_in = owned, epoch, restart, stand_in
        self._thread, self._uses_threads = threading.get_ident(), False
        self._feed: weakref.ref[_Feed] | None = None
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
        # A digest is too slow for every batch.
        if history.requests <= history.margin and history.is_regular and history.since_request == 1:
            history.witness = history.place, stable_digest(batch)
        self.newest, self.newest_as_given = batch, dict(batch) if type(batch) is dict else batch
        return batch

    def is_feed(self, iterator: object) -> bool:
        return isinstance(iterator, _Feed)

    def _make_iterator(self) -> Any:
        if self._uses_threads or threading.get_ident() != self._thread:
            return self._unfollowed_pass()
        return _Feed(self)

    def _unfollowed_pass(self) -> Iterator[Any]:
        self.history.is_regular = False
        batches: Iterator[Any] = private.new_iterator(self.inner.loader)
        return batches

    def open_inner_pass(self, feed: _Feed) -> Iterator[Any]:
        # A cursor exchanges the global generators for its own as it loads, so training must wait for it.
        self._uses_threads |= threading.get_ident() != self._thread
        if self._uses_threads or self._is_being_read(besides=feed):
            return self._unfollowed_pass()
        history, restart = self.history, self._restart
        self._feed = weakref.ref(feed)
        self.inner.end()
        history.inner_passes += 1
        history.requests = 0
        if restart is not None and history.inner_passes < restart["inner_pass"]:
            return iter([copy.copy(self._stand_in)])
        if restart is None:
            self._note_start()
        else:
            self._restart = self._stand_in = None
            self._owned.rewind(restart["snapshot"])
            self.inner.load_state_dict(restart["inner_state"])
        self.inner.begin(max(self._epoch, self.inner.passes))
        history.requests = self.inner.position
        return _InnerPass(self.inner, self)

    def _is_being_read(self, besides: _Feed) -> bool:
        """Whether the wrapper still holds an earlier feed that has batches left."""
        earlier = self._feed and self._feed()
        has_more = self.inner.is_open and self.inner.position != self.inner.length()
        return earlier is not None and earlier is not besides and has_more

    def _note_start(self) -> None:
        history, snapshot = self.history, self._owned.snapshot()
        start = {
            "inner_pass": history.inner_passes,
            "inner_state": self.inner.state_dict(between=True),
            "snapshot": {**snapshot, "owned": self._owned.prune([snapshot["owned"]])[0]},
            "given": history.given,
            "held_back": history.taken - history.given,
        }
        history.starts = [*history.starts[-1:], stored.encode(stored.RESTART, start)]


class _InnerPass:
    """The batches of one inner pass. Each request is counted."""

    def __init__(self, inner: Any, follower: FollowedWrapper) -> None:
        self._inner, self._follower, self._number = inner, follower, inner.passes

    def __iter__(self) -> _InnerPass:
        return self

    def __next__(self) -> Any:
        inner, history = self._inner, self._follower.history
        if inner.passes != self._number or not inner.is_open:
            raise StopIteration
        history.requests += 1
        history.since_request = 0
        batch = inner.draw()
        if batch is END:
            raise StopIteration
        history.taken += 1
        return batch
