"""Turns the script's `Changes` into a `Snapshot`. The module `snapshot` describes the format.

Each changed object gets a record. When a record needs a value for an object that is newer than the baseline,
that object gets the number of a row at once, and the row is filled later from a queue. So an object may hold
itself, and a long chain of objects does not overflow Python's stack.

An object that has changed and cannot be stored raises no error here. It is listed in `unsavable`, and the
caller decides when to refuse it.

`_value` and its helpers run for each stored value, so they are not split into further calls.
"""

from __future__ import annotations

import datetime
import functools
import pickle
import time
import types
from collections import defaultdict, deque
from typing import Any

import torch

from preempt._checkpoint.encoding import codec, tree, values
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.encoding.packing import Packer, Unpackable
from preempt._checkpoint.encoding.tree import Keys
from preempt._script.introspection import frames, objects
from preempt._script.introspection.objects import ATOMS, Category, is_a
from preempt._script.introspection.scopes import GIVEN, Scope
from preempt._script.state import checksums, iterators
from preempt._script.state.baseline import SHORT_CONTAINER, ObjectNode, is_alike, spell, variable_of
from preempt._script.state.changes import Changes, ObjectChange, is_shuffled
from preempt._script.state.snapshot import (
    HANDLE,
    OTHER_DATA,
    SKIPPED,
    Record,
    Row,
    Snapshot,
    Tag,
    may_be_named,
)
from preempt._torch import rank_device
from preempt.errors import CheckpointError

_INLINE_BYTES = 1024
"""An array up to this size is stored among the plain values. A tensor of its own would be slower to write."""
_SCALAR_BYTES = 8
_ACTIVATION_BYTES = 1 << 20
_MOST_QUICK_ROWS = 2048
_MOST_QUICK_ITEMS = 1024
_TRIED_ITEMS = 8
_WALL_AT_START = time.time()
_MONOTONIC_AT_START = time.monotonic()


