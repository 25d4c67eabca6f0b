"""Finds the objects that a loader is made of, each under a path.

A resumed script builds the same objects, so the same path finds the same thing again. Paths are stored.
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
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.digests import ATOMS

Children = Iterable[tuple[object, Any]]

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# `rng` saves these. They are the objects behind the functions of `random` and `np.random`.
GLOBAL_GENERATORS = [getattr(method, "__self__", None) for method in (random.random, np.random.normal)]
_OPAQUE = (type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)
# Enough for loader -> Subset -> ConcatDataset -> dataset -> Compose -> transform, but not for all the data.
_DEPTH, WIDTH, _OBJECTS = 9, 64, 2000
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_LIBRARIES = sys.stdlib_module_names | {
    "torch",
    "torchdata",
    "numpy",
    "webdataset",
    "transformers",
    "preempt",
}
# Only by name: another number may say what a cache holds, and must not come back without that cache.
_COUNTER = re.compile(r"epoch|seed|(?<![a-z])(pass(es)?|(iter|iteration|cycle|round|repeat|call)s?)(?![a-z])")


def is_from(value: object, packages: str | tuple[str, ...], name: str | None = None) -> bool:
    """Whether `value` has a class of this name, or of any name, from `packages`. It imports nothing."""
    return any(
        str(kind.__module__).startswith(packages) and name in (None, kind.__name__)
        for kind in type(value).__mro__
    )


def attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else {}


def _held(value: Any) -> Children:
    if type(value) in (list, tuple):
        return enumerate(value) if len(value) <= WIDTH else ()
    if type(value) is dict:
        return [item for item in value.items() if type(item[0]) in ATOMS] if len(value) <= WIDTH else ()
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if str(type(value).__module__).startswith("preempt._script."):
        return ()  # A followed wrapper leads here, and from here to all variables.
    return attributes(value).items()


def _data(value: Any) -> Children:
    return (item for item in _held(value) if not isinstance(item[1], types.FunctionType))


def _data_and_code(value: Any) -> Children:
    """Also the generators and callables that loading code takes from its module, closure or defaults."""
    yield from _held(value)
    if isinstance(value, types.MethodType):
        yield "<function>", value.__func__
    for function in _functions(value):
        for name, used in _used_by(function):
            if isinstance(used, GENERATORS) or (callable(used) and not isinstance(used, torch.nn.Module)):
                yield f"<{function.__name__}:{name}>", used


def _functions(value: Any) -> tuple[types.FunctionType, ...]:
    kind: Any = type(value)
    return (value,) if kind is types.FunctionType else _loading_methods(kind)


def _used_by(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    if _is_library(function):
        return
    scope = function.__globals__
    yield from ((name, scope[name]) for name in _names(function.__code__) if name in scope)
    yield from enumerate((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def _is_library(function: types.FunctionType) -> bool:
    package = str(function.__module__).partition(".")[0]
    # Many projects have a package `datasets` of their own.
    return package in _LIBRARIES or (package == "datasets" and "datasets.arrow_dataset" in sys.modules)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> list[str]:
    """The globals and attributes that `code` mentions, also in its lambdas and comprehensions."""
    nested = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each))
    return sorted({*code.co_names, *nested})


@functools.lru_cache(maxsize=1024)
def _loading_methods(kind: Any) -> tuple[types.FunctionType, ...]:
    """Not `__init__`, which may make the data from a generator that loading never touches."""
    found: dict[str, types.FunctionType] = {}
    names = list(_LOADING_METHODS)
    for name in names:
        method = inspect.getattr_static(kind, name, None)
        if name not in found and isinstance(method, types.FunctionType) and not _is_library(method):
            found[name] = method
            names += _names(method.__code__)
    return tuple(found.values())


def loading_code(roots: dict[str, Any]) -> Iterator[types.CodeType]:
    """The users' code that loading may run."""
    for _, part in walk(roots, _data_and_code):
        yield from (function.__code__ for function in _functions(part) if not _is_library(function))


def walk(roots: dict[str, Any], children: Callable[[Any], Children] = _data) -> Iterator[tuple[str, Any]]:
    """What can be reached from `roots` through attributes and small containers, nearest first."""
    seen = {id(each): each for each in (torch.default_generator, *GLOBAL_GENERATORS)}
    queue = deque((path, value, 0) for path, value in roots.items())
    for _ in range(_OBJECTS):
        if not queue:
            break
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, random.SystemRandom):
            continue
        seen[id(value)] = value
        yield path, value
        if depth < _DEPTH and not isinstance(value, GENERATORS):
            queue.extend(
                (f"{path}.{key}", item, depth + 1)
                for key, item in children(value)
                if type(item) not in ATOMS and not isinstance(item, _OPAQUE)
            )


def generators(roots: dict[str, Any]) -> dict[str, Any]:
    """By path. Those that only code leads to come last, since a worker seeds each by its place."""
    found: dict[int, tuple[str, Any]] = {}
    for children in (_data, _data_and_code):
        for path, value in walk(roots, children):
            if isinstance(value, GENERATORS):
                found.setdefault(id(value), (path, value))
    return dict(found.values())


def reachable_from(roots: Iterable[object]) -> dict[int, Any]:
    """By id. Each root has a walk of its own, so that a large one does not use up the others' share."""
    found: dict[int, Any] = {}
    for root in roots:
        for children in (_data, _data_and_code):
            parts = walk({"": root}, functools.partial(_outside_the_guard, children))
            found |= {id(part): part for _, part in parts}
    return found


def _outside_the_guard(children: Callable[[Any], Children], value: Any) -> Children:
    """The guard holds the latest loader, whether the script keeps it or not."""
    return iter(()) if str(type(value).__module__).startswith("preempt.") else children(value)


def imported_globals(roots: dict[str, Any]) -> list[Any]:
    """The globals that loading uses of the modules that the script has imported."""
    functions = (each for _, part in walk(roots, _data_and_code) for each in _functions(part))
    imported = (each for each in functions if each.__module__ != "__main__" and not _is_library(each))
    used = (each.__globals__.get(name) for each in imported for name in _names(each.__code__))
    return [each for each in used if isinstance(each, (*GENERATORS, types.FunctionType))]


def leads_through_code(path: str) -> bool:
    return ".<" in path


def fields(roots: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The path, the `vars()` and the name of each number, string or flag that loading may read."""
    read = {name for code in loading_code(roots) for name in _names(code)}
    for path, part in walk(roots):
        own = attributes(part)
        for name in sorted(read & own.keys()):
            if type(own[name]) in ATOMS and own[name] is not None:
                yield f"{path}:{name}", own, name


def counters(roots: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """As `fields`: where a part may count its passes or calls, as WebDataset's `detshuffle` does."""
    for path, part in walk(roots):
        own = attributes(part)
        kind: Any = type(part)
        for name in _counter_names(kind):
            if type(own.get(name)) is int:
                yield f"{path}:{name}", own, name


@functools.lru_cache(maxsize=1024)
def _counter_names(kind: Any) -> list[str]:
    """Only what the class's own loading code uses: a dataset may also hold the script's trainer."""
    names = {name for method in _loading_methods(kind) for name in _names(method.__code__)}
    if any(str(base.__module__).startswith("webdataset.") for base in kind.__mro__):
        names |= {"epoch", "seed"}
    return sorted(name for name in names if _COUNTER.search(name.lower()))
