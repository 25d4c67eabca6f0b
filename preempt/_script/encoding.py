"""Turns the script's changes into a `Snapshot`, which holds nothing but plain values and tensors.

A snapshot has one record for each object of the baseline that has changed. The values in a record are atoms
(numbers, texts, None) or tuples that begin with a `Tag`. An object that the baseline has is named by its
path. A newer one gets a row in the snapshot's table, and is named by that row's number. So two variables that
shared an object do so again after a resume, and an object may hold itself.

A row for each item of a replay buffer would be too slow. So the items of all long containers are packed into
one pickle, if they are plain data and none of them belongs to the baseline. A variable that holds such an
item too gets a row that points into that pickle.

The tags and the order of the fields are part of the checkpoint format.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import gc
import itertools
import pickle
import time
import types
from collections import defaultdict, deque
from typing import Any

import torch

from preempt._checkpoint import codec, tree, values
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.packing import Buffers, Packer, Unpackable
from preempt._script import fingerprints, frames, loops, objects
from preempt._script.baseline import ObjectNode, is_alike, spell
from preempt._script.changes import Changes, ObjectChange, is_shuffled
from preempt._script.objects import ATOMS, Category, is_a
from preempt._script.scopes import GIVEN, Scope
from preempt._torch import rank_device
from preempt.errors import CheckpointError


class Tag:
    # Values.
    OLD = "old"  # The path of an object of the baseline.
    NEW = "new"  # The number of a row.
    INSIDE = "inside"  # The path of a tracked dict, and a key of it.
    VALUE = "value"  # A kind of `codec`, and the parts.
    TUPLE = "tuple"  # The class and the items.
    CODE = "code"  # The module and the name of a class or a function.
    CLOCK = "clock"  # A reading of a clock.
    SKIPPED = "skipped"  # Something that is not worth saving here.
    HANDLE = "handle"  # Something that only the script can make.
    PACKED = "packed"  # In place of a list of values, or of a row: a number among the packed ones.
    # Rows.
    OBJECT = "object"
    CONTAINER = "container"
    TENSOR = "tensor"
    NUMPY = "numpy"
    VIEW = "view"
    GENERATOR = "generator"
    PICKLE = "pickle"
    METHOD = "method"
    # Records, beside `GENERATOR` and `SKIPPED`.
    ENTRIES = "entries"
    ITEMS = "items"
    ORDER = "order"
    ARRAY = "array"
    STATE = "state"


SKIPPED, HANDLE = (Tag.SKIPPED,), (Tag.HANDLE,)
OTHER_DATA = (Tag.HANDLE, "data")
"""The loops have made a loader or a dataset, and have put it in the place of a different one."""
_INLINE_BYTES = 1024  # A smaller array is stored among the plain values. A tensor's own record would be slow.
_LARGE_BYTES = 1 << 20
_MOST_QUICK_ROWS = 2048
_TRIED_ITEMS = 8
_BEGAN = {"wall": time.time(), "monotonic": time.monotonic()}


@dataclasses.dataclass
class Snapshot:
    records: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    rows: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    tensors: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    """They share their memory with the script. A quick snapshot has none."""
    packed: Buffers | None = None
    """Two pickles: the lists of items, and the objects in those that have rows."""
    packed_tensors: Any = None
    """The value of the tuple of tensors that these pickles refer to."""

    def replaced_data(self) -> list[tuple[Any, ...]]:
        """The paths of the entries that are `OTHER_DATA`."""
        holders = (record for record in self.records if record[1] == Tag.ENTRIES)
        return [(*each[0], key) for each in holders for key, value in each[2].items() if value == OTHER_DATA]


class Encoding:
    """Making one does the work. If it `may_pack`, it can raise `Unpackable`."""

    def __init__(self, changes: Changes, *, may_pack: bool = False) -> None:
        self.snapshot = Snapshot()
        self.names: dict[str, str] = {}
        """What the snapshot holds, for people: the variables, each with the name of its class."""
        self.keys: set[Any] = set()
        """The functions, variables and attributes on the paths of what it holds, but for temporaries."""
        self.unsavable: dict[str, str] = {}
        """For each variable or attribute that has changed and cannot be stored: why, and the fix."""
        self.weights: dict[str, torch.Tensor] = {}
        self._changes, self._baseline, self._quick = changes, changes.baseline, changes.quick
        self._numbers: dict[int, int] = {}
        self._waiting: deque[tuple[int, Any, Category, tuple[Any, ...]]] = deque()
        self._alive: list[Any] = []  # So that no other object gets the id of one that has a row.
        self._path: tuple[Any, ...] = ()
        self._may_pack = may_pack
        self._to_pack: list[list[Any]] = []
        self._done: dict[ObjectNode, tuple[ObjectChange, tuple[Any, ...]]] = {}
        self._add_records()
        if self._to_pack:
            self._pack()
        self.snapshot.records = [record for _, record in self._done.values()]
        for node, iterator in changes.iterators:
            self._check_iterator(node.path, iterator)

    def _add_records(self) -> None:
        changed, done = self._changes.changed, self._done
        # An object that the script has moved is compared only when we meet it here.
        while left := [pair for pair in changed.items() if done.get(pair[0], [0])[0] is not pair[1]]:
            for node, change in left:
                self._path = node.path
                done[node] = change, (node.path, *self._record(node, change))
                self._fill_rows()

    # Long containers.

    def _packer(self) -> Packer:
        rules = self._baseline.rules
        return Packer(refused_fields=rules.ignored.names | rules.pickled.names)

    def _looks_packable(self, items: list[Any]) -> bool:
        """One item that cannot be packed sends all containers the slow way, so we try a few first."""
        if not self._may_pack or len(items) <= tree.LONG:
            return False
        packer = self._packer()
        try:
            packer.buffers(items[:: len(items) // _TRIED_ITEMS])
            self._objects_with_rows(packer)
        except Unpackable:
            return False
        return True

    def _pack(self) -> None:
        self._may_pack = False
        packer = self._packer()
        packer.buffers(self._to_pack)
        self.snapshot.packed_tensors = self._value(tuple(packer.tensors))
        self._fill_rows()
        self._add_records()
        with_rows = self._objects_with_rows(packer)
        for number, obj in enumerate(with_rows):
            self.snapshot.rows[self._numbers[id(obj)]] = Tag.PACKED, number
        self.snapshot.packed = packer.buffers(with_rows)

    def _objects_with_rows(self, packer: Packer) -> list[Any]:
        """Among those that the packer has met. Raises `Unpackable` if one must not come back as a copy."""
        met = packer.memo.copy()

        def among(by_id: dict[int, Any]) -> list[Any]:
            found = (obj for _, obj in sorted(met[each] for each in met.keys() & by_id.keys()))
            return [obj for obj in found if not is_a(obj, (torch.Tensor, type))]  # Those are not copied.

        is_held = bool(among(self._changes.inside_held))
        if is_held or any(map(self._changes.node_of, among(self._baseline.by_address))):
            raise Unpackable
        return among(self._numbers)

    # Records.

    def _record(self, node: ObjectNode, change: ObjectChange) -> tuple[Any, ...]:
        obj = change.obj
        if change.entries is not None:
            entries = self._entries(node, obj, change.entries)
            return (
                Tag.ENTRIES,
                entries,
                change.removed,
                list(obj) if node.category is Category.MAPPING else None,
            )
        self._name(node.path)
        if node.category is Category.ARRAY:
            trainable = bool(getattr(obj, "requires_grad", False))
            if trainable and change.has_new_data:
                self.weights[spell(node.path)] = obj
            data = self._array(codec.local_part(obj)) if change.has_new_data else None
            return Tag.ARRAY, data, trainable
        if node.category is Category.GENERATOR:
            return Tag.GENERATOR, self._value(fingerprints.generator_state(obj))
        if node.category is Category.STATEFUL:
            return Tag.STATE, self._value(obj.state_dict())
        if node.category is Category.OPAQUE:
            self._refuse_opaque(node.path, obj)
            return SKIPPED
        if self._is_too_large(node.path[-1], obj) or node.category is Category.TUPLE:
            return SKIPPED
        order = _new_order(node, obj) if change.has_same_items else None
        return (Tag.ITEMS, self._values(objects.items(obj))) if order is None else (Tag.ORDER, order)

    def _entries(self, node: ObjectNode, holder: Any, changed: dict[Any, Any]) -> dict[Any, Any]:
        temporaries = holder.temporaries() if type(holder) is Scope else set()
        unlisted = {*temporaries, "training", *(holder.all_loop_variables() if type(holder) is Scope else ())}
        encoded = {}
        for key, value in changed.items():
            self._path = (*node.path, key)
            if key in temporaries and not self._is_trifle(value):
                continue
            if (
                type(holder) is Scope
                and objects.category_of(value) is Category.OPAQUE
                and key in holder.remade()
            ):
                continue
            is_activation = key not in node.entries and type(holder) is not Scope and _is_activation(value)
            encoded[key] = SKIPPED if is_activation else self._entry(key, value, holder)
            if encoded[key] is HANDLE and self._replaces_data(node.entries.get(key), key, value):
                encoded[key] = OTHER_DATA
            is_saved = type(encoded[key]) is not tuple or encoded[key][0] in (Tag.NEW, Tag.VALUE, Tag.TUPLE)
            if is_saved and key not in unlisted:
                self._name(self._path, value)
        if type(holder) is not Scope and any(map(objects.is_resource, changed.values())):
            # A flag such as `self.is_open` must not come back without its file.
            return {key: SKIPPED if value is True else value for key, value in encoded.items()}
        return encoded

    def _replaces_data(self, old: Any, key: Any, value: Any) -> bool:
        rules = self._baseline.rules
        is_data = is_a(value, objects.DATA) or rules.is_loader(value)
        if self._quick or not is_data or rules.ignored.has(key, value):
            return False
        return type(old) is ObjectNode and not is_alike(old, value)

    def _is_trifle(self, value: Any) -> bool:
        """A temporary that costs nothing to keep, in case something that we cannot see reads it."""
        kind = objects.category_of(value)
        is_tiny = kind is Category.ARRAY and fingerprints.size_of(value) <= 8 and not codec.is_dtensor(value)
        return not self._quick and (kind is Category.VALUE or is_tiny)

    def _name(self, path: tuple[Any, ...], value: Any = None) -> None:
        self.keys.update(path[1:], [str(path[0]).rpartition(":")[2]])
        variable = self._baseline.node_at(path[:2])
        if path[0] == GIVEN and variable and not issubclass(variable.cls, torch.nn.Module):
            return  # The user has listed it. In a model, a counter or a buffer is news all the same.
        depth = 3 if path[1] == "self" and path[2:] else 2
        if depth == 3:
            variable = self._baseline.node_at(path[:3])
        cls = type(value) if len(path) == depth and value is not None else variable and variable.cls
        is_telling = cls is not None and cls.__module__ != "builtins"
        self.names.setdefault(spell(path[:depth]), cls.__name__ if cls and is_telling else "")

    # Values.

    def _entry(self, key: Any, value: Any, holder: Any) -> Any:
        """A value that has a name."""
        rules = self._baseline.rules
        if rules.ignored.has(key, value):
            return HANDLE
        if rules.pickled.has(key, value) and objects.category_of(value) is not Category.VALUE:
            return SKIPPED if self._quick else self._new(value, Category.OPAQUE)
        if self._is_clock(key, value, holder):
            return Tag.CLOCK, self._value(value)
        return self._value(value, key)

    def _is_clock(self, key: Any, value: Any, holder: Any) -> bool:
        cls = type(value)
        if cls is float and _BEGAN["wall"] <= value <= time.time() and not value.is_integer():
            return True
        is_possible = cls is datetime.datetime or (cls is float and value >= _BEGAN["monotonic"])
        if not (is_possible or (cls is int and value >= 1e9 * _BEGAN["monotonic"])):
            return False
        return any(key in file.clocks for file in self._baseline.sources(holder))

    def _values(self, items: list[Any]) -> Any:
        if objects.all_atoms(items):
            return items[:]
        if self._looks_packable(items):
            self._to_pack.append(items[:])
            return Tag.PACKED, len(self._to_pack) - 1
        return [self._value(item) for item in items]

    def _value(self, obj: Any, key: Any = None) -> Any:
        if type(obj) in ATOMS:
            return obj
        if id(obj) in self._numbers:
            return Tag.NEW, self._numbers[id(obj)]
        kind = objects.category_of(obj)
        if kind is Category.VALUE and type(obj) is not tuple:
            return self._constant(obj)
        if id(obj) in self._changes.inside_held:
            holder, place = self._changes.inside_held[id(obj)]
            return Tag.INSIDE, holder.path, place
        # A wrapper has the name of the function inside it.
        if may_be_named(obj) and (is_a(obj, type) or objects.by_name(_code(obj)[1:]) is obj):
            return _code(obj)
        node = self._changes.node_of(obj)
        if node is not None:
            return Tag.OLD, node.path
        if kind in (Category.TUPLE, Category.VALUE):
            return Tag.TUPLE, objects.class_name(type(obj)), self._values(list(obj))
        if kind is Category.ITERATOR:
            self._check_iterator(self._path if key is None else (*self._path[:-1], key), obj)
        elif kind is Category.OPAQUE and fingerprints.of_opaque(obj) is not None:
            self._refuse_opaque(self._path, obj, is_new=True)
        is_code = is_a(obj, objects.CODE) and not is_a(obj, (types.MethodType, functools.partial))
        if (
            kind in (Category.HANDLE, Category.ITERATOR, Category.OPAQUE)
            or is_code
            or is_a(obj, objects.DATA)
        ):
            return HANDLE
        if self._baseline.rules.is_loader(obj):
            return HANDLE
        return SKIPPED if self._is_too_large(key, obj) else self._new(obj, kind)

    def _constant(self, obj: Any) -> Any:
        try:
            parts = values.split(obj)
        except CheckpointError:  # An enum that is defined inside a function.
            return Tag.VALUE, "member", self._value((type(obj), obj.name))
        return HANDLE if parts is None else (Tag.VALUE, parts[0], self._value(parts[1]))

    def _is_too_large(self, key: Any, obj: Any) -> bool:
        if not self._quick or is_shuffled(key, self._baseline):
            return False
        if is_a(obj, (torch.nn.Module, torch.optim.Optimizer)) or len(self.snapshot.rows) > _MOST_QUICK_ROWS:
            return True
        kind = objects.category_of(obj)
        if kind is Category.ARRAY:
            return fingerprints.size_of(obj) > fingerprints.SMALL_BYTES
        if kind not in (Category.SEQUENCE, Category.MAPPING):
            return kind is Category.STATEFUL
        is_long = len(obj) > _MOST_QUICK_ROWS // 2
        return is_long or (len(obj) > 64 and not objects.all_atoms(objects.items(obj)))

    # Rows.

    def _new(self, obj: Any, kind: Category) -> tuple[str, int]:
        number = self._numbers[id(obj)] = len(self.snapshot.rows)
        self.snapshot.rows.append(())
        self._alive.append(obj)
        self._waiting.append((number, obj, kind, self._path))
        return Tag.NEW, number

    def _fill_rows(self) -> None:
        while self._waiting:
            number, obj, kind, self._path = self._waiting.popleft()
            self.snapshot.rows[number] = self._row(obj, kind)

    def _row(self, obj: Any, kind: Category) -> tuple[Any, ...]:
        if kind is Category.ARRAY:
            return self._view(obj) or self._array(obj)
        if kind is Category.OPAQUE:
            return Tag.PICKLE, pickle.dumps(obj)
        if kind is Category.GENERATOR:
            generator_kind, parts = values.split(obj) or ("", None)
            state = self._value(fingerprints.generator_state(obj))
            return Tag.GENERATOR, generator_kind, self._value(parts), state
        if kind is Category.STATEFUL:
            return Tag.STATE, objects.class_name(type(obj)), self._value(obj.state_dict())
        if is_a(obj, types.MethodType):
            return Tag.METHOD, self._value(obj.__self__), obj.__name__
        if is_a(obj, functools.partial):
            return Tag.METHOD, self._value((obj.func, obj.args, obj.keywords)), None
        path, attributes = self._path, {}
        for name, value in objects.attributes(obj).items():
            self._path = (*path, name)
            attributes[name] = self._entry(name, value, obj)
        self._path = path
        if kind is Category.OBJECT:
            return Tag.OBJECT, objects.class_name(type(obj)), attributes
        setting = obj.default_factory if is_a(obj, defaultdict) else None
        setting = obj.maxlen if is_a(obj, deque) else setting
        items = self._values(objects.items(obj))
        return Tag.CONTAINER, objects.class_name(type(obj)), attributes, items, self._value(setting)

    def _view(self, array: Any) -> tuple[Any, ...] | None:
        """For a slice of the dataset, or for what `model.state_dict()` gives."""
        if not is_a(array, torch.Tensor) or not is_dense(array) or array.grad_fn is not None:
            return None
        storage = fingerprints.storage_of(array)
        node = self._baseline.by_storage.get(storage) if storage else None
        base = node.reference() if node and node.reference else None
        if base is None or not is_dense(base) or base.dtype != array.dtype:
            return None
        if fingerprints.storage_of(base) != storage or is_a(array, torch.nn.Parameter):
            return None
        known = self._changes.node_of(base)
        place = tuple(array.shape), tuple(array.stride()), int(array.storage_offset())
        return (Tag.VIEW, known.path, *place) if known else None

    def _array(self, array: Any) -> tuple[Any, ...]:
        is_inline = self._quick or fingerprints.size_of(array) <= _INLINE_BYTES
        if not is_a(array, torch.Tensor):
            if is_inline and array.dtype.kind in "biufc":
                return Tag.NUMPY, array.dtype.str, array.shape, array.tobytes()
            dtype, shape, items = values.split_array(array)
            is_raw = is_a(items, torch.Tensor)
            if is_raw and self._quick:
                return SKIPPED
            stored = self._add_tensor(items) if is_raw else self._value(items)
            return Tag.NUMPY, None, None, (self._value(dtype), shape, stored)
        if not fingerprints.has_data(array):
            return SKIPPED
        local = codec.local_part(array).detach()
        data: Any
        if is_inline and is_dense(local):
            flat = torch.empty(local.numel(), dtype=local.dtype, device="cpu").copy_(local.reshape(-1))
            data = (
                values.dtype_name(local.dtype),
                tuple(local.shape),
                flat.view(torch.uint8).numpy().tobytes(),
            )
        elif self._quick:
            return SKIPPED
        else:
            is_slice = is_dense(local) and local.untyped_storage().nbytes() > 2 * local.nbytes
            data = self._add_tensor(local.clone() if is_slice else local)
        device = local.device.type, rank_device.distance(local.device)
        flags = array.requires_grad and array.is_leaf, is_a(array, torch.nn.Parameter)
        return Tag.TENSOR, data, device, flags, self._sharded_like(array)

    def _add_tensor(self, tensor: torch.Tensor) -> int:
        number = len(self.snapshot.tensors)
        self.snapshot.tensors[number] = tensor
        return number

    @functools.cached_property
    def _layouts(self) -> dict[Any, tuple[Any, ...]]:
        known = ((node.reference(), node.path) for node in self._baseline.by_storage.values())
        return {_layout(tensor): path for tensor, path in known if codec.is_dtensor(tensor)}

    def _sharded_like(self, tensor: Any) -> Any:
        """For a DTensor: the path of one in the baseline that is laid out in the same way."""
        if not codec.is_dtensor(tensor):
            return None
        if _layout(tensor) not in self._layouts:
            fix = "Keep it in a dict that you give to guard.resume()"
            self.unsavable[spell(self._path)] = f"is a DTensor that no weight is sharded like. {fix}"
        return self._layouts.get(_layout(tensor))

    # What cannot be stored.

    def _refuse_opaque(self, path: tuple[Any, ...], obj: Any, *, is_new: bool = False) -> None:
        name = spell(path)
        argument = "None" if is_new else name  # A new one may not exist yet where `resume()` is called.
        self.unsavable[name] = (
            f"is a {type(obj).__name__}, which the loops change and a checkpoint cannot hold. If pickle can "
            f"store it, pass {_keyword(path)}=preempt.pickled({argument}) to guard.resume(). Otherwise "
            "give it state_dict() and load_state_dict()"
        )

    def _check_iterator(self, path: tuple[Any, ...], iterator: Any) -> None:
        is_advanced = any(path[-1] in file.advanced for file in self._baseline.sources())
        if not self._quick and is_advanced and _has_own_position(iterator):
            self.unsavable[spell(path)] = (
                "is an iterator, which would begin at its first item again after a stop. If it counts, use "
                f"a plain number. If it gives batches, write `{spell(path)} = iter(guard.batches(loader, "
                "until_step=n))`"
            )


def _keyword(path: tuple[Any, ...]) -> str:
    return next(key for key in reversed(path) if isinstance(key, str))


def _layout(tensor: Any) -> Any:
    return tuple(tensor.shape), tuple(tensor.placements), tensor.device_mesh


def _code(obj: Any) -> tuple[str, ...]:
    name = obj.__name__ if is_a(obj, types.BuiltinFunctionType) else obj.__qualname__
    return Tag.CODE, frames.module_name({"__name__": obj.__module__}), name


def may_be_named(obj: Any) -> bool:
    """Whether a checkpoint may refer to this class or function. One that could name any could run code."""
    if not is_a(obj, (type, types.FunctionType, types.BuiltinFunctionType)):
        return False
    if not is_a(obj, type) and "<" in obj.__qualname__:  # A lambda, or one that is made inside another.
        return False
    module = str(obj.__module__)
    if is_a(obj, types.BuiltinFunctionType):
        return module in ("torch", "torch._C._nn")
    is_container = obj in (int, float, list, dict, set, deque)
    is_layer = module.startswith(("torch.nn.", "torch.optim."))
    return is_container or is_layer or frames.is_users(objects.namespace_of(obj))


def _is_activation(value: Any) -> bool:
    is_result = is_a(value, torch.Tensor) and value.grad_fn is not None
    return is_result and fingerprints.size_of(value) > _LARGE_BYTES


def _new_order(node: ObjectNode, container: Any) -> list[int] | None:
    """For a wide list of samples that has only been shuffled: where each item was in the baseline."""
    items = node.items
    is_comparable = items is not None and type(container) is list and len(container) == len(items)
    if items is None or not is_comparable or node.stride > 1 or type(items[0]) in (int, float, bool):
        return None
    places = {id(item): index for index, item in enumerate(items)}
    order = list(map(places.get, map(id, container)))
    return None if None in order else order  # type: ignore[return-value]


def _has_own_position(iterator: Any) -> bool:
    """False if `guard.batches` feeds it, and for a generator that makes each item from nothing."""
    found, has_position = [iterator], False
    for each in itertools.islice(found, 64):
        if is_a(each, itertools.cycle):  # It keeps what it has seen, and repeats only that.
            return True
        if is_a(each, types.GeneratorType):
            frame = each.gi_frame
            if frame is not None and frames.package_name(frame.f_globals) == "preempt":
                return False
            has_position |= frame is not None and loops.function_of(frame).counts_something
        elif str(type(each).__module__).startswith("preempt."):
            return False
        else:
            has_position |= not is_a(each, (types.FrameType, tuple, zip, map, filter))
        inner = gc.get_referents(each)
        found += (part for part in inner if _may_feed(part))
    return has_position


def _may_feed(part: Any) -> bool:
    is_ours = str(type(part).__module__).startswith("preempt._data.")
    is_link = is_a(part, types.FrameType) or (type(part) is tuple and len(part) < 8)
    return is_ours or is_link or objects.category_of(part) is Category.ITERATOR
