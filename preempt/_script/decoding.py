"""Applies a `Snapshot` to a resumed script. `encoding` describes its parts.

Objects of the baseline are changed in place. A newer object is filled in place too, if the script has made
one like it in the same variable on its way back, since other code may hold on to that one. Otherwise we build
it without calling its class, so a checkpoint cannot run code.

The work has two stages, because objects may hold each other. First each row gets its object, and then all
objects are filled.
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

from preempt._checkpoint import codec, packing, sharded
from preempt._checkpoint.values import join
from preempt._script import fingerprints, objects
from preempt._script.baseline import Baseline, ObjectNode, spell
from preempt._script.encoding import HANDLE, Snapshot, Tag, may_be_named
from preempt._script.objects import Category, is_a
from preempt._script.scopes import Scope
from preempt._torch import rank_device
from preempt.errors import CheckpointError

ABSENT: Any = object()
"""No value: the script has none in this place, or the snapshot has none to put there."""
_BASES = (OrderedDict, defaultdict, dict, list, deque, set, bytearray, SimpleNamespace)


class Decoding:
    def __init__(self, snapshot: Snapshot, baseline: Baseline, now: Mapping[str, Scope]) -> None:
        self._snapshot, self._baseline, self._scopes = snapshot, baseline, now
        self._made: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._unfilled: list[tuple[Any, tuple[Any, ...]]] = []
        self._waiting: deque[tuple[Any, Any]] = deque()
        self._unpacked: list[list[Any]] = []
        self._name = ""
        self._class = functools.cache(_find_class)
        self.homeless: list[str] = []
        """What the snapshot holds, and the script has no place for."""
        self.incomplete: list[str] = []
        """The objects that the loops have made, and of which a part is code or a handle."""

    def apply(self, records: list[tuple[Any, ...]]) -> None:
        targets = [(record, self._target(record[0])) for record in records]
        targets = [(record, target) for record, target in targets if self._fits(record, target)]
        for record, target in targets:
            self._name = spell(record[0])
            self._choose_objects(record, target)
        # Objects first: they may be the keys of a dict, and their hashes may depend on their attributes.
        for obj, row in sorted(self._unfilled, key=lambda pair: pair[1][0] != Tag.OBJECT):
            self._fill(obj, row)
        for record, target in targets:
            self._name = spell(record[0])
            self._change(record, target)

    def _target(self, path: tuple[Any, ...]) -> Any:
        if not path[1:]:
            return self._scopes.get(path[0], ABSENT)
        return self._baseline.objects.get(self._baseline.node_at(path), ABSENT)  # type: ignore[arg-type]

    def _fits(self, record: tuple[Any, ...], target: Any) -> bool:
        path, tag = record[:2]
        if tag == Tag.SKIPPED or not path[1:]:  # The scope of a function is there only while that runs.
            return target is not ABSENT and tag != Tag.SKIPPED
        node = self._baseline.node_at(path)
        if node is not None and node.category is Category.HANDLE:  # It is ignored by now.
            return False
        kinds = {
            Tag.ENTRIES: (Category.OBJECT, Category.MAPPING),
            Tag.ITEMS: (Category.SEQUENCE, Category.MAPPING),
            Tag.ORDER: (Category.SEQUENCE,),
            Tag.ARRAY: (Category.ARRAY,),
            Tag.GENERATOR: (Category.GENERATOR,),
            Tag.STATE: (Category.STATEFUL, Category.OBJECT),
        }
        fits = node is not None and node.category in kinds[tag] and target is not ABSENT
        if node is not None and tag == Tag.ORDER:
            fits &= len(node.items or ()) == len(record[2])
        is_ignored = not self._baseline.rules.ignored.names.isdisjoint(path[1:])
        if not (fits or is_ignored):
            self.homeless.append(spell(path[:3] if path[1] == "self" else path[:2]))
        return fits

    def _packed(self) -> list[list[Any]]:
        """The lists of items that were packed, and the objects in them that have rows."""
        if not self._unpacked and self._snapshot.packed is not None:
            pickles, *arrays = self._snapshot.packed.read()
            # Copies, since the script may change them before the snapshot is applied again.
            buffers = [pickles, *map(np.copy, arrays)]
            unpickler = packing.unpickler(buffers, self._now(self._snapshot.packed_tensors))
            self._unpacked += unpickler.load(), unpickler.load()
        return self._unpacked

    # The first stage.

    def _choose_objects(self, record: tuple[Any, ...], target: Any) -> None:
        path, tag, payload = record[:3]
        if tag == Tag.ENTRIES:
            live = _entries(target)
            for key, value in payload.items():
                self._name = spell((*path, key))
                self._choose(value, live.get(key, ABSENT))
        elif tag == Tag.ITEMS:
            self._pair_items(payload, target)
            self._choose(None, ABSENT)
        elif tag in (Tag.GENERATOR, Tag.STATE):
            self._choose(payload, ABSENT)

    def _choose(self, first: Any, live: Any) -> None:
        """Give each row that `first` leads to its object. `live` is what the script has in its place."""
        self._waiting.append((first, live))
        while self._waiting:
            value, live = self._waiting.popleft()
            if type(value) is not tuple:
                continue
            if value[0] == Tag.TUPLE:
                self._pair_items(value[2], live if is_a(live, tuple) else ())
            elif value[0] == Tag.NEW and value[1] not in self._made:
                self._made[value[1]] = self._make(self._snapshot.rows[value[1]], live)

    def _pair_items(self, values: Any, live: Any) -> None:
        if type(values) is tuple:  # They are packed.
            return
        half = len(values) // 2
        if is_a(live, dict):
            pairs = zip(values[:half], values[half:], strict=True)
            beside = [ABSENT] * half + [dict.get(live, _plain(key), ABSENT) for key, _ in pairs]
        else:
            beside = objects.items(live) if is_a(live, (list, tuple, deque)) else []
        for index, value in enumerate(values):
            if type(value) is tuple:
                self._waiting.append((value, beside[index] if index < len(beside) else ABSENT))

    def _is_free(self, live: Any) -> bool:
        """Whether we may fill `live`. One from the baseline may be in use under another name."""
        node = self._baseline.by_address.get(id(live))
        is_old = node is not None and self._baseline.objects.get(node) is live
        if live is ABSENT or is_old or id(live) in self._taken:
            return False
        self._taken.add(id(live))
        return True

    def _make(self, row: tuple[Any, ...], live: Any) -> Any:
        tag = row[0]
        if tag in (Tag.TENSOR, Tag.NUMPY, Tag.VIEW, Tag.SKIPPED):
            return self._array(row)
        if tag == Tag.PACKED:
            return self._packed()[1][row[1]]
        if tag == Tag.PICKLE:
            return self._unpickle(row[1], live)
        if tag == Tag.METHOD:
            owner = self._now(row[1])
            if owner is ABSENT or (row[2] is None and owner[0] is None):
                return ABSENT
            return (
                functools.partial(owner[0], *owner[1], **owner[2])
                if row[2] is None
                else _method(owner, row[2])
            )
        if tag == Tag.GENERATOR:
            if objects.category_of(live) is Category.GENERATOR and self._is_free(live):
                fingerprints.set_generator_state(live, self._now(row[3]))
                return live
            return join(row[1], self._now(row[2])) if row[1] else ABSENT
        is_reused = _has_class(live, row[1]) and self._is_free(live)
        if is_reused and is_a(live, deque):
            is_reused = live.maxlen == row[4]
        obj = live if is_reused else self._blank(row, live if _has_class(live, row[1]) else None)
        if obj is ABSENT:
            self.incomplete.append(self._name)
            return ABSENT
        self._unfilled.append((obj, row))
        if tag == Tag.STATE:
            self._waiting.append((row[2], ABSENT))
            return obj
        own = objects.attributes(obj)
        self._waiting.extend((value, own.get(name, ABSENT)) for name, value in row[2].items())
        if tag == Tag.CONTAINER:
            self._pair_items(row[3], obj)
            self._waiting.append((row[4], ABSENT))
        return obj

    def _blank(self, row: tuple[Any, ...], model: Any) -> Any:
        """An empty object. It shares the handles of the `model` that the script has in its place, if any."""
        cls = self._class(row[1])
        if cls is None or row[0] == Tag.STATE or not objects.may_be_built(cls):
            return ABSENT
        # A wrapper that an object puts around one of its own methods is no loss.
        handles = [name for name, value in row[2].items() if value == HANDLE and not hasattr(cls, name)]
        available = {} if model is None else objects.attributes(model)
        if not available.keys() >= set(handles):
            return ABSENT
        base: Any = next((each for each in _BASES if issubclass(cls, each)), object)
        obj = base.__new__(cls)
        for name in handles:
            objects.set_attribute(obj, name, available[name])
        if base is deque:
            deque.__init__(obj, (), row[4])
        elif base is defaultdict and model is not None:
            obj.default_factory = model.default_factory
        elif base is defaultdict and row[4] == HANDLE:
            return ABSENT
        return obj

    def _now(self, value: Any) -> Any:
        """A value with all its parts filled in, which we need before the second stage."""
        if type(value) is not tuple:
            return value
        inner = copy.copy(self)
        inner._waiting, inner._unfilled = deque(), []
        inner._choose(value, ABSENT)
        for obj, row in inner._unfilled:
            inner._fill(obj, row)
        return inner._value(value)

    def _unpickle(self, data: bytes, live: Any) -> Any:
        if not self._baseline.rules.pickled.names:
            raise CheckpointError(
                f"the checkpoint holds {self._name} as a pickle, which can run code. If you trust it, pass "
                "it to guard.resume() in preempt.pickled() again."
            )
        obj = pickle.loads(data)
        if type(live) is not type(obj) or not objects.can_be_refilled(live):
            return obj
        if hasattr(type(obj), "__setstate__"):
            live.__setstate__(obj.__reduce_ex__(2)[2])
        else:
            vars(live).clear()
            vars(live).update(vars(obj))
        return live

    def _array(self, row: tuple[Any, ...], *, on_host: bool = False) -> Any:
        """With `on_host`, the result may share its memory with the snapshot."""
        if row[0] == Tag.SKIPPED:
            return ABSENT
        if row[0] == Tag.VIEW:
            base = self._target(row[1])
            return base.detach().as_strided(*row[2:]) if is_a(base, torch.Tensor) else ABSENT
        if row[0] == Tag.NUMPY and row[1] is not None:
            return np.frombuffer(row[3], row[1]).reshape(row[2]).copy()
        if row[0] == Tag.NUMPY:
            dtype, shape, data = row[3]
            is_raw = type(data) is int
            items = self._snapshot.tensors[data] if is_raw else self._now(data)
            array = join("ndarray", (self._now(dtype), shape, items))
            return array.copy() if is_raw and not on_host else array
        _, data, device, (trainable, is_parameter), like = row
        if type(data) is int:
            tensor = self._snapshot.tensors[data]
        else:
            raw = torch.from_numpy(np.frombuffer(data[2], np.uint8).copy())
            dtype = join("dtype", data[0])
            tensor = (
                raw.view(dtype).view(data[1]) if data[2] else torch.empty(data[1], dtype=dtype, device="cpu")
            )
        if on_host:
            return tensor
        tensor = tensor.to(rank_device.at(*device), copy=type(data) is int)
        if like is not None:
            model = self._target(like)
            self._check_shape(codec.local_part(model), tensor)
            tensor = sharded.around(tensor, model)
        return torch.nn.Parameter(tensor, trainable) if is_parameter else tensor.requires_grad_(trainable)

    # The second stage.

    def _value(self, value: Any, live: Any = ABSENT) -> Any:
        if type(value) is not tuple:
            return value
        tag = value[0]
        if tag == Tag.NEW:
            return self._made[value[1]]
        if tag == Tag.OLD:
            return self._target(value[1])
        if tag == Tag.INSIDE:
            holder = self._target(value[1])
            return ABSENT if holder is ABSENT else objects.entries(holder).get(value[2], ABSENT)
        if tag == Tag.TUPLE:
            cls: Any = self._class(value[1])
            is_named = cls is not None and issubclass(cls, tuple) and hasattr(cls, "_fields")
            items = self._items(value[2], live if is_a(live, tuple) else ())
            if cls is frozenset:
                return frozenset(items)
            return tuple.__new__(cls, items) if is_named else tuple(items)
        if tag == Tag.VALUE:
            return _constant(value[1], self._now(value[2]))
        if tag == Tag.CODE:
            return _find_code(value[1:])
        if tag == Tag.CLOCK and (live is ABSENT or not live):
            return _no_later_than_now(self._value(value[1]))
        return ABSENT

    def _items(self, values: Any, live: Any) -> Any:
        if type(values) is tuple:
            return self._packed()[0][values[1]]
        if tuple not in set(map(type, values)):
            return values
        items = [self._value(value) for value in values]
        beside = objects.items(live)
        for index, item in enumerate(items):
            if item is ABSENT:
                items[index] = beside[index] if len(beside) == len(items) else None
        return items

    def _fill(self, obj: Any, row: tuple[Any, ...]) -> None:
        if row[0] == Tag.STATE:
            obj.load_state_dict(self._now(row[2]))
            return
        own = objects.attributes(obj)
        for name, saved in row[2].items():
            value = self._value(saved, own.get(name, ABSENT))
            if value is not ABSENT:
                objects.set_attribute(obj, name, value)
        if row[0] == Tag.CONTAINER:
            if is_a(obj, defaultdict) and callable(self._value(row[4])):
                obj.default_factory = self._value(row[4])
            objects.refill(obj, self._items(row[3], obj))

    def _change(self, record: tuple[Any, ...], target: Any) -> None:
        path, tag, payload = record[:3]
        if tag == Tag.ENTRIES:
            self._change_entries(target, *record[2:])
        elif tag == Tag.ITEMS:
            objects.refill(target, self._items(payload, target))
        elif tag == Tag.ORDER:
            first = (self._baseline.node_at(path) or ObjectNode(path, Category.SEQUENCE, list, 0)).items or []
            target[:] = [first[index] for index in payload]
        elif tag == Tag.GENERATOR:
            fingerprints.set_generator_state(target, self._value(payload))
        elif tag == Tag.STATE:
            target.load_state_dict(self._value(payload))
        else:
            self._change_array(target, *record[2:])

    def _change_entries(self, holder: Any, saved: dict[Any, Any], removed: list[Any], order: Any) -> None:
        live, ignored = _entries(holder), self._baseline.rules.ignored
        values = {key: self._value(value, live.get(key, ABSENT)) for key, value in saved.items()}
        put_entries(
            holder,
            {
                key: value
                for key, value in values.items()
                if value is not ABSENT and not ignored.has(key, live.get(key))
            },
        )
        for key in removed:
            objects.remove(holder, key)
        for key in order or ():
            if key in holder:
                holder[key] = holder.pop(key)

    def _change_array(self, target: Any, row: Any, trainable: bool) -> None:
        data = ABSENT if row is None else self._array(row, on_host=True)
        if not is_a(target, torch.Tensor):
            if data is not ABSENT:
                self._check_shape(target, data)
                target[...] = data
            return
        if data is not ABSENT:
            if torch.nn.parameter.is_lazy(target):
                target.materialize(data.shape)
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                local = codec.local_part(target).detach()
                self._check_shape(local, data)
                if 0 not in local.stride():  # An expanded tensor has changed through the one that it repeats.
                    local.copy_(data)
        if target.is_leaf and target.requires_grad != trainable:
            target.requires_grad_(trainable)

    def _check_shape(self, live: Any, saved: Any) -> None:
        if tuple(live.shape) != tuple(saved.shape):
            raise CheckpointError(
                f"{self._name} has shape {tuple(saved.shape)} in the checkpoint and {tuple(live.shape)} now. "
                "Keep its shape, and for a sharded one the number of ranks, or leave it out: "
                "guard.resume(..., name=preempt.ignore(name))."
            )


def _entries(holder: Any) -> dict[Any, Any]:
    return holder.read() if type(holder) is Scope else objects.entries(holder)


def put_entries(holder: Any, values: dict[Any, Any]) -> None:
    if type(holder) is Scope:
        running = holder.loop_variables()
        holder.write({name: value for name, value in values.items() if name not in running})
        return
    for key, value in values.items():
        objects.put(holder, key, value)


def _plain(key: Any) -> Any:
    return ABSENT if type(key) is tuple else key


def _method(owner: Any, name: str) -> Any:
    method = getattr(owner, name, ABSENT)
    return method if callable(method) and not name.startswith("__") else ABSENT


def _constant(kind: str, parts: Any) -> Any:
    if kind == "member":
        return getattr(parts[0], "__members__", {}).get(parts[1], ABSENT)
    return join(kind, parts)


def _no_later_than_now(reading: Any) -> Any:
    """Another node's monotonic clock may be far ahead of this one's."""
    if type(reading) is datetime.datetime:
        return reading
    is_int = type(reading) is int
    wall, monotonic = (time.time_ns(), time.monotonic_ns()) if is_int else (time.time(), time.monotonic())
    return reading if reading > wall / 2 else min(reading, monotonic)


def _has_class(obj: Any, name: tuple[str, str]) -> bool:
    return objects.class_name(type(obj)) == tuple(name)


def _find_class(name: tuple[str, str]) -> type | None:
    """Among those that exist already. We import nothing."""
    found = objects.by_name(name)
    if isinstance(found, type) and objects.class_name(found) == name:
        return found
    known, seen = [object], {object}
    for cls in known:  # It is defined inside a function.
        more = [each for each in type.__subclasses__(cls) if each not in seen]
        seen.update(more)
        known += more
    return next((cls for cls in reversed(known) if objects.class_name(cls) == tuple(name)), None)


def _find_code(name: Any) -> Any:
    found = objects.by_name(name) or _find_class(name)
    return found if may_be_named(found) else ABSENT
