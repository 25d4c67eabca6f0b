"""Finds the `DataLoader` inside a loader, and decides how its iterator is made.

To skip samples and to seed workers, we need an iterator with a sampler and a `worker_init_fn` of ours. But
the script's loader must stay as it is, and Fabric or Accelerate may have wrapped it. So we iterate the
outermost loader just as the script would, and we `intercept` the moment at which the `DataLoader` inside
makes its iterator. We make that iterator from a shallow copy of the `DataLoader`, which has our fields.

Intercepting needs private names of torch. Without them, or with `exact=False`, the loader is not patched, and
we only iterate it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from preempt._data import rng, stored
from preempt._data.loaders import counted_streams, datasets_streams, other_loaders, parts, wrappers
from preempt._data.loaders.owned import OwnedState, inner_samplers
from preempt._data.loaders.parts import is_from
from preempt._data.loaders.set_epoch import EpochSetter
from preempt._torch import private_api as private


def is_torchdata(loader: object) -> bool:
    """Return whether this is torchdata's `StatefulDataLoader`."""
    return is_from(loader, "torchdata.", "StatefulDataLoader")


def is_stateful(value: object) -> bool:
    """Return whether `value` has a `load_state_dict`, and a `state_dict` that needs no arguments."""
    has_methods = all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    return has_methods and not counted_streams.required_arguments(value)


