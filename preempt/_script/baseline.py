"""Notes all that the script's variables lead to when its loops start.

Each object that can change gets a `ObjectNode`, with the path by which we first came to it. A resumed script
builds the same objects, so the same path leads to the same thing again, and a checkpoint needs to hold only
what has changed since this moment. A value that never changes, such as the number of epochs, is then the
resumed script's own.

A node keeps no model and no tensor alive that the script goes on to delete. It knows its object by a weak
reference, or else by its id together with the place in which it was found.
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from preempt._checkpoint.tree import Keys
from preempt._script import fingerprints, frames, objects, scopes, source
from preempt._script.objects import Category, is_a
from preempt._script.rules import Rules
from preempt._script.scopes import Scope

# The limits of the search. docs/state.md states them.
_DEPTH = 32
_MOST_NODES = 200_000
NARROW = 64  # A container up to this length is compared item by item.
_WIDEST = 2048  # We look into all items of a container up to this length, and into a sample of a longer one.
_SAMPLES = 32
_MOST_COPIED = 1 << 21  # Of a container's references to its items.


@dataclasses.dataclass(eq=False, slots=True)
class ObjectNode:
    path: Keys
    category: Category
    cls: type
    address: int
    reference: Any = None
    """Gives the object, or None once it is gone. Lists, dicts and tuples can have none."""
    entries: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """By name, key or index: another node, or else the value itself."""
    fingerprint: Any = None
    length: int | None = None
    """Set for a container that is saved whole if it changes, and not entry by entry."""
    items: list[Any] | None = None
    """Of a wide container, every `stride`-th."""
    stride: int = 1
    size: int = 0
    """Of an array, in bytes."""
    trainable: bool = False
    read_whole: bool = False
    """Whether the fingerprint of an array is that of all its data."""
    is_held: bool = False
    """A tracked object saves it."""
    in_model: bool = False
    """It is part of a module or of an optimizer."""
    sample_of: ObjectNode | None = None
    """The wide container that it is a sample of. If it changes, the other items may have changed too."""

    def is_sure_of(self, obj: Any) -> bool:
        """Whether `obj` is this node's, wherever it is found now."""
        return self.reference is not None and obj is not None and self.reference() is obj

    def stands_for(self, obj: Any) -> bool:
        """Whether `obj` is this node's, given that it is in the same place."""
        if self.reference is not None:
            return self.is_sure_of(obj)
        if self.address != id(obj) or self.cls is not type(obj):
            return False
        if self.category is not Category.TUPLE:
            return True
        # A new tuple may have the address of the old one, and could not be filled in place.
        values = objects.items(obj)
        return len(values) == self.length and all(
            matches(old, values[index]) for index, old in self.entries.items()
        )


def matches(entry: Any, obj: Any) -> bool:
    """Whether `obj` is what one of a node's entries was."""
    return entry.stands_for(obj) if type(entry) is ObjectNode else objects.same_value(entry, obj)


def is_alike(entry: Any, obj: Any, depth: int = 8) -> bool:
    """Whether `obj` is what an entry was, or has been built in the same way. If in doubt, it has not."""
    if matches(entry, obj):
        return True
    if type(entry) is not ObjectNode or entry.cls is not type(obj) or is_a(obj, objects.CODE) or not depth:
        return False
    if entry.category is Category.ARRAY:
        return bool(entry.fingerprint == fingerprints.of_array(obj, whole=entry.read_whole))
    if entry.length is not None:
        items = objects.telling_items(obj)
        old = entry.entries if entry.items is None or entry.entries else dict(enumerate(entry.items))
        stride = 1 if entry.entries else entry.stride
        return len(items) == entry.length and all(
            is_alike(each, items[index * stride], depth - 1) for index, each in old.items()
        )
    if entry.category not in (Category.OBJECT, Category.MAPPING):
        return False
    parts = objects.entries(obj).items()
    return all(is_alike(entry.entries.get(key), part, depth - 1) for key, part in parts)


def has_plain_keys(mapping: Any) -> bool:
    return len(mapping) <= _WIDEST and objects.all_atoms(dict.keys(mapping))


