"""Applies a `Snapshot` to a resumed script. The module `snapshot` describes the format.

Objects of the baseline are changed in place. A newer object is filled in place too, if the script has made
one of the same class in the same variable on its way back, since other code may hold a reference to that one.
Otherwise we build a new object without calling its class, so that a checkpoint cannot run code.

Objects may hold each other, so the work has two stages. First each row gets its object, which may still be
empty. Then all those objects are filled, and the records are applied.

In this file, `live` is what the script has now in the place that a saved value belongs to.
"""

from __future__ import annotations

import copy
import datetime
import functools
import pickle
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.encoding import codec, packing
from preempt._checkpoint.encoding.tree import Keys
from preempt._checkpoint.encoding.values import join
from preempt._checkpoint.formats import sharded
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category, is_a
from preempt._script.introspection.scopes import Scope
from preempt._script.state import checksums
from preempt._script.state.baseline import Baseline, spell, variable_of
from preempt._script.state.snapshot import HANDLE, Record, Row, Snapshot, Tag, may_be_named
from preempt._torch import rank_device
from preempt.errors import CheckpointError

ABSENT: Any = object()
"""No value: the script has none in this place, or the snapshot has none to put there."""

_BUILTIN_BASES = (OrderedDict, defaultdict, dict, list, deque, set, bytearray, SimpleNamespace)
"""An object of a subclass of one of these must be made by that one's `__new__`. The first match counts."""
_CATEGORIES_BY_TAG = {
    Tag.ENTRIES: (Category.OBJECT, Category.MAPPING),
    Tag.ITEMS: (Category.SEQUENCE, Category.MAPPING),
    Tag.ORDER: (Category.SEQUENCE,),
    Tag.ARRAY: (Category.ARRAY,),
    Tag.GENERATOR: (Category.GENERATOR,),
    Tag.STATE: (Category.STATEFUL, Category.OBJECT),
}
"""The kinds of objects that each kind of record can be applied to."""


