"""What the search for the script's state leaves out.

It leaves out what the user has told us to ignore. It also leaves out whatever a tracked object saves, such as
the weights of a model that was given to `resume()`, so that a checkpoint holds nothing twice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint.tracking.handlers import Stateful
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category, is_a
from preempt._script.state import checksums

_DEPTH = 6
"""How many levels of a tracked object's state we look into."""
_WIDTH = 256
"""Of a longer container in such a state, we look only at the first and the last item."""


class Choice:
    """The variables and attributes that the user has chosen, as with `resume(x=preempt.ignore(x))`.

    One is chosen if it has a chosen name, or if it holds a chosen object.
    """

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        self.names = set(chosen)
        # Values do not count by their identity, since unrelated variables share the same `0` or `None`.
        mutable = [obj for obj in chosen.values() if objects.category_of(obj) is not Category.VALUE]
        self._objects = {id(obj): obj for obj in mutable}

    def has(self, key: Any, obj: Any) -> bool:
        """Whether the variable, attribute or item `key`, which holds `obj`, is chosen."""
        return id(obj) in self._objects or (type(key) is str and key in self.names)


@dataclasses.dataclass
class Rules:
    """The rules for one search. They serve for its baseline and for all later comparisons."""

    ignored: Choice = dataclasses.field(default_factory=lambda: Choice({}))
    pickled: Choice = dataclasses.field(default_factory=lambda: Choice({}))
    tracked: Iterable[Stateful] = ()
    """The objects that the checkpoint layer saves by itself."""
    saved_by_name: Iterable[Any] = ()
    """The ordinary objects that were given to `resume()`. `Given` saves those."""
    opened: set[int] = dataclasses.field(default_factory=set)
    """The ids of a framework's objects that we look into, since users keep their own attributes on them."""
    loaders: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the script has given to `guard.batches`, by the name that it has there."""

    _tracked_keys: set[object] = dataclasses.field(default_factory=set)
    """During `searching`: the ids of all that the tracked objects save, and the storages of their tensors."""
    _kept_alive: list[Any] = dataclasses.field(default_factory=list)
    """The states that those ids come from. If one were freed, another object could get one of its ids."""
    _unreadable: set[int] = dataclasses.field(default_factory=set)
    """The ids of the layers of a model that FSDP1 has wrapped."""

    def leaves_out(self, key: Any, obj: Any) -> bool:
        """Whether the baseline should not look into `obj`, which it has found under the name `key`."""
        return id(obj) in self._unreadable or self.ignored.has(key, obj) or self.pickled.has(key, obj)

    def is_loader(self, obj: Any) -> bool:
        """Whether the script has given `obj` to `guard.batches`."""
        return any(obj is loader for loader in self.loaders.values())

    def is_tracked(self, obj: Any) -> bool:
        """Whether a tracked object saves `obj`. Outside `searching`, the answer is always False."""
        if id(obj) in self._tracked_keys:
            return True
        if not self._tracked_keys or not is_a(obj, torch.Tensor):
            return False
        return checksums.storage_of(obj) in self._tracked_keys

    def are_items_tracked(self, container: Any) -> bool:
        """Whether a tracked object saves a copy of the container, as with `list(self.buffer)`.

        We judge by the first and the last item. A list of a model's parameters is no such copy.
        """
        if len(container) < 2 or is_a(container, set):
            return False
        values = container.values() if is_a(container, dict) else container
        ends = next(iter(values)), next(reversed(values))
        return all(id(each) in self._tracked_keys and not is_a(each, torch.nn.Parameter) for each in ends)

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        """Wrap a search in this. It asks the tracked objects what they would save now."""
        try:
            for item in self.tracked:
                self._add_tracked(item)
            self._tracked_keys.update(map(id, self.saved_by_name))
            self._tracked_keys.discard(None)  # `storage_of` gives None for unrelated tensors.
            yield
        finally:
            self._tracked_keys = set()
            self._kept_alive = []

    def _add_tracked(self, item: Stateful) -> None:
        if objects.category_of(item.obj) is Category.STATEFUL:
            self._tracked_keys.add(id(item.obj))
        for part in item.saved_parts():
            if is_a(part, torch.nn.Module):
                self._add_module(part)
            elif is_a(part, torch.optim.Optimizer):
                self._add_optimizer(part)
            else:
                self._kept_alive.append(part)
                self._add_state(part, _DEPTH)

    def _add_module(self, module: Any) -> None:
        """Add the tensors of its `state_dict`, without calling that, since it may be a collective."""
        layers = list(module.modules())
        if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in layers):
            self._unreadable.update(map(id, layers))
            return
        for layer in layers:
            own = vars(layer)
            unsaved = own["_non_persistent_buffers_set"]
            for name, tensor in itertools.chain(own["_parameters"].items(), own["_buffers"].items()):
                if tensor is not None and name not in unsaved:
                    self._add_state(tensor, 1)

    def _add_optimizer(self, optimizer: Any) -> None:
        self._tracked_keys.update((id(optimizer.state), id(optimizer.param_groups)))
        for group in optimizer.param_groups:
            self._tracked_keys.add(id(group))
            # The learning rate may be a tensor.
            self._tracked_keys.update(id(value) for value in group.values() if torch.is_tensor(value))

    def _add_state(self, node: Any, depth: int) -> None:
        """Add a part of a state, and what it holds down to this depth."""
        if type(node) in objects.ATOMS or depth == 0:
            return
        self._tracked_keys.add(id(node))
        if is_a(node, torch.Tensor):
            self._tracked_keys.add(checksums.storage_of(node))
            return
        category = objects.category_of(node)
        if category not in objects.CONTAINERS:
            return
        children = list(node.values()) if category is Category.MAPPING else objects.items(node)
        if len(children) > _WIDTH:
            children = [children[0], children[-1]]
        for child in children:
            self._add_state(child, depth - 1)
