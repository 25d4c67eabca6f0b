"""Splits the values that people keep in their state into plain parts, and joins the parts again.

`split` turns a value into a tag and its parts. For example, `range(3)` becomes `("range", (0, 3, 1))`. `join`
looks the tag up in a fixed table, and builds the value. It imports no module that a checkpoint names, and
calls no constructor of the user's, so a checkpoint cannot run code.

The tags and the order of the parts belong to the checkpoint format. To support a new type, add it to
`_BY_TYPE`.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import enum
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from preempt._torch import rank_device
from preempt.errors import CheckpointError

# The factories of a `defaultdict`, and the bit generators of NumPy, that a checkpoint may name.
_FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, tuple, Counter, deque)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def split(value: Any) -> tuple[str, Any] | None:
    """Return the tag of a value and its parts, or None if we do not know its type.

    The parts may need splitting in their turn. This raises `CheckpointError` for an instance of a class that
    `join` could not find again, such as one that is defined inside a function.
    """
    cls = type(value)
    if cls in _BY_TYPE:
        tag, split_value, _ = _BY_TYPE[cls]
        return tag, split_value(value)
    if cls is dict:  # The encoder sends a dict here only if its keys are not plain.
        return "pairs", list(value.items())
    if cls is OrderedDict:
        return "ordered_pairs", list(value.items())
    if cls is defaultdict:
        # Any other factory is code, which we do not store. A load keeps the factory that the live dict has.
        names = [name for name, factory in _FACTORIES.items() if factory is value.default_factory]
        return "defaultdict", (names[0] if names else None, dict(value))
    if isinstance(value, np.generic) and value.dtype.kind != "V":
        return "numpy_scalar", _split_scalar(value)
    if cls.__module__.startswith("omegaconf.") and cls.__name__ in ("DictConfig", "ListConfig"):
        return "omegaconf", _split_config(value)
    for tag, fits, split_value in _FAMILIES_OF_CLASSES:
        if fits(cls):
            name = class_name(value)
            find_class(name, fits)  # If the class cannot be found, fail now and not at the resume.
            return tag, (name, split_value(value))
    return None


def join(tag: str, parts: Any) -> Any:
    """Return the value that `split` has turned into this tag and these parts."""
    return _JOIN_BY_TAG[tag](parts)


def is_standard(cls: type) -> bool:
    """Return whether this is a class from our own table, and not one whose name comes from a checkpoint."""
    return cls in _BY_TYPE or cls is defaultdict or issubclass(cls, np.generic)


# torch's types and random generators.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _join_dtype(name: str) -> torch.dtype:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype):
        raise CheckpointError(f"this torch has no dtype {name}. Use the release that wrote the checkpoint")
    return found


def _join_torch_generator(parts: tuple[str, torch.Tensor]) -> torch.Generator:
    """A generator of an accelerator comes back on the rank's own device."""
    device_type, state = parts
    if device_type == "cpu":
        device = torch.device("cpu")
    else:
        device = torch.device(device_type, rank_device.own(device_type))
    generator = torch.Generator(device)
    generator.set_state(state)
    return generator


def _join_python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _join_numpy_generator(state: dict[str, Any]) -> np.random.Generator:
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:  # Without this test, a checkpoint could call any function of `np.random`.
        raise ValueError(f"{name!r} is not one of NumPy's bit generators")
    bit_generator = getattr(np.random, name)()
    bit_generator.state = state
    return np.random.Generator(bit_generator)


def _join_random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


# NumPy's arrays and scalars.


def split_array(array: Any) -> tuple[Any, ...]:
    """Return an array's dtype, its shape, and a tensor of its bytes, which usually shares its memory.

    For an array of Python objects, the dtype is "object" and the last part is a list.
    """
    if array.dtype.hasobject:
        return "object", array.shape, array.ravel().tolist()
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, torch.Tensor):
        # The array is a view of a tensor. We copy it, so that it comes back with memory of its own.
        array = array.copy()
    data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return np.lib.format.dtype_to_descr(array.dtype), array.shape, torch.from_numpy(data)


def _join_array(parts: tuple[Any, ...]) -> Any:
    dtype, shape, data = parts
    if dtype == "object":
        return np.fromiter(data, object, len(data)).reshape(shape)
    return _array_from_bytes(data.numpy(), np.lib.format.descr_to_dtype(dtype), shape)


