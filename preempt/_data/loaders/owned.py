"""The state that a loader's parts keep for themselves, which we call the loader's "owned" state.

A dataset or a transform often has a random generator. A stream may count its passes, and a custom sampler may
shuffle a list in place. The order of the next pass depends on all of these, and no `state_dict` holds them.
So we save what `parts` finds of them. The state is a dict that has each value under its path, such as
"dataset.transform.rng" for a generator, or "dataset:epoch" for an attribute.

A "snapshot" adds the global generators and the script's calls of `set_epoch` to that state. So it has
everything that decides what a pass yields if it starts at that moment.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from preempt._checkpoint.encoding.digests import ATOMS, stable_digest
from preempt._data import plain, rng
from preempt._data.loaders import parts
from preempt._data.loaders.parts import PartField
from preempt._data.loaders.set_epoch import EpochSetter

_STANDARD_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    tuple,
    range,
)


def is_standard_sampler(sampler: object) -> bool:
    """Return whether a sampler is known to use the global generators only as it starts, and keep no state."""
    if type(sampler) is data.BatchSampler:
        return is_standard_sampler(sampler.sampler)
    return type(sampler) in _STANDARD_SAMPLERS


def inner_samplers(sampler: Any, path: str = "sampler", depth: int = 6) -> Iterator[tuple[str, Any]]:
    """Yield a sampler and those that it wraps, outermost first, each with its path."""
    yield path, sampler
    if depth == 0:
        return
    for name, value in parts.attributes(sampler).items():
        is_short_list = isinstance(value, list | tuple) and len(value) <= parts.WIDTH
        for index, item in enumerate(value if is_short_list else [value]):
            is_named_as_sampler = name in ("sampler", "batch_sampler") and item is not None
            if is_named_as_sampler or isinstance(item, data.Sampler):
                yield from inner_samplers(item, f"{path}.{name}.{index}", depth - 1)


# These functions take a generator of any of the classes in `parts.GENERATORS`.


def digest_generator(generator: Any) -> int:
    return stable_digest(_get_generator_state(generator))


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):  # This class has no method for seeding.
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed & 0xFFFFFFFF)


def _get_generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return plain.encode(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return plain.encode(generator.get_state(legacy=False))
    return generator.getstate()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = plain.decode(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(plain.decode(state))


class OwnedState:
    """Reads and sets one loader's generators, its data's counters, and the attributes of custom samplers.

    We do not use a sampler's `state_dict`. Some of those hold a position, which a replay would apply twice.

    Args:
        roots: The parts of the loader from which the search starts, by name.
        sampler: The loader's sampler, or None.
        dataset: Its dataset, or None.
        epochs: What records the script's calls of `set_epoch` for this loader.
        tracks_counters: False if the data has a `state_dict`, since that holds its counters already.

    Attributes:
        initial_digests: By path, a digest of each value as it was when we first saw this loader.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        sampler: object,
        dataset: object,
        epochs: EpochSetter,
        *,
        tracks_counters: bool,
    ) -> None:
        self._roots = roots
        self._dataset = dataset
        self._epochs = epochs
        self._tracks_counters = tracks_counters
        self._saved_counters: set[str] = set()  # The paths of the counters that loading has changed.
        samplers = () if sampler is None else inner_samplers(sampler)
        self._custom_samplers = {path: part for path, part in samplers if not is_standard_sampler(part)}
        self.initial_digests = {path: stable_digest(value) for path, value in self.capture().items()}

    def _fields(self) -> Iterator[PartField]:
        """Yield the attributes that we save: those of the custom samplers, and the counters."""
        # A sampler may hold the dataset or its arrays. Those may be huge, so we leave them out.
        data_ids = {id(value) for value in (self._dataset, *parts.attributes(self._dataset).values())}
        for path, sampler in self._custom_samplers.items():
            holder = parts.attributes(sampler)
            for name, value in list(holder.items()):
                if type(value) in ATOMS or id(value) not in data_ids:
                    yield PartField(f"{path}:{name}", holder, name)
        yield from self._counter_fields()

    # Reading and setting the state.

    def capture(self) -> rng.State:
        """Return a copy of each value by its path. An attribute that only pickle could save is left out."""
        generators = parts.generators(self._roots)
        state = {path: _get_generator_state(generator) for path, generator in generators.items()}
        for path, holder, name in self._fields():
            with contextlib.suppress(plain.NotPlain, RecursionError):
                state[path] = plain.encode(holder[name])
        return state

    def restore(self, state: rng.State) -> None:
        """Set the values that `state` holds, and leave the others as they are."""
        for path, generator in parts.generators(self._roots).items():
            if path in state:
                _set_generator_state(generator, state[path])
        for path, holder, name in self._fields():
            if path in state:
                _set_attribute(holder, name, plain.decode(state[path]))

    def load(self, state: rng.State) -> None:
        """Restore a state from a checkpoint. Its counters will be in later checkpoints too."""
        self._saved_counters |= state.keys()
        self.restore(state)

    def snapshot(self) -> rng.State:
        """Return everything that decides what a pass will yield if it starts now."""
        # A sampler may shuffle on the device. Under `set_default_device`, torch draws its seeds there too.
        generators = rng.capture_host() | rng.capture_accelerator()
        return {"rng": generators, "owned": self.capture(), "set_epoch_calls": self._epochs.capture()}

    def rewind(self, snapshot: rng.State) -> None:
        """Go back to a snapshot."""
        # The calls come first, since one of them may draw numbers or change the sampler.
        if "set_epoch_calls" in snapshot:
            self._epochs.restore(snapshot["set_epoch_calls"])
        rng.restore(snapshot["rng"])
        self.restore(snapshot["owned"])

    @contextlib.contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Undo whatever the block draws, as `torch.random.fork_rng` does, and what it does to this state."""
        snapshot = self.snapshot()
        try:
            yield
        finally:
            self.rewind(snapshot)

    # Counters. We save only those that loading changes. The script sets the others again by itself, and it
    # may then have another value for them.

    def _counter_fields(self) -> Iterator[PartField]:
        if self._tracks_counters:
            yield from parts.counters({name: root for name, root in self._roots.items() if name != "sampler"})

    def counters(self) -> rng.State:
        """Return the present value of each counter, by path."""
        return {path: holder[name] for path, holder, name in self._counter_fields()}

    def unsaved_counters(self) -> rng.State:
        """Return the counters that checkpoints leave out, because we have not seen loading change them."""
        return {path: value for path, value in self.counters().items() if path not in self._saved_counters}

    def save_counters_changed_since(self, snapshot: rng.State) -> None:
        """From now on, save each counter that has changed since `snapshot`, the start of a pass."""
        before = snapshot["owned"]
        for path, value in self.counters().items():
            if path in before and before[path] != value:
                self._saved_counters.add(path)

    # What goes into a checkpoint, and what comes back from it.

    def prune(self, states: list[rng.State]) -> list[rng.State]:
        """Return results of `capture` without the unsaved counters, and without what has never changed.

        A sampler may hold a long table of lengths, for example, which the resumed script builds again.
        """
        left_out = set(self.unsaved_counters())
        for path, _, _ in self._fields():
            initial_digest = self.initial_digests.get(path)
            if all(stable_digest(state[path]) == initial_digest for state in states if path in state):
                left_out.add(path)
        return [{path: value for path, value in state.items() if path not in left_out} for state in states]

    def prune_snapshot(self, snapshot: rng.State) -> rng.State:
        """Return a copy of the snapshot whose owned state is pruned."""
        (pruned,) = self.prune([snapshot["owned"]])
        return {**snapshot, "owned": pruned}

    def untouched(self, first_digests: dict[str, int]) -> set[str]:
        """Return the paths whose values began as in the first attempt, which had these `initial_digests`."""
        same = {path for path, digest in self.initial_digests.items() if first_digests.get(path) == digest}
        # A part with another seed was built for this epoch. It has not counted the earlier epochs, so none
        # of its counters may get the saved value.
        counter_paths = list(self.counters())
        rebuilt_parts = set()
        for path in counter_paths:
            part, _, name = path.rpartition(":")
            if "seed" in name and path not in same:
                rebuilt_parts.add(part)
        return same - {path for path in counter_paths if _path_of_part(path) in rebuilt_parts}

    def built_for_one_epoch(self, lasting: Iterable[object]) -> set[str]:
        """Return the paths in those parts that none of the script's `lasting` objects leads to."""
        parts_by_path = dict(parts.walk(self._roots)) | self._custom_samplers
        # For each path, the object that must last: the generator itself, or the part that has the attribute.
        owners = parts.generators(self._roots)
        for path, _, _ in self._fields():
            owners[path] = parts_by_path.get(_path_of_part(path))
        if not owners:
            return set()
        kept = parts.reachable_from([*lasting, *parts.imported_globals(self._roots)])
        return {path for path, owner in owners.items() if id(owner) not in kept}


def _path_of_part(path_of_attribute: str) -> str:
    return path_of_attribute.rpartition(":")[0]


def _set_attribute(holder: dict[str, Any], name: str, value: Any) -> None:
    present = holder[name]
    if stable_digest(value) == stable_digest(present):
        return  # We keep the object, since the sampler's running `__iter__` may hold it too.
    if isinstance(present, dict) and isinstance(value, dict):
        present.clear()  # We fill it anew and do not replace it, since it may be a `defaultdict`.
        present.update(value)
    else:
        holder[name] = value
