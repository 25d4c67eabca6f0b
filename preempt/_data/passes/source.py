"""An iterator that can be brought back to where it was, by running it again from the same random state.

The items of a `Source` are a sampler's indices or a stream's batches. It takes one snapshot of the random
state before `iter()`, and another before the first `next()`, since the script may draw numbers between the
two. Most samplers draw nothing after that. An iterator that does go on drawing would take turns with training
on the global generators. A replay could not repeat those turns, because it does not train. So from its second
item on, such an iterator runs with a separate set of generators (see `rng.IsolatedRng`).

A digest of the first item shows whether a replay really gives the same items.

There are two ways to skip items in a replay. `jump` is for indices, and `read_past` is for batches.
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
from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import rng
from preempt._data.loaders.owned import OwnedState

END: Any = object()
"""What the `draw` methods return in place of an item when the pass is over."""

Skip = Callable[[Iterator[Any], int], None]
"""A function that moves an iterator on by a number of items."""

# The iterators of lists, tuples and ranges. Their position can be set with the methods that pickle uses.
_JUMPABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_REPORT_EVERY_S = 10


class Source:
    """One pass over a sampler's indices or a stream's batches. Make it just before `iter()` is called.

    Args:
        owned: The random state that the items depend on.
        isolate: The iterator may draw from the global generators after its first item, so it needs its own.

    Attributes:
        at_iter: The snapshot from before `iter()`.
        drawn: How often `next()` was called on the iterator, including the call that found its end.
        isolated_rng: The iterator's own generators, from its second item on.
    """

    def __init__(self, owned: OwnedState, *, isolate: bool) -> None:
        self.at_iter = owned.snapshot()
        self.drawn = 0
        self.isolated_rng: rng.IsolatedRng | None = None
        self._owned = owned
        self._isolate = isolate
        self._items: Iterator[Any] = iter(())
        self._at_first_item: rng.State | None = None  # The snapshot from before the first `next()`.
        self._first_digest: int | None = None
        self._ahead: deque[Any] = deque()  # Items that a replay has drawn, and that are still to be used.
        self._ended = False  # The iterator has run out, or the rest was given up.
        self._exhausted = False  # The iterator has run out.

    @property
    def ahead(self) -> int:
        """How many of the next items had already been drawn before the stop."""
        return len(self._ahead)

    @property
    def has_ended(self) -> bool:
        return self._ended

    def read_from(self, items: Iterator[Any]) -> None:
        self._items = items

    def draw(self) -> Any:
        """Return the next item, or `END`. This runs for every batch."""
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
            # `separate` is too slow for every batch, so we call it only when the count is a power of two.
            if self.drawn & (self.drawn - 1) == 0:
                self.isolated_rng.separate(last=False)
        if item is END:
            self._exhausted = True
            self._end()
        return item

    def _draw_first(self) -> Any:
        """Draw the first item with the global generators, so that a shuffle is that of the bare loader."""
        self._at_first_item = self._owned.snapshot()
        item = next(self._items, END)
        self._first_digest = stable_digest(item)
        self.isolated_rng = rng.IsolatedRng() if self._isolate else None
        return item

    def close(self) -> None:
        """Give up the rest of the items, and let go of the iterator, which may hold workers."""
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
            "isolated_rng": self.isolated_rng_state(),
        }

    def isolated_rng_state(self) -> rng.State | None:
        return None if self.isolated_rng is None else self.isolated_rng.state_dict()

    def replay(self, state: rng.State, position: int, skip: Skip) -> bool:
        """Run the iterator up to `position`, and return whether its first item and draws match `state`.

        Call this inside `OwnedState.fork_rng`, since it sets the global generators.
        """
        had_begun = position > 0 or state.get("drawn")
        if not had_begun:
            return True
        if state.get("at_first_item"):
            self._owned.rewind(state["at_first_item"])
        first_item = self._draw_first()
        if position == 0 and first_item is not END:
            self._ahead.append(first_item)
        self.drawn = max(position, 1)
        if skip is jump and self.isolated_rng is not None:
            # Indices are cheap, so a swap of the generators for each of them would take most of the time.
            self.isolated_rng.call(jump, self._items, self.drawn - 1)
        else:
            skip(self._one_by_one(), self.drawn - 1)
        self._draw_ahead(state)

        has_same_draws = True
        saved_rng = state.get("isolated_rng")
        if self.isolated_rng is not None and saved_rng:
            has_same_draws = self.isolated_rng.has_drawn_as(saved_rng)
            self.isolated_rng.load_state_dict(saved_rng)
        saved_digest = state.get("first_batch_digest")
        if saved_digest is None:
            return True  # There is nothing to compare with.
        return has_same_draws and saved_digest == self._first_digest

    def adopt(self, state: rng.State, position: int) -> None:
        """Take over `state` with no replay, for an iterator that has come to `position` in another way.

        Call this inside `OwnedState.fork_rng`.
        """
        self._at_first_item = state["at_first_item"]
        self._first_digest = state["first_batch_digest"]
        self.drawn = position
        if state["isolated_rng"]:
            self.isolated_rng = rng.IsolatedRng()
            self.isolated_rng.load_state_dict(state["isolated_rng"])
        self._draw_ahead(state)

    def _draw_ahead(self, state: rng.State) -> None:
        """Draw the items that workers or a framework had taken but not used before the stop, and keep them.

        Only then is the iterator where it was.
        """
        count = max(state.get("drawn", 0) - self.drawn, 0)
        self._ahead.extend(itertools.islice(self._one_by_one(), count))
        self.drawn += count
        self._exhausted = state.get("exhausted", False)
        self._ended = self._exhausted

    def _one_by_one(self) -> Iterator[Any]:
        """Return the items, with a swap of the generators around each, just as in `draw`.

        One swap for all would give other numbers, because each swap drops NumPy's cached normal value.
        """
        isolated = self.isolated_rng
        if isolated is None:
            return self._items
        # `iter(function, END)` would be shorter, but it compares each batch with `==`.
        calls = (isolated.call(next, self._items, END) for _ in itertools.count())
        return itertools.takewhile(lambda item: item is not END, calls)


def jump(items: Iterator[Any], count: int) -> None:
    """Skip `count` items. That takes no time if they come from a list or a range, as in torch's samplers."""
    while count > 0:
        if hasattr(items, "preempt_jump"):
            items.preempt_jump(count)
            return
        # A sampler's `__iter__` is usually a generator that stands at a line such as `yield from a_list`.
        innermost: Any = items
        while getattr(innermost, "gi_yieldfrom", None) is not None:
            innermost = innermost.gi_yieldfrom
        if type(innermost) not in _JUMPABLE:
            next(itertools.islice(items, count, count), None)  # This reads and drops `count` items.
            return
        distance = min(count, innermost.__length_hint__())
        if distance:
            index = innermost.__reduce__()[2] or 0  # From Python 3.12 on, a range gives None here.
            innermost.__setstate__(index + distance)
            count -= distance
        if count == 0:
            return
        # This list is used up. Take one item in the usual way, so that a generator moves on to its next list.
        if next(items, END) is END:
            return
        count -= 1


