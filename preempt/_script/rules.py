"""What a search for the script's state leaves out, because the user says so or a tracked object saves it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint.kinds import Stateful
from preempt._script import fingerprints, objects
from preempt._script.objects import is_a

_DEPTH, _WIDTH = 6, 256


class Choice:
    """Variables and attributes, chosen by their name or by the object that they hold."""

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        self.names = set(chosen)
        mutable = (obj for obj in chosen.values() if objects.category_of(obj) is not objects.Category.VALUE)
        self._objects = {id(obj): obj for obj in mutable}

    def has(self, key: Any, obj: Any) -> bool:
        return id(obj) in self._objects or (type(key) is str and key in self.names)


@dataclasses.dataclass
class Rules:
    ignored: Choice = dataclasses.field(default_factory=lambda: Choice({}))
    pickled: Choice = dataclasses.field(default_factory=lambda: Choice({}))
    tracked: Iterable[Stateful] = ()
    saved_by_name: Iterable[Any] = ()
    """The ordinary objects that were given to `resume()`."""
    opened: set[int] = dataclasses.field(default_factory=set)
    """The ids of a framework's objects on which users keep attributes of their own."""
    loaders: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the script has given to `guard.batches`, by the name that it has there."""
    _held: set[object] = dataclasses.field(default_factory=set)
    _unreadable: set[int] = dataclasses.field(default_factory=set)
    _states: list[Any] = dataclasses.field(default_factory=list)

    def leaves_out(self, key: Any, obj: Any) -> bool:
        return id(obj) in self._unreadable or self.ignored.has(key, obj) or self.pickled.has(key, obj)

    def is_loader(self, obj: Any) -> bool:
        return any(obj is loader for loader in self.loaders.values())

    def holds(self, obj: Any) -> bool:
        """Whether a tracked object saves `obj`. Ask this within `looking`."""
        if id(obj) in self._held:
            return True
        return bool(self._held) and is_a(obj, torch.Tensor) and fingerprints.storage_of(obj) in self._held

    def holds_items_of(self, container: Any) -> bool:
        """Whether a tracked object saves a copy of the container, as with `list(self.buffer)`."""
        values = container.values() if is_a(container, dict) else container
        if len(container) < 2 or is_a(container, set):
            return False
        ends = next(iter(values)), next(reversed(values))
        return all(id(each) in self._held and not is_a(each, torch.nn.Parameter) for each in ends)

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """Around a search. It asks the tracked objects what they hold now."""
        try:
            for item in self.tracked:
                self._ask(item)
            self._held.update(map(id, self.saved_by_name))
            self._held.discard(None)
            yield
        finally:
            self._held, self._states = set(), []

    def _ask(self, item: Stateful) -> None:
        if objects.category_of(item.obj) is objects.Category.STATEFUL:
            self._held.add(id(item.obj))
        for part in item.saved_parts():
            if is_a(part, torch.nn.Module):
                self._add_module(part)
            elif is_a(part, torch.optim.Optimizer):
                self._add_optimizer(part)
            else:
                self._states.append(part)  # So that no other object gets one of its ids meanwhile.
                self._add_state(part, _DEPTH)

    def _add_module(self, module: Any) -> None:
        layers = list(module.modules())
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in layers):
            self._unreadable.update(map(id, layers))
            return
        for each in layers:
            unsaved = vars(each)["_non_persistent_buffers_set"]
            tensors = itertools.chain(vars(each)["_parameters"].items(), vars(each)["_buffers"].items())
            for name, tensor in tensors:
                if tensor is not None and name not in unsaved:
                    self._add_state(tensor, 1)

    def _add_optimizer(self, optimizer: Any) -> None:
        self._held.update((id(optimizer.state), id(optimizer.param_groups)))
        for group in optimizer.param_groups:
            self._held.update(map(id, (group, *filter(torch.is_tensor, group.values()))))

    def _add_state(self, node: Any, depth: int) -> None:
        if type(node) in objects.ATOMS or not depth:
            return
        self._held.add(id(node))
        if is_a(node, torch.Tensor):
            self._held.add(fingerprints.storage_of(node))
            return
        category = objects.category_of(node)
        if category in (objects.Category.MAPPING, objects.Category.SEQUENCE, objects.Category.TUPLE):
            values = list(node.values()) if category is objects.Category.MAPPING else objects.items(node)
            for child in values if len(values) <= _WIDTH else (values[0], values[-1]):
                self._add_state(child, depth - 1)