class Decoding:
    """One application of a snapshot to the scopes `now`. The baseline must still hold its objects."""

    def __init__(self, snapshot: Snapshot, baseline: Baseline, now: Mapping[str, Scope]) -> None:
        self.missing: list[str] = []
        """The variables that the snapshot holds, and that the script no longer has."""
        self.incomplete: list[str] = []
        """The objects that we could not build, because a part of them is code or a handle."""

        self._snapshot = snapshot
        self._baseline = baseline
        self._scopes = now
        self._name = ""
        """The name of what we are decoding now, for messages."""
        self._made: dict[int, Any] = {}
        """The object of each row, by the row's number."""
        self._reused: set[int] = set()
        """The ids of the script's objects that we have chosen to fill in place."""
        self._waiting: deque[tuple[Any, Any]] = deque()
        """For the first stage: saved values that may lead to more rows, each with its live counterpart."""
        self._unfilled: list[tuple[Any, Row]] = []
        """For the second stage: the objects to fill, each with its row."""
        self._unpacked: list[list[Any]] = []
        self._find_class = functools.cache(_find_class)

    def apply(self, records: list[Record]) -> None:
        """Change the script as these records of the snapshot say."""
        applicable = []
        for record in records:
            target = self._object_at(record[0])
            if self._fits(record, target):
                applicable.append((record, target))

        for record, target in applicable:
            self._name = spell(record[0])
            self._choose_objects(record, target)

        # Ordinary objects are filled before containers. They may be the keys of a dict, and their hashes may
        # depend on their attributes.
        for obj, row in sorted(self._unfilled, key=lambda pair: pair[1][0] != Tag.OBJECT):
            self._fill(obj, row)
        for record, target in applicable:
            self._name = spell(record[0])
            self._apply_record(record, target)

    def _object_at(self, path: Keys) -> Any:
        """The scope, or the object of the baseline, that has this path. `ABSENT` if there is none."""
        if len(path) == 1:
            return self._scopes.get(path[0], ABSENT)
        node = self._baseline.node_at(path)
        if node is None:
            return ABSENT
        return self._baseline.objects.get(node, ABSENT)

    def _fits(self, record: Record, target: Any) -> bool:
        """Whether the record can be applied to the target. If an edit is to blame, note it in `missing`."""
        path, tag = record[:2]
        if tag == Tag.SKIPPED:
            return False
        if len(path) == 1:  # The scope of a function exists only while that function runs.
            return target is not ABSENT

        node = self._baseline.node_at(path)
        fits = False
        if node is not None:
            if node.category is Category.HANDLE:  # The user has told us to ignore it since the save.
                return False
            fits = target is not ABSENT and node.category in _CATEGORIES_BY_TAG[tag]
            if tag == Tag.ORDER and len(node.items or ()) != len(record[2]):
                fits = False
        if not fits and self._baseline.rules.ignored.names.isdisjoint(path[1:]):
            self.missing.append(spell(variable_of(path)))
        return fits

    def _packed(self) -> list[list[Any]]:
        """Two lists: the lists of items that were packed, and the objects in those that have rows."""
        if not self._unpacked and self._snapshot.packed is not None:
            pickles, *arrays = self._snapshot.packed.read()
            # The arrays are copied, since the script may change them before the snapshot is applied again.
            buffers = [pickles, *map(np.copy, arrays)]
            unpickler = packing.unpickler(buffers, self._complete_value(self._snapshot.packed_tensors))
            lists_of_items = unpickler.load()
            objects_with_rows = unpickler.load()
            self._unpacked += [lists_of_items, objects_with_rows]
        return self._unpacked

    # The first stage: each row gets its object.

    def _choose_objects(self, record: Record, target: Any) -> None:
        """Give an object to each row that this record leads to."""
        path, tag, payload = record[:3]
        if tag == Tag.ENTRIES:
            live = _entries(target)
            for key, value in payload.items():
                self._name = spell((*path, key))
                self._waiting.append((value, live.get(key, ABSENT)))
                self._choose_for_waiting()
        elif tag == Tag.ITEMS:
            self._queue_items(payload, target)
            self._choose_for_waiting()
        elif tag in (Tag.GENERATOR, Tag.STATE):
            self._waiting.append((payload, ABSENT))
            self._choose_for_waiting()

    def _choose_for_waiting(self) -> None:
        """Give an object to each row that the waiting values lead to."""
        while self._waiting:
            value, live = self._waiting.popleft()
            if type(value) is not tuple:
                continue
            if value[0] == Tag.TUPLE:
                self._queue_items(value[2], live if is_a(live, tuple) else ())
            elif value[0] == Tag.NEW and value[1] not in self._made:
                number = value[1]
                self._made[number] = self._make(self._snapshot.rows[number], live)

    def _queue_items(self, values: Any, live: Any) -> None:
        """Queue the saved items of a container, each with the item that `live` has in the same place."""
        if type(values) is tuple:  # The items are packed, and have no rows.
            return
        if is_a(live, dict):  # The keys come first, and then the values. Only plain keys can be looked up.
            keys = values[: len(values) // 2]
            live_items = [ABSENT] * len(keys)
            live_items += [ABSENT if type(key) is tuple else dict.get(live, key, ABSENT) for key in keys]
        elif is_a(live, (list, tuple, deque)):
            live_items = objects.items(live)
        else:
            live_items = []
        for index, value in enumerate(values):
            if type(value) is tuple:
                self._waiting.append((value, live_items[index] if index < len(live_items) else ABSENT))

    def _claim(self, live: Any) -> bool:
        """Reserve `live` for one row, and return whether that was possible.

        An object of the baseline cannot be claimed, since it may still be in use under another name.
        """
        if live is ABSENT or id(live) in self._reused:
            return False
        node = self._baseline.by_address.get(id(live))
        if node is not None and self._baseline.objects.get(node) is live:
            return False
        self._reused.add(id(live))
        return True

    def _make(self, row: Row, live: Any) -> Any:
        """The object for a row, or `ABSENT`. An ordinary object or a container is filled only later."""
        tag = row[0]
        if tag in (Tag.TENSOR, Tag.NUMPY, Tag.VIEW, Tag.SKIPPED):
            return self._array(row)
        if tag == Tag.PACKED:
            _, objects_with_rows = self._packed()
            return objects_with_rows[row[1]]
        if tag == Tag.PICKLE:
            return self._unpickle(row[1], live)
        if tag == Tag.METHOD:
            return self._method(row)
        if tag == Tag.GENERATOR:
            return self._generator(row, live)

        # The row is an `OBJECT`, a `CONTAINER` or a `STATE`.
        is_same_class = _has_class(live, row[1])
        is_reused = is_same_class and self._claim(live)
        if is_reused and is_a(live, deque):
            is_reused = live.maxlen == row[4]  # That cannot be changed.
        if is_reused:
            obj = live
        elif is_same_class:
            obj = self._blank(row, example=live)
        else:
            obj = self._blank(row, example=None)
        if obj is ABSENT:
            self.incomplete.append(self._name)
            return ABSENT

        self._unfilled.append((obj, row))
        if tag == Tag.STATE:
            self._waiting.append((row[2], ABSENT))
            return obj
        live_attributes = objects.attributes(obj)
        for name, value in row[2].items():
            self._waiting.append((value, live_attributes.get(name, ABSENT)))
        if tag == Tag.CONTAINER:
            items, setting = row[3:]
            self._queue_items(items, obj)
            self._waiting.append((setting, ABSENT))
        return obj

    def _method(self, row: Row) -> Any:
        """The bound method or the `functools.partial` for a row, or `ABSENT`."""
        _, saved_owner, name = row
        owner = self._complete_value(saved_owner)
        if owner is ABSENT:
            return ABSENT
        if name is None:
            function, args, keywords = owner
            if function is None:  # It could not be saved, as for a lambda.
                return ABSENT
            return functools.partial(function, *args, **keywords)
        method = getattr(owner, name, ABSENT)
        if not callable(method) or name.startswith("__"):  # A special method could be misused to run code.
            return ABSENT
        return method

    def _generator(self, row: Row, live: Any) -> Any:
        """The random generator for a row, or `ABSENT`."""
        _, kind, parts, state = row
        if objects.category_of(live) is Category.GENERATOR and self._claim(live):
            checksums.set_generator_state(live, self._complete_value(state))
            return live
        if not kind:
            return ABSENT
        return join(kind, self._complete_value(parts))

    def _blank(self, row: Row, example: Any) -> Any:
        """A new, empty object for a row, or `ABSENT` if we cannot build one.

        We cannot make a handle, such as a file or a lambda. The new object takes those from the `example`,
        which is an object of the same class that the script has in this place, or None.
        """
        tag, class_name, attributes = row[:3]
        cls = self._find_class(class_name)
        if tag == Tag.STATE:  # `load_state_dict` needs an object that its own class has set up.
            return ABSENT
        if cls is None or not objects.may_be_built(cls):
            return ABSENT
        # If the class has the same name, the attribute was a wrapper around a method, which is no loss.
        handles = [name for name, value in attributes.items() if value == HANDLE and not hasattr(cls, name)]
        available = {} if example is None else objects.attributes(example)
        if not available.keys() >= set(handles):
            return ABSENT

        base: Any = object
        for builtin in _BUILTIN_BASES:
            if issubclass(cls, builtin):
                base = builtin
                break
        obj = base.__new__(cls)
        for name in handles:
            objects.set_attribute(obj, name, available[name])

        if base is deque:
            deque.__init__(obj, (), row[4])
        elif base is defaultdict and example is not None:
            obj.default_factory = example.default_factory
        elif base is defaultdict and row[4] == HANDLE:  # Its factory is a lambda.
            return ABSENT
        return obj

    def _complete_value(self, value: Any) -> Any:
        """Decode a value with all its parts filled in, for use before the second stage."""
        if type(value) is not tuple:
            return value
        # The copy has its own queues, and shares all else with us, such as the objects of the rows.
        inner = copy.copy(self)
        inner._waiting = deque([(value, ABSENT)])
        inner._unfilled = []
        inner._choose_for_waiting()
        for obj, row in inner._unfilled:
            inner._fill(obj, row)
        return inner._value(value)

    def _unpickle(self, data: bytes, live: Any) -> Any:
        """Load an object that was marked with `preempt.pickled`, into `live` if that is possible."""
        if not self._baseline.rules.pickled.names:
            raise CheckpointError(
                f"the checkpoint holds {self._name} as a pickle, which can run code. If you trust it, pass "
                "it to guard.resume() in preempt.pickled() again."
            )
        obj = pickle.loads(data)
        if type(live) is not type(obj) or not objects.can_be_refilled(live):
            return obj
        if hasattr(type(obj), "__setstate__"):
            state = obj.__reduce_ex__(2)[2]  # This is what pickle would give to `__setstate__`.
            live.__setstate__(state)
        else:
            vars(live).clear()
            vars(live).update(vars(obj))
        return live

    def _array(self, row: Row, *, on_host: bool = False) -> Any:
        """The tensor or the NumPy array for a row, or `ABSENT`.

        With `on_host`, the result is only for copying from. It stays on the CPU, and may share its memory
        with the snapshot.
        """
        if row[0] == Tag.SKIPPED:
            return ABSENT
        if row[0] == Tag.VIEW:
            base = self._object_at(row[1])
            if not is_a(base, torch.Tensor):
                return ABSENT
            shape, strides, offset = row[2:]
            return base.detach().as_strided(shape, strides, offset)
        if row[0] == Tag.NUMPY:
            _, dtype, shape, data = row
            if dtype is not None:
                return np.frombuffer(data, dtype).reshape(shape).copy()
            return self._large_or_odd_numpy_array(data, on_host=on_host)

        _, data, device, (trainable, is_parameter), sharded_like = row
        is_in_snapshot = type(data) is int
        if is_in_snapshot:
            tensor = self._snapshot.tensors[data]
        else:
            dtype_name, shape, raw = data
            dtype = join("dtype", dtype_name)
            if raw:
                tensor = torch.from_numpy(np.frombuffer(raw, np.uint8).copy()).view(dtype).view(shape)
            else:  # An empty tensor cannot be viewed with another dtype.
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if on_host:
            return tensor

        # The snapshot may be applied again, so the script must not get the snapshot's own tensor.
        tensor = tensor.to(rank_device.at(*device), copy=is_in_snapshot)
        if sharded_like is not None:
            example = self._object_at(sharded_like)
            self._check_shape(codec.local_part(example), tensor)
            tensor = sharded.dtensor_from_shard(tensor, example)
        if is_parameter:
            return torch.nn.Parameter(tensor, trainable)
        return tensor.requires_grad_(trainable)

    def _large_or_odd_numpy_array(self, fields: tuple[Any, ...], *, on_host: bool) -> Any:
        """The array for a `NUMPY` row whose bytes are not inline."""
        dtype, shape, data = fields
        is_in_snapshot = type(data) is int  # Then it is the number of one of the snapshot's tensors.
        items = self._snapshot.tensors[data] if is_in_snapshot else self._complete_value(data)
        array = join("ndarray", (self._complete_value(dtype), shape, items))
        if is_in_snapshot and not on_host:
            return array.copy()
        return array

    # The second stage: the objects are filled, and the records are applied.

    def _value(self, value: Any, live: Any = ABSENT) -> Any:
        """The object that a saved value stands for. `ABSENT` means that the script keeps what it has."""
        if type(value) is not tuple:
            return value
        tag = value[0]
        if tag == Tag.NEW:
            return self._made[value[1]]
        if tag == Tag.OLD:
            return self._object_at(value[1])
        if tag == Tag.INSIDE:
            _, path, key = value
            holder = self._object_at(path)
            if holder is ABSENT:
                return ABSENT
            return objects.entries(holder).get(key, ABSENT)
        if tag == Tag.TUPLE:
            cls: Any = self._find_class(value[1])
            items = self._items(value[2], live if is_a(live, tuple) else ())
            if cls is frozenset:
                return frozenset(items)
            if cls is tuple or cls is None:
                return tuple(items)
            if issubclass(cls, tuple) and hasattr(cls, "_fields"):  # It is a named tuple.
                return tuple.__new__(cls, items)
            return tuple(items)
        if tag == Tag.VALUE:
            return _immutable(value[1], self._complete_value(value[2]))
        if tag == Tag.CODE:
            return _find_code(value[1:])
        if tag == Tag.CLOCK:
            # A script that has read the clock again keeps its new reading. None or 0 is no reading.
            if live is not ABSENT and live:
                return ABSENT
            return _no_later_than_now(self._value(value[1]))
        return ABSENT  # It is `SKIPPED` or a `HANDLE`.

    def _items(self, values: Any, live: Any) -> Any:
        """The items for a container, in the form that `objects.refill` takes."""
        if type(values) is tuple:
            lists_of_items, _ = self._packed()
            return lists_of_items[values[1]]
        if tuple not in set(map(type, values)):  # They are all atoms.
            return values
        items = [self._value(value) for value in values]
        # In place of an item that we could not save, the container keeps the one that it has there.
        live_items = objects.items(live)
        has_same_length = len(live_items) == len(items)
        for index, item in enumerate(items):
            if item is ABSENT:
                items[index] = live_items[index] if has_same_length else None
        return items

    def _fill(self, obj: Any, row: Row) -> None:
        """Give the object of a row its saved contents."""
        if row[0] == Tag.STATE:
            obj.load_state_dict(self._complete_value(row[2]))
            return
        live_attributes = objects.attributes(obj)
        for name, saved in row[2].items():
            value = self._value(saved, live_attributes.get(name, ABSENT))
            if value is not ABSENT:
                objects.set_attribute(obj, name, value)
        if row[0] != Tag.CONTAINER:
            return
        items, setting = row[3:]
        if is_a(obj, defaultdict):
            factory = self._value(setting)
            if callable(factory):
                obj.default_factory = factory
        objects.refill(obj, self._items(items, obj))

    def _apply_record(self, record: Record, target: Any) -> None:
        """Change an object of the baseline, or a scope, in place."""
        path, tag, payload = record[:3]
        if tag == Tag.ENTRIES:
            self._change_entries(target, *record[2:])
        elif tag == Tag.ITEMS:
            objects.refill(target, self._items(payload, target))
        elif tag == Tag.ORDER:
            node = self._baseline.node_at(path)
            assert node is not None and node.items is not None  # `_fits` has checked that.
            target[:] = [node.items[index] for index in payload]
        elif tag == Tag.GENERATOR:
            checksums.set_generator_state(target, self._value(payload))
        elif tag == Tag.STATE:
            target.load_state_dict(self._value(payload))
        else:
            self._change_array(target, *record[2:])

    def _change_entries(self, holder: Any, saved: dict[Any, Any], removed: list[Any], order: Any) -> None:
        """Apply an `ENTRIES` record. What the user ignores by now is left as it is."""
        live = _entries(holder)
        ignored = self._baseline.rules.ignored
        values = {}
        for key, saved_value in saved.items():
            value = self._value(saved_value, live.get(key, ABSENT))
            if value is not ABSENT and not ignored.has(key, live.get(key)):
                values[key] = value
        put_entries(holder, values)
        for key in removed:
            objects.remove(holder, key)
        for key in order or ():  # Moving each key of a dict to its end gives the saved order.
            if key in holder:
                holder[key] = holder.pop(key)

    def _change_array(self, target: Any, row: Row | None, trainable: bool) -> None:
        """Apply an `ARRAY` record. It has no row if the tensor has only been frozen or unfrozen."""
        data = ABSENT
        if row is not None:
            data = self._array(row, on_host=True)
        if not is_a(target, torch.Tensor):
            if data is not ABSENT:
                self._check_shape(target, data)
                target[...] = data
            return
        if data is not ABSENT:
            self._copy_into_tensor(target, data)
        if target.is_leaf and target.requires_grad != trainable:
            target.requires_grad_(trainable)

    def _copy_into_tensor(self, target: Any, data: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(target):
            target.materialize(data.shape)
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            local = codec.local_part(target).detach()
            self._check_shape(local, data)
            # An expanded tensor cannot be written. It gets its values through the tensor that it repeats.
            is_expanded = 0 in local.stride()
            if not is_expanded:
                local.copy_(data)

    def _check_shape(self, live: Any, saved: Any) -> None:
        """Raise unless the shapes are equal. A copy would otherwise broadcast, or fail with no name."""
        if tuple(live.shape) != tuple(saved.shape):
            raise CheckpointError(
                f"{self._name} has shape {tuple(saved.shape)} in the checkpoint and {tuple(live.shape)} now. "
                "Keep its shape, and for a sharded one the number of ranks, or leave it out: "
                "guard.resume(..., name=preempt.ignore(name))."
            )


def _entries(holder: Any) -> dict[Any, Any]:
    """The variables of a scope, or the entries of any other object."""
    if type(holder) is Scope:
        return holder.read()
    return objects.entries(holder)


def put_entries(holder: Any, values: dict[Any, Any]) -> None:
    """Set variables of a scope, or entries of any other object."""
    if type(holder) is Scope:
        # A running `for` loop has just set its own variables, and those values are the right ones.
        running = holder.loop_variables()
        holder.write({name: value for name, value in values.items() if name not in running})
        return
    for key, value in values.items():
        objects.put(holder, key, value)


def _immutable(kind: str, parts: Any) -> Any:
    """The path, date, enum member or the like for a `VALUE`."""
    if kind == "member":
        enum, name = parts
        return getattr(enum, "__members__", {}).get(name, ABSENT)
    return join(kind, parts)


def _no_later_than_now(reading: Any) -> Any:
    """A saved reading of a clock, made safe for this node.

    Another node's monotonic clock may be far ahead of ours. A timer that began in the future would not fire.
    """
    if type(reading) is datetime.datetime:
        return reading
    wall: float = time.time()
    monotonic: float = time.monotonic()
    if type(reading) is int:  # It counts nanoseconds.
        wall = time.time_ns()
        monotonic = time.monotonic_ns()
    is_from_wall_clock = reading > wall / 2  # A monotonic clock counts only from the boot of its node.
    if is_from_wall_clock:
        return reading
    return min(reading, monotonic)


def _has_class(obj: Any, name: tuple[str, str]) -> bool:
    return objects.class_name(type(obj)) == tuple(name)


def _find_class(name: tuple[str, str]) -> type | None:
    """The class with this module and name, among those that exist already. We import nothing."""
    found = objects.by_name(name)
    if isinstance(found, type) and objects.class_name(found) == name:
        return found

    # It may be defined inside a function, so we go through all subclasses of `object`.
    classes = [object]
    seen = {object}
    for cls in classes:  # The list grows as we go.
        more = [subclass for subclass in type.__subclasses__(cls) if subclass not in seen]
        seen.update(more)
        classes += more
    for cls in reversed(classes):  # If that function has run several times, its newest class comes last.
        if objects.class_name(cls) == tuple(name):
            return cls
    return None


def _find_code(name: Any) -> Any:
    """The class or function with this name, or `ABSENT` if it is missing or a snapshot may not name it."""
    found = objects.by_name(name) or _find_class(name)
    if not may_be_named(found):
        return ABSENT
    return found