@dataclasses.dataclass
class Replay:
    """A replay of `count` batches that is running. A stop does not wait for a long one."""

    name: str
    count: int
    began_at: float
    done: int = 0

    def is_long(self) -> bool:
        """Return whether the replay has run for a while, and its end is not near."""
        elapsed_s = time.monotonic() - self.began_at
        remaining_s = elapsed_s * (self.count - self.done) / (self.done + 1)
        return elapsed_s > 0.5 and remaining_s > 2


_replays: list[Replay] = []  # The outermost comes first. A wrapper's replay may contain that of its loader.


def replay_under_way() -> Replay | None:
    """Return the outermost replay that is running, or None. Any thread may call this."""
    try:
        return _replays[0]
    except IndexError:  # A test beforehand would not do, since the replay may end at any moment.
        return None


def read_past(name: str, items: Iterator[Any], count: int, *, show: bool) -> None:
    """Load and drop `count` batches of the loader `name`.

    With `show`, a terminal gets a progress bar, and a job's log gets a line now and then.
    """
    from rich.console import Console
    from rich.progress import Progress

    has_bar = show and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    next_report_at = time.monotonic() + _REPORT_EVERY_S
    bar = Progress(console=Console(stderr=True), transient=True, disable=not has_bar)
    with bar, contextlib.ExitStack() as undo:
        replay = Replay(name, count, time.monotonic())
        _replays.append(replay)
        undo.callback(_replays.pop)
        task = bar.add_task(f"preempt: replaying {name!r}", total=count)
        for done, _ in enumerate(itertools.islice(items, count), 1):
            replay.done = done
            if has_bar:
                bar.advance(task)
            elif show and time.monotonic() > next_report_at:
                next_report_at = time.monotonic() + _REPORT_EVERY_S
                # `Source.replay` has read the first batch already, so the counts are one higher.
                log.info("loader %r: replayed %d of %d batches", name, done + 1, count + 1)
