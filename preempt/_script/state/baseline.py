"""Notes everything that the script's variables lead to when its loops start.

The *baseline* is a tree with an `ObjectNode` for each object that can change. A node has the path by which we
first came to its object, such as `("__main__", "meter", "values")`. A resumed script builds the same objects,
so the same path leads to the same thing again. A checkpoint then needs to hold only what has changed since
the baseline. A value that never changes, such as the number of epochs, stays as the resumed script has set
it.

The search is breadth first, so that an object gets a short path.

A node must not keep a model or a tensor alive that the script goes on to delete. So it knows its object by a
weak reference. Lists, dicts and tuples cannot have one, and are known by their id together with their place.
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

from preempt._checkpoint.encoding.tree import Keys
from preempt._script.introspection import frames, objects, scopes, source
from preempt._script.introspection.objects import Category, is_a
from preempt._script.introspection.scopes import Scope
from preempt._script.state import checksums
from preempt._script.state.rules import Rules

# The limits of the search. docs/state.md states them.
_MOST_DEPTH = 32
_MOST_NODES = 200_000
SHORT_CONTAINER = 64
"""A container up to this length is compared item by item. A longer one is first compared as a whole."""
_MOST_OPENED_ITEMS = 2048
"""We look inside each item of a container up to this length, and inside a sample of a longer one."""
_SAMPLES = 32
_MOST_COPIED_ITEMS = 1 << 21
"""A node keeps references to all items of a container up to this length, and to a sample of a longer one."""

_OPENED = (Category.OBJECT, *objects.CONTAINERS)


@dataclasses.dataclass(eq=False, slots=True)
class ObjectNode:
    """What one object was like when the baseline was taken."""

    path: Keys
    """The name of a scope, and then the names, keys and indices that lead from there to the object."""
    category: Category
    cls: type
    address: int
    """The object's `id`."""
    reference: Any = None
    """A function that gives the object, or None once that is gone. Most containers have no such function."""
    entries: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """What the object holds, by name, key or index. Each is another node, or else an immutable value."""
    checksum: Any = None
    """For an array, a generator, and an object that we cannot look into."""
    length: int | None = None
    """Set for a container that is saved as a whole if it changes, and not entry by entry."""
    items: list[Any] | None = None
    """For a long container: every `stride`-th of its items."""
    stride: int = 1
    size: int = 0
    """For an array: its size in bytes."""
    trainable: bool = False
    """For a tensor: its `requires_grad`."""
    read_whole: bool = False
    """Whether we look at all of an array or of a long container, and not only at a sample."""
    is_tracked: bool = False
    """Whether a tracked object saves it, so that we need not."""
    in_model: bool = False
    """Whether it is a module or an optimizer, or a part of one."""
    sample_of: ObjectNode | None = None
    """The long container that it is a sample of. If it changes, the other items may have changed too."""

    def is_sure_of(self, obj: Any) -> bool:
        """Whether `obj` is certainly this node's object, wherever we have found it now."""
        if self.reference is None or obj is None:  # A dead weak reference gives None too.
            return False
        return self.reference() is obj

    def stands_for(self, obj: Any) -> bool:
        """Whether `obj` is this node's object, given that we have found it in the node's place."""
        if self.reference is not None:
            return self.is_sure_of(obj)
        if self.address != id(obj) or self.cls is not type(obj):
            return False
        if self.category is not Category.TUPLE:
            return True
        # A new object may have the address of a freed one. That does no harm for a list, which a resume
        # fills in place. A tuple cannot be filled, so its items must match too.
        values = objects.items(obj)
        if len(values) != self.length:
            return False
        return all(matches(old, values[index]) for index, old in self.entries.items())


def scope_node(name: str) -> ObjectNode:
    """An empty node for the scope with this name."""
    return ObjectNode((name,), Category.OBJECT, Scope, 0)


def matches(entry: Any, obj: Any) -> bool:
    """Whether `obj` is the same thing that one of a node's entries was."""
    if type(entry) is ObjectNode:
        return entry.stands_for(obj)
    return objects.same_value(entry, obj)


