"""Finds the `DataLoader` inside a loader, and decides how its iterator is made.

To skip samples and to seed workers, we need an iterator with a sampler and a `worker_init_fn` of ours. The
user's loader must stay as it is, and Fabric or Accelerate may have wrapped it. So we iterate the outermost
loader as the script would, and `intercept` the moment at which the `DataLoader` inside makes its iterator.
That iterator is then made from a shallow copy of the `DataLoader`, which has our fields.

Intercepting needs private names. Without them, or with `exact=False`, an adapter is not `patched`, and its
loader is only iterated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from preempt._data import counted_streams, datasets_streams, other_loaders, parts, rng, stored, wrappers
from preempt._data.owned import OwnedState, inner_samplers
from preempt._data.parts import is_from
from preempt._data.set_epoch import EpochSetter
from preempt._torch import private_api as private


def is_torchdata(loader: object) -> bool:
    return is_from(loader, "torchdata.", "StatefulDataLoader")


def is_stateful(value: object) -> bool:
    """Whether `value` can tell its state without being given anything, and load it."""
    has_methods = all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    return has_methods and not counted_streams.required_arguments(value)


class LoaderAdapter:
    """The `DataLoader` inside a loader, and the iterator that we made for it.

    Attributes:
        core: The `DataLoader`, or None for any other iterable.
        patched: Whether we make the core's iterator ourselves.
        looks_ahead: Whether a wrapper loads each batch while the one before it is still to be trained on.
        transparent: Whether the wrappers are known to yield one batch for each of the core's.
        counted: What holds the position, if the dataset is one of the `counted_streams`.
        inner: The adapter of a `DataLoader` inside a wrapper that we do not know, if we can follow it.
        iterator: torch's own iterator, in the newest pass, if we made it.
        worker_start_state: The random state, epoch and pass in which the persistent workers first started.
    """

    def __init__(self, loader: Any, *, exact: bool, looks_inside: bool = False) -> None:
        self.loader = core = loader
        self._in_fabric = is_from(
            loader, ("lightning.fabric.", "lightning_fabric.")
        ) and private.FABRIC.available(warn=exact, FabricDataLoader=loader)
        if self._in_fabric:
            core = private.inside_fabric(loader)
        # Accelerate's loaders pass for a `DataLoader` with `isinstance`, though their types are none.
        self.looks_ahead = is_from(core, "accelerate.") and isinstance(core, DataLoader)
        self.transparent = True
        if self.looks_ahead and private.ACCELERATE.available(warn=exact, AccelerateLoader=core):
            is_shard = is_from(core, "accelerate.", "DataLoaderShard")
            core, dropped = private.inside_accelerate(core)
            self.transparent = is_shard and not dropped
        self.core: Any = core if issubclass(type(core), DataLoader) and hasattr(core, "collate_fn") else None
        self.patched = exact and self.core is not None and private.LOADER.available()
        if self.patched and is_torchdata(core):
            self.patched = private.TORCHDATA.available()
        self.iterator: Any = None
        self._iterated = False
        self._fields: dict[str, str] | None = None
        self.counted: counted_streams.CountedStream | None = None
        if self.core is not None and self.streams and counted_streams.required_arguments(self.dataset):
            self.counted = counted_streams.CountedStream(core, loader_counts=is_stateful(core))
        self.inner = self._find_inner() if exact and looks_inside else None
        inner_parts = {} if self.inner is None else self.inner.parts_with_epochs()
        self.epochs = EpochSetter(self.parts_with_epochs(), inner_parts)
        self.pass_number = 0
        self.worker_start_state: rng.State | None = None

    def _find_inner(self) -> LoaderAdapter | None:
        is_wrapper = self.core is None and type(self.loader) not in (list, tuple, range, dict)
        loader = wrappers.find_loader(self.loader) if is_wrapper and not is_stateful(self.loader) else None
        if loader is None or is_torchdata(loader):
            return None
        inner = LoaderAdapter(loader, exact=True)
        return inner if inner.patched and not inner.custom else None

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
    def stream(self) -> Any:
        """What gives the samples: the dataset, or else the loader itself."""
        return self.loader if self.core is None else self.core.dataset

    @property
    def sampler_field(self) -> str:
        return "sampler" if self.core.batch_sampler is None else "batch_sampler"

    @property
    def sampler(self) -> Any:
        """What yields one index, or one list of them, for each batch."""
        if self.core is None:
            return getattr(self.loader, "sampler", None)
        return None if self.streams else getattr(self.core, self.sampler_field)

    @property
    def workers(self) -> int:
        return 0 if self.core is None else int(self.core.num_workers)

    @property
    def persistent(self) -> bool:
        """Whether the workers live on from one pass to the next."""
        is_restarted = self.counted is not None and self.patched
        return bool(self.workers and self.core.persistent_workers) and not is_restarted

    @property
    def is_in_order(self) -> bool:
        return not self.workers or bool(getattr(self.core, "in_order", True))

    def find_changed_field(self) -> str | None:
        """An attribute that loading reads, and that the script has changed since the last call."""
        gets_epoch = self.streams and hasattr(self.dataset, "set_epoch")  # See `_in_first_epoch`.
        before, self._fields = self._fields, {}
        for path, own, name in parts.fields({"dataset": self.dataset}):
            if not (gets_epoch and ("epoch" in name or "seed" in name)):
                # The value is kept as text, since NaN differs from itself.
                self._fields[path.replace(":", ".")] = repr(own[name])
        if before is None:
            return None
        paths = sorted(before.keys() | self._fields.keys())
        return next((path for path in paths if before.get(path) != self._fields.get(path)), None)

    def roots(self) -> dict[str, Any]:
        """The parts of the loader that may hold generators, by their stored names."""
        if self.core is None:
            found = {} if type(self.loader) in (list, tuple, range) else {"loader": self.loader}
        else:
            found = {"generator": self.core.generator, "sampler": self.sampler}
            found |= {"dataset": self.dataset, "collate_fn": self.core.collate_fn}
        return stored.encode(stored.ROOTS, found)

    def find_owned_state(self) -> OwnedState:
        has_state = is_stateful(self.stream) if self.counted is None else self.counted.has_state
        return OwnedState(self.roots(), self.sampler, self.dataset, self.epochs, counts=not has_state)

    def length(self) -> int | None:
        # A `DataLoader` remembers the length that it gave, and then warns of every batch beyond it.
        fields = {} if self.core is None else vars(self.core)
        before = dict(fields)
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError):
            return None
        finally:
            fields.update(before)

    def parts_with_epochs(self) -> dict[str, Any]:
        """The parts that may have a `set_epoch`, by their stored paths."""
        found = {"loader": self.loader, "dataset": self.dataset if self.streams else None}
        return found | dict(inner_samplers(self.sampler))

    def begin_pass(self, number: int, epoch: int) -> None:
        self.pass_number = number
        if self._in_fabric:
            private.set_fabric_epoch(self.loader, epoch)
        self.epochs.begin_pass(epoch)

    def load_worker_start_state(self, state: rng.State | None) -> None:
        self.worker_start_state = state

    def iterate(self, owned: OwnedState) -> Iterator[Any]:
        """Begin a pass through public API alone."""
        if self.core is not None:
            other_loaders.followed[id(self.core)] = self.core
        if not (self._iterated or self.streams):
            self._use_up_first_iteration(owned)
        self._iterated = True
        self._note_worker_start(owned)
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def _use_up_first_iteration(self, owned: OwnedState) -> None:
        """Call `iter()` once for nothing, where the first call shuffles in another way than later ones.

        Not for a stream, which would lose the samples that its workers load ahead.
        """
        with owned.fork_rng():
            if self.persistent and self.worker_start_state:
                owned.rewind(self.worker_start_state)
                iter(self.core)  # The first call draws a seed for the workers, as an earlier attempt did.
            elif self.looks_ahead and is_torchdata(self.core):
                iter(self.core)  # The first call returns an iterator that Accelerate made in `prepare`.

    @property
    def passes_of_workers(self) -> int:
        """How many passes came before this one in the persistent workers of an undisturbed run."""
        start = self.worker_start_state
        return 0 if start is None else self.pass_number - int(start.get("pass_number", 1))

    def _note_worker_start(self, owned: OwnedState) -> None:
        """Called just before an iterator is made. Keeps the state if this starts persistent workers."""
        if self.persistent and self.worker_start_state is None:
            self.worker_start_state = {
                **owned.snapshot(),
                "epoch": self.epochs.epoch,
                "pass_number": self.pass_number,
                "seeds_stay_alike": True,
            }

    @contextlib.contextmanager
    def intercept(self, make: Callable[[], Any]) -> Iterator[None]:
        """While the block runs, the core gets its iterator from `make`, if it is `patched`."""
        before = self.iterator
        with private.IteratorOverride(self.core, make) if self.patched else contextlib.nullcontext():
            yield
        if self.iterator is not before and is_torchdata(self.core):
            private.give_iterator(self.core, self.iterator)

    def shallow_copy(self, kind: type | None = None, start_state: Any = None, **fields: Any) -> Any:
        """The core with other values in `fields`. A `StatefulDataLoader` starts from `start_state`."""
        copy: Any = object.__new__(kind or type(self.core))
        vars(copy).update(vars(self.core), **fields, **{private.TORCHDATA_START_STATE: start_state})
        if not self.is_in_order:
            copy.in_order = True  # An order that depends on timing could not be resumed.
        other_loaders.followed[id(copy)] = copy
        return copy

    def start(
        self,
        copy: Any,
        owned: OwnedState,
        without_indices: Callable[[], Any] = contextlib.nullcontext,
        message: object = None,
    ) -> Any:
        """Begin a pass over a `shallow_copy`, and draw from the generators what an undisturbed run would.

        Persistent workers take a seed only when they start. If that was in an earlier attempt, we first
        start them again from the same state, within `without_indices()` so that they load nothing. Each of
        them unpickles `message` before every pass but the one that first started it.
        """
        if self.worker_start_state is None or not self.persistent:
            if self.persistent:
                self.close()
            self._note_worker_start(owned)
            self.iterator = private.new_iterator(copy)
            return self.iterator
        if self.iterator is None:
            with owned.fork_rng(), without_indices(), self._in_first_epoch():
                owned.rewind(self.worker_start_state)
                self.iterator = private.new_iterator(copy)
        private.restart_iterator(self.iterator, copy, message)
        return self.iterator

    def start_mid_pass(self, copy: Any, owned: OwnedState) -> Any:
        """Make the iterator of a `StatefulDataLoader` whose start state holds its position and its seeds."""
        self.close()
        self._note_worker_start(owned)
        with self._in_first_epoch():
            self.iterator = private.new_iterator(copy)
        return self.iterator

    @contextlib.contextmanager
    def _in_first_epoch(self) -> Iterator[None]:
        """Persistent workers keep the dataset as it was at their start, whatever `set_epoch` does later."""
        first, epochs = self.worker_start_state, self.epochs
        if first is None or not self.streams:
            yield
            return
        epoch, calls = epochs.epoch, epochs.capture()
        # These keep their epoch in shared memory, so their workers do see each new one.
        shared = [(stream, stream.epoch) for stream in datasets_streams.find(self.stream)]
        epochs.restore(first.get("set_epoch_calls", {}), first["epoch"])
        for stream, its_epoch in shared:
            stream.set_epoch(its_epoch)
        try:
            yield
        finally:
            epochs.restore(calls, epoch)

    def close(self) -> None:
        """End the workers that we started."""
        iterator, self.iterator = self.iterator, None
        if iterator is not None:
            private.end_iterator(iterator, self.core)
