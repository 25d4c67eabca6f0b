"""An iterator that can be brought back to where it was, by running it again from the same random state.

The items are a sampler's indices or a stream's batches. A `Source` takes a snapshot of the random state
before `iter()` and another before the first `next()`, since the script may draw numbers between the two.
Most samplers draw nothing after that. One that does would take turns with training on the global
generators, and a replay could not repeat this, as it does not train. So such an iterator runs with a
separate set of generators from its second item on.

A digest of the first item shows whether a replay really gives the same items.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from preempt._base.log import log
from preempt._checkpoint.digests import stable_digest
from preempt._data import rng
from preempt._data.owned import OwnedState

END: Any = object()
Skip = Callable[[Iterator[Any], int], None]
_JUMPABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_REPORT_EVERY_S = 10


class Source:
    """One pass over a sampler's indices or a stream's batches.

    Args:
        owned: The random state that the items depend on.
        isolate: Whether the iterator may draw from the global generators after its first item.
    """

    def __init__(self, owned: OwnedState, *, isolate: bool) -> None:
        self._items: Iterator[Any] = iter(())
        self.at_iter = owned.snapshot()
        self._at_first_item: rng.State | None = None
        self.drawn = 0  # Calls of `next()`, the one that ended it included.
        self.isolated_rng: rng.IsolatedRng | None = None
        self._owned, self._isolate = owned, isolate
        self._ahead: deque[Any] = deque()
        self._first_digest: int | None = None
        self._ended = self._exhausted = False

    @property
    def ahead(self) -> int:
        """How many of the next items had been drawn before the stop."""
        return len(self._ahead)

    @property
    def has_ended(self) -> bool:
        return self._ended

    def read_from(self, items: Iterator[Any]) -> None:
        self._items = items

    def draw(self) -> Any:
        """The next item, or `END`."""
        if self._ahead:
            return self._ahead.popleft()
        if self._ended:
            return END
        self.drawn += 1
        if self._at_first_item is None:
            item = self._draw_first()
        elif self.isolated_rng is None:
            item = next(self._items, END)
        else:
            item = self.isolated_rng.call(next, self._items, END)
            if self.drawn & (self.drawn - 1) == 0:  # Too slow for every batch: only at powers of two.
                self.isolated_rng.separate(last=False)
        if item is END:
            self._exhausted = True
            self._end()
        return item

    def _draw_first(self) -> Any:
        self._at_first_item = self._owned.snapshot()
        item = next(self._items, END)
        self._first_digest = stable_digest(item)
        self.isolated_rng = rng.IsolatedRng() if self._isolate else None
        return item

    def close(self) -> None:
        """Give up the rest, and let go of the iterator, which may hold workers."""
        self._end()
        self._items = iter(())

    def _end(self) -> None:
        self._ended = True
        if self.isolated_rng is not None:
            self.isolated_rng.separate(last=True)

    def state_dict(self) -> rng.State:
        return {
            "at_iter": self.at_iter,
            "at_first_item": self._at_first_item,
            "drawn": self.drawn,
            "exhausted": self._exhausted,
            "first_batch_digest": self._first_digest,
            "isolated_rng": self.isolated_rng and self.isolated_rng.state_dict(),
        }

    def replay(self, state: rng.State, position: int, skip: Skip) -> bool:
        """Go to `position`, inside `fork_rng`. Returns whether the first item and all draws are as before.

        Items that had been drawn but not used, by workers or a framework, are drawn again now and kept:
        only then is the iterator where it was.
        """
        if not (position or state.get("drawn")):
            return True
        if state.get("at_first_item"):
            self._owned.rewind(state["at_first_item"])
        item = self._draw_first()
        if not position and item is not END:
            self._ahead.append(item)
        self.drawn = max(position, 1)
        if skip is jump and self.isolated_rng:
            self.isolated_rng.call(jump, self._items, self.drawn - 1)
        else:
            skip(self._one_by_one(), self.drawn - 1)
        self._draw_ahead(state)
        same = state.get("first_batch_digest") == self._first_digest
        if self.isolated_rng and (saved := state.get("isolated_rng")):
            same &= self.isolated_rng.has_drawn_as(saved)
            self.isolated_rng.load_state_dict(saved)
        return same or state.get("first_batch_digest") is None  # With no digest there is nothing to compare.

    def adopt(self, state: rng.State, position: int) -> None:
        """Take over `state`, inside `fork_rng`, for an iterator that is at `position` by its own state."""
        self._at_first_item, self._first_digest, self.drawn = (
            state["at_first_item"],
            state["first_batch_digest"],
            position,
        )
        if state["isolated_rng"]:
            self.isolated_rng = rng.IsolatedRng()
            self.isolated_rng.load_state_dict(state["isolated_rng"])
        self._draw_ahead(state)

    def _draw_ahead(self, state: rng.State) -> None:
        count = max(state.get("drawn", 0) - self.drawn, 0)
        self._ahead.extend(itertools.islice(self._one_by_one(), count))
        self.drawn += count
        self._ended = self._exhausted = state.get("exhausted", False)

    def _one_by_one(self) -> Iterator[Any]:
        """The items, each in its own call as in `draw`, since a call drops NumPy's cached normal value."""
        if (isolated := self.isolated_rng) is None:
            return self._items
        # Not `iter(fn, END)`, which would compare each batch with `==`.
        calls = (isolated.call(next, self._items, END) for _ in itertools.count())
        return itertools.takewhile(lambda item: item is not END, calls)


def jump(items: Iterator[Any], count: int) -> None:
    """Skip items. It takes no time if they come from a list or a range, as those of torch's samplers do."""
    while count > 0:
        if hasattr(items, "preempt_jump"):
            items.preempt_jump(count)
            return
        inner: Any = items
        while getattr(inner, "gi_yieldfrom", None) is not None:
            inner = inner.gi_yieldfrom
        if type(inner) not in _JUMPABLE:
            next(itertools.islice(items, count, count), None)
            return
        if hop := min(count, inner.__length_hint__()):
            inner.__setstate__((inner.__reduce__()[2] or 0) + hop)
            count -= hop
        if count and next(items, END) is END:  # A generator moves on to its next list.
            return
        count -= 1


@dataclasses.dataclass
class Replay:
    name: str
    count: int
    began_at: float
    done: int = 0

    def is_long(self) -> bool:
        """Whether it has run for a while, and its end is not near."""
        elapsed_s = time.monotonic() - self.began_at
        return elapsed_s > 0.5 and elapsed_s * (self.count - self.done) / (self.done + 1) > 2


_replays: list[Replay] = []


def replay_under_way() -> Replay | None:
    """For any thread."""
    return next(iter(_replays[:1]), None)


def read_past(name: str, items: Iterator[Any], count: int, *, show: bool) -> None:
    """Load and drop batches. Progress is a bar on a terminal, and a line now and then in a job's log."""
    from rich.console import Console
    from rich.progress import Progress

    bar = show and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    due = time.monotonic() + _REPORT_EVERY_S
    progress = Progress(console=Console(stderr=True), transient=True, disable=not bar)
    with progress, contextlib.ExitStack() as undo:
        _replays.append(replay := Replay(name, count, time.monotonic()))
        undo.callback(_replays.pop)
        task = progress.add_task(f"preempt: replaying {name!r}", total=count)
        for done, _ in enumerate(itertools.islice(items, count), 1):
            replay.done = done
            if bar:
                progress.advance(task)
            elif show and time.monotonic() > due:
                due = time.monotonic() + _REPORT_EVERY_S
                log.info("loader %r: replayed %d of %d batches", name, done + 1, count + 1)
