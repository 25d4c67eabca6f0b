"""Sorts the script's objects into categories, and reads and writes what each of them holds.

An object's `Category` decides how the search compares it and how a checkpoint stores it. `entries` and `put`
give access to named parts, such as attributes. `items` and `refill` do the same for containers.

Nothing here runs the user's code. We go by `type(obj)` and by the object's own `__dict__`, since both
`isinstance` and `getattr` would make a lazy proxy load the object behind it.

Most of these functions run for every object of the script at every save, so they make few calls, and the
answers for classes are cached.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import decimal
import dis
import enum
import fractions
import functools
import inspect
import io
import pathlib
import random
import socket
import subprocess
import sys
import threading
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils import data

from preempt._script.introspection import frames


class Category(enum.Enum):
    """How an object keeps its state."""

    VALUE = "It never changes: a number, a text, a path."
    TUPLE = "It never changes, but what it holds may."
    SEQUENCE = "A list, a deque or a set."
    MAPPING = "A dict."
    OBJECT = "Its state is in its attributes."
    ARRAY = "A tensor or a NumPy array."
    GENERATOR = "A generator of random numbers."
    STATEFUL = "It has parts that we cannot look into, but it has a state_dict."
    ITERATOR = "It has a position that we can neither read nor set."
    OPAQUE = "It may have state, and we cannot look into it."
    HANDLE = "It stands for something outside the training: a file, a logger, a library's function."


CONTAINERS = (Category.MAPPING, Category.SEQUENCE, Category.TUPLE)
NO_STATE = (Category.HANDLE, Category.ITERATOR)
"""We never save the state of these. A resumed script makes them again by itself."""
UNREADABLE = (*NO_STATE, Category.OPAQUE)
"""We cannot read the state of these."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The types whose values a snapshot stores as they are."""
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
"""Classes and functions."""
DATA = (data.DataLoader, data.Dataset, data.Sampler)

_T = TypeVar("_T")
_IMMUTABLE = (
    *(np.generic, pathlib.PosixPath, decimal.Decimal, fractions.Fraction, enum.Enum),
    *(range, datetime.date, datetime.timedelta, torch.dtype, torch.Size),
)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_RESOURCES = (
    *(io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock())),
    *(subprocess.Popen, BaseProcess, Connection),
)
"""These belong to one process, and mean nothing in another."""
_TRAINING_PARTS = (
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
    *(types.SimpleNamespace, argparse.Namespace, UserDict, UserList),
)
"""We look into these, although they come from libraries."""
_INFRASTRUCTURE = sys.stdlib_module_names | {
    *("preempt", "torch", "numpy", "torchdata", "deepspeed", "accelerate", "triton", "ray", "submitit"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "trl", "peft", "tokenizers"),
    *("datasets", "webdataset", "litdata", "streaming", "pyarrow", "h5py", "lmdb", "fsspec", "PIL"),
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune"),
    *("clearml", "aim", "matplotlib", "hydra", "optuna", "psutil", "requests", "httpx", "botocore", "boto3"),
    *("absl", "wrapt", "lazy_object_proxy", "sentencepiece", "tiktoken", "IPython", "pytest", "_pytest"),
}
"""The packages whose objects are handles, unless they are among the `_TRAINING_PARTS`."""
_NOT_INFRASTRUCTURE = ("torch.nn.", "torch.optim.", "torch.distributions.", "accelerate.scheduler")
"""The modules inside those packages whose objects do hold training state."""
_BASIC_PACKAGES = ("torch", "builtins", "abc", "typing", "collections", "argparse")
"""We never read the source of base classes from these packages."""
_LONG_DICT = 10_000
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_MODULE_WRAPPERS = ("torch.nn.parallel.", "torch._dynamo.")
"""Where DDP and the result of `torch.compile` are defined."""
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "generator", "collate_fn")


def _cached_by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return functools.lru_cache(maxsize=4096)(function)