def is_alike(entry: Any, obj: Any, depth: int = 8) -> bool:
    """Whether `obj` is what an entry was, or is a new object with equal contents. False if in doubt."""
    if matches(entry, obj):
        return True
    if type(entry) is not ObjectNode or entry.cls is not type(obj):
        return False
    if depth == 0 or is_a(obj, objects.CODE):
        return False
    if entry.category is Category.ARRAY:
        return bool(entry.checksum == checksums.of_array(obj, whole=entry.read_whole))
    if entry.length is not None:
        return _has_alike_items(entry, obj, depth - 1)
    if entry.category not in (Category.OBJECT, Category.MAPPING):
        return False
    return all(
        is_alike(entry.entries.get(key), part, depth - 1) for key, part in objects.entries(obj).items()
    )


def _has_alike_items(node: ObjectNode, container: Any, depth: int) -> bool:
    """Compare the items that the node knows: its entries, or for a long list of atoms its `items`."""
    items = objects.items_to_compare(container)
    if len(items) != node.length:
        return False
    if node.entries or node.items is None:
        return all(is_alike(old, items[index], depth) for index, old in node.entries.items())
    return all(is_alike(old, items[index * node.stride], depth) for index, old in enumerate(node.items))


def has_plain_keys(mapping: Any) -> bool:
    """Whether a dict can be saved entry by entry: it is not too long, and its keys can be parts of a path."""
    return len(mapping) <= _MOST_OPENED_ITEMS and objects.all_atoms(dict.keys(mapping))