class LoaderAdapter:
    """Our access to one loader: what kind it is, which parts it has, and the iterator that we made for it.

    Args:
        loader: What the script iterates over.
        exact: Whether we may patch the loader.
        looks_inside: Whether to look for a `DataLoader` inside a wrapper of an unknown kind.

    Attributes:
        dataloader: The `DataLoader` that `loader` is, or that Fabric or Accelerate has wrapped. Else None.
        is_patched: Whether we make the iterator of `dataloader` ourselves.
        looks_ahead: Whether Accelerate loads each batch before it hands out the one before.
        passes_each_batch_on: Whether `loader` is known to yield one batch for each batch of `dataloader`.
        counted: What holds the position, if the dataset is one of the `counted_streams`.
        inner: The adapter of a `DataLoader` inside a wrapper of an unknown kind, if we can follow that.
        epochs: What calls `set_epoch` on the loader's parts.
        iterator: torch's iterator for the newest pass, if we made it.
        pass_number: Which of the loader's passes the newest is, counted from 1.
        worker_start_state: The random state, epoch and pass in which the persistent workers first started.
    """

    def __init__(self, loader: Any, *, exact: bool, looks_inside: bool = False) -> None:
        self.loader = loader
        self._is_in_fabric = False
        self.looks_ahead = False
        self.passes_each_batch_on = True
        unwrapped = self._unwrap_accelerate(self._unwrap_fabric(loader, warn=exact), warn=exact)
        is_dataloader = issubclass(type(unwrapped), DataLoader) and hasattr(unwrapped, "collate_fn")
        self.dataloader: Any = unwrapped if is_dataloader else None
        self.is_patched = exact and self._can_patch()

        self.iterator: Any = None
        self.pass_number = 0
        self.worker_start_state: rng.State | None = None
        self._has_iterated = False
        self._field_values: dict[str, str] | None = None  # As `find_changed_field` last saw them.

        self.counted = self._find_counted_stream()
        self.inner: LoaderAdapter | None = None
        if exact and looks_inside:
            self.inner = self._find_inner()
        inner_parts = {} if self.inner is None else self.inner.parts_with_epochs()
        self.epochs = EpochSetter(self.parts_with_epochs(), inner_parts)

    def _unwrap_fabric(self, loader: Any, *, warn: bool) -> Any:
        """Return the loader inside Fabric's wrapper, or `loader` itself if it is no such wrapper."""
        if not is_from(loader, ("lightning.fabric.", "lightning_fabric.")):
            return loader
        self._is_in_fabric = private.FABRIC.available(warn=warn, FabricDataLoader=loader)
        return private.inside_fabric(loader) if self._is_in_fabric else loader

    def _unwrap_accelerate(self, loader: Any, *, warn: bool) -> Any:
        """Return the loader inside Accelerate's wrapper, or `loader` itself if it is no such wrapper."""
        # `isinstance` takes Accelerate's loaders for a `DataLoader`, although their classes are no
        # subclasses.
        self.looks_ahead = is_from(loader, "accelerate.") and isinstance(loader, DataLoader)
        if not (self.looks_ahead and private.ACCELERATE.available(warn=warn, AccelerateLoader=loader)):
            return loader
        inner, skipped_batches = private.inside_accelerate(loader)
        self.passes_each_batch_on = is_from(loader, "accelerate.", "DataLoaderShard") and not skipped_batches
        return inner

    def _can_patch(self) -> bool:
        if self.dataloader is None or not private.LOADER.available():
            return False
        return not is_torchdata(self.dataloader) or private.TORCHDATA.available()

    def _find_counted_stream(self) -> counted_streams.CountedStream | None:
        if self.dataloader is None or not self.is_stream:
            return None
        if not counted_streams.required_arguments(self.dataset):
            return None
        return counted_streams.CountedStream(self.dataloader, loader_counts=is_stateful(self.dataloader))

    def _find_inner(self) -> LoaderAdapter | None:
        """Return the adapter of the one `DataLoader` inside a wrapper, if we can serve its batches."""
        is_wrapper = self.dataloader is None and type(self.loader) not in (list, tuple, range, dict)
        if not is_wrapper or is_stateful(self.loader):  # A wrapper with a state saves its position itself.
            return None
        loader = wrappers.find_loader(self.loader)
        if loader is None or is_torchdata(loader):
            return None
        inner = LoaderAdapter(loader, exact=True)
        if not inner.is_patched or inner.has_own_iter:
            return None
        return inner

    # What kind of loader it is.

    @property
    def is_plain_sequence(self) -> bool:
        """Whether the loader is just a list, a tuple or a range of batches."""
        return type(self.loader) in (list, tuple, range)

    @property
    def has_own_iter(self) -> bool:
        """Whether `dataloader` is of a subclass with its own `__iter__`, which may drop or merge batches."""
        return not type(self.dataloader).__iter__.__module__.startswith(("torch.", "torchdata."))

    @property
    def is_stream(self) -> bool:
        """Whether the loader has no indices: it has an `IterableDataset`, or it is no `DataLoader`."""
        return self.dataloader is None or isinstance(self.dataloader.dataset, IterableDataset)

    @property
    def workers(self) -> int:
        return 0 if self.dataloader is None else int(self.dataloader.num_workers)

    @property
    def has_persistent_workers(self) -> bool:
        """Whether the workers live on from one pass to the next."""
        if self.counted is not None and self.is_patched:
            return False  # A `CountedPass` always starts new workers.
        return self.workers > 0 and bool(self.dataloader.persistent_workers)

    @property
    def is_in_order(self) -> bool:
        """False if the script has set `in_order=False`, so that the fastest worker's batch comes first."""
        return not self.workers or bool(getattr(self.dataloader, "in_order", True))

    def length(self) -> int | None:
        """Return `len(loader)`, or None if it has no length."""
        # A `DataLoader` remembers the length that it has given, and then warns of every batch beyond it. The
        # script has not asked for the length, so we put its attributes back.
        attributes = {} if self.dataloader is None else vars(self.dataloader)
        before = dict(attributes)
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError):
            return None
        finally:
            attributes.update(before)

    # Its parts.

    @property
    def dataset(self) -> Any:
        """The dataset, or None if the loader has none."""
        holder = self.loader if self.dataloader is None else self.dataloader
        return getattr(holder, "dataset", None)

    @property
    def stream(self) -> Any:
        """What gives the samples: the dataset of the `DataLoader`, or else the loader itself."""
        return self.loader if self.dataloader is None else self.dataloader.dataset

    @property
    def sampler_field(self) -> str:
        """The name of the attribute from which the `DataLoader` takes what it needs for each batch."""
        return "sampler" if self.dataloader.batch_sampler is None else "batch_sampler"

    @property
    def sampler(self) -> Any:
        """What yields one index, or one list of indices, for each batch. A stream has none."""
        if self.dataloader is None:
            return getattr(self.loader, "sampler", None)
        if self.is_stream:
            return None
        return getattr(self.dataloader, self.sampler_field)

    def roots(self) -> dict[str, Any]:
        """Return the parts of the loader that may hold generators, by the names that checkpoints use."""
        if self.dataloader is not None:
            found = {
                "generator": self.dataloader.generator,
                "sampler": self.sampler,
                "dataset": self.dataset,
                "collate_fn": self.dataloader.collate_fn,
            }
        elif self.is_plain_sequence:
            found = {}
        else:
            found = {"loader": self.loader}
        return stored.encode(stored.ROOTS, found)

    def find_owned_state(self) -> OwnedState:
        """Find the generators and counters that the loader's parts keep."""
        has_state = is_stateful(self.stream) if self.counted is None else self.counted.has_state
        return OwnedState(
            self.roots(), self.sampler, self.dataset, self.epochs, tracks_counters=not has_state
        )

    def parts_with_epochs(self) -> dict[str, Any]:
        """Return the parts that may have a `set_epoch`, by the paths that checkpoints use."""
        found = {"loader": self.loader, "dataset": self.dataset if self.is_stream else None}
        return found | dict(inner_samplers(self.sampler))

    def find_changed_field(self) -> str | None:
        """Return the path of an attribute that loading reads, and that has changed since the last call."""
        # `set_epoch` changes a stream's epoch and seed in every pass. `_in_first_epoch` deals with that.
        gets_epoch = self.is_stream and hasattr(self.dataset, "set_epoch")
        now = {}
        for path, holder, name in parts.fields({"dataset": self.dataset}):
            is_set_for_each_epoch = gets_epoch and ("epoch" in name or "seed" in name)
            if not is_set_for_each_epoch:
                now[parts.readable(path)] = repr(holder[name])  # As text, since NaN differs from itself.
        before = self._field_values
        self._field_values = now
        if before is None:
            return None
        for path in sorted(before.keys() | now.keys()):
            if before.get(path) != now.get(path):
                return path
        return None

    # Beginning a pass.

    def begin_pass(self, number: int, epoch: int) -> None:
        """Note the number of the new pass, and give the loader's parts their epoch."""
        self.pass_number = number
        if self._is_in_fabric:
            private.set_fabric_epoch(self.loader, epoch)
        self.epochs.begin_pass(epoch)

    def load_worker_start_state(self, state: rng.State | None) -> None:
        self.worker_start_state = state

    @property
    def passes_of_workers(self) -> int:
        """How many passes the persistent workers would have made before this one, had there been no stop."""
        if self.worker_start_state is None:
            return 0
        return self.pass_number - int(self.worker_start_state.get("pass_number", 1))

    def _note_worker_start(self, owned: OwnedState) -> None:
        """Keep the present state, if the iterator that is made next is the first with persistent workers."""
        if self.has_persistent_workers and self.worker_start_state is None:
            self.worker_start_state = {
                **owned.snapshot(),
                "epoch": self.epochs.epoch,
                "pass_number": self.pass_number,
                "seeds_stay_alike": True,  # Older checkpoints lack this. See `seeds.StreamWorkerInit`.
            }

    # Without a patch.

    def iterate(self, owned: OwnedState) -> Iterator[Any]:
        """Begin a pass with the public API alone, and return the loader's iterator."""
        if self.dataloader is not None:
            other_loaders.leave_to_cursor(self.dataloader)
        # We make no extra call for a stream, since it would lose the samples that its workers load ahead.
        if not self._has_iterated and not self.is_stream:
            self._use_up_first_iteration(owned)
        self._has_iterated = True
        self._note_worker_start(owned)
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def _use_up_first_iteration(self, owned: OwnedState) -> None:
        """Call `iter()` once and drop the result, if the first call would shuffle unlike the later ones."""
        with owned.fork_rng():
            if self.has_persistent_workers and self.worker_start_state:
                owned.rewind(self.worker_start_state)
                iter(self.dataloader)  # The first call draws the workers' seed, as an earlier attempt did.
            elif self.looks_ahead and is_torchdata(self.dataloader):
                iter(self.dataloader)  # The first call returns an iterator that Accelerate made in `prepare`.

    # With a patch.

    @contextlib.contextmanager
    def intercept(self, make: Callable[[], Any]) -> Iterator[None]:
        """While the block runs, the `DataLoader` gets its iterator from `make`, if it is patched."""
        before = self.iterator
        with private.IteratorOverride(self.dataloader, make) if self.is_patched else contextlib.nullcontext():
            yield
        if self.iterator is not before and is_torchdata(self.dataloader):
            private.give_iterator(self.dataloader, self.iterator)

    def shallow_copy(self, kind: type | None = None, start_state: Any = None, **fields: Any) -> Any:
        """Return a copy of the `DataLoader` that has other values in `fields`.

        Args:
            kind: The class of the copy, if it is to have another one.
            start_state: The state that the copy starts from, if it is a `StatefulDataLoader`.
        """
        # We write to `vars()`, since a `DataLoader` refuses a new sampler after its constructor has run.
        copy: Any = object.__new__(kind or type(self.dataloader))
        vars(copy).update(vars(self.dataloader), **fields)
        vars(copy)[private.TORCHDATA_START_STATE] = start_state
        if not self.is_in_order:
            copy.in_order = True  # An order that depends on timing could not be resumed.
        other_loaders.leave_to_cursor(copy)
        return copy

    def start(
        self,
        copy: Any,
        owned: OwnedState,
        without_indices: Callable[[], Any] = contextlib.nullcontext,
        message: object = None,
    ) -> Any:
        """Begin a pass, and return torch's iterator. It draws what it would draw in a run with no stop.

        Persistent workers take a seed only when they start. If that was in an earlier attempt, we first
        start them again from the same random state.

        Args:
            copy: A result of `shallow_copy`.
            owned: The loader's own random state.
            without_indices: Returns a context in which the workers can start without loading anything.
            message: Each persistent worker unpickles this before the pass, unless it is the run's first.
        """
        if not self.has_persistent_workers:
            self.iterator = private.new_iterator(copy)
        elif self.worker_start_state is None:  # This is the first start of the workers in the whole run.
            self.close()
            self._note_worker_start(owned)
            self.iterator = private.new_iterator(copy)
        else:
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
        """While the block runs, a stream has the epoch in which its persistent workers first started.

        Those workers keep the dataset as it was at their start, whatever `set_epoch` does to it later. So
        the workers of a resumed run must get it in that same state.
        """
        first_start = self.worker_start_state
        if first_start is None or not self.is_stream:
            yield
            return
        present_epoch = self.epochs.epoch
        present_calls = self.epochs.capture()
        # A `datasets` stream keeps its epoch in shared memory, so its workers do see each new one.
        shared_epochs = [(stream, stream.epoch) for stream in datasets_streams.find(self.stream)]
        self.epochs.restore(first_start.get("set_epoch_calls", {}), first_start["epoch"])
        for stream, epoch in shared_epochs:
            stream.set_epoch(epoch)
        try:
            yield
        finally:
            self.epochs.restore(present_calls, present_epoch)

    def close(self) -> None:
        """End the workers that we have started."""
        iterator = self.iterator
        self.iterator = None
        if iterator is not None:
            private.end_iterator(iterator, self.dataloader)
