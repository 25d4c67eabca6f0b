"""Packs a long container of small values, such as a replay buffer or a history, into one pickle.

A save and a load walk the tree of a state several times, in Python. That is too slow for 100,000 items. So
the pickler goes through such a container once, in C, and the result is a single `Packed` leaf of the tree. It
is one of our safe pickles, which cannot run code. An object that occurs twice in the container is one object
again after a load.

The pickle has a copy of the smallest arrays only. It refers to larger arrays and to all tensors by number,
and those stay in the user's memory until they are written.

If a container holds anything that does not suit this, the packer raises `Unpackable`, and the encoder saves
that container item by item. The packer's methods run for every item, so they avoid calls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.encoding import tree, values
from preempt._checkpoint.encoding.digests import digest_of_buffers, is_dense
from preempt._checkpoint.encoding.safe_pickle import Maker, Makers, Reducer, SafePickler, SafeUnpickler
from preempt._checkpoint.formats import stored
from preempt._torch import rank_device
from preempt.errors import CheckpointError

# From these sizes on, a tensor or an array is never packed. It keeps its keys, so it can be loaded in place.
_LARGE_TENSOR_BYTES = 1 << 12
_LARGE_ARRAY_BYTES = 1 << 16
_MOST_COPIED_BYTES = 512  # An array up to this size is copied into the pickle.
_CONTAINERS = frozenset({list, tuple, dict, OrderedDict, defaultdict, deque, set, frozenset})
_SEARCHED_LEVELS = 3  # How deep `is_worth_packing` looks for a long container inside a short one.
# NumPy's scalar types that a Python number can hold exactly, with their type codes.
_NUMBER_CODES = {np.dtype(code).type: code for code in "?bBhHiIlLqQefd"}
# A pickle can make the unpickler call these methods of any object that it has made.
_CALLED_BY_PICKLES = ("__call__", "__getattr__", "__setitem__", "append", "extend", "add")


class Unpackable(Exception):
    """The container holds something that must be saved by itself, or that cannot be saved at all."""


@dataclasses.dataclass(eq=False)
class Buffers:
    """Several buffers of bytes, which a checkpoint stores one after another."""

    sizes: list[int]
    read: Callable[[], list[Any]]
    """Returns the buffers. If they are still in a file, each call reads them."""

    @classmethod
    def of(cls, buffers: list[Any]) -> Buffers:
        """Wrap buffers that are in memory."""
        return cls([memoryview(each).nbytes for each in buffers], buffers.copy)

    def __reduce__(self) -> Any:
        """Let `digest`, which hashes a value's pickle, hash the bytes. This pickle is never loaded."""
        return str, (digest_of_buffers(self.read()),)


@dataclasses.dataclass(eq=False)
class Packed:
    """A packed container, as a leaf of an encoded state."""

    buffers: Buffers
    """The pickle, and then the arrays that it refers to."""
    tensors: list[Any]
    """The tensors that the pickle refers to."""
    devices: list[tuple[str, int]]
    """For each tensor, the type of its device and the distance of that device from the rank's own."""
    is_in_memory: bool = True
    """False while the buffers and the tensors are still in a checkpoint's file."""

    def in_memory(self, *, on_host: bool = False) -> Packed:
        """Return a `Packed` with everything read. The tensors go to their devices, unless `on_host`."""
        devices = {saved: stored.CPU if on_host else rank_device.at(*saved) for saved in set(self.devices)}
        pairs = zip(self.tensors, self.devices, strict=True)
        tensors = [stored.read(tensor, devices[saved]) for tensor, saved in pairs]
        buffers = self.buffers.read()
        return Packed(Buffers(self.buffers.sizes, buffers.copy), tensors, self.devices)

    def unpack(self) -> Any:
        """Return the container, which gets our arrays and tensors themselves. They must be in memory."""
        return unpickler(self.buffers.read(), self.tensors).load()

    def __reduce__(self) -> Any:
        """Let `digest`, which hashes a value's pickle, hash the contents. This pickle is never loaded."""
        return list, ([self.buffers, *self.tensors],)