class Baseline:
    """The nodes of all objects that some scopes lead to. Fill it with `add`.

    Only the first `sampled_arrays` tensors get a checksum of their values. For any further tensor we rely on
    torch's count of its writes, which costs nothing to read.

    Several methods pass on two more values. `holder` is the nearest ordinary object above the current one,
    and the source of its class shows what is written into. `width` is how many items of a container we may
    still look inside. It is divided among the items, so that nested containers do not multiply the work.
    """

    def __init__(self, rules: Rules, *, sampled_arrays: int = _MOST_NODES) -> None:
        self.rules = rules
        self.roots: dict[str, ObjectNode] = {}
        """The nodes of the scopes, by name."""
        self.modules: dict[str, Scope] = {}
        """The scopes of the user's Python modules that the search has come across."""
        self.objects: dict[ObjectNode, Any] = {}
        """The object of each node. This keeps them alive, until `release`."""
        self.by_address: dict[int, ObjectNode] = {}
        self.by_storage: dict[object, ObjectNode] = {}
        """For each piece of memory: the first tensor that we have found in it."""
        self.generators: list[tuple[ObjectNode, Any]] = []
        self.derived: set[Keys] = set()
        """The paths that always count as changed, since a resumed script works out other values for them."""
        self._files: set[str] = set()
        self._noted_classes: set[type] = set()
        self._checksums_left = sampled_arrays
        self._to_open: deque[tuple[ObjectNode, Any, int]] = deque()
        """The nodes whose entries are still missing, each with its `holder` and `width`."""

    def add(self, scope: Scope) -> None:
        """Add the variables of a scope, and all that they lead to."""
        root = scope_node(scope.name)
        self.roots[scope.name] = root
        for name, value in scope.read().items():
            root.entries[name] = self._entry(value, root, name, None, _MOST_OPENED_ITEMS)
        while self._to_open:
            node, holder, width = self._to_open.popleft()
            try:
                self._open(node, holder, width)
            except Exception:  # A script may have any odd object, and none of them may end the training.
                node.category = Category.HANDLE
                node.entries = {}

    def add_files(self, stack: Iterable[types.FrameType]) -> None:
        """Note the source files of these frames, and ignore the flags that their signal handlers set."""
        for name in set(map(source.filename_of, stack)) - self._files:
            self._files.add(name)
            self.rules.ignored.names |= source.set_by_handlers(name)

    def add_used_modules(self) -> None:
        """Add the globals of the user's modules that the objects so far come from."""
        while True:  # Each module may lead to further modules.
            missing = [name for name in self.modules if name not in self.roots]
            if not missing:
                return
            self.add(self.modules[missing[0]])

    def release(self) -> None:
        """Stop keeping the objects alive. Comparing still works afterwards, but restoring does not."""
        self.objects = {}

    def node_at(self, path: Keys) -> ObjectNode | None:
        """The node at the end of this path, if there is one."""
        node: Any = self.roots.get(path[0])
        for key in path[1:]:
            if type(node) is not ObjectNode:
                return None
            node = node.entries.get(key)
        return node if type(node) is ObjectNode else None

    def sources(self, holder: object = None) -> list[source.SourceFile]:
        """The files of the script's frames, and those that define the class of `holder`."""
        return [source.read(name) for name in self._files.union(objects.source_files(holder))]

    # Making a node.

    def _entry(self, obj: Any, parent: ObjectNode, key: Any, holder: Any, width: int) -> Any:
        """The entry for `obj`, which `parent` holds under `key`: an immutable value itself, or else a node.

        This runs for every object of the script, so its steps are not split into further calls.
        """
        if type(obj) in objects.ATOMS:
            return obj
        known = self.by_address.get(id(obj))
        if known is not None:
            return known
        category = objects.category_of(obj)
        if category is Category.VALUE:
            return obj
        self._note_module(obj)

        # We do not look into handles. That is how an object is left out.
        is_beyond_limits = len(parent.path) > _MOST_DEPTH or len(self.by_address) > _MOST_NODES
        if parent.path == (scopes.GIVEN,) and id(obj) in self.rules.opened:
            category = Category.OBJECT
        elif is_beyond_limits or self.rules.leaves_out(key, obj):
            category = Category.HANDLE

        node = ObjectNode((*parent.path, key), category, type(obj), id(obj))
        with contextlib.suppress(TypeError):  # It cannot have a weak reference.
            node.reference = weakref.ref(obj)
        # A tracked dict saves all that is inside it. A tracked model saves only its `state_dict`.
        is_saved_with_parent = parent.is_tracked and not parent.in_model
        node.is_tracked = is_saved_with_parent or self.rules.is_tracked(obj)
        node.in_model = parent.in_model or is_a(obj, (torch.nn.Module, torch.optim.Optimizer))
        is_parent_sampled = parent.items is not None and not parent.read_whole
        node.sample_of = parent if is_parent_sampled else parent.sample_of
        self.by_address[id(obj)] = node
        self.objects[node] = obj

        if category is Category.ARRAY:
            self._note_array(node, obj, holder)
        elif category is Category.GENERATOR:
            node.checksum = checksums.of_generator(obj)
            node.reference = lambda: obj  # Generators are small, and some can have no weak reference.
            self.generators.append((node, obj))
        elif category is Category.OPAQUE:
            node.checksum = checksums.of_opaque(obj)
        elif category is Category.STATEFUL and not node.is_tracked:
            node.checksum = checksums.of_state_dict(obj)
        elif category in _OPENED:
            self._to_open.append((node, holder, width))
        return node

    def _note_module(self, obj: Any) -> None:
        """If the object comes from one of the user's Python modules, note that module for a later search."""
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
        """Fill in the size and the checksum of a tensor or a NumPy array."""
        is_tensor = is_a(array, torch.Tensor)
        node.size = checksums.size_of(array)
        if is_tensor:
            node.trainable = array.requires_grad
            self.by_storage.setdefault(checksums.storage_of(array), node)
        if node.is_tracked:
            return
        self._checksums_left -= 1
        if is_tensor and self._checksums_left < 0:
            node.checksum = checksums.count_of_writes(array)
            return
        if node.size > checksums.SMALL_BYTES and not node.in_model:
            # torch counts the writes to a tensor, except for those through `.data`.
            node.read_whole = self._is_written(node, holder, suffix=".data" if is_tensor else "")
        node.checksum = checksums.of_array(array, whole=node.read_whole)

    def _is_written(self, node: ObjectNode, holder: Any, *, suffix: str = "", depth: int = 1) -> bool:
        """Whether the source writes into the node's object by its name, at this depth or one deeper.

        See `SourceFile.writes` for the depth and the suffix.
        """
        wanted = {(f"{node.path[-1]}{suffix}", depth)}
        parent = self.node_at(node.path[:-1])
        if parent is not None and parent.category is not Category.OBJECT:
            # The source may name only the container, as in `self.buffers[key][i] = x`.
            wanted.add((f"{node.path[-2]}{suffix}", depth + 1))
        wanted |= {(name, distance + 1) for name, distance in wanted}
        return any(wanted & file.writes for file in self.sources(holder))

    # Opening a node, which fills in its entries.

    def _open(self, node: ObjectNode, holder: Any, width: int) -> None:
        """Give the node an entry for each part of its object. New nodes are queued to be opened in turn."""
        obj = self.objects[node]
        if node.category is Category.OBJECT:
            self._open_object(node, obj, width)
            return

        is_dict = node.category is Category.MAPPING
        is_within_width = len(obj) <= max(width, SHORT_CONTAINER)
        if is_dict and is_within_width and has_plain_keys(obj):  # It is saved entry by entry.
            if len(obj) > SHORT_CONTAINER:
                width //= len(obj)
            for key, value in objects.entries(obj).items():
                node.entries[key] = self._entry(value, node, key, holder, width)
            return

        may_be_large = is_dict or len(obj) > SHORT_CONTAINER
        if node.is_tracked and may_be_large:
            return  # We do not save it, so it is not worth the time.
        self._open_container(node, objects.items_to_compare(obj), holder, width)

    def _open_object(self, node: ObjectNode, obj: Any, width: int) -> None:
        for key, value in objects.entries(obj).items():
            node.entries[key] = self._entry(value, node, key, obj, width)
        # The user's class may keep state too, such as a count of its instances.
        if not is_a(obj, objects.CODE) and frames.is_users(objects.namespace_of(type(obj))):
            node.entries["__class__"] = self._entry(type(obj), node, "__class__", obj, width)

    def _open_container(self, node: ObjectNode, items: list[Any], holder: Any, width: int) -> None:
        """For a container that is saved as a whole. Its entries have the items' indices as their keys."""
        node.length = len(items)
        if len(items) > SHORT_CONTAINER:
            self._open_long_container(node, items, holder, width)
            return
        for index in range(len(items)):
            node.entries[index] = self._entry(items[index], node, index, holder, width)

    def _open_long_container(self, node: ObjectNode, items: list[Any], holder: Any, width: int) -> None:
        """Keep references to the items, which show a replaced item, and look inside some or all of them."""
        if node.category is Category.TUPLE:
            # A sample could not tell it from a new tuple at the same address, so we keep it alive.
            whole = self.objects[node]
            node.reference = lambda: whole
        if len(items) > _MOST_COPIED_ITEMS and not self._is_written(node, holder):
            node.stride = len(items) // _MOST_COPIED_ITEMS + 1
        node.items = items[:: node.stride]

        all_indices = range(len(items))
        indices = all_indices
        if len(items) > width:
            indices = all_indices[:: len(items) // _SAMPLES + 1]
        holds_objects = not objects.all_atoms(items[index] for index in indices)
        is_sampled = len(indices) < len(items)
        if holds_objects and is_sampled and self._is_written(node, holder, depth=2):
            indices = all_indices  # As for `clients[i].count += 1`, which may change any item.
        node.read_whole = len(indices) == len(items)

        if holds_objects:
            width_of_item = width // len(indices)
            for index in indices:
                node.entries[index] = self._entry(items[index], node, index, holder, width_of_item)


def spell(path: Keys) -> str:
    """A path as the user would write it, such as `meter.values[3]`. The name of the scope is left out."""
    if len(path) == 1:
        return str(path[0])
    text = str(path[1])
    for key in path[2:]:
        if isinstance(key, str) and key.isidentifier():
            text += f".{key}"
        else:
            text += f"[{key!r}]"
    return text


def variable_of(path: Keys) -> Keys:
    """The beginning of a path that the user would call the variable: `meter`, or `self.meter` in a method."""
    if path[1] == "self":
        return path[:3]
    return path[:2]
