"""Packs a long container of small values, such as a replay buffer or a history, into one pickle.

The rest of a state is a tree that a save and a load walk several times, in Python. That is too slow for
100,000 items. So such a container is gone through once, by the pickler, and is then a single leaf of the
tree. Objects that occur twice in it are one object again after a load.

The pickle holds a copy of the smallest arrays only. Larger ones, and all tensors, stay in the user's memory
until they are written.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from preempt._checkpoint import stored, tree, values
from preempt._checkpoint.digests import digest_of_buffers, is_dense
from preempt._checkpoint.pickles import Maker, SafePickler, SafeUnpickler
from preempt._torch import rank_device
from preempt.errors import CheckpointError

# From these sizes on, a tensor or an array is never packed. It keeps its keys, and so can be loaded in place.
_LARGE_TENSOR_BYTES = 1 << 12
_LARGE_ARRAY_BYTES = 1 << 16
_COPIED_BYTES = 512
_CONTAINERS = frozenset({list, tuple, dict, OrderedDict, defaultdict, deque, set, frozenset})
_SEARCHED_LEVELS = 3
_NUMBERS = {np.dtype(code).type: code for code in "?bBhHiIlLqQefd"}
# An unpickler can call these methods of any object that it has made.
_CALLED_BY_PICKLES = ("__call__", "__getattr__", "__setitem__", "append", "extend", "add")


class Unpackable(Exception):
    """The container holds something that must be saved by itself, or that cannot be saved at all."""


@dataclasses.dataclass(eq=False)
class Buffers:
    """Stretches of bytes that are stored one after another."""

    sizes: list[int]
    read: Callable[[], list[Any]]

    @classmethod
    def of(cls, buffers: list[Any]) -> Buffers:
        return cls([memoryview(each).nbytes for each in buffers], buffers.copy)

    def __reduce__(self) -> Any:
        """For `digest`."""
        return str, (digest_of_buffers(self.read()),)


@dataclasses.dataclass(eq=False)
class Packed:
    buffers: Buffers
    """The pickle, and then the arrays that it refers to."""
    tensors: list[Any]
    devices: list[tuple[str, int]]
    """For each tensor: the type of its device, and the distance of that from the rank's own."""
    is_in_memory: bool = True

    def in_memory(self, *, on_host: bool = False) -> Packed:
        """With all of it read from its file."""
        places = {each: stored.CPU if on_host else rank_device.at(*each) for each in set(self.devices)}
        pairs = zip(self.tensors, self.devices, strict=True)
        tensors = [stored.read(tensor, places[device]) for tensor, device in pairs]
        return Packed(Buffers(self.buffers.sizes, self.buffers.read().copy), tensors, self.devices)

    def unpack(self) -> Any:
        """For one that is in memory. The value uses its arrays and tensors, and no copies of them."""
        return unpickler(self.buffers.read(), self.tensors).load()

    def __reduce__(self) -> Any:
        """For `digest`."""
        return list, ([self.buffers, *self.tensors],)


def is_worth_packing(node: Any, levels: int = _SEARCHED_LEVELS) -> bool:
    """Whether `node` is a long container, or a short one with such in it and no tensor beside those.

    The second kind is packed whole because its containers may share their items.
    """
    if type(node) not in _CONTAINERS:
        return False
    if len(node) > tree.LONG:
        return True
    parts = node.values() if isinstance(node, dict) else node
    kinds = set(map(type, parts))
    if not levels or kinds.isdisjoint(_CONTAINERS) or any(issubclass(cls, torch.Tensor) for cls in kinds):
        return False
    return any(is_worth_packing(part, levels - 1) for part in parts)


def pack(value: Any) -> Packed:
    """Raises `Unpackable`."""
    packer = Packer()
    buffers = packer.buffers(value)
    places = [tensor.device for tensor in packer.tensors]
    names = {device: (device.type, rank_device.distance(device)) for device in set(places)}
    return Packed(buffers, packer.tensors, [names[device] for device in places])


