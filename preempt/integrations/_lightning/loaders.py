"""Saves and restores the position of each loader, beneath Lightning's fetcher and its `CombinedLoader`.

Lightning gets its batches through three layers: its fetcher, a `CombinedLoader`, and the user's loaders. We
give the `CombinedLoader` a proxy for each loader. The proxy takes its batches from a `Cursor`, which can say
where it stands and go on from there in another process. Users still see their own loaders.

If a loader has no length, Lightning fetches one batch ahead to find its end. The saved position leaves that
batch out, since it has not been trained on.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from preempt._data import rng
from preempt._data.cursor import Cursor
from preempt._data.loaders.loader_adapter import is_stateful
from preempt._data.passes.source import END
from preempt.integrations._lightning import private


class _LoaderProxy:
    """What Lightning iterates in place of one loader."""

    def __init__(self, cursor: Cursor, get_epoch: Callable[[], int | None]) -> None:
        """`get_epoch` returns None during a restore. No pass is begun then, so the proxy is empty."""
        self.cursor = cursor
        self._get_epoch = get_epoch
        self.gave_batch = False
        """Whether the latest request got a batch. One of several combined loaders may run out early."""

    def __len__(self) -> int:
        return len(self.cursor)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._get_epoch()
        if epoch is not None:
            self.cursor.begin(epoch)
        return self

    def __next__(self) -> Any:
        batch = self.cursor.draw()
        self.gave_batch = batch is not END
        if not self.gave_batch:
            raise StopIteration
        return batch

    def length(self) -> int | None:
        """Return the number of batches, or None if the loader has no length."""
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None


class _Opaque:
    """Hides all of a loader but its iterator and its state, so that a `Cursor` leaves the position to it."""

    def __init__(self, loader: Any) -> None:
        self._loader: Collection[Any] = loader
        self.state_dict = loader.state_dict
        self.load_state_dict = loader.load_state_dict

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


class _LoaderProxies(dict[int, _LoaderProxy]):
    """The proxies in one `CombinedLoader`, by position. They are kept if Lightning rebuilds the loaders."""

    def __init__(
        self,
        name: str,
        get_epoch: Callable[[], int | None],
        needs_cursor: Callable[[Any], bool],
        make_cursor: Callable[..., Cursor],
    ) -> None:
        super().__init__()
        self._name = name
        self._get_epoch = get_epoch
        self._needs_cursor = needs_cursor
        self._make_cursor = make_cursor
        self._patch = contextlib.ExitStack()
        self.iterator: Any = None
        """The latest iterator of the `CombinedLoader`."""
        self._next_iterator_state: dict[str, Any] = {}

    def bind(self, combined: Any, *, prefetched: bool = False, own_positions: bool = False) -> None:
        """Have `combined` iterate proxies. With `own_positions`, stateful loaders keep their own position."""
        self._patch.close()
        loaders = combined.flattened
        unused = dict(self)
        self.clear()
        for index, loader in enumerate(loaders):
            if not self._needs_cursor(loader):
                continue
            if own_positions and is_stateful(loader):
                loader = _Opaque(loader)
            if index in unused:
                proxy = unused.pop(index)
            else:
                name = self._name if len(loaders) == 1 else f"{self._name}[{index}]"
                proxy = _LoaderProxy(self._make_cursor(loader, name, prefetched=prefetched), self._get_epoch)
            self[index] = proxy
            if proxy.cursor.loader is not loader:
                proxy.cursor.rebind(loader)
        for proxy in unused.values():
            proxy.cursor.close()
        if self:
            iterables = [self.get(index, loader) for index, loader in enumerate(loaders)]
            self._patch.enter_context(private.iterating(combined, iterables, self._on_iterator))

    def end_pass(self) -> None:
        for proxy in self.values():
            proxy.cursor.end()

    def close(self) -> None:
        """Close the cursors, and give the `CombinedLoader` its own loaders back."""
        with self._patch:  # The stack closes every cursor, even if one of them raises.
            for proxy in self.values():
                self._patch.callback(proxy.cursor.close)

    def states_between_passes(self) -> dict[int, Any]:
        return {index: proxy.cursor.state_dict(between=True) for index, proxy in self.items()}

    def load_states(self, states: dict[int, Any], *, resized: bool) -> None:
        for index in self.keys() & states.keys():
            self[index].cursor.load_state_dict(states[index], resized=resized)

    def restore_next_iterator(self, state: dict[str, Any]) -> None:
        """Give these attributes to the next iterator that the `CombinedLoader` makes."""
        self._next_iterator_state = state

    def _on_iterator(self, iterator: Any) -> None:
        vars(iterator).update(self._next_iterator_state)
        self.iterator = iterator
        self._next_iterator_state = {}


def _keeps_random_state(loader: Any) -> bool:
    """Return whether one pass over a loader leaves random state behind for the next."""
    return bool(getattr(loader, "persistent_workers", False) or getattr(loader, "generator", None))


class FitLoaders(contextlib.ExitStack):
    """The training and validation loaders of one fit, on one rank. Entering it patches the trainer.

    No save comes in the middle of a validation. So a validation loader needs a cursor only if it keeps random
    state from one pass to the next.

    A script may rebuild its loaders every few epochs, and they may then depend on the epoch and on the random
    state. We call these two the loaders' *origin*. We save it, and rebuild the loaders from the same origin.
    """

    def __init__(self, trainer: Any, make_cursor: Callable[..., Cursor]) -> None:
        super().__init__()
        self._trainer = trainer
        self._train = _LoaderProxies("train", self._epoch, lambda _loader: True, make_cursor)
        self._validation = _LoaderProxies("validation", self._epoch, _keeps_random_state, make_cursor)
        self._epoch_had_batch = False
        """Lightning opens the first epoch's loaders before that epoch begins. That pass must not be ended."""
        self._own_positions = False
        """Whether Lightning has loaded the loaders' states from `ckpt_path`. We must not override them."""
        self._train_origin: dict[str, Any] = {}
        self._next_train_origin: dict[str, Any] = {}
        """This becomes `_train_origin` if Lightning really builds new loaders in its current call."""
        self._validation_origin: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        """This is set only between `begin_restore` and `finish_restore`."""

    def __enter__(self) -> FitLoaders:
        self.enter_context(private.wrap(self._trainer, "load data", self._build_train))
        self.enter_context(private.wrap(self._trainer, "data is loaded", self._bind_train))
        self.enter_context(private.wrap(self._trainer, "load validation data", self._build_validation))
        self.callback(self._train.close)
        self.callback(self._validation.close)
        return self

    def unload(self) -> None:
        """Drop the training loaders, in case a hook has opened them before the checkpoint was restored."""
        self._train.close()
        self._train.clear()
        private.put(self._trainer, "loaders", None)

    def begin_batch(self) -> None:
        self._epoch_had_batch = True

    def end_epoch(self) -> None:
        """Give up the rest of the epoch's pass, which Lightning may have ended before the last batch."""
        if self._epoch_had_batch:
            self._epoch_had_batch = False
            self._train.end_pass()

    def end_validation(self) -> None:
        self._validation.end_pass()

    # Saving and restoring.

    def state_dict(self, *, mid_epoch: bool) -> dict[str, Any]:
        """Return where the loaders stand, in the middle of an epoch or between two. The keys are stored."""
        trainer = self._trainer
        has_validation = private.get(trainer, "validation loaders") is not None
        state = {
            "made": self._train_origin,
            "validation_made": self._validation_origin,
            "own_positions": self._own_positions,
            "validation": self._validation.states_between_passes() if has_validation else None,
        }
        if not mid_epoch:
            return {**state, "train": self._train.states_between_passes()}

        ahead = private.fetched_ahead(trainer)
        cursor_states = {}
        for index, proxy in self._train.items():
            trained_batches = proxy.cursor.position
            if proxy.gave_batch:
                trained_batches -= ahead
            cursor_states[index] = proxy.cursor.state_dict(trained_batches)
        return {
            **state,
            "train": cursor_states,
            "iterator": private.iterator_state(self._train.iterator, ahead),
            "fetcher": private.fetcher_state(trainer),
            "batches": trainer.num_training_batches,
            "lengths": [proxy.length() for proxy in self._train.values()],
        }

    def begin_restore(self, saved: dict[str, Any]) -> None:
        """Take a saved state. Until `finish_restore`, the loaders are empty and start no worker."""
        self._saved = saved
        self._own_positions = saved["own_positions"]

    def finish_restore(self, *, mid_epoch: bool, resized: bool) -> None:
        """Move the loaders to the saved position. `resized` says that the number of ranks has changed."""
        trainer = self._trainer
        saved = self._saved
        assert saved is not None
        self._saved = None
        self._train.load_states(saved["train"], resized=resized)
        self._validation.load_states(saved["validation"] or {}, resized=resized)
        if not mid_epoch:
            return

        self._epoch_had_batch = True
        self._train.restore_next_iterator(saved["iterator"])
        fetched, is_exhausted = saved["fetcher"]
        old_batches = saved["batches"]
        new_batches = trainer.num_training_batches
        lengths = [proxy.length() for proxy in self._train.values()]
        if lengths != saved["lengths"] and math.inf not in (old_batches, new_batches):
            # The cursors go on from the same fraction of the epoch, so Lightning's counters must too.
            fetched = fetched * new_batches // old_batches
            private.move_in_epoch(trainer, fetched)
        if new_batches != math.inf:
            is_exhausted = fetched >= new_batches
        private.reopen_fetcher(trainer, fetched, is_exhausted)

    # The wrappers of Lightning's methods.

    def _build_train(self, original: Callable[[], None]) -> None:
        """Let Lightning build the training loaders if it wants. In a restore, use their old origin."""
        trainer = self._trainer
        saved = self._saved
        is_built = bool(self._train)
        if saved is None or is_built or not saved["made"]:
            self._next_train_origin = self._current_origin()
            original()
            return
        if saved["validation"] is not None:
            # If Lightning built these loaders later, they could draw from training's random numbers.
            trainer.validating = True
            with self._return_to(saved.get("validation_made") or self._current_origin()):
                private.get(trainer, "load validation data")()
            trainer.training = True
        self._next_train_origin = saved["made"]
        with self._return_to(saved["made"]):
            original()

    def _bind_train(self, original: Callable[[], None]) -> None:
        """Put the proxies into new training loaders, right after Lightning has loaded their states."""
        if private.get(self._trainer, "restarting") and private.get(self._trainer, "loader states"):
            self._own_positions = True
        original()
        combined = private.get(self._trainer, "loaders")
        self._train_origin = self._next_train_origin
        self._train.bind(combined, prefetched=math.inf in combined.limits, own_positions=self._own_positions)

    def _build_validation(self, original: Callable[[], None]) -> None:
        """Let Lightning build the validation loaders if it wants, and note the origin of new ones."""
        previous = private.get(self._trainer, "validation loaders")
        origin = self._current_origin()
        original()
        combined = private.get(self._trainer, "validation loaders")
        if combined is not None:
            self._validation.bind(combined)
        if combined is not previous:
            self._validation_origin = origin

    def _current_origin(self) -> dict[str, Any]:
        return {"epoch": self._trainer.current_epoch, "rng": rng.capture()}

    def _return_to(self, origin: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Restore the origin's random state, and pretend to be in its epoch until the result is closed."""
        rng.restore(origin["rng"])
        return private.replace(self._trainer, "current epoch", origin["epoch"])

    def _epoch(self) -> int | None:
        """Return the epoch for a new pass, or None during a restore, when no pass may begin."""
        if self._saved is not None:
            return None
        return int(private.get(self._trainer, "epoch"))
