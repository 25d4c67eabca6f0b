"""Sorts the script's objects into kinds, and reads and writes what each of them holds.

Nothing here runs the user's code. We go by `type(obj)` and by the object's own `__dict__`, since both
`isinstance` and `getattr` would wake a lazy proxy.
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

from preempt._script import frames


class Category(enum.Enum):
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


_T = TypeVar("_T")
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
DATA = (data.DataLoader, data.Dataset, data.Sampler)
_VALUES = (
    *(np.generic, pathlib.PosixPath, decimal.Decimal, fractions.Fraction, enum.Enum),
    *(range, datetime.date, datetime.timedelta, torch.dtype, torch.Size),
)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_RESOURCES = (
    *(io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock())),
    *(subprocess.Popen, BaseProcess, Connection),
)
_TRAINING_PARTS = (
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
    *(types.SimpleNamespace, argparse.Namespace, UserDict, UserList),
)
_MACHINERY = sys.stdlib_module_names | {
    *("preempt", "torch", "numpy", "torchdata", "deepspeed", "accelerate", "triton", "ray", "submitit"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "trl", "peft", "tokenizers"),
    *("datasets", "webdataset", "litdata", "streaming", "pyarrow", "h5py", "lmdb", "fsspec", "PIL"),
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune"),
    *("clearml", "aim", "matplotlib", "hydra", "optuna", "psutil", "requests", "httpx", "botocore", "boto3"),
    *("absl", "wrapt", "lazy_object_proxy", "sentencepiece", "tiktoken", "IPython", "pytest", "_pytest"),
}
"""The packages whose objects are handles, unless they are a model, an optimizer or the like."""
_NO_MACHINERY = ("torch.nn.", "torch.optim.", "torch.distributions.", "accelerate.scheduler")
_LONG_DICT = 10_000
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "generator", "collate_fn")


def _by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Remembers the answer for each class."""
    return functools.lru_cache(maxsize=4096)(function)


def is_a(obj: object, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(obj), kinds)


def namespace_of(obj: Any) -> dict[str, Any]:
    """The globals of a module, or of the module that defines a function or a class."""
    if is_a(obj, types.FunctionType):
        return obj.__globals__  # type: ignore[no-any-return]
    module = obj if is_a(obj, types.ModuleType) else sys.modules.get(str(obj.__module__))
    return object.__getattribute__(module, "__dict__") if is_a(module, types.ModuleType) else {}


def adopt(namespace: dict[str, Any]) -> None:
    """Count the package of this module as the user's, also if it is installed, unless we know it."""
    if frames.package_name(namespace) not in _MACHINERY:
        frames.adopt(namespace)


@_by_class
def _is_machinery(cls: Any) -> bool:
    module = str(cls.__module__)
    if module.startswith(_NO_MACHINERY) or module.partition(".")[0] not in _MACHINERY:
        return False
    return not frames.is_users(namespace_of(cls))


def category_of(obj: Any) -> Category:
    cls: Any = type(obj)
    category = _category_of_class(cls)
    if category is Category.TUPLE and cls is tuple and ATOMS.issuperset(map(type, obj)):
        return Category.VALUE
    if category is not Category.OBJECT or issubclass(cls, (*_TRAINING_PARTS, *DATA)):
        return category
    if issubclass(cls, type | types.FunctionType):
        return category if frames.is_users(namespace_of(obj)) else Category.HANDLE
    if issubclass(cls, CODE):
        return category
    held: Any = {type(value) for value in attributes(obj).values()}
    holds_resource = any(issubclass(each, _RESOURCES) for each in held)
    is_hidden = any(_category_of_class(each) in (Category.OPAQUE, Category.ITERATOR) for each in held)
    if (is_hidden or holds_resource) and _has_methods(cls, "state_dict", "load_state_dict"):
        return Category.STATEFUL
    if holds_resource and not frames.is_users(namespace_of(cls)):
        return Category.OPAQUE if is_environment(obj) else Category.HANDLE
    return category