def is_worth_packing(node: Any, levels: int = _SEARCHED_LEVELS) -> bool:
    """Return whether `node` is a long container, or a short one that has a long one in it and no tensor.

    We pack such a short container whole, because the long containers in it may share their items.
    """
    if type(node) not in _CONTAINERS:
        return False
    if len(node) > tree.LONG:
        return True
    items = node.values() if isinstance(node, dict) else node
    item_types = set(map(type, items))
    if levels == 0 or item_types.isdisjoint(_CONTAINERS):
        return False
    if any(issubclass(cls, torch.Tensor) for cls in item_types):
        return False
    return any(is_worth_packing(item, levels - 1) for item in items)


def pack(value: Any) -> Packed:
    """Return `value` packed, or raise `Unpackable`."""
    packer = Packer()
    buffers = packer.buffers(value)
    devices = [tensor.device for tensor in packer.tensors]
    saved_as = {device: (device.type, rank_device.distance(device)) for device in set(devices)}
    return Packed(buffers, packer.tensors, [saved_as[device] for device in devices])


class Packer(SafePickler):
    """The pickler for long containers. It refuses a dataclass that has one of the `refused_fields`."""

    def __init__(self, refused_fields: Collection[str] = ()) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        """The tensors that it has met. The pickle has only their numbers in this list."""
        self._arrays: list[Any] = []  # The same for the arrays that are too large to copy.
        self._split_values: dict[int, Any] = {}  # By id. Holding them keeps their ids from being reused.
        self._refused_fields = frozenset(refused_fields)
        self._array_makers: dict[tuple[Any, ...], Maker] = {}  # By dtype and shape.
        self._tensor_maker = Maker("tensor")
        self._value_maker = Maker("value")

    def buffers(self, value: Any) -> Buffers:
        """Pack `value`, and return the buffers of all values so far. Raises `Unpackable`."""
        try:
            return Buffers.of([self.dumps(value), *self._arrays])
        except (CheckpointError, RecursionError) as error:
            raise Unpackable from error

    def reducer_for(self, cls: type) -> Reducer:
        """`unpickler` has the other half of each of these cases."""
        if cls is torch.Tensor:
            return Packer._reduce_tensor
        if cls is np.ndarray:
            return Packer._reduce_array
        if cls in _NUMBER_CODES:
            return functools.partial(_reduce_number, Maker("number", _NUMBER_CODES[cls]))
        if issubclass(cls, torch.Tensor):  # A parameter, or another subclass.
            raise Unpackable
        if not self._refused_fields.isdisjoint(getattr(cls, "__dataclass_fields__", ())):
            raise Unpackable
        if values.is_namedtuple(cls):
            make = _maker_of_class(cls, "namedtuple")
            return lambda _, value: (make, (tuple(value),))
        if _is_simple_dataclass(cls):
            make = _maker_of_class(cls, "dataclass")
            return lambda _, value: (make, (), vars(value))  # The unpickler fills the new `__dict__`.
        return Packer._reduce_other_value

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Store a small tensor as its number in `tensors`."""
        if tensor.is_meta or not is_dense(tensor) or tensor.nbytes >= _LARGE_TENSOR_BYTES:
            raise Unpackable
        if tensor.requires_grad and tensor.is_leaf:  # An optimizer refers to it, so it is loaded in place.
            raise Unpackable
        self.tensors.append(tensor)
        return self._tensor_maker, (len(self.tensors) - 1,)

    def _reduce_array(self, array: Any) -> Any:
        """Store a tiny array as its bytes, and a larger one as the number of its buffer."""
        layout = array.dtype, array.shape
        make = self._array_makers.get(layout)
        if make is None:  # The slower tests are needed only for the first array of each layout.
            if array.nbytes >= _LARGE_ARRAY_BYTES:
                raise Unpackable
            if array.dtype.kind not in "biufc":  # It holds no numbers, but texts or objects, for example.
                return self._reduce_other_value(array)
            tag = "array" if array.nbytes <= _MOST_COPIED_BYTES else "outside array"
            make = Maker(tag, array.dtype.str, array.shape)
            self._array_makers[layout] = make
        if array.nbytes <= _MOST_COPIED_BYTES:
            return make, (array.tobytes(),)
        self._arrays.append(np.ascontiguousarray(array))
        return make, (len(self._arrays),)  # The arrays count from 1, because buffer 0 is the pickle.

    def _reduce_other_value(self, value: Any) -> Any:
        """Store a value as the tag and the parts that `values.split` gives."""
        # The pickler asks twice only for a value that contains itself. We could not join that from its parts.
        if id(value) in self._split_values:
            raise Unpackable
        self._split_values[id(value)] = value
        tag_and_parts = values.split(value)
        if tag_and_parts is None or _could_run_code(value):
            raise Unpackable
        tag, parts = tag_and_parts
        if (
            tag == "defaultdict" and parts[0] is None
        ):  # We cannot store its factory, so the live dict must stay.
            raise Unpackable
        return self._value_maker, tag_and_parts


def _reduce_number(make: Maker, packer: Packer, number: Any) -> Any:
    """Store a NumPy scalar as a Python number."""
    if number != number:  # It is a NaN, and a Python float would not keep all of its bits.
        return packer._reduce_other_value(number)
    return make, (number.item(),)


# Which of the user's classes a packed container may hold. The packer and the unpickler both test this, since
# the unpickler cannot know that we have written the pickle.


def _could_run_code(value: Any) -> bool:
    """Return whether a forged pickle could use this object to run code of the user's class."""
    cls: Any = type(value)
    return not values.is_standard(cls) and _has_methods_that_pickles_call(cls)


