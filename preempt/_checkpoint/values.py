"""Takes the values that people keep in their state apart into plain parts, and puts them together again.

Joining imports nothing and calls no constructor of the user's, so a checkpoint cannot run code. The names of
the kinds, and the order of their parts, belong to the checkpoint format.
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
from typing import Any

import numpy as np
import torch

from preempt._torch import rank_device
from preempt.errors import CheckpointError

_FACTORIES = {f.__name__: f for f in (int, float, bool, str, list, dict, set, tuple, Counter, deque)}
_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype):
        raise CheckpointError(f"this torch has no dtype {name}. Use the release that wrote the checkpoint")
    return found


def _with_state(generator: Any, setter: str, state: Any) -> Any:
    getattr(generator, setter)(state)
    return generator


def _generator_device(kind: str) -> torch.device:
    return torch.device(kind) if kind == "cpu" else torch.device(kind, rank_device.own(kind))


def _numpy_generator(state: dict[str, Any]) -> np.random.Generator:
    bits = getattr(np.random, _GENERATORS[_GENERATORS.index(state["bit_generator"])])()
    bits.state = state
    return np.random.Generator(bits)


def split_array(array: Any) -> tuple[Any, ...]:
    if array.dtype.hasobject:
        return "object", array.shape, array.ravel().tolist()
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, torch.Tensor):  # The array comes back with memory of its own.
        array = array.copy()
    data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return np.lib.format.dtype_to_descr(array.dtype), array.shape, torch.from_numpy(data)


def _join_array(parts: tuple[Any, ...]) -> Any:
    dtype, shape, data = parts
    if dtype == "object":
        return np.fromiter(data, object, len(data)).reshape(shape)
    return _over(data.numpy(), np.lib.format.descr_to_dtype(dtype), shape)


def _over(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    if np.dtype(dtype).hasobject:  # NumPy would take the bytes for addresses.
        raise CheckpointError("an array of objects cannot be stored as bytes")
    return np.ndarray(shape, dtype, data)


def _split_scalar(scalar: Any) -> tuple[Any, ...]:
    # Not a tensor each: every storage is a record in the file, and people keep thousands of scalars.
    return np.asarray(scalar).dtype.str, np.asarray(scalar).tobytes().hex()


def class_name(obj: object) -> str:
    return f"{type(obj).__module__}:{type(obj).__qualname__}"


def find_class(name: str, fits: Callable[[Any], bool]) -> Any:
    module, _, path = name.partition(":")
    # Under `spawn`, a script's classes live in `__mp_main__`, which is an alias of `__main__`.
    found: Any = sys.modules.get("__main__" if module == "__mp_main__" else module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and fits(found)):
        raise CheckpointError(f"the class {name} is not defined at the top level of an imported module")
    return found


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _is_enum(cls: type) -> bool:
    return issubclass(cls, enum.Enum)


def _split_dataclass(obj: Any) -> dict[str, Any]:
    fields = {f.name: getattr(obj, f.name) for f in dataclasses.fields(obj) if hasattr(obj, f.name)}
    return {**fields, **getattr(obj, "__dict__", {})}


def _join_dataclass(parts: tuple[str, dict[str, Any]]) -> Any:
    obj = object.__new__(find_class(parts[0], dataclasses.is_dataclass))
    for name, value in parts[1].items():
        object.__setattr__(obj, name, value)
    return obj


def _is_mapping(cls: type) -> bool:
    return issubclass(cls, dict) and not issubclass(cls, defaultdict)


def _split_mapping(mapping: Any) -> tuple[Any, ...]:
    return list(mapping.items()), dict(getattr(mapping, "__dict__", {}))


def _join_mapping(parts: tuple[str, tuple[Any, ...]]) -> Any:
    cls, (items, attributes) = find_class(parts[0], _is_mapping), parts[1]
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
    mapping = base.__new__(cls)
    for key, value in items:
        base.__setitem__(mapping, key, value)
    for name, value in attributes.items():
        object.__setattr__(mapping, name, value)
    return mapping


def _split_config(config: Any) -> Any:
    from omegaconf import OmegaConf

    try:
        # A part of a larger config would lose what its interpolations point to.
        return OmegaConf.to_container(config, resolve=True)
    except Exception:
        return OmegaConf.to_container(config, resolve=False)


def _join_config(container: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.create(container)


# The kinds that one exact type makes: how to take it apart, and how to put it together.
_BY_TYPE: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: ("bytes", bytes.hex, bytes.fromhex),
    bytearray: ("bytearray", bytearray.hex, bytearray.fromhex),
    set: ("set", list, set),
    frozenset: ("frozenset", list, frozenset),
    range: ("range", lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    deque: ("deque", lambda d: (list(d), d.maxlen), lambda parts: deque(*parts)),
    Counter: ("counter", dict, Counter),
    PosixPath: ("path", str, PosixPath),
    PurePosixPath: ("pure_path", str, PurePosixPath),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", str, Fraction),
    datetime.datetime: ("datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: ("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.timedelta: (
        "timedelta",
        lambda t: (t.days, t.seconds, t.microseconds),
        lambda parts: datetime.timedelta(*parts),
    ),
    argparse.Namespace: ("arguments", vars, lambda fields: argparse.Namespace(**fields)),
    SimpleNamespace: ("namespace", vars, lambda fields: SimpleNamespace(**fields)),
    torch.dtype: ("dtype", dtype_name, _dtype),
    torch.device: ("device", str, torch.device),
    torch.Size: ("size", tuple, torch.Size),
    np.ndarray: ("ndarray", split_array, _join_array),
    random.Random: ("random", random.Random.getstate, lambda s: _with_state(random.Random(), "setstate", s)),
    np.random.Generator: ("numpy_generator", lambda g: g.bit_generator.state, _numpy_generator),
    np.random.RandomState: (
        "numpy_random",
        lambda g: g.get_state(legacy=False),
        lambda state: _with_state(np.random.RandomState(), "set_state", state),
    ),
    torch.Generator: (
        "torch_generator",
        lambda g: (g.device.type, g.get_state()),
        lambda parts: _with_state(torch.Generator(_generator_device(parts[0])), "set_state", parts[1]),
    ),
}

_JOIN: dict[str, Callable[[Any], Any]] = {
    **{kind: join for kind, _, join in _BY_TYPE.values()},
    "int": lambda digits: int(digits, 16),
    "pairs": dict,
    "ordered_pairs": OrderedDict,
    "defaultdict": lambda parts: defaultdict(_FACTORIES.get(parts[0]), parts[1]),
    "numpy_scalar": lambda parts: _over(bytes.fromhex(parts[1]), parts[0], ())[()],
    "omegaconf": _join_config,
    "enum": lambda parts: find_class(parts[0], _is_enum)(parts[1]),
    "namedtuple": lambda parts: tuple.__new__(find_class(parts[0], is_namedtuple), parts[1]),
    "dataclass": _join_dataclass,
    "lazy": lambda _: torch.nn.UninitializedParameter(),
    "mapping": _join_mapping,
}


def is_standard(cls: type) -> bool:
    """Whether this is one of the classes that we know by name, and none that a checkpoint may choose."""
    return cls in _BY_TYPE or cls is defaultdict or issubclass(cls, np.generic)


def join(kind: str, parts: Any) -> Any:
    """Undo `split`."""
    return _JOIN[kind](parts)


def split(value: Any) -> tuple[str, Any] | None:
    """The kind of a value and its parts, if we know its type."""
    cls = type(value)
    if cls in _BY_TYPE:
        kind, take_apart, _ = _BY_TYPE[cls]
        return kind, take_apart(value)
    if cls in (dict, OrderedDict):
        return "pairs" if cls is dict else "ordered_pairs", list(value.items())
    if cls is defaultdict:
        # Any other factory is code. `refill` keeps the one that the live dict has.
        name = next((name for name, f in _FACTORIES.items() if f is value.default_factory), None)
        return "defaultdict", (name, dict(value))
    if isinstance(value, np.generic) and value.dtype.kind != "V":
        return "numpy_scalar", _split_scalar(value)
    if cls.__module__.startswith("omegaconf.") and cls.__name__ in ("DictConfig", "ListConfig"):
        return "omegaconf", _split_config(value)
    for kind, fits, take_apart in (
        ("enum", _is_enum, lambda member: member.value),
        ("namedtuple", is_namedtuple, list),
        ("mapping", _is_mapping, _split_mapping),
        ("dataclass", dataclasses.is_dataclass, _split_dataclass),
    ):
        if fits(cls):
            find_class(class_name(value), fits)
            return kind, (class_name(value), take_apart(value))
    return None
