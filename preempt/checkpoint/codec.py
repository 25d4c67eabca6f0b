"""Turns state into what `torch.load(weights_only=True)` accepts, and back.

A value that it would refuse becomes a dict `{"__preempt__": kind, "value": ...}`. Decoding imports
nothing and calls no constructor of the user's, so a checkpoint cannot run code. Registering the types
with `add_safe_globals` would be shorter, but then plain `torch.load` could not open our files.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import enum
import io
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

from preempt import _device
from preempt.checkpoint import tree
from preempt.errors import CheckpointError

TAG = "__preempt__"

_FACTORIES = {f.__name__: f for f in (int, float, bool, str, list, dict, set, tuple, Counter, deque)}
_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_LONGEST_INT = 2000  # Bits. Pickle writes longer ones with an opcode that torch's loader lacks.


def _with_state(generator: Any, setter: str, state: Any) -> Any:
    getattr(generator, setter)(state)
    return generator


def _generator_device(kind: str) -> torch.device:
    return torch.device(kind) if kind == "cpu" else torch.device(kind, _device.own(kind))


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
    if owner is not None:  # Perhaps a tensor's memory, which torch will not save under two dtypes.
        array = array.copy()
    data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return np.lib.format.dtype_to_descr(array.dtype), array.shape, torch.from_numpy(data)


def _join_array(parts: tuple[Any, ...]) -> Any:
    dtype, shape, data = parts
    if dtype == "object":
        return np.fromiter(data, object, len(data)).reshape(shape)
    return np.ndarray(shape, np.lib.format.descr_to_dtype(dtype), data.numpy())


def _split_scalar(scalar: Any) -> tuple[Any, ...]:
    # Not a tensor each: every storage is a record in the file, and people keep thousands of scalars.
    return np.asarray(scalar).dtype.str, np.asarray(scalar).tobytes().hex()


def _class_name(obj: object) -> str:
    return f"{type(obj).__module__}:{type(obj).__qualname__}"


def _find_class(name: str, fits: Callable[[Any], bool]) -> Any:
    module, _, path = name.partition(":")
    # Under `spawn`, a script's classes live in `__mp_main__`, which is an alias of `__main__`.
    found: Any = sys.modules.get("__main__" if module == "__mp_main__" else module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and fits(found)):
        raise CheckpointError(f"the class {name} is not defined at the top level of an imported module")
    return found


def _is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _is_enum(cls: type) -> bool:
    return issubclass(cls, enum.Enum)


def _split_dataclass(obj: Any) -> dict[str, Any]:
    fields = {f.name: getattr(obj, f.name) for f in dataclasses.fields(obj) if hasattr(obj, f.name)}
    return {**fields, **getattr(obj, "__dict__", {})}


def _join_dataclass(parts: tuple[str, dict[str, Any]]) -> Any:
    obj = object.__new__(_find_class(parts[0], dataclasses.is_dataclass))
    for name, value in parts[1].items():
        object.__setattr__(obj, name, value)
    return obj


def _is_mapping(cls: type) -> bool:
    return issubclass(cls, dict) and not issubclass(cls, defaultdict)


def _split_mapping(mapping: Any) -> tuple[Any, ...]:
    return list(mapping.items()), dict(getattr(mapping, "__dict__", {}))


def _join_mapping(parts: tuple[str, tuple[Any, ...]]) -> Any:
    cls, (items, attributes) = _find_class(parts[0], _is_mapping), parts[1]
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
    "numpy_scalar": lambda parts: np.ndarray((), parts[0], bytes.fromhex(parts[1]))[()],
    "omegaconf": _join_config,
    "enum": lambda parts: _find_class(parts[0], _is_enum)(parts[1]),
    "namedtuple": lambda parts: tuple.__new__(_find_class(parts[0], _is_namedtuple), parts[1]),
    "dataclass": _join_dataclass,
    "lazy": lambda _: torch.nn.UninitializedParameter(),
    "mapping": _join_mapping,
}


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Stands for a DTensor, whose data is under `key` in the distributed part of the checkpoint."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: tuple[int | None, ...]  # For each dimension of the mesh, the sharded one of the tensor.


def is_dtensor(value: object) -> bool:
    # Importing the module takes most of a second, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def join(kind: str, parts: Any) -> Any:
    """Undo `split`."""
    return _JOIN[kind](parts)


def split(value: Any) -> tuple[str, Any] | None:
    """The kind of a value and its parts, if we know its type."""
    cls = type(value)
    if cls in _BY_TYPE:
        kind, take_apart, _ = _BY_TYPE[cls]
        return kind, take_apart(value)
    if cls is int:
        return "int", hex(value)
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
        ("namedtuple", _is_namedtuple, list),
        ("mapping", _is_mapping, _split_mapping),
        ("dataclass", dataclasses.is_dataclass, _split_dataclass),
    ):
        if fits(cls):
            _find_class(_class_name(value), fits)
            return kind, (_class_name(value), take_apart(value))
    return None


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in tree.PRIMITIVES and not (type(value) is int and value.bit_length() > _LONGEST_INT)


class Encoder:
    """Encodes state without copying tensors, and collects its DTensors in `sharded`.

    What it returns is known to load again. If we checked only at the start, a value that arrives hours later
    could make checkpoints unreadable, and pruning would then remove the good ones.
    """

    def __init__(self) -> None:
        self.sharded: dict[str, Any] = {}
        self.bytes = 0  # Of this rank's tensors, without its shards.
        self.on_cpu = True
        self._storages: set[tuple[torch.device, int]] = set()
        self._loadable: set[type] = set()
        self._first_ranks: dict[int, int] = {}

    def encode(self, name: str, state: Any) -> Any:
        try:
            return self._encode(state, (name,))
        except RecursionError:
            raise CheckpointError(f"{name} contains itself, so it cannot be saved") from None

    def _encode(self, value: Any, keys: tree.Keys) -> Any:
        if _is_plain(value) or type(value) in (torch.dtype, torch.device, torch.Size):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, keys)
        if type(value) in (list, tuple):
            return type(value)(
                item if _is_plain(item) else self._encode(item, (*keys, i)) for i, item in enumerate(value)
            )
        if type(value) in (dict, OrderedDict) and TAG not in value and all(map(_is_plain, value)):
            if tree.is_flat(value) and all(map(_is_plain, value.values())):
                return value.copy() if type(value) is dict else tree.like(value, value.values())
            return tree.like(value, (self._encode(item, (*keys, key)) for key, item in value.items()))
        try:
            parts = split(value)
        except CheckpointError as error:
            raise CheckpointError(f"{tree.spell(keys)} could not be loaded back: {error}") from None
        if parts is None:
            return _checked_loadable(value, keys)
        return {TAG: parts[0], "value": self._encode(parts[1], keys)}

    def _tensor(self, tensor: torch.Tensor, keys: tree.Keys) -> Any:
        if torch.nn.parameter.is_lazy(tensor):
            return {TAG: "lazy", "value": None}
        if tensor.is_meta:
            raise CheckpointError(
                f"{tree.spell(keys)} is on the meta device and has no data. Call to_empty() before resume()."
            )
        if is_dtensor(tensor):
            return {TAG: "sharded", "value": self._collect_dtensor(tensor, keys)}
        tensor = tensor.detach()  # Also drops attributes, which would be pickled along.
        self.on_cpu &= tensor.is_cpu
        if type(tensor) is not torch.Tensor and type(tensor) not in self._loadable:
            self._loadable.add(type(_checked_loadable(tensor, keys)))
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            self.bytes += tensor.numel() * tensor.element_size()
        elif (storage := (tensor.device, tensor.untyped_storage().data_ptr())) not in self._storages:
            self._storages.add(storage)
            self.bytes += tensor.untyped_storage().nbytes()
        return tensor

    def _collect_dtensor(self, tensor: Any, keys: tree.Keys) -> tuple[Any, ...]:
        if any(placement.is_partial() for placement in tensor.placements):
            raise CheckpointError(
                f"{tree.spell(keys)} is a DTensor with a pending reduction, which cannot be saved. "
                "Keep its full_tensor() instead."
            )
        key = ".".join(map(str, keys))
        mesh = tensor.device_mesh
        if id(mesh) not in self._first_ranks:
            self._first_ranks[id(mesh)] = int(mesh.mesh.min())
        # Pipeline stages use one key for different tensors, of which DCP would keep only one.
        if first := self._first_ranks[id(mesh)]:
            key += f"@{first}"
        while key in self.sharded:
            key += "+"
        self.sharded[key] = tensor
        return (
            key,
            tuple(tensor.shape),
            tensor.dtype,
            tuple(getattr(p, "dim", None) for p in tensor.placements),
        )


def can_store(value: Any) -> bool:
    try:
        Encoder().encode("", value)
    except CheckpointError:
        return False
    return True


def _checked_loadable(value: Any, keys: tree.Keys) -> Any:
    """`value`, if torch can save it and load it safely. Users can allow types with `add_safe_globals`."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except Exception as error:
        fix = (
            "Track it under a name of its own."
            if hasattr(value, "state_dict")
            else "Keep plain values or tensors there, or allow it with torch.serialization.add_safe_globals."
        )
        raise CheckpointError(
            f"{tree.spell(keys)} is a {type(value).__module__}.{type(value).__qualname__}, which "
            f"could not be saved and loaded back with weights_only=True. {fix}"
        ) from error
    return value


def expose(node: Any) -> Any:
    """Encoded state with a `Sharded` leaf for each DTensor, so that all its tensors can be found by keys."""
    if not tree.is_branch(node) or tree.is_flat(node):
        return node
    if isinstance(node, dict) and node.get(TAG) == "sharded":
        return Sharded(*node["value"])
    return tree.like(node, (expose(child) for _, child in tree.children(node)))


def decode(node: Any) -> Any:
    """Undo `Encoder.encode`, for exposed state."""
    if not tree.is_branch(node):
        return node
    if isinstance(node, dict) and TAG in node:
        return join(node[TAG], decode(node["value"]))
    if type(node) is dict and tree.is_flat(node):
        return node.copy()
    return tree.like(node, (decode(child) for _, child in tree.children(node)))