def is_a(obj: object, kinds: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, but it never asks the object for its `__class__`, so a lazy proxy stays lazy."""
    return issubclass(type(obj), kinds)


def all_atoms(values: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


def same_value(first: Any, second: Any) -> bool:
    """Compare two objects of the category `VALUE`. NaN equals NaN here, and 0 does not equal 0.0."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if first == second:
        return True
    return bool(first != first and second != second)  # Only NaN differs from itself.


# Where an object comes from.


def namespace_of(obj: Any) -> dict[str, Any]:
    """The globals of a module, or of the module that defines a function or a class."""
    if is_a(obj, types.FunctionType):
        return obj.__globals__  # type: ignore[no-any-return]
    module = obj if is_a(obj, types.ModuleType) else sys.modules.get(str(obj.__module__))
    if not is_a(module, types.ModuleType):
        return {}
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def is_users_class(cls: type) -> bool:
    """Whether the class is defined in the user's own code."""
    return frames.is_users(namespace_of(cls))


def adopt(namespace: dict[str, Any]) -> None:
    """Count this module's package as the user's, even if it is installed, unless it is a known library."""
    if frames.package_name(namespace) not in _INFRASTRUCTURE:
        frames.adopt(namespace)


@_cached_by_class
def _is_infrastructure(cls: Any) -> bool:
    """Whether the class comes from a library whose objects hold no training state."""
    module = str(cls.__module__)
    if module.startswith(_NOT_INFRASTRUCTURE) or module.partition(".")[0] not in _INFRASTRUCTURE:
        return False
    return not is_users_class(cls)  # The user's own module may have a library's name, such as `datasets`.


def source_files(obj: object) -> Iterator[str]:
    """The files that define the object's class and its bases, except for torch's and Python's own."""
    return iter(_files_of_class(type(obj)))


@_cached_by_class
def _files_of_class(cls: Any) -> list[str]:
    found = []
    for base in cls.__mro__:
        namespace = namespace_of(base)
        if "__file__" not in namespace:
            continue
        if frames.is_users(namespace) or frames.package_name(namespace) not in _BASIC_PACKAGES:
            found.append(str(namespace["__file__"]))
    return found


def class_name(cls: type) -> tuple[str, str]:
    """The module and the qualified name by which a checkpoint knows a class."""
    return frames.module_name({"__name__": cls.__module__}), cls.__qualname__


def by_name(name: tuple[str, ...]) -> Any:
    """Look up a module and a qualified name. None if that module is not imported, or lacks the name."""
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


# Categories.


def category_of(obj: Any) -> Category:
    """The category of an object. It mostly depends on the class, but also on what the object holds."""
    cls: Any = type(obj)
    category = _category_of_class(cls)
    if cls is tuple and ATOMS.issuperset(map(type, obj)):
        return Category.VALUE
    if category is not Category.OBJECT or issubclass(cls, (*_TRAINING_PARTS, *DATA)):
        return category
    if issubclass(cls, type | types.FunctionType):
        # The user's classes and functions may hold state, in class attributes or in closures.
        if frames.is_users(namespace_of(obj)):
            return Category.OBJECT
        return Category.HANDLE
    if issubclass(cls, CODE):
        return category

    # This is an ordinary object. We can save it attribute by attribute, unless we cannot read one of them.
    held_classes: Any = {type(value) for value in attributes(obj).values()}
    holds_resource = any(issubclass(each, _RESOURCES) for each in held_classes)
    hides_state = any(
        _category_of_class(each) in (Category.OPAQUE, Category.ITERATOR) for each in held_classes
    )
    if not hides_state and not holds_resource:
        return Category.OBJECT
    if _has_methods(cls, "state_dict", "load_state_dict"):
        return Category.STATEFUL
    if holds_resource and not frames.is_users(namespace_of(cls)):
        # A library's object with a file or a lock is a logger or the like. But an environment with a
        # subprocess keeps its state in that process.
        if is_environment(obj):
            return Category.OPAQUE
        return Category.HANDLE
    return category


@_cached_by_class
def _category_of_class(cls: Any) -> Category:
    """The category as far as the class tells it. The first rule that matches decides."""
    module = str(cls.__module__)
    if cls in ATOMS or issubclass(cls, _IMMUTABLE):
        return Category.VALUE
    if issubclass(cls, torch.Tensor) or cls is np.ndarray:
        return Category.ARRAY
    if issubclass(cls, random.SystemRandom):  # It has no state.
        return Category.HANDLE
    if issubclass(cls, _GENERATORS):
        return Category.GENERATOR
    if issubclass(cls, tuple | frozenset):
        return Category.TUPLE
    if issubclass(cls, list | deque | set | bytearray):
        return Category.SEQUENCE
    if issubclass(cls, dict):
        return Category.MAPPING
    if issubclass(cls, types.BuiltinFunctionType):
        return Category.HANDLE
    if issubclass(cls, CODE):
        return Category.OBJECT
    if issubclass(cls, (*_RESOURCES, types.ModuleType, BaseException, np.memmap)) or _shards_its_weights(cls):
        return Category.HANDLE
    is_torch_data = issubclass(cls, DATA) and module.startswith("torch.")
    if is_torch_data or issubclass(cls, _TRAINING_PARTS):
        return Category.OBJECT
    if _is_infrastructure(cls) and _has_methods(cls, "__next__"):
        return Category.ITERATOR
    if module.startswith(("pandas", "polars", "scipy.sparse")) or module in ("array", "queue"):
        return Category.OPAQUE
    if _is_infrastructure(cls):
        return Category.HANDLE
    if _has_plain_dict(cls) or _slots(cls):
        return Category.OBJECT
    # It is written in C, and has no attributes that we could read.
    if _has_methods(cls, "state_dict", "load_state_dict"):
        return Category.STATEFUL
    return Category.OPAQUE


def _shards_its_weights(cls: type) -> bool:
    """FSDP1 and DeepSpeed move their weights and optimizer states around. Only `resume()` can save them."""
    return cls.__name__ == "FullyShardedDataParallel" or str(cls.__module__).startswith("deepspeed.runtime.")


def _has_methods(cls: type, *names: str) -> bool:
    """Like `hasattr`, but it does not run a `__getattr__` of the metaclass."""
    return all(any(name in vars(base) for base in cls.__mro__) for name in names)


def is_environment(obj: object) -> bool:
    """Whether the object looks like an environment for reinforcement learning."""
    return _has_methods(type(obj), "step", "reset")


def is_resource(obj: object) -> bool:
    """Whether the object is a file, a socket, a lock, a thread or a process."""
    return is_a(obj, _RESOURCES)


def may_be_built(cls: type) -> bool:
    """Whether a checkpoint may ask for a new object of this class, which then gets the saved attributes."""
    is_fillable = _category_of_class(cls) in (Category.OBJECT, Category.MAPPING, Category.SEQUENCE)
    return is_fillable and not issubclass(cls, CODE)


def can_be_refilled(obj: object) -> bool:
    """Whether all state of an unpickled copy can be moved into `obj`."""
    cls: Any = type(obj)
    keeps_all_in_its_dict = _has_plain_dict(cls) and cls.__new__ is object.__new__ and not _slots(cls)
    return keeps_all_in_its_dict or _has_methods(cls, "__setstate__")


# Attributes and other named parts.


@_cached_by_class
def _has_plain_dict(cls: Any) -> bool:
    """Whether instances have a real `__dict__`. A proxy that shows the dict of another object does not."""
    for base in cls.__mro__:
        if "__dict__" in vars(base):
            return isinstance(vars(base)["__dict__"], types.GetSetDescriptorType | types.MemberDescriptorType)
    return False


@_cached_by_class
def _slots(cls: Any) -> dict[str, Any]:
    """The descriptors of the slots of a class and its bases, by name."""
    found = {}
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType):
                found[name] = member
    return found


