"""Looks into an iterable around a `DataLoader`: a prefetcher, say, or a generator that repeats the loader.

Such a wrapper may have several layers, each an object or a generator. We find the `DataLoader` below them,
read the state that they keep, and can put them back to their start.
"""

from __future__ import annotations

import copy
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from preempt._checkpoint.digests import ATOMS, stable_digest
from preempt._data import owned, parts
from preempt._script import data

_DEPTH, _OBJECTS = 6, 500
_NO_LAYERS = (type, types.ModuleType, types.FunctionType, torch.Tensor, torch.nn.Module, Dataset)
_CONTAINERS = (list, deque, dict, set)


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def _is_loader(value: object) -> bool:
    return issubclass(type(value), DataLoader)  # Not `isinstance`, which Accelerate's wrappers pass too.


def _is_closed_to_us(value: object) -> bool:
    """WebDataset's loaders resume as streams. Only one rank reads from a dispatcher's `DataLoader`."""
    is_dispatcher = parts.is_from(value, "accelerate.", "DataLoaderDispatcher")
    return is_dispatcher or parts.is_from(value, ("webdataset.", "preempt."))


def _variables(layer: Any) -> dict[str, Any]:
    return data.variables_of(layer) if isinstance(layer, types.GeneratorType) else parts.attributes(layer)


def _held_by(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        return list(items) if len(value) <= parts.WIDTH else []
    held = list(_variables(value).values())
    if isinstance(value, types.GeneratorType):
        held += data.globals_used_by(value)
    return held + data.iterators_in(value) if is_iterator(value) else held


def _chains(*roots: Any) -> Iterator[tuple[Any, ...]]:
    """For each object that can be reached: the way from a root to it. The shortest come first."""
    seen: dict[int, Any] = {}
    queue: deque[tuple[Any, ...]] = deque((root,) for root in roots)
    while queue and len(seen) < _OBJECTS:
        chain = queue.popleft()
        value = chain[-1]
        if id(value) in seen or _is_closed_to_us(value):
            continue
        seen[id(value)] = value
        yield chain
        if len(chain) < _DEPTH and not _is_loader(value):
            held = (each for each in _held_by(value) if type(each) not in ATOMS)
            queue.extend((*chain, each) for each in held if not issubclass(type(each), _NO_LAYERS))


def find_loader(wrapper: object) -> Any:
    """The `DataLoader` that is nearest to the surface. None if there is none, or there are several."""
    chains = [chain for chain in _chains(wrapper) if _is_loader(chain[-1])]
    nearest = [chain[-1] for chain in chains if len(chain) == len(chains[0])]
    return nearest[0] if len(nearest) == 1 else None


def layers(loader: object, *roots: Any) -> list[Any]:
    """The iterators below `roots`, and the iterables between them and `loader`."""
    found: dict[int, Any] = {}
    for chain in _chains(*roots):
        if is_iterator(chain[-1]) or chain[-1] is loader:
            found |= {id(each): each for each in chain if hasattr(type(each), "__iter__")}
    return [each for each in found.values() if each is not loader and type(each) not in (list, tuple, dict)]


def digest_state(layers: list[Any], *, with_batches: bool, handed_out: object) -> int:
    """A digest of the layers' counters and random generators, and of where each stands in its code.

    `with_batches` adds the batches that they hold back. Other numbers are left out, as they may be times.
    """
    state: list[Any] = []
    for layer in layers:
        if isinstance(layer, types.GeneratorType):
            state.append(data.instruction_of(layer))
        elif isinstance(layer, itertools.count):
            state.append(repr(layer))
        for name, value in sorted(_variables(layer).items()):
            if type(value) in (int, bool):
                state.append((name, value))
            elif isinstance(value, parts.GENERATORS):
                state.append(owned.digest_generator(value))
            elif with_batches and type(value) in (list, deque) and value is not handed_out:
                state.append(list(itertools.islice(value, parts.WIDTH)))
    return stable_digest(state)


def limited_iterators(layers: list[Any]) -> list[Any]:
    """What the layers read through an `islice`, whose count nobody can see."""
    limits = (layer for layer in layers if isinstance(layer, itertools.islice))
    return [each for limit in limits for each in data.iterators_in(limit)]


def starter(wrapper: Any, loader: object) -> Callable[[], Any] | None:
    """A function that returns the wrapper as it is now. None if it holds an iterator that cannot go back."""
    found = layers(loader, wrapper)
    calls = {id(each): data.call_behind(each) for each in found if isinstance(each, types.GeneratorType)}
    for layer in found:
        is_foreign = type(layer).__module__.startswith(("builtins", "itertools", "torch."))
        if calls.get(id(layer)) is None and is_foreign:
            return None
    variables = {id(layer): _copied(_variables(layer)) for layer in found}

    def start(value: Any, started: dict[int, Any]) -> Any:
        key = id(value)
        if key in variables and key not in started:
            started[key] = value
            own = {name: start(each, started) for name, each in _copied(variables[key]).items()}
            call = calls.get(key)
            if call is None:
                parts.attributes(value).clear()
                parts.attributes(value).update(own)
            else:
                started[key] = call(own)
        return started.get(key, value)

    def start_all() -> Any:
        started: dict[int, Any] = {}
        for layer in found:
            start(layer, started)
        return started.get(id(wrapper), wrapper)

    return start_all


def _copied(variables: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(each) if type(each) in _CONTAINERS else each for name, each in variables.items()}