def _array_from_bytes(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    if np.dtype(dtype).hasobject:  # NumPy would take the bytes for the addresses of objects.
        raise CheckpointError("an array of objects cannot be stored as bytes")
    return np.ndarray(shape, dtype, data)


def _split_scalar(scalar: Any) -> tuple[Any, ...]:
    # We use a text and not a tensor. Each tensor is a record in the file, and people keep thousands of
    # scalars.
    array = np.asarray(scalar)
    return array.dtype.str, array.tobytes().hex()


def _join_scalar(parts: tuple[str, str]) -> Any:
    dtype, hex_digits = parts
    return _array_from_bytes(bytes.fromhex(hex_digits), dtype, ())[()]


# The user's own classes: enums, namedtuples, subclasses of dict, and dataclasses.


def class_name(obj: object) -> str:
    """Return the name under which `find_class` finds the class of `obj`."""
    return f"{type(obj).__module__}:{type(obj).__qualname__}"


def find_class(name: str, fits: Callable[[Any], bool]) -> Any:
    """Return the class of this name among the imported modules. Raise unless `fits` is true for it."""
    module, _, path = name.partition(":")
    if module == "__mp_main__":  # Under `spawn`, a script's classes are in this alias of `__main__`.
        module = "__main__"
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr(found, part)` could run code.
    if not (isinstance(found, type) and fits(found)):
        raise CheckpointError(f"the class {name} is not defined at the top level of an imported module")
    return found


def _is_enum(cls: type) -> bool:
    return issubclass(cls, enum.Enum)


def _join_enum(parts: tuple[str, Any]) -> Any:
    name, value = parts
    return find_class(name, _is_enum)(value)


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _join_namedtuple(parts: tuple[str, list[Any]]) -> Any:
    name, items = parts
    return tuple.__new__(find_class(name, is_namedtuple), items)


def _is_mapping(cls: type) -> bool:
    return issubclass(cls, dict) and not issubclass(cls, defaultdict)


def _split_mapping(mapping: Any) -> tuple[Any, ...]:
    return list(mapping.items()), dict(getattr(mapping, "__dict__", {}))


def _join_mapping(parts: tuple[str, tuple[Any, ...]]) -> Any:
    """Build an instance of a subclass of dict, with the methods of its base class only."""
    name, contents = parts
    cls = find_class(name, _is_mapping)
    items, attributes = contents
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
    mapping = base.__new__(cls)
    for key, value in items:
        base.__setitem__(mapping, key, value)
    for attribute, value in attributes.items():
        object.__setattr__(mapping, attribute, value)
    return mapping


def _split_dataclass(obj: Any) -> dict[str, Any]:
    """Return the fields, which may be in slots, and also any other attributes."""
    fields = {
        field.name: getattr(obj, field.name) for field in dataclasses.fields(obj) if hasattr(obj, field.name)
    }
    return {**fields, **getattr(obj, "__dict__", {})}


def _join_dataclass(parts: tuple[str, dict[str, Any]]) -> Any:
    name, attributes = parts
    obj = object.__new__(find_class(name, dataclasses.is_dataclass))
    for attribute, value in attributes.items():
        object.__setattr__(obj, attribute, value)
    return obj


# OmegaConf, which is imported only if a state has one of its containers.


def _split_config(config: Any) -> Any:
    from omegaconf import OmegaConf

    try:
        # We resolve the interpolations, because in a part of a larger config they may point outside that
        # part.
        return OmegaConf.to_container(config, resolve=True)
    except Exception:
        return OmegaConf.to_container(config, resolve=False)


def _join_config(container: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.create(container)


# The tables.


class _Conversion(NamedTuple):
    """How the values of one type are stored."""

    tag: str
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


# These apply to the exact type, and not to its subclasses.
_BY_TYPE: dict[type, _Conversion] = {
    bytes: _Conversion("bytes", bytes.hex, bytes.fromhex),
    bytearray: _Conversion("bytearray", bytearray.hex, bytearray.fromhex),
    set: _Conversion("set", list, set),
    frozenset: _Conversion("frozenset", list, frozenset),
    range: _Conversion("range", lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    deque: _Conversion("deque", lambda items: (list(items), items.maxlen), lambda parts: deque(*parts)),
    Counter: _Conversion("counter", dict, Counter),
    PosixPath: _Conversion("path", str, PosixPath),
    PurePosixPath: _Conversion("pure_path", str, PurePosixPath),
    Decimal: _Conversion("decimal", str, Decimal),
    Fraction: _Conversion("fraction", str, Fraction),
    datetime.datetime: _Conversion("datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: _Conversion("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.timedelta: _Conversion(
        "timedelta",
        lambda delta: (delta.days, delta.seconds, delta.microseconds),
        lambda parts: datetime.timedelta(*parts),
    ),
    argparse.Namespace: _Conversion("arguments", vars, lambda fields: argparse.Namespace(**fields)),
    SimpleNamespace: _Conversion("namespace", vars, lambda fields: SimpleNamespace(**fields)),
    torch.dtype: _Conversion("dtype", dtype_name, _join_dtype),
    torch.device: _Conversion("device", str, torch.device),
    torch.Size: _Conversion("size", tuple, torch.Size),
    np.ndarray: _Conversion("ndarray", split_array, _join_array),
    random.Random: _Conversion("random", random.Random.getstate, _join_python_generator),
    np.random.Generator: _Conversion(
        "numpy_generator", lambda generator: generator.bit_generator.state, _join_numpy_generator
    ),
    np.random.RandomState: _Conversion(
        "numpy_random", lambda generator: generator.get_state(legacy=False), _join_random_state
    ),
    torch.Generator: _Conversion(
        "torch_generator",
        lambda generator: (generator.device.type, generator.get_state()),
        _join_torch_generator,
    ),
}

# For each family of the user's classes: its tag, the test for a class, and the function that splits a value.
_FAMILIES_OF_CLASSES: tuple[tuple[str, Callable[[Any], bool], Callable[[Any], Any]], ...] = (
    ("enum", _is_enum, lambda member: member.value),
    ("namedtuple", is_namedtuple, list),
    ("mapping", _is_mapping, _split_mapping),
    ("dataclass", dataclasses.is_dataclass, _split_dataclass),
)

_JOIN_BY_TAG: dict[str, Callable[[Any], Any]] = {
    **{conversion.tag: conversion.join for conversion in _BY_TYPE.values()},
    "pairs": dict,
    "ordered_pairs": OrderedDict,
    "defaultdict": lambda parts: defaultdict(_FACTORIES.get(parts[0]), parts[1]),
    "numpy_scalar": _join_scalar,
    "omegaconf": _join_config,
    "enum": _join_enum,
    "namedtuple": _join_namedtuple,
    "mapping": _join_mapping,
    "dataclass": _join_dataclass,
    "lazy": lambda _: torch.nn.UninitializedParameter(),  # The encoder itself gives this tag.
    "int": lambda digits: int(digits, 16),  # Format 1 stores very large integers in this way.
}
