"""Finds the objects that a loader is made of, such as its transforms and their random generators.

We start from the loader's dataset, sampler and so on, and follow attributes and small containers. Each object
gets a path, which says how we reached it. A resumed script builds the same objects, so the same path finds
the same thing again. Checkpoints hold these paths, so their form cannot change:

    dataset.transforms.0.rng        an object, reached through attributes and indices
    dataset.<__getitem__:RNG>       an object that the code of `__getitem__` uses, such as a global
    dataset:epoch                   an attribute with a plain value

"Loading code" is the script's own code that may run while a batch is loaded: methods such as `__getitem__`,
and the functions that those use. We read only the names that it mentions, and we never run it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import random
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from preempt._checkpoint.encoding.digests import ATOMS

Children = Iterable[tuple[object, Any]]
"""The objects that one object leads to, each with the key that goes into its path."""

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# The objects behind the functions of `random` and of `np.random`. The module `rng` saves these.
GLOBAL_GENERATORS = [getattr(method, "__self__", None) for method in (random.random, np.random.normal)]

# These limits allow loader -> Subset -> ConcatDataset -> dataset -> Compose -> transform, but they keep us
# from walking through all the samples.
WIDTH = 64  # The most items in a container that we look into.
_MOST_DEPTH = 9
_MOST_OBJECTS = 2000
_NEVER_ENTERED = (type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)

_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_LIBRARIES = sys.stdlib_module_names | {
    "torch",
    "torchdata",
    "numpy",
    "webdataset",
    "transformers",
    "preempt",
}
# We know a counter by its name alone. Saving every number would be wrong: a number may say what a cache
# holds, and then it must not come back without that cache.
_COUNTER = re.compile(r"epoch|seed|(?<![a-z])(pass(es)?|(iter|iteration|cycle|round|repeat|call)s?)(?![a-z])")


class PartField(NamedTuple):
    """One attribute of a part. Its value is `holder[name]`."""

    path: str
    holder: dict[str, Any]
    """The `vars()` of the part."""
    name: str


def is_from(value: object, packages: str | tuple[str, ...], name: str | None = None) -> bool:
    """Return whether the class of `value`, or one of its bases, is from one of these packages.

    With `name`, that class must also have this name. Unlike `isinstance`, this needs no import.
    """
    return any(
        str(kind.__module__).startswith(packages) and name in (None, kind.__name__)
        for kind in type(value).__mro__
    )


def attributes(value: object) -> dict[str, Any]:
    """Return `vars(value)`, or an empty dict if it has none."""
    found = getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else {}


def readable(path: str) -> str:
    """Return the path of an attribute as a message shows it."""
    return path.replace(":", ".")


def leads_through_code(path: str) -> bool:
    """Return whether only loading code leads to the object at this path, and no attribute."""
    return ".<" in path


# The steps from one object to the next.


def _held_by(value: Any) -> Children:
    """Return the items of a small container, or else the attributes of an object."""
    if type(value) in (list, tuple):
        return enumerate(value) if len(value) <= WIDTH else ()
    if type(value) is dict:
        if len(value) > WIDTH:
            return ()
        return [(key, item) for key, item in value.items() if type(key) in ATOMS]
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if str(type(value).__module__).startswith("preempt._script."):
        return ()  # A wrapper that we follow leads here, and from here to all the script's variables.
    return attributes(value).items()


def _through_data(value: Any) -> Children:
    """Return what `value` holds, except for functions."""
    return ((key, item) for key, item in _held_by(value) if not isinstance(item, types.FunctionType))


def _through_data_and_code(value: Any) -> Children:
    """Yield what `value` holds, and also the generators and callables that its loading code uses."""
    yield from _held_by(value)
    if isinstance(value, types.MethodType):
        yield "<function>", value.__func__
    for function in _loading_functions(value):
        for name, used in _used_by(function):
            is_helper = callable(used) and not isinstance(used, torch.nn.Module)
            if isinstance(used, GENERATORS) or is_helper:
                yield f"<{function.__name__}:{name}>", used


def _outside_the_guard(children: Callable[[Any], Children], value: Any) -> Children:
    """Return `children(value)`, but stop at our own objects.

    The guard holds the newest loader whether the script keeps it or not, so that is no sign that it lasts.
    """
    if str(type(value).__module__).startswith("preempt."):
        return ()
    return children(value)


# Reading the loading code.


def _loading_functions(value: Any) -> tuple[types.FunctionType, ...]:
    """Return `value` itself if it is a function, and else those of its methods that loading may run."""
    kind: Any = type(value)
    return (value,) if kind is types.FunctionType else _loading_methods(kind)


@functools.lru_cache(maxsize=1024)
def _loading_methods(kind: Any) -> tuple[types.FunctionType, ...]:
    """Return the methods in `_LOADING_METHODS` that the script has written, and the others that they mention.

    `__init__` is not among them, since it may make the data from a generator that loading never touches.
    """
    found: dict[str, types.FunctionType] = {}
    names = list(_LOADING_METHODS)
    for name in names:  # The list grows while we go through it.
        method = inspect.getattr_static(kind, name, None)
        if name not in found and isinstance(method, types.FunctionType) and not _is_library(method):
            found[name] = method
            names += _names_in(method.__code__)
    return tuple(found.values())


def _used_by(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    """Yield the values that a function of the script takes from its module, its defaults and its closure."""
    if _is_library(function):
        return
    for name in _names_in(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    defaults = function.__defaults__ or ()
    keyword_defaults = function.__kwdefaults__ or {}
    yield from enumerate((*defaults, *keyword_defaults.values()))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def _is_library(function: types.FunctionType) -> bool:
    package = str(function.__module__).partition(".")[0]
    if package == "datasets":
        # Many projects have a package of this name themselves, so we check that it is Hugging Face's.
        return "datasets.arrow_dataset" in sys.modules
    return package in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that `code` mentions, also in its lambdas and comprehensions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.update(_names_in(constant))
    return sorted(names)


# The searches. Most take the objects to start from as a dict, whose keys begin the paths.


def walk(
    roots: dict[str, Any], children: Callable[[Any], Children] = _through_data
) -> Iterator[tuple[str, Any]]:
    """Yield each object that can be reached from `roots` once, with its path. The nearest come first."""
    # We keep the objects in `seen`, so that no new object can get the id of one that we have seen.
    seen = {id(generator): generator for generator in (torch.default_generator, *GLOBAL_GENERATORS)}
    queue = deque((path, value, 0) for path, value in roots.items())
    for _ in range(_MOST_OBJECTS):
        if not queue:
            break
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, random.SystemRandom):  # The latter has no state to save.
            continue
        seen[id(value)] = value
        yield path, value
        if depth >= _MOST_DEPTH or isinstance(value, GENERATORS):
            continue
        for key, item in children(value):
            if type(item) not in ATOMS and not isinstance(item, _NEVER_ENTERED):
                queue.append((f"{path}.{key}", item, depth + 1))


def generators(roots: dict[str, Any]) -> dict[str, Any]:
    """Return the random generators by path.

    Those that only code leads to come last. The order matters, since a worker seeds each by its place in it.
    """
    found: dict[int, tuple[str, Any]] = {}
    for children in (_through_data, _through_data_and_code):
        for path, value in walk(roots, children):
            if isinstance(value, GENERATORS):
                found.setdefault(id(value), (path, value))
    return dict(found.values())


def loading_code(roots: dict[str, Any]) -> Iterator[types.CodeType]:
    """Yield the code of the script's own functions that loading may run."""
    for function in _scripts_functions(roots):
        yield function.__code__


