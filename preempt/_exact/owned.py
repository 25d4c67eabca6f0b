"""State that a loader's parts keep for themselves: generators, and whatever a custom sampler changes.

A dataset or a transform often has a generator as an attribute, and a custom sampler may shuffle a list in
place or count its epochs. The order of the next pass depends on these, and no `state_dict` holds them. So we
walk the attributes of the loader's parts, to a bounded depth, and save what we find under its path. A resumed
script builds the same objects, so the same path finds the same thing again.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from preempt._exact import plain, rng

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# `rng` saves these. They are the objects behind the functions of `random` and `np.random`.
_GLOBAL_GENERATORS = [getattr(method, "__self__", None) for method in (random.random, np.random.normal)]
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor, np.ndarray, logging.Logger)
# Enough for loader -> Subset -> ConcatDataset -> dataset -> Compose -> transform, but not for all the data.
_DEPTH, _WIDTH, _OBJECTS = 9, 64, 2000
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
    for name, value in _attributes(sampler).items() if depth else ():
        several = isinstance(value, list | tuple) and len(value) <= _WIDTH
        for index, item in enumerate(value if several else [value]):
            named = name in ("sampler", "batch_sampler") and item is not None
            if named or isinstance(item, data.Sampler):
                yield from inner_samplers(item, f"{path}.{name}.{index}", depth - 1)


def find_generators(roots: dict[str, Any]) -> dict[str, Any]:
    """The generators that can be reached from `roots` through attributes and small containers, by path."""
    found = {}
    seen = {id(torch.default_generator), *map(id, _GLOBAL_GENERATORS)}
    queue = deque((path, value, 0) for path, value in roots.items())
    for _ in range(_OBJECTS):
        if not queue:
            break
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, random.SystemRandom):
            continue
        seen.add(id(value))
        if isinstance(value, _GENERATORS):
            found[path] = value
        elif depth < _DEPTH:
            queue.extend(
                (f"{path}.{key}", item, depth + 1)
                for key, item in _children(value)
                if type(item) not in plain.ATOMS and not isinstance(item, _OPAQUE)
            )
    return found


def _attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else {}


def _children(value: Any) -> Iterable[tuple[object, Any]]:
    if type(value) in (list, tuple):
        return enumerate(value) if len(value) <= _WIDTH else ()
    if type(value) is dict:
        return (
            [item for item in value.items() if type(item[0]) in plain.ATOMS] if len(value) <= _WIDTH else ()
        )
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    return _attributes(value).items()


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
    """Snapshots of one loader's generators and of its custom samplers' plain attributes.

    A sampler's `state_dict` is no help here: some hold a position, which a replay would apply twice.
    """

    def __init__(self, roots: dict[str, Any], sampler: object, dataset: object) -> None:
        self._roots, self._dataset = roots, dataset
        parts = inner_samplers(sampler) if sampler is not None else ()
        self._custom = {path: part for path, part in parts if not is_stock(part)}
        self.initial_digests = {path: plain.digest(value) for path, value in self.capture().items()}

    def _fields(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        shared = {id(value) for value in (self._dataset, *_attributes(self._dataset).values())}
        for path, sampler in self._custom.items():
            fields = _attributes(sampler)
            for name, value in list(fields.items()):
                if type(value) in plain.ATOMS or id(value) not in shared:  # The data itself may be huge.
                    yield f"{path}:{name}", fields, name

    def capture(self) -> rng.State:
        state = {path: _read(generator) for path, generator in find_generators(self._roots).items()}
        for path, fields, name in self._fields():
            with contextlib.suppress(plain.NotPlain, RecursionError):
                state[path] = plain.encode(fields[name])
        return state

    def restore(self, state: rng.State) -> None:
        for path, generator in find_generators(self._roots).items():
            if path in state:
                _write(generator, state[path])
        for path, fields, name in self._fields():
            # Keep the object if its value is equal: the sampler's running `__iter__` may hold it too.
            if path in state and plain.digest(value := plain.decode(state[path])) != plain.digest(
                fields[name]
            ):
                if isinstance(fields[name], dict) and isinstance(value, dict):
                    fields[name].clear()  # It may be a defaultdict.
                    fields[name].update(value)
                else:
                    fields[name] = value

    def snapshot(self) -> rng.State:
        """Everything that decides what a pass that starts now will yield."""
        return {"rng": rng.capture_host(), "owned": self.capture()}

    def rewind(self, snapshot: rng.State) -> None:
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
                plain.digest(state[path]) == self.initial_digests.get(path)
                for state in snapshots
                if path in state
            )
        }
        return [{path: value for path, value in state.items() if path not in fixed} for state in snapshots]
