"""What `guard.batches` returns. The loop itself runs in `progress`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol


class LoopStarter(Protocol):
    """Begins a loop. If it is `numbered`, each batch comes with its index."""

    def __call__(self, batches: Batches, *, numbered: bool) -> Iterator[Any]: ...


class Batches:
    """A loader's batches, from where the run stopped."""

    def __init__(self, start: LoopStarter, loader: Any, name: str, until_step: int | None) -> None:
        self._start = start
        self.loader, self.name, self.until_step = loader, name, until_step

    def __iter__(self) -> Iterator[Any]:
        return self._start(self, numbered=False)

    def enumerate(self) -> NumberedBatches:
        """Pairs of a batch's index in its epoch and the batch. With `until_step`, each epoch begins at 0."""
        return NumberedBatches(self._start(self, numbered=True), self)

    def __len__(self) -> int:
        """The batches in a whole epoch, wherever the run stands."""
        return len(self.loader)


class NumberedBatches:
    """An iterator with the length of its `Batches`, for progress bars."""

    def __init__(self, pairs: Iterator[tuple[int, Any]], batches: Batches) -> None:
        self._pairs, self._batches = pairs, batches

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self._pairs

    def __next__(self) -> tuple[int, Any]:
        return next(self._pairs)

    def __len__(self) -> int:
        return len(self._batches)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        getattr(self._pairs, "close", tuple)()
