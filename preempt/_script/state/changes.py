"""Compares the script with its baseline, and lists the objects that have changed.

The comparison walks from the script's scopes along the nodes of the baseline. It goes on into an object as
long as that is still the same object as in the baseline. Where it finds another one, it notes a change of the
holder, and leaves the new object to `encoding`.

A *quick* comparison is cheap enough for the top of each epoch, where it serves for a mark. It skips models
and most large things. It also lists the numbers and the generators inside tracked objects, whether they have
changed or not, because a resumed script begins with the later values from the checkpoint.

These methods run for every object at every save. So they test the cheapest conditions first, and are not
split into further calls.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from preempt._script.introspection import objects, scopes, source
from preempt._script.introspection.objects import Category, is_a
from preempt._script.introspection.scopes import Scope
from preempt._script.state import checksums
from preempt._script.state.baseline import (
    SHORT_CONTAINER,
    Baseline,
    ObjectNode,
    has_plain_keys,
    matches,
    scope_node,
)
from preempt._script.state.rules import Rules

_MISSING = object()
_MOST_QUICK_ITEMS = 1024
_MAY_BELONG_TO_LOADER = (Category.OBJECT, Category.GENERATOR, Category.STATEFUL, *objects.NO_STATE)


@dataclasses.dataclass
class ObjectChange:
    """How one object of the baseline has changed."""

    obj: Any
    entries: dict[Any, Any] | None = None
    """The entries that are new or different. None if the object has changed as a whole."""
    removed: list[Any] = dataclasses.field(default_factory=list)
    """The keys of the entries that are gone."""
    has_new_data: bool = True
    """False for a tensor that has only been frozen or unfrozen."""
    has_same_items: bool = True
    """False for a long container whose items may have been changed in place."""


def is_quick(node: ObjectNode, baseline: Baseline) -> bool:
    """Whether a quick comparison looks at this node."""
    if node.category is Category.GENERATOR:
        return True
    if node.in_model:
        return False
    is_long = node.length is not None and node.length > _MOST_QUICK_ITEMS
    if not is_long and _bytes_in(node) <= checksums.SMALL_BYTES:
        return True
    # The top of an epoch often shuffles the order of the samples, starting from the last epoch's order.
    return is_shuffled(node.path[-1], baseline)


def _bytes_in(node: ObjectNode) -> int:
    """The size of an array, or an estimate for all the arrays in a long list of batches."""
    if node.items is None or node.length is None:
        return node.size
    first = node.entries.get(0)
    if type(first) is not ObjectNode:
        return node.size
    parts = [entry for entry in first.entries.values() if type(entry) is ObjectNode]
    return node.length * sum(each.size for each in (first, *parts))


def is_shuffled(key: Any, baseline: Baseline) -> bool:
    """Whether the script's source shuffles something with this name."""
    return any(key in file.shuffled for file in baseline.sources())