@_by_class
def _category_of_class(cls: Any) -> Category:
    module = str(cls.__module__)
    if cls in ATOMS or issubclass(cls, _VALUES):
        return Category.VALUE
    if issubclass(cls, torch.Tensor) or cls is np.ndarray:
        return Category.ARRAY
    if issubclass(cls, _GENERATORS):
        return Category.HANDLE if issubclass(cls, random.SystemRandom) else Category.GENERATOR
    if issubclass(cls, tuple | frozenset):
        return Category.TUPLE
    if issubclass(cls, list | deque | set | bytearray):
        return Category.SEQUENCE
    if issubclass(cls, dict):
        return Category.MAPPING
    if issubclass(cls, CODE):
        return Category.HANDLE if issubclass(cls, types.BuiltinFunctionType) else Category.OBJECT
    if issubclass(cls, (*_RESOURCES, types.ModuleType, BaseException, np.memmap)) or _shards_its_weights(cls):
        return Category.HANDLE
    if issubclass(cls, _TRAINING_PARTS) or (issubclass(cls, DATA) and module.startswith("torch.")):
        return Category.OBJECT
    if _is_machinery(cls) and _has_methods(cls, "__next__"):
        return Category.ITERATOR
    if module.startswith(("pandas", "polars", "scipy.sparse")) or module in ("array", "queue"):
        return Category.OPAQUE
    if _is_machinery(cls):
        return Category.HANDLE
    if _has_plain_dict(cls) or _slots(cls):
        return Category.OBJECT
    return Category.STATEFUL if _has_methods(cls, "state_dict", "load_state_dict") else Category.OPAQUE


def _shards_its_weights(cls: type) -> bool:
    """FSDP1 and DeepSpeed move their weights and optimizer states around. Only `resume()` can save them."""
    return cls.__name__ == "FullyShardedDataParallel" or str(cls.__module__).startswith("deepspeed.runtime.")


def _has_methods(cls: type, *names: str) -> bool:
    return all(any(name in vars(base) for base in cls.__mro__) for name in names)


def is_environment(obj: object) -> bool:
    """As in reinforcement learning."""
    return _has_methods(type(obj), "step", "reset")


def class_name(cls: type) -> tuple[str, str]:
    return frames.module_name({"__name__": cls.__module__}), cls.__qualname__


def by_name(name: tuple[str, ...]) -> Any:
    """What a module that is imported already has under a qualified name, or None."""
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def may_be_built(cls: type) -> bool:
    """Whether a checkpoint may ask for an object of this class, which then gets the saved attributes."""
    return _category_of_class(cls) in (
        Category.OBJECT,
        Category.MAPPING,
        Category.SEQUENCE,
    ) and not issubclass(cls, CODE)


def can_be_refilled(obj: object) -> bool:
    """Whether all state of a pickled copy can be moved into `obj`."""
    cls: Any = type(obj)
    is_plain = _has_plain_dict(cls) and cls.__new__ is object.__new__ and not _slots(cls)
    return is_plain or _has_methods(cls, "__setstate__")


def is_resource(obj: object) -> bool:
    return is_a(obj, _RESOURCES)


@_by_class
def _has_plain_dict(cls: Any) -> bool:
    """False also for a proxy that gives the `__dict__` of the object behind it."""
    found = next((vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)), None)
    return isinstance(found, types.GetSetDescriptorType | types.MemberDescriptorType)


@_by_class
def _slots(cls: Any) -> dict[str, Any]:
    found = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: slot for name, slot in found if isinstance(slot, types.MemberDescriptorType)}


def attributes(obj: Any) -> dict[str, Any]:
    """All that is in the object's `__dict__` and in its slots."""
    cls: Any = type(obj)
    found = dict(object.__getattribute__(obj, "__dict__")) if _has_plain_dict(cls) else {}
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = slot.__get__(obj)
    return found


