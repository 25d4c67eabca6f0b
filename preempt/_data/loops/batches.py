"""The objects that `guard.batches()` returns to the script.

They only remember the arguments of the call. The loop itself runs in `progress`, and it starts when the
script calls `iter()` on them, as a `for` statement does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol


class LoopStarter(Protocol):
    """A function that starts a loop. If the loop is `numbered`, it yields `(index, batch)` pairs."""

    def __call__(self, batches: Batches, *, numbered: bool) -> Iterator[Any]: ...


class Batches:
    """The batches of a loader. After a resume, iteration goes on from the batch at which the run stopped.

    `guard.batches()` returns this object. Every rank iterates over its own.
    """

    def __init__(self, start: LoopStarter, loader: Any, name: str, until_step: int | None) -> None:
        self._start = start
        self.loader = loader
        self.name = name
        self.until_step = until_step

    def __iter__(self) -> Iterator[Any]:
        return self._start(self, numbered=False)

    def enumerate(self) -> NumberedBatches:
        """Start the loop, and yield each batch together with its index in the epoch.

        The index is right after a resume too. With `until_step`, it goes back to 0 with each new epoch.

        Returns:
            An iterator over `(index, batch)` pairs. Its `len()` is that of a whole epoch.
        """
        return NumberedBatches(self._start(self, numbered=True), self)

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, even if a resumed epoch has fewer left."""
        return len(self.loader)


class NumberedBatches:
    """An iterator over `(index, batch)` pairs that also has a length, so that a progress bar can show it."""

    def __init__(self, pairs: Iterator[tuple[int, Any]], batches: Batches) -> None:
        self._pairs = pairs
        self._batches = batches

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self._pairs

    def __next__(self) -> tuple[int, Any]:
        return next(self._pairs)

    def __len__(self) -> int:
        return len(self._batches)

    def __bool__(self) -> bool:
        # Without this method Python would call `__len__`, which raises if the loader has no length.
        return True

    def close(self) -> None:
        """End the loop early, as `close()` does for a generator."""
        close = getattr(self._pairs, "close", None)
        if close is not None:
            close()
