"""Reaches into a `DataLoader` as its iterator is made, through any wrapper, and leaves it as it was.

All knowledge of the private attributes of torch's, torchdata's and the frameworks' loaders is here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from preempt._exact import owned, rng

_OURS = "_preempt_twin"


def _is(value: object, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(kind.__name__ == name and package in kind.__module__ for kind in type(value).__mro__)


def is_torchdata(loader: object) -> bool:
    return _is(loader, "torchdata", "StatefulDataLoader")


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


class LoaderAdapter:
    """The `DataLoader` inside a loader, and the iterator that we made for it.

    Attributes:
        core: The `DataLoader`, or None for any other iterable.
        looks_ahead: Whether a wrapper loads each batch while the one before it is still to be trained on.
        transparent: Whether the wrappers are known to yield one batch for each of the core's.
        iterator: torch's own iterator, in the newest pass.
        birth: The random state in which the persistent workers were first started.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.looks_ahead, self.transparent = False, True
        self._fabric = _is(loader, "fabric", "_FabricDataLoader")
        core = loader._dataloader if self._fabric else loader
        if _is(core, "accelerate", "DataLoaderAdapter"):
            self.looks_ahead = True
            self.transparent = _is(core, "accelerate", "DataLoaderShard") and not core.skip_batches
            core = core.base_dataloader
        self.core: Any = core if issubclass(type(core), DataLoader) and hasattr(core, "collate_fn") else None
        self.iterator: Any = None
        self.epoch = 0
        self.birth: rng.State | None = None

    @property
    def custom(self) -> bool:
        """Whether a subclass has its own `__iter__`, which may drop, merge or buffer batches."""
        return not type(self.core).__iter__.__module__.startswith(("torch.", "torchdata."))

    @property
    def streams(self) -> bool:
        return self.core is None or isinstance(self.core.dataset, IterableDataset)

    @property
    def dataset(self) -> Any:
        return getattr(self.loader if self.core is None else self.core, "dataset", None)

    @property
    def sampler(self) -> Any:
        """What yields one index, or one list of them, for each batch."""
        if self.core is None:
            return getattr(self.loader, "sampler", None)
        return None if self.streams else self.core._index_sampler

    @property
    def workers(self) -> int:
        return 0 if self.core is None else int(self.core.num_workers)

    @property
    def persistent(self) -> bool:
        return bool(self.workers and self.core.persistent_workers)

    def length(self) -> int | None:
        # Once asked for its length, a loader warns of every batch that a stream yields beyond it.
        with self._replaced({"_IterableDataset_len_called": None}):
            try:
                return len(self.loader)
            except (TypeError, NotImplementedError):
                return None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if self._fabric:
            self.loader._num_iter_calls = epoch  # Fabric sets the epoch itself, from this count.
        parts = [self.loader, self.dataset if self.streams else None]
        for part in parts + [part for _, part in owned.inner_samplers(self.sampler)]:
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    @contextlib.contextmanager
    def _replaced(self, fields: dict[str, Any]) -> Iterator[None]:
        own = {} if self.core is None else vars(self.core)
        before = {name: own[name] for name in fields if name in own}
        own.update(fields)
        try:
            yield
        finally:
            for name in fields:
                own.pop(name, None)
            own.update(before)

    @contextlib.contextmanager
    def intercept(self, make: Callable[[], Any]) -> Iterator[None]:
        """While the block runs, the core gets its iterator from `make`."""
        before = self.iterator
        with self._replaced(
            {"_get_iterator": make, "_iterator": None, "_initial_iter_for_state_dict": False}
        ):
            yield
        if self.iterator is not before and is_torchdata(self.core):
            self.core._iterator = self.iterator  # Or else its `state_dict()` would start more workers.

    def twin(self, **fields: Any) -> Any:
        """A shallow copy of the core, with other values in `fields`."""
        twin = object.__new__(type(self.core))
        vars(twin).update(vars(self.core), next_iter_state=None, **{_OURS: True})
        vars(twin).pop("_get_iterator", None)
        vars(twin).update(fields)
        return twin

    def start(
        self,
        twin: Any,
        state: owned.Owned,
        rest: Callable[[], Any] = contextlib.nullcontext,
        greeting: object = None,
    ) -> Any:
        """Begin a pass, drawing from the generators just what an undisturbed run would.

        Persistent workers take a seed only when they are born. If that was in an earlier attempt, they are
        born again from the same state, within `rest()`, and the pass begins as any later one does.
        Each of them unpickles `greeting` before such a pass.
        """
        if not self.persistent:
            self.iterator = twin._get_iterator()
            return self.iterator
        if self.birth is None:
            self.close()
            self.birth = {**state.mark(), "epoch": self.epoch}
            self.iterator = twin._get_iterator()
            return self.iterator
        if self.iterator is None:
            with state.fork_rng(), rest(), self.in_first_epoch():
                state.rewind(self.birth)
                self.iterator = twin._get_iterator()
        self.iterator._index_sampler = twin._index_sampler
        self.iterator._shared_seed = greeting  # Only data pipes use this field, and they overwrite it.
        self.iterator._reset(twin)
        return self.iterator

    @contextlib.contextmanager
    def in_first_epoch(self) -> Iterator[None]:
        """Persistent workers keep the dataset as it was at their birth, whatever `set_epoch` does later."""
        now = self.epoch
        if self.birth is not None and self.streams:
            self.set_epoch(self.birth["epoch"])
        try:
            yield
        finally:
            if self.epoch != now:
                self.set_epoch(now)

    def close(self) -> None:
        """End the workers."""
        iterator, self.iterator = self.iterator, None
        if iterator is not None and getattr(self.core, "_iterator", None) is iterator:
            self.core._iterator = None
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()


@contextlib.contextmanager
def steady_persistent_loaders() -> Iterator[None]:
    """Keep other loaders with persistent workers, for validation say, from moving torch's generator.

    Such a loader draws a seed on its first pass only. A resumed run has a first pass of its own, and
    that one extra draw would shift every later shuffle and dropout mask.
    """
    original = inspect.getattr_static(_BaseDataLoaderIter, "__init__")

    @functools.wraps(original)
    def init(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if not loader.persistent_workers or getattr(loader, _OURS, False):
            original(self, loader, *args, **kwargs)
            return
        generator = torch.default_generator if loader.generator is None else loader.generator
        before = generator.get_state()
        original(self, loader, *args, **kwargs)
        generator.set_state(before)

    kind: Any = _BaseDataLoaderIter
    kind.__init__ = init
    try:
        yield
    finally:
        if kind.__init__ is init:
            kind.__init__ = original
