"""An iterator that can be brought back to where it was, by running it again from the same random state."""

from __future__ import annotations

import itertools
import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from preempt._exact import plain, rng
from preempt._exact.owned import Owned
from preempt._log import log

END: Any = object()
Skip = Callable[[Iterator[Any], int], None]
_JUMPABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_REPORT_EVERY_S = 10


class Source:
    """One pass over a sampler's indices or a stream's batches.

    Args:
        owned: The random state that the items depend on.
        isolate: Whether the iterator may draw from the global generators after its first item. Those
            draws would interleave with training's, which no replay can repeat, so they go aside.
    """

    def __init__(self, owned: Owned, *, isolate: bool) -> None:
        self.items: Iterator[Any] = iter(())
        self.opened = owned.mark()  # Before `iter()`.
        self.first: rng.State | None = None  # Before the first `next()`, which may come much later.
        self.drawn = 0  # Calls of `next()`, the one that ended it included.
        self.aside: rng.IsolatedRng | None = None
        self._owned, self._isolate = owned, isolate
        self._ahead: deque[Any] = deque()
        self._witness: int | None = None
        self._ended = self._exhausted = False

    @property
    def ahead(self) -> int:
        """How many of the next items had been drawn before the stop."""
        return len(self._ahead)

    def draw(self) -> Any:
        """The next item, or `END`."""
        if self._ahead:
            return self._ahead.popleft()
        if self._ended:
            return END
        self.drawn += 1
        if self.first is None:
            item = self._draw_first()
        elif self.aside is None:
            item = next(self.items, END)
        else:
            item = self.aside.call(next, self.items, END)
            if self.drawn & (self.drawn - 1) == 0:  # Too slow for every batch, so ever more rarely.
                self.aside.part(last=False)
        if item is END:
            self._exhausted = True
            self.end()
        return item

    def _draw_first(self) -> Any:
        self.first = self._owned.mark()
        item = next(self.items, END)
        self._witness = plain.digest(item)
        self.aside = rng.IsolatedRng() if self._isolate else None
        return item

    def end(self) -> None:
        self._ended = True
        if self.aside is not None:
            self.aside.part(last=True)

    def state_dict(self) -> rng.State:
        return {
            "opened": self.opened,
            "first": self.first,
            "drawn": self.drawn,
            "exhausted": self._exhausted,
            "witness": self._witness,
            "aside": self.aside and self.aside.state_dict(),
        }

    def replay(self, state: rng.State, position: int, skip: Skip) -> bool:
        """Go to `position`, within an excursion. Returns whether the first item and all draws are as before.

        Items that had been drawn but not used, by workers or a framework, are drawn again now and kept:
        only then is the iterator where it was.
        """
        if not (position or state.get("drawn")):
            return True
        if state.get("first"):
            self._owned.rewind(state["first"])
        item = self._draw_first()
        if not position and item is not END:
            self._ahead.append(item)
        self.drawn = max(position, 1)
        if skip is jump and self.aside:
            self.aside.call(jump, self.items, self.drawn - 1)
        else:
            skip(self._one_by_one(), self.drawn - 1)
        self._draw_ahead(state)
        same = state.get("witness") in (None, self._witness)
        if self.aside and state.get("aside"):
            same &= plain.digest(self.aside.state_dict()["rng"]) == plain.digest(state["aside"]["rng"])
            self.aside.load_state_dict(state["aside"])
        return same

    def adopt(self, state: rng.State, position: int) -> None:
        """Take over from `state`, within an excursion, where the iterator has found `position` by itself."""
        self.first, self._witness, self.drawn = state["first"], state["witness"], position
        if state["aside"]:
            self.aside = rng.IsolatedRng()
            self.aside.load_state_dict(state["aside"])
        self._draw_ahead(state)

    def _draw_ahead(self, state: rng.State) -> None:
        count = max(state.get("drawn", 0) - self.drawn, 0)
        self._ahead.extend(itertools.islice(self._one_by_one(), count))
        self.drawn += count
        self._ended = self._exhausted = state.get("exhausted", False)

    def _one_by_one(self) -> Iterator[Any]:
        """The items, with a swap for each as in `draw`: it drops the normal deviate that NumPy had cached."""
        if (aside := self.aside) is None:
            return self.items
        # Not `iter(fn, END)`, which would compare each batch with `==`.
        calls = (aside.call(next, self.items, END) for _ in itertools.count())
        return itertools.takewhile(lambda item: item is not END, calls)


def jump(items: Iterator[Any], count: int) -> None:
    """Skip items: at once where they come from a list or a range, as those of torch's samplers do."""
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


def read_past(name: str, items: Iterator[Any], count: int, *, show: bool) -> None:
    """Load and drop batches. Progress is a bar on a terminal, and a line now and then in a job's log."""
    from rich.console import Console
    from rich.progress import Progress

    bar = show and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    due = time.monotonic() + _REPORT_EVERY_S
    with Progress(console=Console(stderr=True), transient=True, disable=not bar) as progress:
        task = progress.add_task(f"preempt: replaying {name!r}", total=count)
        for done, _ in enumerate(itertools.islice(items, count), 1):
            if bar:
                progress.advance(task)
            elif show and time.monotonic() > due:
                due = time.monotonic() + _REPORT_EVERY_S
                log.info("loader %r: replayed %d of %d batches", name, done + 1, count + 1)