def attributes(obj: Any) -> dict[str, Any]:
    """All that is in the object's `__dict__` and in its slots, in a new dict."""
    cls: Any = type(obj)
    found = dict(object.__getattribute__(obj, "__dict__")) if _has_plain_dict(cls) else {}
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = slot.__get__(obj)
    return found


@_cached_by_class
def _attributes_of_libraries(cls: Any) -> frozenset[str]:
    """The attributes that a framework's base class keeps on the user's object, as `LightningModule` does.

    The framework saves those by itself. We find them in the bytecode of the base class's methods.
    """
    if issubclass(cls, nn.Module) and _is_infrastructure(cls):
        return frozenset()  # The whole model is a library's, so all its attributes are the model's state.
    found: set[str] = set()
    for base in cls.__mro__:
        if not _is_infrastructure(base) or issubclass(base, DATA) or base in _TRAINING_PARTS:
            continue
        for member in vars(base).values():
            found |= _attributes_stored_by(member)
    return frozenset(found)


def _attributes_stored_by(member: Any) -> set[str]:
    """The names of the attributes that a method, or the setter of a property, assigns."""
    if is_a(member, property):
        member = member.fset
    elif not is_a(member, types.FunctionType):
        return set()
    function = inspect.unwrap(member)
    if not isinstance(function, types.FunctionType):
        return set()
    code = function.__code__
    # Disassembling is slow, and a `Trainer` has many methods. So we first look at the opcodes, which are
    # every second byte of the code.
    if dis.opmap["STORE_ATTR"] not in code.co_code[::2]:
        return set()
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}