class Changes:
    """The differences between the scopes `now` and a baseline. Creating it does the comparison."""

    def __init__(self, baseline: Baseline, now: Mapping[str, Scope], *, quick: bool) -> None:
        self.baseline = baseline
        self.quick = quick
        self.changed: dict[ObjectNode, ObjectChange] = {}
        self.found: dict[int, ObjectNode] = {}
        """By id: the objects of the baseline that the script still has."""
        self.outside_models: list[Any] = []
        """Those of the found objects that are not part of a model, and may be part of a loader."""
        self.inside_tracked: dict[int, tuple[ObjectNode, Any]] = {}
        """By id: the newer objects that a tracked dict saves, each with that dict's node and its key."""
        self.iterators: list[tuple[ObjectNode, Any]] = []
        """The iterators that the script still has. We cannot tell whether they have moved on."""
        self._long_containers: dict[ObjectNode, Any] = {}
        """The long containers that we have compared, in case a sample of their items turns out to differ."""
        self._pending: deque[tuple[ObjectNode, Any]] = deque()

        for name, scope in now.items():
            # A function that was called after the loops started has no node, so all its variables are new.
            root = baseline.roots.get(name) or scope_node(name)
            self._pending.append((root, scope))
        for node, generator in baseline.generators:  # These count even if no path leads to them any more.
            self._visit(node, generator)
        self._compare_pending()

    def node_of(self, obj: Any) -> ObjectNode | None:
        """The baseline's node for `obj`, or None if `obj` is to be saved as a new object.

        If the script has moved `obj` to another variable, we have not compared it yet, and do so now. So this
        may add to `changed`.
        """
        if id(obj) in self.found:
            return self.found[id(obj)]
        node = self.baseline.by_address.get(id(obj))
        if node is None or not node.is_sure_of(obj):
            return None
        is_small_array = node.category is Category.ARRAY and node.size <= checksums.SMALL_BYTES
        is_weight = node.trainable or node.in_model
        if is_small_array and not is_weight and not node.is_tracked:
            # It may be a batch that has moved through a queue, which a resumed script fills in another way.
            return None
        self._visit(node, obj)
        self._compare_pending()
        return node

    def _visit(self, node: ObjectNode, obj: Any) -> None:
        """We have found the node's object. Queue it for comparison, unless we have found it before."""
        if id(obj) in self.found:
            return
        self.found[id(obj)] = node
        if node.category in _MAY_BELONG_TO_LOADER and not node.in_model:
            self.outside_models.append(obj)
        if not self.quick or is_quick(node, self.baseline):
            self._pending.append((node, obj))

    def _compare_pending(self) -> None:
        """Compare the queued objects, and all that they lead to."""
        while self._pending:
            node, obj = self._pending.popleft()
            change = self._compare(node, obj)
            if change is None:
                continue
            self.changed.setdefault(node, change)
            # If a sample of a long container has changed, the other items may have too. So all are saved.
            sampled = node.sample_of
            if sampled is None or not change.has_new_data:
                continue
            if sampled in self._long_containers:
                self.changed[sampled] = ObjectChange(self._long_containers[sampled], has_same_items=False)

    def _compare(self, node: ObjectNode, obj: Any) -> ObjectChange | None:
        """How the object has changed, or None. Its unchanged parts are queued for comparison."""
        category = node.category
        if category is Category.ARRAY:
            return self._compare_array(node, obj)
        if category is Category.OBJECT:
            return self._compare_entries(node, obj)
        if category is Category.MAPPING and node.length is None:
            if has_plain_keys(obj):
                return self._compare_entries(node, obj)
            return self._change_as_a_whole(node, obj)  # It has outgrown the entries of its node.
        if category in objects.CONTAINERS:
            return self._compare_items(node, obj)
        if category is Category.HANDLE:
            return None
        if category is Category.ITERATOR:
            if not node.is_tracked:
                self.iterators.append((node, obj))
            return None
        if self._has_other_checksum(node, obj):
            return ObjectChange(obj)
        return None

    def _has_other_checksum(self, node: ObjectNode, obj: Any) -> bool:
        """Whether a generator, or an object that we cannot look into, counts as changed."""
        if node.category is Category.GENERATOR:
            if node.is_tracked:
                return self.quick
            return bool(node.checksum != checksums.of_generator(obj))
        if node.is_tracked or self.quick:
            return False
        if node.category is Category.STATEFUL:
            if self.baseline.rules.is_loader(obj):
                return False  # Its state is its position, which `guard.batches` saves.
            return bool(node.checksum != checksums.of_state_dict(obj))
        if node.checksum is None and objects.is_environment(obj):
            return True  # We cannot even pickle it, but an environment is sure to change.
        return bool(node.checksum != checksums.of_opaque(obj))

    def _compare_array(self, node: ObjectNode, array: Any) -> ObjectChange | None:
        is_tensor = is_a(array, torch.Tensor)
        is_tracked = node.is_tracked
        if is_tensor and not is_tracked:  # A tracked object may have taken it in since the baseline.
            is_tracked = self.baseline.rules.is_tracked(array)
        if is_tracked:
            has_new_data = False
        elif node.path in self.baseline.derived:
            has_new_data = True
        elif isinstance(node.checksum, int):
            has_new_data = node.checksum != checksums.count_of_writes(array)
        else:
            has_new_data = node.checksum != checksums.of_array(array, whole=node.read_whole)
        # No `state_dict` says whether a weight is frozen, so we save that for tracked tensors too.
        is_frozen_or_unfrozen = is_tensor and array.requires_grad != node.trainable
        if has_new_data or is_frozen_or_unfrozen:
            return ObjectChange(array, has_new_data=has_new_data)
        return None

    def _compare_items(self, node: ObjectNode, container: Any) -> ObjectChange | None:
        """For a container that is saved as a whole if any of its items was added, removed or replaced."""
        if node.length is None:  # A tracked object saves it, and we have not looked inside.
            return None
        is_too_long = self.quick and len(container) > _MOST_QUICK_ITEMS
        if is_too_long and not is_shuffled(node.path[-1], self.baseline):
            return self._change_as_a_whole(node, container)

        items = objects.items_to_compare(container)
        if len(items) != node.length or node.path in self.baseline.derived:
            return self._change_as_a_whole(node, container)
        if node.items is not None:
            self._long_containers[node] = container
            sampled_items = items if node.stride == 1 else items[:: node.stride]
            if not _are_equal(node.items, sampled_items):
                return self._change_as_a_whole(node, container)
        if not all(matches(old, items[index]) for index, old in node.entries.items()):
            return self._change_as_a_whole(node, container)

        for index, old in node.entries.items():
            if type(old) is ObjectNode:
                self._visit(old, items[index])
        return None

    def _change_as_a_whole(self, node: ObjectNode, container: Any) -> ObjectChange | None:
        """The change for a container that differs, or None if a tracked object saves it."""
        rules = self.baseline.rules
        if node.is_tracked or rules.is_tracked(container):
            return None
        if node.path[0] == scopes.GIVEN and rules.are_items_tracked(container):
            return None
        return ObjectChange(container)

    def _compare_entries(self, node: ObjectNode, holder: Any) -> ObjectChange | None:
        """For a scope, an ordinary object or a dict with plain keys. These are saved entry by entry."""
        is_scope = node.cls is Scope
        if is_scope:
            values = holder.read()
            left_out = self._passed_again(holder, values)
        else:
            values = objects.entries(holder)
            left_out = left_to_the_loader(holder, self.baseline.rules)
        if "__class__" in node.entries:
            self._visit(node.entries["__class__"], type(holder))

        rules = self.baseline.rules
        different = {}
        for key, value in values.items():
            if key in left_out and not is_scope:
                continue
            old = node.entries.get(key, _MISSING)
            if type(old) is ObjectNode:
                is_same = old.stands_for(value)
                if is_same:
                    self._visit(old, value)
            else:
                is_same = objects.same_value(old, value)
                if is_same and is_a(value, float):
                    is_same = (*node.path, key) not in self.baseline.derived

            # A parameter that is passed again is not saved itself, but what has changed inside it is.
            if key in left_out or rules.ignored.has(key, value):
                continue
            if node.is_tracked:
                if type(value) not in objects.ATOMS:
                    if not is_same:
                        self.inside_tracked[id(value)] = node, key
                elif self.quick:
                    different[key] = value
            elif rules.pickled.has(key, value) or (
                not is_same and not self._is_tracked_part(node, old, value)
            ):  # We do not look into these, so they are always saved.
                different[key] = value

        # The variables of a scope are never removed, since a resumed script may still need them.
        removed = []
        if not is_scope and not node.is_tracked:
            gone = node.entries.keys() - values.keys() - {"__class__"}
            removed = [key for key in gone if not _has_no_state(node.entries[key])]
        is_reordered = False
        if node.category is Category.MAPPING:
            if node.path[0] == scopes.GIVEN and rules.are_items_tracked(holder):
                return None
            is_reordered = not node.is_tracked and list(values) != list(node.entries)
        if different or removed or is_reordered:
            return ObjectChange(holder, different, removed)
        return None

    def _passed_again(self, scope: Scope, values: dict[str, Any]) -> set[str]:
        """The function's arguments that need not be saved, because its caller passes them again.

        That holds for settings and data. Any other argument may be a model that a loop has made.
        """
        written = {name for file in self.baseline.sources() for name in file.written_names}
        arguments = scope.passed_again & values.keys()
        return {name for name in arguments if not _may_be_state(values[name], is_written=name in written)}

    def _is_tracked_part(self, holder: ObjectNode, old: Any, value: Any) -> bool:
        """Whether a tracked object saves this attribute of `holder`, and sets it again when it is loaded."""
        if holder.cls is Scope or holder.path[0] != scopes.GIVEN:
            return False
        if holder.in_model:  # For example, the model has assigned a new tensor to one of its buffers.
            return type(old) is ObjectNode and old.is_tracked
        return holder.category is Category.OBJECT and self.baseline.rules.is_tracked(value)