class Encoding:
    """A snapshot of some changes, and what we have learnt while making it. Creating it does the work.

    With `may_pack`, the items of long containers are packed. That can raise `Unpackable`, and the caller must
    then begin again without it.
    """

    def __init__(self, changes: Changes, *, may_pack: bool = False) -> None:
        self.snapshot = Snapshot()
        self.names: dict[str, str] = {}
        """For the log: the variables that the snapshot holds, each with the name of its class."""
        self.keys: set[Any] = set()
        """For `renames`: all names on the paths of what the snapshot holds, except for temporaries."""
        self.unsavable: dict[str, str] = {}
        """For each variable or attribute that has changed and cannot be stored: the reason and the fix."""
        self.weights: dict[str, torch.Tensor] = {}
        """The trainable tensors that the snapshot holds, by name."""
        self.changes = changes

        self._baseline = changes.baseline
        self._quick = changes.quick
        self._may_pack = may_pack
        self._path: Keys = ()
        """The path of what we are encoding now, for messages."""
        self._records: dict[ObjectNode, tuple[ObjectChange, Record]] = {}
        """The finished records, each with the change that it was made from."""
        self._row_numbers: dict[int, int] = {}
        """By the id of the object."""
        self._kept_alive: list[Any] = []
        """The objects that have rows. If one were freed, another object could get its id."""
        self._unfilled_rows: deque[tuple[int, Any, Category, Keys]] = deque()
        self._to_pack: list[list[Any]] = []

        self._add_records()
        if self._to_pack:
            self._pack()
        self.snapshot.records = [record for _, record in self._records.values()]
        for node, iterator in changes.iterators:
            self._check_iterator(node.path, iterator)

    # Records.

    def _add_records(self) -> None:
        """Make a record for each change that has none yet.

        An object that the script has moved is compared only when we meet it here. That can add changes or
        replace them, so we repeat until none is left.
        """
        records = self._records
        while True:
            left = [
                (node, change)
                for node, change in self.changes.changed.items()
                if node not in records or records[node][0] is not change
            ]
            if not left:
                return
            for node, change in left:
                self._path = node.path
                records[node] = change, (node.path, *self._record(node, change))
                self._fill_rows()

    def _record(self, node: ObjectNode, change: ObjectChange) -> tuple[Any, ...]:
        """The tag and the fields of the record for this change."""
        obj = change.obj
        if change.entries is not None:
            entries = self._entries(node, obj, change.entries)
            order_of_keys = list(obj) if node.category is Category.MAPPING else None
            return Tag.ENTRIES, entries, change.removed, order_of_keys

        self._note_name(node.path)
        if node.category is Category.ARRAY:
            trainable = bool(getattr(obj, "requires_grad", False))
            if not change.has_new_data:
                return Tag.ARRAY, None, trainable
            if trainable:
                self.weights[spell(node.path)] = obj
            return Tag.ARRAY, self._array(codec.local_part(obj)), trainable
        if node.category is Category.GENERATOR:
            return Tag.GENERATOR, self._value(checksums.generator_state(obj))
        if node.category is Category.STATEFUL:
            return Tag.STATE, self._value(obj.state_dict())
        if node.category is Category.OPAQUE:
            self._refuse_opaque(node.path, obj)
            return SKIPPED
        if node.category is Category.TUPLE or self._is_too_large_for_a_mark(node.path[-1], obj):
            return SKIPPED

        if change.has_same_items:
            order = _new_order(node, obj)
            if order is not None:
                return Tag.ORDER, order
        return Tag.ITEMS, self._values(objects.items(obj))

    def _entries(self, node: ObjectNode, holder: Any, changed: dict[Any, Any]) -> dict[Any, Any]:
        """The values for the changed entries of a scope, an object or a dict."""
        is_scope = type(holder) is Scope
        temporaries = set()
        not_worth_logging = {"training"}  # `model.eval()` and `model.train()` change this attribute.
        if is_scope:
            temporaries = holder.temporaries()
            not_worth_logging |= temporaries | holder.all_loop_variables()

        encoded: dict[Any, Any] = {}
        for key, value in changed.items():
            self._path = (*node.path, key)
            if key in temporaries and not self._is_cheap_to_keep(value):
                continue
            if is_scope:
                if objects.category_of(value) is Category.OPAQUE and key in holder.remade():
                    continue  # We cannot store it, but the loop makes it again, so we need not refuse.
            elif key not in node.entries and _is_activation(value):
                encoded[key] = SKIPPED
                continue

            entry = self._entry(key, value, holder)
            if entry is HANDLE and self._replaces_data(node.entries.get(key), key, value):
                entry = OTHER_DATA
            encoded[key] = entry
            is_stored = type(entry) is not tuple or entry[0] in (Tag.NEW, Tag.VALUE, Tag.TUPLE)
            if is_stored and key not in not_worth_logging:
                self._note_name(self._path, value)

        if not is_scope and any(map(objects.is_resource, changed.values())):
            # The object has opened a file. A flag such as `self.is_open` must not come back without it.
            return {key: SKIPPED if entry is True else entry for key, entry in encoded.items()}
        return encoded

    def _replaces_data(self, old: Any, key: Any, value: Any) -> bool:
        """Whether `value` is a loader or a dataset that differs from the `old` entry of the baseline."""
        if self._quick or type(old) is not ObjectNode:
            return False
        rules = self._baseline.rules
        is_data = is_a(value, objects.DATA) or rules.is_loader(value)
        if not is_data or rules.ignored.has(key, value):
            return False
        return not is_alike(old, value)

    def _is_cheap_to_keep(self, temporary: Any) -> bool:
        """Whether to save a temporary all the same, in case code that we cannot see reads it."""
        if self._quick:
            return False
        category = objects.category_of(temporary)
        if category is Category.ARRAY:
            return checksums.size_of(temporary) <= _SCALAR_BYTES and not codec.is_dtensor(temporary)
        return category is Category.VALUE

    def _note_name(self, path: Keys, value: Any = None) -> None:
        """Add the variable at the beginning of this path to `names` and `keys`. `value` is at its end."""
        function_name = str(path[0]).rpartition(":")[2]
        self.keys.update(path[1:], [function_name])
        if path[0] == GIVEN:
            # The user has listed this object. But a model's counter or buffer may still be news to them.
            given = self._baseline.node_at(path[:2])
            if given is not None and not issubclass(given.cls, torch.nn.Module):
                return

        variable = variable_of(path)
        cls: type | None
        if len(path) == len(variable) and value is not None:
            cls = type(value)
        else:
            node = self._baseline.node_at(variable)
            cls = node.cls if node else None
        if cls is None or cls.__module__ == "builtins":  # "best_loss (float)" would tell nothing.
            self.names.setdefault(spell(variable), "")
        else:
            self.names.setdefault(spell(variable), cls.__name__)

    # Values.

    def _entry(self, key: Any, value: Any, holder: Any) -> Any:
        """The value for a variable, an attribute or an item. Unlike `_value`, this also goes by its name."""
        rules = self._baseline.rules
        if rules.ignored.has(key, value):
            return HANDLE
        if rules.pickled.has(key, value) and objects.category_of(value) is not Category.VALUE:
            if self._quick:
                return SKIPPED
            return self._new_row(value, Category.OPAQUE)
        if self._is_clock(key, value, holder):
            return Tag.CLOCK, self._value(value)
        return self._value(value, key)

    def _is_clock(self, key: Any, value: Any, holder: Any) -> bool:
        """Whether the value is a reading of a clock.

        A reading of `time.time()` shows in the number itself. For any other clock, the number must be large
        enough, and the source must assign a clock to this name.
        """
        cls = type(value)
        if cls is float:
            if _WALL_AT_START <= value <= time.time() and not value.is_integer():
                return True
            is_possible = value >= _MONOTONIC_AT_START
        elif cls is int:
            is_possible = value >= 1e9 * _MONOTONIC_AT_START  # It may count nanoseconds.
        else:
            is_possible = cls is datetime.datetime
        return is_possible and any(key in file.clocks for file in self._baseline.sources(holder))

    def _values(self, items: list[Any]) -> Any:
        """A list with the value for each item, or a `PACKED` tuple in place of that list."""
        if objects.all_atoms(items):
            return items[:]
        if self._looks_packable(items):
            self._to_pack.append(items[:])
            return Tag.PACKED, len(self._to_pack) - 1
        return [self._value(item) for item in items]

    def _value(self, obj: Any, key: Any = None) -> Any:
        """The value that stands for any object. `key` is its name, if it has one."""
        if type(obj) in ATOMS:
            return obj
        if id(obj) in self._row_numbers:
            return Tag.NEW, self._row_numbers[id(obj)]
        category = objects.category_of(obj)
        if category is Category.VALUE and type(obj) is not tuple:
            return self._immutable(obj)

        # A resumed script has these objects already, so we only say where to find them.
        if id(obj) in self.changes.inside_tracked:
            holder, place = self.changes.inside_tracked[id(obj)]
            return Tag.INSIDE, holder.path, place
        if may_be_named(obj):
            name = _name_of_code(obj)
            # A wrapper may have the name of the function inside it, so we check what the name leads to.
            if is_a(obj, type) or objects.by_name(name) is obj:
                return Tag.CODE, *name
        node = self.changes.node_of(obj)
        if node is not None:
            return Tag.OLD, node.path

        # The object is newer than the baseline.
        if category in (Category.TUPLE, Category.VALUE):
            return Tag.TUPLE, objects.class_name(type(obj)), self._values(list(obj))
        if category is Category.ITERATOR:
            path = self._path
            if key is not None:
                path = (*path[:-1], key)
            self._check_iterator(path, obj)
        elif category is Category.OPAQUE and checksums.of_opaque(obj) is not None:
            self._refuse_opaque(self._path, obj, is_new=True)
        if category in objects.UNREADABLE:
            return HANDLE
        # We can build a method or a `partial` again, but no other code, and no loader or dataset.
        if is_a(obj, objects.CODE) and not is_a(obj, (types.MethodType, functools.partial)):
            return HANDLE
        if is_a(obj, objects.DATA) or self._baseline.rules.is_loader(obj):
            return HANDLE
        if self._is_too_large_for_a_mark(key, obj):
            return SKIPPED
        return self._new_row(obj, category)

    def _immutable(self, obj: Any) -> Any:
        """The value for a path, a date, an enum member or the like."""
        try:
            kind_and_parts = values.split(obj)
        except CheckpointError:  # It is a member of an enum that is defined inside a function.
            return Tag.VALUE, "member", self._value((type(obj), obj.name))
        if kind_and_parts is None:
            return HANDLE
        kind, parts = kind_and_parts
        return Tag.VALUE, kind, self._value(parts)

    def _is_too_large_for_a_mark(self, key: Any, obj: Any) -> bool:
        """Whether to skip the object, because this is a quick encoding. A checkpoint skips nothing."""
        if not self._quick or is_shuffled(key, self._baseline):
            return False
        if is_a(obj, (torch.nn.Module, torch.optim.Optimizer)) or len(self.snapshot.rows) > _MOST_QUICK_ROWS:
            return True
        category = objects.category_of(obj)
        if category is Category.ARRAY:
            return checksums.size_of(obj) > checksums.SMALL_BYTES
        if category not in (Category.SEQUENCE, Category.MAPPING):
            return category is Category.STATEFUL
        if len(obj) > _MOST_QUICK_ITEMS:
            return True
        return len(obj) > SHORT_CONTAINER and not objects.all_atoms(objects.items(obj))

    # Rows.

    def _new_row(self, obj: Any, category: Category) -> tuple[str, int]:
        """Reserve a row for the object, and return the value that names it. `_fill_rows` fills it."""
        number = len(self.snapshot.rows)
        self.snapshot.rows.append(())
        self._row_numbers[id(obj)] = number
        self._kept_alive.append(obj)
        self._unfilled_rows.append((number, obj, category, self._path))
        return Tag.NEW, number

    def _fill_rows(self) -> None:
        """Fill all reserved rows. Filling one may reserve more."""
        while self._unfilled_rows:
            number, obj, category, self._path = self._unfilled_rows.popleft()
            self.snapshot.rows[number] = self._row(obj, category)

    def _row(self, obj: Any, category: Category) -> Row:
        """The row that describes an object which is newer than the baseline."""
        if category is Category.ARRAY:
            return self._view(obj) or self._array(obj)
        if category is Category.OPAQUE:  # Only an object that is marked with `preempt.pickled` comes here.
            return Tag.PICKLE, pickle.dumps(obj)
        if category is Category.GENERATOR:
            kind, parts = values.split(obj) or ("", None)
            state = self._value(checksums.generator_state(obj))
            return Tag.GENERATOR, kind, self._value(parts), state
        if category is Category.STATEFUL:
            return Tag.STATE, objects.class_name(type(obj)), self._value(obj.state_dict())
        if is_a(obj, types.MethodType):
            return Tag.METHOD, self._value(obj.__self__), obj.__name__
        if is_a(obj, functools.partial):
            return Tag.METHOD, self._value((obj.func, obj.args, obj.keywords)), None

        path = self._path
        attributes = {}
        for name, value in objects.attributes(obj).items():
            self._path = (*path, name)
            attributes[name] = self._entry(name, value, obj)
        self._path = path
        if category is Category.OBJECT:
            return Tag.OBJECT, objects.class_name(type(obj)), attributes

        setting = None
        if is_a(obj, defaultdict):
            setting = obj.default_factory
        elif is_a(obj, deque):
            setting = obj.maxlen
        items = self._values(objects.items(obj))
        return Tag.CONTAINER, objects.class_name(type(obj)), attributes, items, self._value(setting)

    # Arrays.

    def _view(self, array: Any) -> Row | None:
        """The row for a view of a tensor of the baseline, or None if the array is no such view.

        Examples are a slice of the dataset, and the tensors that `model.state_dict()` gives.
        """
        if not is_a(array, torch.Tensor) or not is_dense(array):
            return None
        # A view comes back as a plain, detached tensor.
        if array.grad_fn is not None or is_a(array, torch.nn.Parameter):
            return None
        storage = checksums.storage_of(array)
        if storage is None:
            return None
        node = self._baseline.by_storage.get(storage)
        if node is None or node.reference is None:
            return None
        base = node.reference()
        if base is None or not is_dense(base):
            return None
        # The base may have got another dtype, or other memory, since the baseline.
        if base.dtype != array.dtype or checksums.storage_of(base) != storage:
            return None
        known = self.changes.node_of(base)
        if known is None:
            return None
        return Tag.VIEW, known.path, tuple(array.shape), tuple(array.stride()), int(array.storage_offset())

    def _array(self, array: Any) -> Row:
        """The row with the data of a tensor or a NumPy array."""
        # A mark must be a copy, so all its data is stored among the plain values.
        is_inline = self._quick or checksums.size_of(array) <= _INLINE_BYTES
        if not is_a(array, torch.Tensor):
            if is_inline and array.dtype.kind in "biufc":  # These are the kinds of plain numbers.
                return Tag.NUMPY, array.dtype.str, array.shape, array.tobytes()
            return self._large_or_odd_numpy_array(array)
        if not checksums.has_data(array):
            return SKIPPED

        local = codec.local_part(array).detach()
        data: Any
        if is_inline and is_dense(local):
            flat = torch.empty(local.numel(), dtype=local.dtype, device="cpu").copy_(local.reshape(-1))
            raw = flat.view(torch.uint8).numpy().tobytes()
            data = values.dtype_name(local.dtype), tuple(local.shape), raw
        elif self._quick:
            return SKIPPED
        else:
            # torch saves a tensor's whole storage, so a small slice of a large tensor is copied first.
            is_slice = is_dense(local) and local.untyped_storage().nbytes() > 2 * local.nbytes
            data = self._add_tensor(local.clone() if is_slice else local)
        device = local.device.type, rank_device.distance(local.device)
        trainable = array.requires_grad and array.is_leaf
        is_parameter = is_a(array, torch.nn.Parameter)
        return Tag.TENSOR, data, device, (trainable, is_parameter), self._sharded_like(array)

    def _large_or_odd_numpy_array(self, array: Any) -> Row:
        """The row for an array that is too large to be inline, or that holds texts, records or objects."""
        dtype, shape, items = values.split_array(array)
        if not is_a(items, torch.Tensor):
            data = self._value(items)
        elif self._quick:
            return SKIPPED
        else:
            data = self._add_tensor(items)
        return Tag.NUMPY, None, None, (self._value(dtype), shape, data)

    def _add_tensor(self, tensor: torch.Tensor) -> int:
        """Add a tensor to the snapshot without copying it, and return its number."""
        number = len(self.snapshot.tensors)
        self.snapshot.tensors[number] = tensor
        return number

    @functools.cached_property
    def _paths_by_layout(self) -> dict[Any, Keys]:
        """For each way in which the baseline's DTensors are sharded: the path of one of them."""
        found = {}
        for node in self._baseline.by_storage.values():
            tensor = node.reference()
            if codec.is_dtensor(tensor):
                found[_layout(tensor)] = node.path
        return found

    def _sharded_like(self, tensor: Any) -> Keys | None:
        """For a DTensor: the path of one in the baseline that is sharded in the same way.

        A checkpoint cannot hold a device mesh, so a resume takes the mesh from that other tensor.
        """
        if not codec.is_dtensor(tensor):
            return None
        path = self._paths_by_layout.get(_layout(tensor))
        if path is None:
            fix = "Keep it in a dict that you give to guard.resume()"
            self.unsavable[spell(self._path)] = f"is a DTensor that no weight is sharded like. {fix}"
        return path

    # Packing the items of long containers.

    def _new_packer(self) -> Packer:
        """A packer that refuses objects with an ignored or pickled attribute, since those need rows."""
        rules = self._baseline.rules
        return Packer(refused_fields=rules.ignored.names | rules.pickled.names)

    def _looks_packable(self, items: list[Any]) -> bool:
        """Whether to pack these items. We try a few of them first.

        If `_pack` later meets one item that cannot be packed, all containers have to go the slow way.
        """
        if not self._may_pack or len(items) <= tree.LONG:
            return False
        packer = self._new_packer()
        try:
            packer.buffers(items[:: len(items) // _TRIED_ITEMS])
            self._packed_objects_with_rows(packer)
        except Unpackable:
            return False
        return True

    def _pack(self) -> None:
        """Pickle all the lists that `_values` has put aside."""
        self._may_pack = False
        packer = self._new_packer()
        packer.buffers(self._to_pack)
        # The pickle only refers to its tensors. They are stored like any others, which may add records.
        self.snapshot.packed_tensors = self._value(tuple(packer.tensors))
        self._fill_rows()
        self._add_records()
        # An object that is in the pickle and also has a row must come back as one object. So its row is
        # replaced by a pointer into a second pickle, which shares its objects with the first.
        with_rows = self._packed_objects_with_rows(packer)
        for number, obj in enumerate(with_rows):
            self.snapshot.rows[self._row_numbers[id(obj)]] = Tag.PACKED, number
        self.snapshot.packed = packer.buffers(with_rows)

    def _packed_objects_with_rows(self, packer: Packer) -> list[Any]:
        """The objects that the packer has pickled, and that also have rows.

        Raises:
            Unpackable: If it has pickled an object that a resumed script has already. That object would come
                back as a copy.
        """
        memo = packer.memo.copy()  # By id: the object's number in the pickle, and the object.

        def pickled_among(by_id: dict[int, Any]) -> list[Any]:
            in_order = sorted(memo[address] for address in memo.keys() & by_id.keys())
            # The pickle only refers to tensors and classes, and does not copy them.
            return [obj for _, obj in in_order if not is_a(obj, (torch.Tensor, type))]

        if pickled_among(self.changes.inside_tracked):
            raise Unpackable
        if any(map(self.changes.node_of, pickled_among(self._baseline.by_address))):
            raise Unpackable
        return pickled_among(self._row_numbers)

    # What cannot be stored.

    def _refuse_opaque(self, path: Keys, obj: Any, *, is_new: bool = False) -> None:
        """List an object that has changed, and that we cannot look into, as unsavable."""
        name = spell(path)
        keyword = [key for key in path if isinstance(key, str)][-1]
        argument = "None" if is_new else name  # A new one may not exist yet where `resume()` is called.
        self.unsavable[name] = (
            f"is a {type(obj).__name__}, which the loops change and a checkpoint cannot hold. If pickle can "
            f"store it, pass {keyword}=preempt.pickled({argument}) to guard.resume(). Otherwise "
            "give it state_dict() and load_state_dict()"
        )

    def _check_iterator(self, path: Keys, iterator: Any) -> None:
        """List the iterator as unsavable if the script calls `next()` on it, and a stop would rewind it."""
        if self._quick:
            return
        is_advanced = any(path[-1] in file.advanced for file in self._baseline.sources())
        if is_advanced and iterators.has_own_position(iterator):
            self.unsavable[spell(path)] = (
                "is an iterator, which would begin at its first item again after a stop. If it counts, use "
                f"a plain number. If it gives batches, write `{spell(path)} = iter(guard.batches(loader, "
                "until_step=n))`"
            )


def _layout(dtensor: Any) -> Any:
    return tuple(dtensor.shape), tuple(dtensor.placements), dtensor.device_mesh


def _name_of_code(obj: Any) -> tuple[str, str]:
    """The module and the name under which a class or a function can be found again."""
    name = obj.__name__ if is_a(obj, types.BuiltinFunctionType) else obj.__qualname__
    return frames.module_name({"__name__": obj.__module__}), name


def _is_activation(value: Any) -> bool:
    """Whether it is a large result of a forward pass, such as the attention map that a layer keeps."""
    is_result = is_a(value, torch.Tensor) and value.grad_fn is not None
    return is_result and checksums.size_of(value) > _ACTIVATION_BYTES


def _new_order(node: ObjectNode, container: Any) -> list[int] | None:
    """For a long list of samples that has only been shuffled: the index that each item had in the baseline.

    Saving that order is much cheaper than saving the samples. Returns None for any other container.
    """
    items = node.items
    if items is None or node.stride > 1:
        return None
    if type(container) is not list or len(container) != len(items):
        return None
    if type(items[0]) in (int, float, bool):  # Numbers are as cheap to save as their indices.
        return None
    index_by_id = {id(item): index for index, item in enumerate(items)}
    order = list(map(index_by_id.get, map(id, container)))
    if None in order:
        return None
    return order  # type: ignore[return-value]