def entries(obj: Any) -> dict[Any, Any]:
    """The parts of an object or a dict that may be state, by the name or key under which `put` can set them.

    The layers, parameters and buffers of a torch module count as its attributes.
    """
    cls: Any = type(obj)
    if issubclass(cls, dict):
        return dict(dict.items(obj))
    if issubclass(cls, CODE):
        return _entries_of_code(obj)
    found = attributes(obj)
    if issubclass(cls, data.DataLoader):
        return {name: found.get(name) for name in _LOADER_PARTS}

    hidden = _attributes_of_libraries(cls)
    if not issubclass(cls, nn.Module):
        return {name: value for name, value in found.items() if name not in hidden}

    parts = [found.get(name, {}) for name in _MODULE_PARTS]
    if str(cls.__module__).startswith(_MODULE_WRAPPERS):
        found = {"training": found.get("training")}  # The rest is what a wrapper sets up as it first runs.
    hidden = hidden | _MODULE_INTERNALS
    found = {name: value for name, value in found.items() if name not in hidden}
    for part in parts:
        found.update(part.items())
    return found


def _entries_of_code(obj: Any) -> dict[str, Any]:
    """The state that a class, a method or a function holds."""
    if is_a(obj, type):
        return {
            name: value
            for name, value in vars(obj).items()
            # Methods and properties have `__get__`.
            if not name.startswith(("__", "_abc_")) and not _has_methods(type(value), "__get__")
        }
    if is_a(obj, types.MethodType):
        return {"__self__": obj.__self__}
    if is_a(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    found = {"__defaults__": obj.__defaults__, **vars(obj)}
    for name, cell in _cells(obj).items():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables of a function's closure, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def put(obj: Any, key: Any, value: Any) -> None:
    """Set one of the `entries`."""
    cls: Any = type(obj)
    if issubclass(cls, dict):
        obj[key] = value
    elif issubclass(cls, type):
        type.__setattr__(obj, key, value)
    elif cls is types.FunctionType and key in _cells(obj):
        _cells(obj)[key].cell_contents = value
    elif issubclass(cls, nn.Module) and _is_module_part(obj, key, value):
        nn.Module.__setattr__(obj, key, value)
    else:
        set_attribute(obj, key, value)


def _is_module_part(module: nn.Module, key: str, value: Any) -> bool:
    """Whether the entry is a layer, a parameter or a buffer, which torch keeps outside the attributes."""
    return is_a(value, (nn.Module, nn.Parameter)) or any(key in vars(module)[name] for name in _MODULE_PARTS)


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Set an attribute directly. The class's `__setattr__` or a property might refuse, or might do more."""
    cls: Any = type(obj)
    if name in _slots(cls):
        _slots(cls)[name].__set__(obj, value)
    else:
        object.__getattribute__(obj, "__dict__")[name] = value


def remove(obj: Any, key: Any) -> None:
    """Remove a key of a dict, or an attribute from an instance's `__dict__`, if it is there."""
    if is_a(obj, dict):
        obj.pop(key, None)
    elif _has_plain_dict(type(obj)) and not is_a(obj, type):
        object.__getattribute__(obj, "__dict__").pop(key, None)


# The items of containers.


def items(container: Any) -> list[Any]:
    """The items of a container as a list. A dict gives all its keys, and then all its values.

    A plain list is returned itself, and not as a copy.
    """
    if type(container) is list:
        return container
    if is_a(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def items_to_compare(container: Any) -> list[Any]:
    """Like `items`, but a long dict gives its values and only its last key.

    Listing all keys would double the time, and a new key is always the last.
    """
    if is_a(container, dict) and len(container) > _LONG_DICT:
        found = list(container.values())
        found.append(next(reversed(container)))
        return found
    return items(container)


def refill(container: Any, new_items: list[Any]) -> None:
    """Replace the contents of a container. `new_items` has the form that `items` gives."""
    container.clear()
    if is_a(container, dict):
        half = len(new_items) // 2
        for key, value in zip(new_items[:half], new_items[half:], strict=True):
            container[key] = value
    elif is_a(container, set):
        container.update(new_items)
    else:
        container.extend(new_items)