class Baseline:
    def __init__(self, rules: Rules, *, sampled_arrays: int = _MOST_NODES) -> None:
        """Beyond the first `sampled_arrays` tensors, only torch's count of their writes is looked at."""
        self.rules = rules
        self.roots: dict[str, ObjectNode] = {}
        self.modules: dict[str, Scope] = {}
        """The globals of the user's modules that the search has come to."""
        self.objects: dict[ObjectNode, Any] = {}
        """What each node stands for, until `let_go`."""
        self.by_address: dict[int, ObjectNode] = {}
        self.by_storage: dict[object, ObjectNode] = {}
        self.generators: list[tuple[ObjectNode, Any]] = []
        self.derived: set[Keys] = set()
        """The paths that always count as changed, since a resumed script works out other values for them."""
        self._files: set[str] = set()
        self._noted_classes: set[type] = set()
        self._arrays_left = sampled_arrays
        self._pending: deque[tuple[ObjectNode, Any, int]] = deque()

    def add(self, scope: Scope) -> None:
        """Search from the variables of a scope."""
        root = self.roots[scope.name] = ObjectNode((scope.name,), Category.OBJECT, Scope, 0)
        for name, value in scope.read().items():
            root.entries[name] = self._entry(value, root, name, None, _WIDEST)
        while self._pending:
            node, holder, width = self._pending.popleft()
            try:
                self._open(node, holder, width)
            except Exception:  # Any object may be in a script's variables, and none may cost the training.
                node.category, node.entries = Category.HANDLE, {}

    def add_files(self, stack: Iterable[types.FrameType]) -> None:
        for name in set(map(source.filename_of, stack)) - self._files:
            self._files.add(name)
            self.rules.ignored.names |= source.set_by_handlers(name)

    def add_used_modules(self) -> None:
        """Search from the globals of the user's modules that the objects so far come from."""
        while missing := [name for name in self.modules if name not in self.roots]:
            self.add(self.modules[missing[0]])

    def let_go(self) -> None:
        self.objects = {}

    def node_at(self, path: Keys) -> ObjectNode | None:
        node: Any = self.roots.get(path[0])
        for key in path[1:]:
            node = node.entries.get(key) if type(node) is ObjectNode else None
        return node if type(node) is ObjectNode else None

    def sources(self, holder: object = None) -> list[source.SourceFile]:
        """The files whose code is likely to change `holder`."""
        return [source.read(name) for name in self._files.union(objects.source_files(holder))]

    def _entry(self, obj: Any, parent: ObjectNode, key: Any, holder: Any, width: int) -> Any:
        if type(obj) in objects.ATOMS:
            return obj
        known = self.by_address.get(id(obj))
        if known is not None:
            return known
        category = objects.category_of(obj)
        if category is Category.VALUE:
            return obj
        self._note_module(obj)
        is_framework = parent.path == (scopes.GIVEN,) and id(obj) in self.rules.opened
        if is_framework:
            category = Category.OBJECT
        elif self.rules.leaves_out(key, obj) or len(parent.path) > _DEPTH or self._is_full:
            category = Category.HANDLE
        node = ObjectNode((*parent.path, key), category, type(obj), id(obj))
        with contextlib.suppress(TypeError):
            node.reference = weakref.ref(obj)
        node.is_held = self.rules.holds(obj) or (parent.is_held and not parent.in_model)
        node.in_model = parent.in_model or is_a(obj, (torch.nn.Module, torch.optim.Optimizer))
        node.sample_of = parent if _is_sampled(parent) else parent.sample_of
        self.by_address[id(obj)], self.objects[node] = node, obj
        if category is Category.ARRAY:
            self._note_array(node, obj, holder)
        elif category is Category.GENERATOR:
            node.fingerprint = fingerprints.of_generator(obj)
            node.reference = lambda: obj
            self.generators.append((node, obj))
        elif category is Category.OPAQUE:
            node.fingerprint = fingerprints.of_opaque(obj)
        elif category is Category.STATEFUL and not node.is_held:
            node.fingerprint = fingerprints.of_state_dict(obj)
        elif category in (Category.OBJECT, Category.MAPPING, Category.SEQUENCE, Category.TUPLE):
            self._pending.append((node, holder, width))
        return node

    @property
    def _is_full(self) -> bool:
        return len(self.by_address) > _MOST_NODES

    def _note_module(self, obj: Any) -> None:
        is_definition = is_a(obj, (type, types.FunctionType, types.ModuleType))
        if not is_definition and type(obj) in self._noted_classes:
            return
        self._noted_classes.add(type(obj))
        namespace = objects.namespace_of(obj if is_definition else type(obj))
        name = frames.module_name(namespace)
        if name not in self.modules and frames.is_users(namespace):
            self.modules[name] = scopes.of_module(namespace)
            self.rules.ignored.names |= source.set_by_handlers(str(namespace.get("__file__")))

    def _note_array(self, node: ObjectNode, array: Any, holder: Any) -> None:
        is_tensor, node.size = is_a(array, torch.Tensor), fingerprints.size_of(array)
        if is_tensor:
            node.trainable = array.requires_grad
            self.by_storage.setdefault(fingerprints.storage_of(array), node)
        if node.is_held:
            return
        self._arrays_left -= 1
        if is_tensor and self._arrays_left < 0:
            node.fingerprint = fingerprints.count_of_writes(array)
            return
        if node.size > fingerprints.SMALL_BYTES and not node.in_model:
            node.read_whole = self._is_written(node, holder, suffix=".data" if is_tensor else "")
        node.fingerprint = fingerprints.of_array(array, whole=node.read_whole)

    def _is_written(self, node: ObjectNode, holder: Any, *, suffix: str = "", depth: int = 1) -> bool:
        """Whether the source writes `depth` indices into the node's object, or one more."""
        wanted = {(f"{node.path[-1]}{suffix}", depth)}
        parent = self.node_at(node.path[:-1])
        if parent is not None and parent.category is not Category.OBJECT:  # As in `self.buffers[key][i] = x`.
            wanted.add((f"{node.path[-2]}{suffix}", depth + 1))
        wanted |= {(name, distance + 1) for name, distance in wanted}
        return any(wanted & file.writes for file in self.sources(holder))

    def _open(self, node: ObjectNode, holder: Any, width: int) -> None:
        obj = self.objects[node]
        if node.category is Category.OBJECT:
            self._open_object(node, obj, width)
        elif node.category is Category.MAPPING and has_plain_keys(obj) and len(obj) <= max(width, NARROW):
            each = width if len(obj) <= NARROW else width // len(obj)
            for key, value in objects.entries(obj).items():
                node.entries[key] = self._entry(value, node, key, holder, each)
        elif not node.is_held or (node.category is not Category.MAPPING and len(obj) <= NARROW):
            self._open_container(node, objects.telling_items(obj), holder, width)

    def _open_object(self, node: ObjectNode, obj: Any, width: int) -> None:
        for key, value in objects.entries(obj).items():
            node.entries[key] = self._entry(value, node, key, obj, width)
        if not is_a(obj, objects.CODE) and frames.is_users(objects.namespace_of(type(obj))):
            node.entries["__class__"] = self._entry(type(obj), node, "__class__", obj, width)

    def _open_container(self, node: ObjectNode, items: list[Any], holder: Any, width: int) -> None:
        node.length, indices = len(items), range(len(items))
        if len(items) > NARROW and node.category is Category.TUPLE:
            node.reference = lambda whole=self.objects[node]: whole  # We could not tell it by a sample.
        if len(items) > NARROW:
            if len(items) > _MOST_COPIED and not self._is_written(node, holder):
                node.stride = len(items) // _MOST_COPIED + 1
            node.items = items[:: node.stride]
            if len(items) > width:
                indices = indices[:: len(items) // _SAMPLES + 1]
            has_parts = not objects.all_atoms(items[index] for index in indices)
            if has_parts and len(indices) < len(items) and self._is_written(node, holder, depth=2):
                indices = range(len(items))
            node.read_whole = len(indices) == len(items)
            width //= len(indices)
            indices = indices if has_parts else range(0)
        for index in indices:
            node.entries[index] = self._entry(items[index], node, index, holder, width)


def _is_sampled(node: ObjectNode) -> bool:
    return node.items is not None and not node.read_whole


def spell(path: Keys) -> str:
    """A path as the user would write it: `meter.values[3]`."""
    text = str(path[1]) if path[1:] else str(path[0])
    for key in path[2:]:
        text += f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"
    return text