@functools.lru_cache(maxsize=1024)
def _has_methods_that_pickles_call(cls: type) -> bool:
    set_state = getattr(cls, "__setstate__", None)
    # The `__setstate__` that the module `dataclasses` adds to some classes only sets the fields.
    if set_state is not None and getattr(set_state, "__module__", "") != "dataclasses":
        return True
    return any(name in vars(base) for base in cls.__mro__ for name in _CALLED_BY_PICKLES)


def _is_simple_dataclass(cls: Any) -> bool:
    """Return whether this is a harmless dataclass that has all of its state in its `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    if has_slots or "__dict__" not in dir(cls):
        return False
    if cls.__new__ is not object.__new__:  # The unpickler makes the instances with `object.__new__`.
        return False
    return not _has_methods_that_pickles_call(cls) and dataclasses.is_dataclass(cls)


def _is_simple_namedtuple(cls: type) -> bool:
    return values.is_namedtuple(cls) and not _has_methods_that_pickles_call(cls)


_TEST_BY_TAG = {"namedtuple": _is_simple_namedtuple, "dataclass": _is_simple_dataclass}


def _maker_of_class(cls: type, tag: str) -> Maker:
    """Return the `Maker` for a namedtuple or a dataclass, if the unpickler will find that very class."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    if values.find_class(name, _TEST_BY_TAG[tag]) is not cls:
        raise Unpackable
    return Maker(tag, name)


def unpickler(buffers: list[Any], tensors: Sequence[Any]) -> SafeUnpickler:
    """Return an unpickler for the values that a `Packer` has turned into these buffers and tensors."""

    def outside_array_maker(dtype: str, shape: tuple[int, ...]) -> Callable[[int], Any]:
        return lambda number: np.frombuffer(buffers[number], dtype).reshape(shape)

    number_types = {code: cls for cls, code in _NUMBER_CODES.items()}
    makers: Makers = {
        "array": _copied_array_maker,
        "outside array": outside_array_maker,
        "number": number_types.__getitem__,
        "namedtuple": functools.partial(_instance_maker, tuple, "namedtuple"),
        "dataclass": functools.partial(_instance_maker, object, "dataclass"),
        "tensor": lambda: tensors.__getitem__,
        # A pickle can set the attributes of what it gets, so it gets a new `partial` and not our function.
        "value": lambda: functools.partial(_join_harmless_value),
    }
    return SafeUnpickler(buffers[0], makers)


def _copied_array_maker(dtype_name: str, shape: tuple[int, ...]) -> Callable[[bytes], Any]:
    dtype = np.dtype(dtype_name)
    if len(shape) == 1:  # This spares a `reshape` for each array.
        return lambda data: np.frombuffer(data, dtype).copy()
    return lambda data: np.frombuffer(data, dtype).reshape(shape).copy()


def _instance_maker(base: type, tag: str, class_name: str) -> Callable[..., Any]:
    """Return a function that makes instances of the user's class without calling its constructor."""
    return functools.partial(base.__new__, values.find_class(class_name, _TEST_BY_TAG[tag]))


def _join_harmless_value(tag: str, parts: Any) -> Any:
    value = values.join(tag, parts)
    if _could_run_code(value):
        raise CheckpointError(f"the checkpoint has a packed {type(value).__name__}, which ours never do")
    return value
