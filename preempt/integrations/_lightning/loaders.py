"""Where the loaders stand, beneath Lightning's fetcher and its `CombinedLoader`.

Lightning iterates a stand-in for each loader, which takes its batches from a `Cursor`. Users still see
their own loaders. Where a loader has no length Lightning fetches a batch ahead, and the saved position
leaves that batch out.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from preempt._data import rng
from preempt._data.cursor import Cursor
from preempt._data.loader_adapter import is_stateful
from preempt._data.source import END
from preempt.integrations._lightning import private


class _CursorFeed:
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

    def length(self) -> int | None:
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None


class _Opaque:
    """A loader that keeps its own position, with nothing for a `Cursor` to reach into."""

    def __init__(self, loader: Any) -> None:
        self._loader: Collection[Any] = loader
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


class _CursorFeeds(dict[int, _CursorFeed]):
    """Those of one `CombinedLoader`, by position. They outlive it, if the loaders are made anew."""

    def __init__(
        self,
        name: str,
        epoch: Callable[[], int | None],
        wanted: Callable[[Any], bool],
        make_cursor: Callable[..., Cursor],
    ) -> None:
        super().__init__()
        self._name, self._epoch, self._wanted = name, epoch, wanted
        self._make_cursor = make_cursor
        self._bound = contextlib.ExitStack()
        self.iterator: Any = None
        self._next_iterator_state: dict[str, Any] = {}

    def bind(self, combined: Any, *, prefetched: bool = False, own_positions: bool = False) -> None:
        self._bound.close()
        loaders, earlier = combined.flattened, dict(self)
        self.clear()
        for index, loader in enumerate(loaders):
            if not self._wanted(loader):
                continue
            if own_positions and is_stateful(loader):
                loader = _Opaque(loader)
            name = self._name if len(loaders) == 1 else f"{self._name}[{index}]"
            if index not in earlier:
                earlier[index] = _CursorFeed(
                    self._make_cursor(loader, name, prefetched=prefetched), self._epoch
                )
            self[index] = earlier.pop(index)
            if self[index].cursor.loader is not loader:
                self[index].cursor.rebind(loader)
        for feed in earlier.values():
            feed.cursor.close()
        if self:
            stand_ins = [self.get(index, loader) for index, loader in enumerate(loaders)]
            self._bound.enter_context(private.iterating(combined, stand_ins, self._on_iterator))

    def end(self) -> None:
        for feed in self.values():
            feed.cursor.end()

    def close(self) -> None:
        with self._bound:
            for feed in self.values():
                self._bound.callback(feed.cursor.close)

    def between_passes(self) -> dict[int, Any]:
        return {index: feed.cursor.state_dict(between=True) for index, feed in self.items()}

    def load(self, cursors: dict[int, Any], *, resized: bool) -> None:
        for index in self.keys() & cursors.keys():
            self[index].cursor.load_state_dict(cursors[index], resized=resized)

    def restore_next_iterator(self, state: dict[str, Any]) -> None:
        self._next_iterator_state = state

    def _on_iterator(self, iterator: Any) -> None:
        vars(iterator).update(self._next_iterator_state)
        self.iterator, self._next_iterator_state = iterator, {}


def _keeps_random_state(loader: Any) -> bool:
    """Whether one pass over a loader leaves random state behind for the next."""
    return bool(getattr(loader, "persistent_workers", False) or getattr(loader, "generator", None))


class Loaders(contextlib.ExitStack):
    """The training and validation loaders of one fit. Entering it patches the trainer."""

    def __init__(self, trainer: Any, make_cursor: Callable[..., Cursor]) -> None:
        super().__init__()
        self._used = False
        """A batch was taken in this epoch. Lightning opens the first epoch's loaders before it begins."""
        self._trainer = trainer
        self._train = _CursorFeeds("train", self._epoch, lambda _loader: True, make_cursor)
        self._validation = _CursorFeeds("validation", self._epoch, _keeps_random_state, make_cursor)
        self._own_positions = False
        """Lightning has loaded the loaders' states from `ckpt_path`, which a `Cursor` would override."""
        self._made: dict[str, Any] = {}
        """The epoch and the random state in which `train_dataloader()` was last called."""
        self._making: dict[str, Any] = {}
        self._validation_made: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None

    def __enter__(self) -> Loaders:
        self.enter_context(private.wrap(self._trainer, "load data", self._load))
        self.enter_context(private.wrap(self._trainer, "data is loaded", self._bind))
        self.enter_context(private.wrap(self._trainer, "load validation data", self._load_validation))
        self.callback(self._train.close)
        self.callback(self._validation.close)
        return self

    def unload(self) -> None:
        """Drop the training loaders if a hook has had them opened before the checkpoint was restored."""
        self._train.close()
        self._train.clear()
        private.put(self._trainer, "loaders", None)

    def begin_batch(self) -> None:
        self._used = True

    def end_epoch(self) -> None:
        if self._used:
            self._used = False
            self._train.end()

    def end_validation(self) -> None:
        self._validation.end()

    def state_dict(self, *, inside: bool) -> dict[str, Any]:
        """`inside` an epoch, or between two."""
        trainer, feeds = self._trainer, self._train
        validates = private.get(trainer, "validation loaders") is not None
        state = {
            "made": self._made,
            "validation_made": self._validation_made,
            "own_positions": self._own_positions,
            "validation": self._validation.between_passes() if validates else None,
        }
        if not inside:
            return {**state, "train": feeds.between_passes()}
        ahead = private.fetched_ahead(trainer)
        return {
            **state,
            "train": {
                index: feed.cursor.state_dict(feed.cursor.position - (ahead if feed.gave else 0))
                for index, feed in feeds.items()
            },
            "iterator": private.iterator_state(feeds.iterator, ahead),
            "fetcher": private.fetcher_state(trainer),
            "batches": trainer.num_training_batches,
            "lengths": [feed.length() for feed in feeds.values()],
        }

    def begin_restore(self, saved: dict[str, Any]) -> None:
        """Until `finish_restore`, the loaders are empty and start no worker."""
        self._saved, self._own_positions = saved, saved["own_positions"]

    def finish_restore(self, *, inside: bool, resized: bool) -> None:
        trainer, saved, self._saved = self._trainer, self._saved, None
        assert saved is not None
        self._train.load(saved["train"], resized=resized)
        self._validation.load(saved["validation"] or {}, resized=resized)
        if not inside:
            return
        self._used = True
        self._train.restore_next_iterator(saved["iterator"])
        (fetched, done), old, new = saved["fetcher"], saved["batches"], trainer.num_training_batches
        lengths = [feed.length() for feed in self._train.values()]
        if lengths != saved["lengths"] and math.inf not in (old, new):
            # The cursors go on from the same fraction of the epoch, so Lightning's counters must too.
            fetched = fetched * new // old
            private.move_in_epoch(trainer, fetched)
        private.reopen_fetcher(trainer, fetched, done if new == math.inf else fetched >= new)

    def _load(self, load: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._saved is None or self._train or not self._saved["made"]:
            self._making = self._now()
            load()
            return
        if self._saved["validation"] is not None:  # Later, it could draw from training's numbers.
            trainer.validating = True
            with self._as_when(self._saved.get("validation_made") or self._now()):
                private.get(trainer, "load validation data")()
            trainer.training = True
        self._making = self._saved["made"]
        with self._as_when(self._making):
            load()

    def _now(self) -> dict[str, Any]:
        return {"epoch": self._trainer.current_epoch, "rng": rng.capture()}

    def _as_when(self, made: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """A loader that is made anew every few epochs may depend on the epoch, and on the random state."""
        rng.restore(made["rng"])
        return private.replace(self._trainer, "current epoch", made["epoch"])

    def _bind(self, load_states: Callable[[], None]) -> None:
        if private.get(self._trainer, "restarting") and private.get(self._trainer, "loader states"):
            self._own_positions = True
        load_states()
        combined, self._made = private.get(self._trainer, "loaders"), self._making
        self._train.bind(combined, prefetched=math.inf in combined.limits, own_positions=self._own_positions)

    def _load_validation(self, load: Callable[[], None]) -> None:
        before, making = private.get(self._trainer, "validation loaders"), self._now()
        load()
        if (combined := private.get(self._trainer, "validation loaders")) is not None:
            self._validation.bind(combined)
        if combined is not before:
            self._validation_made = making

    def _epoch(self) -> int | None:
        return None if self._saved is not None else int(private.get(self._trainer, "epoch"))