def _scripts_functions(roots: dict[str, Any]) -> Iterator[types.FunctionType]:
    for _, part in walk(roots, _through_data_and_code):
        for function in _loading_functions(part):
            if not _is_library(function):
                yield function


def imported_globals(roots: dict[str, Any]) -> list[Any]:
    """Return the generators and functions that loading code takes from imported modules."""
    found = []
    for function in _scripts_functions(roots):
        if function.__module__ == "__main__":
            continue
        for name in _names_in(function.__code__):
            value = function.__globals__.get(name)
            if isinstance(value, (*GENERATORS, types.FunctionType)):
                found.append(value)
    return found


def reachable_from(roots: Iterable[object]) -> dict[int, Any]:
    """Return all objects that can be reached from `roots`, by their ids."""
    found: dict[int, Any] = {}
    for root in roots:  # Each root has a walk of its own, so that a large one does not use up the limit.
        for children in (_through_data, _through_data_and_code):
            for _, part in walk({"": root}, functools.partial(_outside_the_guard, children)):
                found[id(part)] = part
    return found


def fields(roots: dict[str, Any]) -> Iterator[PartField]:
    """Yield each attribute that holds a number, a string or a flag, and whose name loading code mentions."""
    mentioned: set[str] = set()
    for code in loading_code(roots):
        mentioned.update(_names_in(code))
    for path, part in walk(roots):
        holder = attributes(part)
        for name in sorted(mentioned & holder.keys()):
            if type(holder[name]) in ATOMS and holder[name] is not None:
                yield PartField(f"{path}:{name}", holder, name)


def counters(roots: dict[str, Any]) -> Iterator[PartField]:
    """Yield each attribute in which a part may count its passes or calls, as `wds.detshuffle` does."""
    for path, part in walk(roots):
        holder = attributes(part)
        kind: Any = type(part)
        for name in _counter_names(kind):
            if type(holder.get(name)) is int:
                yield PartField(f"{path}:{name}", holder, name)


@functools.lru_cache(maxsize=1024)
def _counter_names(kind: Any) -> list[str]:
    """Return the names that look like counters, among those that the class's own loading code uses.

    Other attributes do not count. A dataset may hold the script's trainer, for example, with its `epoch`.
    """
    names: set[str] = set()
    for method in _loading_methods(kind):
        names.update(_names_in(method.__code__))
    if any(str(base.__module__).startswith("webdataset.") for base in kind.__mro__):
        names |= {"epoch", "seed"}  # We do not read the code of libraries, but we know these two.
    return sorted(name for name in names if _COUNTER.search(name.lower()))
