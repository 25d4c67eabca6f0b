"""Compares the script with its baseline, and lists the objects that have changed."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from preempt._script import fingerprints, objects, scopes, source
from preempt._script.baseline import NARROW, Baseline, ObjectNode, has_plain_keys, matches
from preempt._script.objects import Category, is_a
from preempt._script.scopes import Scope

_MISSING = object()
_MOST_QUICK_ITEMS = 1024
_MAY_LOAD = (Category.OBJECT, Category.GENERATOR, Category.STATEFUL, Category.HANDLE, Category.ITERATOR)


@dataclasses.dataclass
class ObjectChange:
    obj: Any
    entries: dict[Any, Any] | None = None
    """Those that are new or different. None if the object has changed as a whole."""
    removed: list[Any] = dataclasses.field(default_factory=list)
    has_new_data: bool = True
    """False for a tensor that has only been frozen or unfrozen."""
    has_same_items: bool = True
    """False for a wide container whose items may have changed in place."""


def is_quick(node: ObjectNode, baseline: Baseline) -> bool:
    """Whether a `quick` look takes in this node. It passes over models, and over most large things."""
    if node.category is Category.GENERATOR:
        return True
    if node.in_model:
        return False
    is_large = (node.length or 0) > _MOST_QUICK_ITEMS or _bytes_in(node) > fingerprints.SMALL_BYTES
    # The top of an epoch often shuffles the order of the samples, starting from the last epoch's.
    return not is_large or is_shuffled(node.path[-1], baseline)


def _bytes_in(node: ObjectNode) -> int:
    """Those of an array, or about those of the arrays in a long list of batches."""
    first = node.entries.get(0) if node.items is not None else None
    if type(first) is not ObjectNode:
        return node.size
    parts = [each for each in first.entries.values() if type(each) is ObjectNode]
    return (node.length or 0) * sum(each.size for each in (first, *parts))


def is_shuffled(key: Any, baseline: Baseline) -> bool:
    return any(key in file.shuffled for file in baseline.sources())


class Changes:
    """Making one does the comparison.

    A `quick` look is cheap enough for the top of each epoch. It also lists the numbers and the generators in
    tracked objects, whether they have changed or not, since a resumed script begins with later ones.
    """

    def __init__(self, baseline: Baseline, now: Mapping[str, Scope], *, quick: bool) -> None:
        self.baseline, self.quick = baseline, quick
        self.changed: dict[ObjectNode, ObjectChange] = {}
        self.found: dict[int, ObjectNode] = {}
        """By id: the objects of the baseline that the script still has."""
        self.inside_held: dict[int, tuple[ObjectNode, Any]] = {}
        """By id: the newer objects that a tracked dict saves, with their place in it."""
        self.outside_models: list[Any] = []
        """Those of them that may be parts of a loader."""
        self.iterators: list[tuple[ObjectNode, Any]] = []
        self._containers: dict[ObjectNode, Any] = {}
        self._pending: deque[tuple[ObjectNode, Any]] = deque()
        for name, scope in now.items():
            self._pending.append(
                (baseline.roots.get(name) or ObjectNode((name,), Category.OBJECT, Scope, 0), scope)
            )
        for node, generator in baseline.generators:
            self._visit(node, generator)
        self._work()

    def node_of(self, obj: Any) -> ObjectNode | None:
        """The node of `obj`, also if the script has moved it to another variable."""
        if id(obj) in self.found:
            return self.found[id(obj)]
        node = self.baseline.by_address.get(id(obj))
        if node is None or not node.is_sure_of(obj):
            return None
        is_small = node.category is Category.ARRAY and node.size <= fingerprints.SMALL_BYTES
        if is_small and not (node.is_held or node.trainable or node.in_model):
            return None  # It may have moved through a queue, which a resumed script fills in another way.
        self._visit(node, obj)
        self._work()
        return node

    def _visit(self, node: ObjectNode, obj: Any) -> None:
        if id(obj) not in self.found:
            self.found[id(obj)] = node
            if node.category in _MAY_LOAD and not node.in_model:
                self.outside_models.append(obj)
            if not self.quick or is_quick(node, self.baseline):
                self._pending.append((node, obj))

    def _work(self) -> None:
        while self._pending:
            node, obj = self._pending.popleft()
            change = self._compare(node, obj)
            if change is None:
                continue
            self.changed.setdefault(node, change)
            wide = node.sample_of
            if wide is not None and wide in self._containers and change.has_new_data:
                self.changed[wide] = ObjectChange(self._containers[wide], has_same_items=False)

    def _compare(self, node: ObjectNode, obj: Any) -> ObjectChange | None:
        category = node.category
        if category is Category.ARRAY:
            return self._compare_array(node, obj)
        if category is Category.OBJECT:
            return self._compare_entries(node, obj)
        if category is Category.MAPPING and node.length is None:
            if node.is_held and not has_plain_keys(obj):
                return None
            return self._compare_entries(node, obj) if has_plain_keys(obj) else self._whole(node, obj)
        if category in (Category.MAPPING, Category.SEQUENCE, Category.TUPLE):
            return self._compare_items(node, obj)
        if category is Category.ITERATOR and not node.is_held:
            self.iterators.append((node, obj))
        if node.is_held and not (self.quick and category is Category.GENERATOR):
            return None
        if category is Category.GENERATOR:
            is_same = node.fingerprint == fingerprints.of_generator(obj) and not node.is_held
        elif category is Category.STATEFUL and not self.baseline.rules.is_loader(obj) and not self.quick:
            is_same = node.fingerprint == fingerprints.of_state_dict(obj)
        elif category is Category.OPAQUE and not self.quick:
            is_unknown = node.fingerprint is None and objects.is_environment(obj)
            return (
                ObjectChange(obj) if is_unknown or node.fingerprint != fingerprints.of_opaque(obj) else None
            )
        else:
            return None
        return None if is_same else ObjectChange(obj)

    def _compare_array(self, node: ObjectNode, array: Any) -> ObjectChange | None:
        is_tensor = is_a(array, torch.Tensor)
        if node.is_held or (is_tensor and self.baseline.rules.holds(array)):
            has_new_data = False
        elif node.path in self.baseline.derived:
            has_new_data = True
        elif isinstance(node.fingerprint, int):
            has_new_data = node.fingerprint != fingerprints.count_of_writes(array)
        else:
            has_new_data = node.fingerprint != fingerprints.of_array(array, whole=node.read_whole)
        if has_new_data or (is_tensor and array.requires_grad != node.trainable):
            return ObjectChange(array, has_new_data=has_new_data)
        return None

    def _compare_items(self, node: ObjectNode, container: Any) -> ObjectChange | None:
        if node.length is None:  # A tracked object holds it, and we have not looked in.
            return None
        if (
            self.quick
            and len(container) > _MOST_QUICK_ITEMS
            and not is_shuffled(node.path[-1], self.baseline)
        ):
            return self._whole(node, container)
        items = objects.telling_items(container)
        is_same = len(items) == node.length and node.path not in self.baseline.derived
        if is_same and node.items is not None:
            is_same = _are_equal(node.items, items if node.stride == 1 else items[:: node.stride])
            self._containers[node] = container
        if not (is_same and all(matches(old, items[index]) for index, old in node.entries.items())):
            return self._whole(node, container)
        for index, old in node.entries.items():
            if type(old) is ObjectNode:
                self._visit(old, items[index])
        return None

    def _whole(self, node: ObjectNode, container: Any) -> ObjectChange | None:
        rules = self.baseline.rules
        is_tracked = node.path[0] == scopes.GIVEN and rules.holds_items_of(container)
        return None if node.is_held or rules.holds(container) or is_tracked else ObjectChange(container)

    def _compare_entries(self, node: ObjectNode, holder: Any) -> ObjectChange | None:
        is_scope = node.cls is Scope
        values = holder.read() if is_scope else objects.entries(holder)
        left_out = self._passed_again(holder, values) if is_scope else self._left_to_the_loader(holder)
        rules, different = self.baseline.rules, {}
        if "__class__" in node.entries:
            self._visit(node.entries["__class__"], type(holder))
        for key, value in values.items():
            old = node.entries.get(key, _MISSING)
            is_node = type(old) is ObjectNode
            is_same = old.stands_for(value) if is_node else objects.same_value(old, value)
            if is_same and is_a(value, float):
                is_same = (*node.path, key) not in self.baseline.derived
            if key in left_out and not is_scope:
                continue
            if is_same and is_node:
                self._visit(old, value)
            if rules.ignored.has(key, value) or key in left_out:
                continue
            if node.is_held:
                if not is_same and type(value) not in objects.ATOMS:
                    self.inside_held[id(value)] = node, key
                if self.quick and type(value) in objects.ATOMS:
                    different[key] = value
            elif rules.pickled.has(key, value) or not (is_same or self._is_tracked_part(node, old, value)):
                different[key] = value
        gone = () if is_scope or node.is_held else node.entries.keys() - values.keys() - {"__class__"}
        removed = [key for key in gone if not _is_machinery(node.entries[key])]
        is_reordered = (
            node.category is Category.MAPPING and not node.is_held and list(values) != list(node.entries)
        )
        if (
            node.category is Category.MAPPING
            and node.path[0] == scopes.GIVEN
            and rules.holds_items_of(holder)
        ):
            return None
        return ObjectChange(holder, different, removed) if different or removed or is_reordered else None

    def _passed_again(self, scope: Scope, values: dict[str, Any]) -> set[str]:
        """The arguments that are settings or data. Any other may be a model that a loop has made."""
        written = {name for file in self.baseline.sources() for name, _ in file.writes}
        arguments = scope.passed_again & values.keys()
        return {name for name in arguments if not _may_be_state(values[name], is_written=name in written)}

    def _is_tracked_part(self, holder: ObjectNode, old: Any, value: Any) -> bool:
        """Whether a tracked object saves this attribute, and sets it again as it loads."""
        if holder.cls is Scope or holder.path[0] != scopes.GIVEN:
            return False
        if holder.in_model and type(old) is ObjectNode and old.is_held:
            return True
        return holder.category is Category.OBJECT and not holder.in_model and self.baseline.rules.holds(value)

    def _left_to_the_loader(self, holder: Any) -> set[str]:
        """What a dataset or a sampler changes as it gives samples is a cache, or part of its position."""
        if not (is_a(holder, objects.DATA) or self.baseline.rules.is_loader(holder)):
            return set()
        names = {"epoch"} if is_a(holder, torch.utils.data.Sampler) else set()
        return names.union(*(source.read(file).written_by_loading for file in objects.source_files(holder)))


def _is_machinery(entry: Any) -> bool:
    return type(entry) is ObjectNode and entry.category in (Category.HANDLE, Category.ITERATOR)


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    """Quick if the items are the same objects, as Python then does not compare them."""
    try:
        return bool(first == second)
    except Exception:  # Two different tensors.
        return False


def _may_be_state(argument: Any, *, is_written: bool) -> bool:
    category = objects.category_of(argument)
    if category is Category.ARRAY:
        return is_written or bool(getattr(argument, "requires_grad", False))
    if category in (Category.SEQUENCE, Category.MAPPING, Category.TUPLE):
        items = objects.items(argument) if len(argument) <= NARROW else []
        return is_written or any(
            _may_be_state(item, is_written=False) for item in items if item is not argument
        )
    return category in (Category.OBJECT, Category.STATEFUL, Category.GENERATOR)