def left_to_the_loader(holder: Any, rules: Rules) -> set[str]:
    """The attributes that a dataset, a sampler or a loader changes as it gives samples.

    Those are a cache, or part of the loader's position, which `guard.batches` saves.
    """
    if not is_a(holder, objects.DATA) and not rules.is_loader(holder):
        return set()
    names = set()
    if is_a(holder, torch.utils.data.Sampler):
        names.add("epoch")  # `set_epoch` sets it.
    for file in objects.source_files(holder):
        names |= source.read(file).written_by_loading
    return names


def _has_no_state(entry: Any) -> bool:
    return type(entry) is ObjectNode and entry.category in objects.NO_STATE


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    """Compare two lists. This is fast if the items are the same objects, since Python then skips `==`."""
    try:
        return bool(first == second)
    except Exception:  # Two different tensors have no single truth value.
        return False


def _may_be_state(argument: Any, *, is_written: bool) -> bool:
    """Whether training may change this argument. `is_written` says that the source writes into its name."""
    category = objects.category_of(argument)
    if category is Category.ARRAY:
        return is_written or bool(getattr(argument, "requires_grad", False))
    if category not in objects.CONTAINERS:
        return category in (Category.OBJECT, Category.STATEFUL, Category.GENERATOR)
    if is_written:
        return True
    if len(argument) > SHORT_CONTAINER:
        return False
    return any(
        _may_be_state(item, is_written=False) for item in objects.items(argument) if item is not argument
    )