@_by_class
def _attributes_of_libraries(cls: Any) -> frozenset[str]:
    """What a framework's base class keeps on a user's object, as Lightning does. The framework saves that."""
    bases = [base for base in cls.__mro__ if _is_machinery(base) and not issubclass(base, DATA)]
    if issubclass(cls, nn.Module) and _is_machinery(cls):
        return frozenset()
    members = (member for base in bases if base not in _TRAINING_PARTS for member in vars(base).values())
    functions = (inspect.unwrap(each) for each in map(_function_in, members) if each is not None)
    codes = (each.__code__ for each in functions if isinstance(each, types.FunctionType))
    # Disassembling is slow, and a `Trainer` has many methods. Every second byte of the code is an opcode.
    storing = (code for code in codes if dis.opmap["STORE_ATTR"] in code.co_code[::2])
    stores = (each for code in storing for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
    return frozenset(each.argval for each in stores)


def _function_in(member: Any) -> Any:
    if is_a(member, property):
        return member.fset
    return member if is_a(member, types.FunctionType) else None


def entries(obj: Any) -> dict[Any, Any]:
    """What an object or a dict holds, by the name or the key under which `put` can set it."""
    cls: Any = type(obj)
    if issubclass(cls, dict):
        return dict(dict.items(obj))
    if issubclass(cls, CODE):
        return _entries_of_code(obj)
    found = attributes(obj)
    if issubclass(cls, data.DataLoader):
        return {name: found.get(name) for name in _LOADER_PARTS}
    parts = [found.get(name, {}) for name in _MODULE_PARTS] if issubclass(cls, nn.Module) else []
    if parts and str(cls.__module__).startswith(("torch.nn.parallel.", "torch._dynamo.")):
        found = {"training": found.get("training")}  # The rest is what a wrapper sets up as it first runs.
    hidden = _attributes_of_libraries(cls) | _MODULE_INTERNALS if parts else _attributes_of_libraries(cls)
    found = {name: value for name, value in found.items() if name not in hidden}
    for part in parts:
        found.update(part.items())
    return found


def _entries_of_code(obj: Any) -> dict[str, Any]:
    if is_a(obj, type):
        members = vars(obj).items()
        own = ((name, value) for name, value in members if not name.startswith(("__", "_abc_")))
        return {name: value for name, value in own if not _has_methods(type(value), "__get__")}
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
    return is_a(value, (nn.Module, nn.Parameter)) or any(key in vars(module)[name] for name in _MODULE_PARTS)


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Without the class's `__setattr__` and properties, which may refuse or do more."""
    cls: Any = type(obj)
    if name in _slots(cls):
        _slots(cls)[name].__set__(obj, value)
    else:
        object.__getattribute__(obj, "__dict__")[name] = value


def remove(obj: Any, key: Any) -> None:
    if is_a(obj, dict):
        obj.pop(key, None)
    elif _has_plain_dict(type(obj)) and not is_a(obj, type):
        object.__getattribute__(obj, "__dict__").pop(key, None)


def items(container: Any) -> list[Any]:
    """A list itself, or the items of another container. A dict gives its keys, and then its values."""
    if type(container) is list:
        return container
    if is_a(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def telling_items(container: Any) -> list[Any]:
    """As `items`, but of a long dict's keys it has only the last. Listing all would double the time."""
    if is_a(container, dict) and len(container) > _LONG_DICT:
        found = list(container.values())
        found.append(next(reversed(container)))
        return found
    return items(container)


def refill(container: Any, new_items: list[Any]) -> None:
    """Undo `items`."""
    container.clear()
    if is_a(container, dict):
        half = len(new_items) // 2
        for key, value in zip(new_items[:half], new_items[half:], strict=True):
            container[key] = value
    elif is_a(container, set):
        container.update(new_items)
    else:
        container.extend(new_items)


def source_files(obj: object) -> Iterator[str]:
    """The files that define the object's class and its bases, but for torch's and Python's own."""
    return iter(_files_of_class(type(obj)))


@_by_class
def _files_of_class(kind: Any) -> list[str]:
    found = []
    for cls in kind.__mro__:
        namespace = namespace_of(cls)
        is_basic = frames.package_name(namespace) in (
            "torch",
            "builtins",
            "abc",
            "typing",
            "collections",
            "argparse",
        )
        if "__file__" in namespace and (frames.is_users(namespace) or not is_basic):
            found.append(str(namespace["__file__"]))
    return found


def same_value(first: Any, second: Any) -> bool:
    """For two things of the kind `VALUE`. NaN equals NaN here, and 0 does not equal 0.0."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    return bool(first == second or (first != first and second != second))


def all_atoms(values: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))
