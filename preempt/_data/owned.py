"""State that a loader's parts keep for themselves: generators, counters, and what a custom sampler changes.

A dataset or a transform often has a generator, a stream may count its passes, and a custom sampler may
shuffle a list in place. The order of the next pass depends on these, and no `state_dict` holds them. So we
save what `parts` finds of them, each under its path.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from preempt._checkpoint.digests import ATOMS, stable_digest
from preempt._data import parts, plain, rng
from preempt._data.set_epoch import EpochSetter

_STOCK = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    tuple,
    range,
)


def is_stock(sampler: object) -> bool:
    """Whether a sampler is known to draw from the global generators only as it starts, and change nothing."""
    return is_stock(sampler.sampler) if type(sampler) is data.BatchSampler else type(sampler) in _STOCK


def inner_samplers(sampler: Any, path: str = "sampler", depth: int = 6) -> Iterator[tuple[str, Any]]:
    """A sampler and those that it wraps, outermost first."""
    yield path, sampler
    for name, value in parts.attributes(sampler).items() if depth else ():
        several = isinstance(value, list | tuple) and len(value) <= parts.WIDTH
        for index, item in enumerate(value if several else [value]):
            named = name in ("sampler", "batch_sampler") and item is not None
            if named or isinstance(item, data.Sampler):
                yield from inner_samplers(item, f"{path}.{name}.{index}", depth - 1)


def digest_generator(generator: Any) -> int:
    return stable_digest(_read(generator))


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed & 0xFFFFFFFF)


def _read(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return plain.encode(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return plain.encode(generator.get_state(legacy=False))
    return generator.getstate()


def _write(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = plain.decode(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(plain.decode(state))


class OwnedState:
    """Snapshots of one loader's generators, of its data's counters and of custom samplers' plain attributes.

    A sampler's `state_dict` is no help here: some hold a position, which a replay would apply twice.
    """

    def __init__(
        self, roots: dict[str, Any], sampler: object, dataset: object, epochs: EpochSetter, *, counts: bool
    ) -> None:
        """`counts` says that the data has no `state_dict`, which would hold its counters."""
        self._saved_counters: set[str] = set()
        self._epochs = epochs
        self._roots, self._dataset, self._counts = roots, dataset, counts
        samplers = inner_samplers(sampler) if sampler is not None else ()
        self._custom = {path: part for path, part in samplers if not is_stock(part)}
        self.initial_digests = {path: stable_digest(value) for path, value in self.capture().items()}

    def _fields(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        shared = {id(value) for value in (self._dataset, *parts.attributes(self._dataset).values())}
        for path, sampler in self._custom.items():
            fields = parts.attributes(sampler)
            for name, value in list(fields.items()):
                if type(value) in ATOMS or id(value) not in shared:  # The data itself may be huge.
                    yield f"{path}:{name}", fields, name
        yield from self._counters()

    def _counters(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        if self._counts:
            yield from parts.counters({key: root for key, root in self._roots.items() if key != "sampler"})

    def counters(self) -> rng.State:
        return {path: fields[name] for path, fields, name in self._counters()}

    def unsaved_counters(self) -> rng.State:
        return {path: value for path, value in self.counters().items() if path not in self._saved_counters}

    def save_counters_changed_since(self, snapshot: rng.State) -> None:
        """Only loading's counters are saved. The script sets its own again, perhaps to another value."""
        before = snapshot["owned"]
        self._saved_counters |= {
            path for path, now in self.counters().items() if before.get(path, now) != now
        }

    def load(self, state: rng.State) -> None:
        """`restore`, from a checkpoint."""
        self._saved_counters |= state.keys()
        self.restore(state)

    def untouched(self, first: dict[str, int]) -> set[str]:
        """The paths that began as in the first attempt, whose `initial_digests` were `first`."""
        same = {path for path, digest in self.initial_digests.items() if first.get(path) == digest}
        # An object with another seed was built for this epoch, so it has not counted the earlier ones.
        counters = {path: path.rpartition(":") for path in self.counters()}
        new = {part for path, (part, _, name) in counters.items() if "seed" in name and path not in same}
        return same - {path for path, (part, _, _) in counters.items() if part in new}

    def built_for_one_epoch(self, lasting: Iterable[object]) -> set[str]:
        """The paths in those parts that cannot be reached from the objects that the script keeps."""
        holders = dict(parts.walk(self._roots)) | self._custom
        found = parts.generators(self._roots)
        found |= {path: holders.get(path.rpartition(":")[0]) for path, _, _ in self._fields()}
        if not found:
            return set()
        kept = parts.reachable_from([*lasting, *parts.imported_globals(self._roots)])
        return {path for path, holder in found.items() if id(holder) not in kept}

    def capture(self) -> rng.State:
        state = {path: _read(generator) for path, generator in parts.generators(self._roots).items()}
        for path, fields, name in self._fields():
            with contextlib.suppress(plain.NotPlain, RecursionError):
                state[path] = plain.encode(fields[name])
        return state

    def restore(self, state: rng.State) -> None:
        for path, generator in parts.generators(self._roots).items():
            if path in state:
                _write(generator, state[path])
        for path, fields, name in self._fields():
            # Keep the object if its value is equal: the sampler's running `__iter__` may hold it too.
            if path in state and stable_digest(value := plain.decode(state[path])) != stable_digest(
                fields[name]
            ):
                if isinstance(fields[name], dict) and isinstance(value, dict):
                    fields[name].clear()  # It may be a defaultdict.
                    fields[name].update(value)
                else:
                    fields[name] = value

    def snapshot(self) -> rng.State:
        """Everything that decides what a pass that starts now will yield."""
        # A sampler may shuffle on the device. Under `set_default_device`, torch draws its seeds there too.
        generators = rng.capture_host() | rng.capture_accelerator()
        return {"rng": generators, "owned": self.capture(), "set_epoch_calls": self._epochs.capture()}

    def rewind(self, snapshot: rng.State) -> None:
        if "set_epoch_calls" in snapshot:  # First, since a call may draw numbers or change the sampler.
            self._epochs.restore(snapshot["set_epoch_calls"])
        rng.restore(snapshot["rng"])
        self.restore(snapshot["owned"])

    @contextlib.contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Undo whatever the block draws."""
        snapshot = self.snapshot()
        try:
            yield
        finally:
            self.rewind(snapshot)

    def prune(self, snapshots: list[rng.State]) -> list[rng.State]:
        """The snapshots without the attributes that never changed, such as a long table of lengths."""
        fixed = {
            path
            for path, _, _ in self._fields()
            if all(
                stable_digest(state[path]) == self.initial_digests.get(path)
                for state in snapshots
                if path in state
            )
        }
        fixed |= self.unsaved_counters().keys()
        return [{path: value for path, value in state.items() if path not in fixed} for state in snapshots]