class Packer(SafePickler):
    """It refuses a dataclass that has one of the `refused_fields`."""

    def __init__(self, refused_fields: Collection[str] = ()) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self._arrays: list[Any] = []
        self._taken_apart: dict[int, Any] = {}
        self._refused_fields = frozenset(refused_fields)
        self._array_makers: dict[tuple[Any, ...], Maker] = {}
        self._tensor_maker, self._value_maker = Maker("tensor"), Maker("value")

    def buffers(self, value: Any) -> Buffers:
        """Of `value`, and of the values of earlier calls. Raises `Unpackable`."""
        try:
            return Buffers.of([self.dumps(value), *self._arrays])
        except (CheckpointError, RecursionError) as error:
            raise Unpackable from error

    def reducer_for(self, cls: type) -> Callable[[Any, Any], Any]:
        if cls is torch.Tensor:
            return Packer._tensor
        if cls is np.ndarray:
            return Packer._array
        if cls in _NUMBERS:
            return functools.partial(_number, Maker("number", _NUMBERS[cls]))
        if issubclass(cls, torch.Tensor):
            raise Unpackable
        if not self._refused_fields.isdisjoint(getattr(cls, "__dataclass_fields__", ())):
            raise Unpackable
        name = f"{cls.__module__}:{cls.__qualname__}"
        if values.is_namedtuple(cls):
            make = _checked_maker(cls, "namedtuple", name)
            return lambda _, value: (make, (tuple(value),))
        if _is_simple_dataclass(cls):
            make = _checked_maker(cls, "dataclass", name)
            return lambda _, value: (make, (), vars(value))
        return Packer._value

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_meta or not is_dense(tensor) or tensor.nbytes >= _LARGE_TENSOR_BYTES:
            raise Unpackable
        if tensor.requires_grad and tensor.is_leaf:  # An optimizer holds on to it.
            raise Unpackable
        self.tensors.append(tensor)
        return self._tensor_maker, (len(self.tensors) - 1,)

    def _array(self, array: Any) -> Any:
        layout = array.dtype, array.shape
        make = self._array_makers.get(layout)
        if make is None:
            if array.nbytes >= _LARGE_ARRAY_BYTES:
                raise Unpackable
            if array.dtype.kind not in "biufc":
                return self._value(array)
            kind = "array" if array.nbytes <= _COPIED_BYTES else "outside array"
            make = self._array_makers[layout] = Maker(kind, array.dtype.str, array.shape)
        if array.nbytes <= _COPIED_BYTES:
            return make, (array.tobytes(),)
        self._arrays.append(np.ascontiguousarray(array))
        return make, (len(self._arrays),)

    def _value(self, value: Any) -> Any:
        # The pickler asks again only for a value that contains itself. Its parts would be unfinished.
        if id(value) in self._taken_apart:
            raise Unpackable
        self._taken_apart[id(value)] = value
        split = values.split(value)
        if split is None or _has_own_behaviour(value):
            raise Unpackable
        if split[0] == "defaultdict" and split[1][0] is None:  # Its factory is code.
            raise Unpackable
        return self._value_maker, split


def _number(make: Maker, packer: Packer, number: Any) -> Any:
    if number != number:  # Python's own float would not keep all bits of a NaN.
        return packer._value(number)
    return make, (number.item(),)


def _has_own_behaviour(value: Any) -> bool:
    """Whether a pickle could make this object run code of its class."""
    cls: Any = type(value)
    return not values.is_standard(cls) and _can_be_driven(cls)


@functools.lru_cache(maxsize=1024)
def _can_be_driven(cls: type) -> bool:
    set_state = getattr(cls, "__setstate__", None)
    sets_own_state = set_state is not None and getattr(set_state, "__module__", "") != "dataclasses"
    return sets_own_state or any(name in vars(base) for base in cls.__mro__ for name in _CALLED_BY_PICKLES)


def _is_simple_dataclass(cls: Any) -> bool:
    """Whether all of its state is in its `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_plain = cls.__new__ is object.__new__ and "__dict__" in dir(cls) and not has_slots
    return is_plain and not _can_be_driven(cls) and dataclasses.is_dataclass(cls)


def _is_simple_namedtuple(cls: type) -> bool:
    return values.is_namedtuple(cls) and not _can_be_driven(cls)


_FITS = {"namedtuple": _is_simple_namedtuple, "dataclass": _is_simple_dataclass}


def _checked_maker(cls: type, kind: str, name: str) -> Maker:
    if values.find_class(name, _FITS[kind]) is not cls:
        raise Unpackable
    return Maker(kind, name)


def _join(kind: str, parts: Any) -> Any:
    value = values.join(kind, parts)
    if _has_own_behaviour(value):
        raise CheckpointError(f"the checkpoint has a packed {type(value).__name__}, which ours never do")
    return value


def unpickler(buffers: list[Any], tensors: Sequence[Any]) -> SafeUnpickler:
    """Gives the values that a `Packer` has made these `buffers` of."""

    def array(code: str, shape: tuple[int, ...]) -> Callable[[bytes], Any]:
        dtype = np.dtype(code)
        if len(shape) == 1:
            return lambda data: np.frombuffer(data, dtype).copy()
        return lambda data: np.frombuffer(data, dtype).reshape(shape).copy()

    def instances(base: type, kind: str, name: str) -> Callable[..., Any]:
        return functools.partial(base.__new__, values.find_class(name, _FITS[kind]))

    makers: dict[str, Callable[..., Any]] = {
        "array": array,
        "outside array": lambda code, shape: lambda at: np.frombuffer(buffers[at], code).reshape(shape),
        "number": {code: cls for cls, code in _NUMBERS.items()}.__getitem__,
        "namedtuple": functools.partial(instances, tuple, "namedtuple"),
        "dataclass": functools.partial(instances, object, "dataclass"),
        "tensor": lambda: tensors.__getitem__,
        "value": lambda: functools.partial(_join),  # A pickle can change the attributes of a function.
    }
    return SafeUnpickler(buffers[0], makers)
