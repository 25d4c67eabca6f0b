"""Where the training loaders stand, beneath Lightning's fetcher and its `CombinedLoader`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from preempt._exact import rng
from preempt._exact.cursor import Cursor
from preempt._exact.source import END
from preempt.integrations._lightning import private


class _Feed:
    """What Lightning iterates in place of one loader."""

    def __init__(self, cursor: Cursor, epoch: Callable[[], int | None]) -> None:
        self.cursor, self._epoch = cursor, epoch
        self.gave = False
        """Whether the latest request got a batch. In a combination, one loader may run out early."""

    def __len__(self) -> int:
        return len(self.cursor)

    def __iter__(self) -> Iterator[Any]:
        if (epoch := self._epoch()) is not None:
            self.cursor.begin(epoch)
        return self

    def __next__(self) -> Any:
        batch = self.cursor.draw()
        self.gave = batch is not END
        if not self.gave:
            raise StopIteration
        return batch


class Loaders(contextlib.ExitStack):
    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.used = False
        """A batch was taken in this epoch. Lightning opens the first epoch's loaders before it begins."""
        self._trainer = trainer
        self._feeds: list[_Feed] = []
        self._bound = contextlib.ExitStack()
        self._iterator: Any = None
        self._made: dict[str, Any] = {}
        """The epoch and the random state in which `train_dataloader()` was last called."""
        self._fresh = False
        self._saved: dict[str, Any] | None = None
        self._iterator_state: dict[str, Any] = {}

    def __enter__(self) -> Loaders:
        self.enter_context(private.wrap(self._trainer, "load data", self._load))
        self.enter_context(private.wrap(self._trainer, "data is loaded", self._bind))
        self.enter_context(self._bound)
        self.callback(self._close_cursors)
        return self

    def end_epoch(self) -> None:
        if self.used:
            self.used = False
            for feed in self._feeds:
                feed.cursor.end()

    def state_dict(self, *, inside: bool) -> dict[str, Any]:
        trainer = self._trainer
        state = {"made": self._made, "validation": private.get(trainer, "validation loaders") is not None}
        if not inside:
            return {**state, "cursors": [feed.cursor.state_dict(between=True) for feed in self._feeds]}
        fetcher = private.get(trainer, "fetcher")
        ahead = len(getattr(fetcher, "batches", ()))  # With no length, it looks ahead to find the end.
        iterator = private.iterator_state(self._iterator, ahead)
        return {
            **state,
            "cursors": [
                feed.cursor.state_dict(feed.cursor.position - (ahead if feed.gave else 0))
                for feed in self._feeds
            ],
            "iterator": iterator,
            "fetcher": (fetcher.fetched, fetcher.done),
            "lengths": (trainer.num_training_batches, self._lengths()),
        }

    def set_out(self, saved: dict[str, Any]) -> None:
        """Begin the way back to `saved`. Until `arrive`, the loaders are empty and start no worker."""
        self._saved = saved

    def arrive(self, *, inside: bool, resized: bool) -> None:
        trainer, saved, self._saved = self._trainer, self._saved, None
        assert saved is not None
        for feed, cursor in zip(self._feeds, saved["cursors"], strict=False):
            feed.cursor.load_state_dict(cursor, resized=resized)
        if not inside:
            return
        fetcher, self.used = private.get(trainer, "fetcher"), True
        self._iterator_state = saved["iterator"]
        iter(fetcher)
        fetcher.fetched, fetcher.done = saved["fetcher"]
        (old, old_lengths), new = saved["lengths"], trainer.num_training_batches
        if old_lengths != self._lengths() and math.inf not in (old, new):
            # The cursors go on from the same fraction of the epoch, so Lightning's counters must too.
            batches = private.get(trainer, "batches").current
            fetcher.fetched = batches.ready * new // old
            vars(batches).update(dict.fromkeys(vars(batches), fetcher.fetched))

    def _load(self, load: Callable[[], None]) -> None:
        trainer = self._trainer
        before = private.get(trainer, "loaders")
        if self._saved is None or before is not None:
            made = {"epoch": trainer.current_epoch, "rng": rng.capture()}
            load()
        else:  # The loader may depend on either, if it is made anew every few epochs.
            made = self._saved["made"] or {"epoch": trainer.current_epoch, "rng": {}}
            if self._saved["validation"]:
                self._load_validation()
            rng.restore(made["rng"])
            with private.replace(trainer, "current epoch", made["epoch"]):
                load()
        if self._fresh:
            self._made, self._fresh = made, False

    def _load_validation(self) -> None:
        """Now, because the sanity check is left out, and later it could draw from training's numbers."""
        self._trainer.validating = True
        private.get(self._trainer, "load validation data")()
        self._trainer.training = True

    def _bind(self, load_states: Callable[[], None]) -> None:
        load_states()
        combined, self._fresh = private.get(self._trainer, "loaders"), True
        loaders = combined.flattened
        if len(loaders) != len(self._feeds):
            self._close_cursors()
            names = ["train"] if len(loaders) == 1 else [f"train[{i}]" for i in range(len(loaders))]
            ahead = math.inf in combined.limits
            self._feeds = [
                _Feed(Cursor(loader, name=name, prefetched=ahead), self._epoch)
                for loader, name in zip(loaders, names, strict=True)
            ]
        for feed, loader in zip(self._feeds, loaders, strict=True):
            if feed.cursor.loader is not loader:
                feed.cursor.rebind(loader)
        self._bound.close()
        self._bound.enter_context(private.iterating(combined, self._feeds, self._on_iterator))

    def _on_iterator(self, iterator: Any) -> None:
        vars(iterator).update(self._iterator_state)
        self._iterator, self._iterator_state = iterator, {}

    def _epoch(self) -> int | None:
        return None if self._saved is not None else int(private.get(self._trainer, "epoch"))

    def _lengths(self) -> list[int | None]:
        return [_length(feed) for feed in self._feeds]

    def _close_cursors(self) -> None:
        for feed in self._feeds:
            feed.cursor.close()


def _length(feed: _Feed) -> int | None:
    try:
        return len(feed)
    except (TypeError, NotImplementedError):
        return None
