"""Looks into a wrapper: an iterable around a `DataLoader`, such as a prefetcher or an endless generator.

A wrapper may have several layers, and each layer is an object or a Python generator. The functions here find
the `DataLoader` below the layers, read the state that the layers keep, and put the layers back to their
start. `wrapped_pass` uses them to resume a wrapper.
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

from preempt._checkpoint.encoding.digests import ATOMS, stable_digest
from preempt._data.loaders import owned, parts
from preempt._script.introspection import data

_MOST_DEPTH = 6
_MOST_OBJECTS = 500
_NEVER_A_LAYER = (type, types.ModuleType, types.FunctionType, torch.Tensor, torch.nn.Module, Dataset)
_MUTABLE_CONTAINERS = (list, deque, dict, set)


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def find_loader(wrapper: object) -> Any:
    """Return the `DataLoader` that is nearest to the surface, or None if there is none or several are."""
    trails = [trail for trail in _trails(wrapper) if _is_dataloader(trail[-1])]
    nearest = [trail[-1] for trail in trails if len(trail) == len(trails[0])]
    return nearest[0] if len(nearest) == 1 else None


def layers(loader: object, *roots: Any) -> list[Any]:
    """Return the iterators below `roots`, and the iterables on the way to those or to `loader`."""
    found: dict[int, Any] = {}
    for trail in _trails(*roots):
        if not (is_iterator(trail[-1]) or trail[-1] is loader):
            continue
        for value in trail:
            is_iterable = hasattr(type(value), "__iter__")
            if is_iterable and value is not loader and type(value) not in (list, tuple, dict):
                found[id(value)] = value
    return list(found.values())


def _trails(*roots: Any) -> Iterator[tuple[Any, ...]]:
    """For each object that can be reached, yield the objects from a root up to it, the nearest first."""
    seen: dict[int, Any] = {}
    queue: deque[tuple[Any, ...]] = deque((root,) for root in roots)
    while queue and len(seen) < _MOST_OBJECTS:
        trail = queue.popleft()
        value = trail[-1]
        if id(value) in seen or _must_stay_out_of(value):
            continue
        seen[id(value)] = value
        yield trail
        if len(trail) >= _MOST_DEPTH or _is_dataloader(value):
            continue
        for held in _held_by(value):
            if type(held) not in ATOMS and not issubclass(type(held), _NEVER_A_LAYER):
                queue.append((*trail, held))


def _is_dataloader(value: object) -> bool:
    return issubclass(type(value), DataLoader)  # `isinstance` would be true for Accelerate's wrappers too.


def _must_stay_out_of(value: object) -> bool:
    """Return whether this is an object whose `DataLoader` we must not serve, or one of our own.

    WebDataset's loaders resume as streams. Of the `DataLoader` in Accelerate's dispatcher, only one rank
    reads.
    """
    is_dispatcher = parts.is_from(value, "accelerate.", "DataLoaderDispatcher")
    return is_dispatcher or parts.is_from(value, ("webdataset.", "preempt."))


def _held_by(value: Any) -> list[Any]:
    """Return the objects that a small container, an object or a generator refers to."""
    if type(value) in (list, tuple, dict):
        if len(value) > parts.WIDTH:
            return []
        return list(value.values() if type(value) is dict else value)
    held = list(_variables(value).values())
    if isinstance(value, types.GeneratorType):
        held += data.globals_used_by(value)
    if is_iterator(value):
        held += data.iterators_in(value)
    return held


def _variables(layer: Any) -> dict[str, Any]:
    """Return the local variables of a generator, or the attributes of any other object."""
    if isinstance(layer, types.GeneratorType):
        return data.variables_of(layer)
    return parts.attributes(layer)


def digest_state(layers: list[Any], *, with_batches: bool, handed_out: object) -> int:
    """Return a digest of the layers' counters and random generators, and of where each stands in its code.

    Floats are left out, since they may be times. Checkpoints hold the result, so it must not change.

    Args:
        layers: The layers of a wrapper.
        with_batches: Also cover the lists in which the layers hold batches back.
        handed_out: The newest batch. It is left out even if it is a list, since the script may change it.
    """
    state: list[Any] = []
    for layer in layers:
        if isinstance(layer, types.GeneratorType):
            state.append(data.instruction_of(layer))
        elif isinstance(layer, itertools.count):
            state.append(repr(layer))  # Only this shows its count.
        for name, value in sorted(_variables(layer).items()):
            if type(value) in (int, bool):
                state.append((name, value))
            elif isinstance(value, parts.GENERATORS):
                state.append(owned.digest_generator(value))
            elif with_batches and type(value) in (list, deque) and value is not handed_out:
                state.append(list(itertools.islice(value, parts.WIDTH)))
    return stable_digest(state)


def limited_iterators(layers: list[Any]) -> list[Any]:
    """Return the iterators that the layers read through an `islice`, whose count nobody can see."""
    limited = []
    for layer in layers:
        if isinstance(layer, itertools.islice):
            limited.extend(data.iterators_in(layer))
    return limited


def make_resetter(wrapper: Any, loader: object) -> Callable[[], Any] | None:
    """Return a function that puts the wrapper back to how it is now, and returns it.

    An object gets its present attributes back. A generator cannot go back, so it is made anew from its
    function and arguments. The result is None if a layer allows neither, such as a generator that has begun.
    """
    all_layers = layers(loader, wrapper)
    generator_makers = {}
    for layer in all_layers:
        maker = data.call_behind(layer) if isinstance(layer, types.GeneratorType) else None
        if maker is not None:
            generator_makers[id(layer)] = maker
        elif type(layer).__module__.startswith(("builtins", "itertools", "torch.")):
            return None  # Its position is not in attributes that we could set.
    first_variables = {id(layer): _copy_containers(_variables(layer)) for layer in all_layers}

    def reset(value: Any, done: dict[int, Any]) -> Any:
        """Reset `value` if it is a layer, and return what takes its place. `done` has that for each layer."""
        key = id(value)
        if key not in first_variables:
            return value
        if key in done:
            return done[key]
        done[key] = value  # Layers may refer to each other in a circle.
        variables = {name: reset(held, done) for name, held in _copy_containers(first_variables[key]).items()}
        if key in generator_makers:
            done[key] = generator_makers[key](variables)
        else:
            parts.attributes(value).clear()
            parts.attributes(value).update(variables)
        return done[key]

    def reset_all() -> Any:
        done: dict[int, Any] = {}
        for layer in all_layers:
            reset(layer, done)
        return done.get(id(wrapper), wrapper)

    return reset_all


def _copy_containers(variables: dict[str, Any]) -> dict[str, Any]:
    """Return `variables` with a shallow copy of each container, since a layer may fill that with batches."""
    return {
        name: copy.copy(value) if type(value) in _MUTABLE_CONTAINERS else value
        for name, value in variables.items()
    }
