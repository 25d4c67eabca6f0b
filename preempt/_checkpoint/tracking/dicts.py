"""The handler for a tracked dict, which is refilled in place so that the script's references stay valid.

A script may keep a second name for a part of its dict, as in `losses = state["losses"]`. If a resume put a
new list into the dict, the script would go on appending to the old one. So a load writes the saved values
into the dicts, lists, tensors, arrays and generators that the live dict has. It replaces a value only if
that is not possible, or if the value is an alias of another part of the state (see `aliasing`).
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.digests import ATOMS
from preempt._checkpoint.tracking.aliasing import (
    UseCounts,
    can_overwrite,
    data_address,
    items_of,
    memory_identity,
)
from preempt._checkpoint.tracking.handlers import Stateful, Tensors, has_shape, wrong_shapes
from preempt.errors import CheckpointError


class Dict(Stateful):
    """The handler for a dict that was given to `resume()`."""

    kind = "dict"

    def get(self) -> Any:
        return dict(self.obj)

    def saved_parts(self) -> Iterable[Any]:
        return [self.obj]

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(tree.spell((self.name, *keys)), weight) for keys, weight in self._trainable().items()]

    def _trainable(self) -> Tensors:
        return tree.find(self.get(), _is_trainable, by_samples=True)

    def describe(self) -> dict[str, Any]:
        """Note where the long containers are, for `release_old_items` at the resume."""
        with contextlib.suppress(RecursionError):  # The dict contains itself.
            return {"long": [place for place, _ in _long_containers(self.obj, UseCounts())]}
        return {}

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        # Only trainable tensors must keep their shapes, because an optimizer refers to them. Any other
        # tensor can be replaced.
        problems = wrong_shapes(self.name, tree.find(saved, has_shape), self._trainable())
        if problems:
            raise CheckpointError("; ".join(problems))

    def read_targets(self, live: Tensors, uses: UseCounts) -> Tensors:
        addresses = set(_overwritten_addresses(self.obj, uses))
        return {keys: tensor for keys, tensor in live.items() if data_address(tensor) in addresses}

    def release_old_items(self, notes: dict[str, Any], uses: UseCounts) -> None:
        saved_places = notes.get("long", ())
        for place, container in list(_long_containers(self.obj, uses)):
            items_are_replaced = isinstance(container, deque) or uses.owns_its_items(container)
            if items_are_replaced and place in saved_places:
                container.clear()

    def restore(self, saved: Any, notes: dict[str, Any], uses: UseCounts) -> None:
        _refill_dict(self.obj, saved, uses)


def _is_trainable(value: Any) -> bool:
    """Return whether this is a tensor that an optimizer could train."""
    if not isinstance(value, torch.Tensor):
        return False
    is_parameter = value.requires_grad and value.is_leaf
    return is_parameter and not is_lazy(value)


def _is_filled_in_place(tensor: torch.Tensor, uses: UseCounts) -> bool:
    # A parameter is filled even if it has aliases, because it must stay the tensor that its optimizer has.
    is_parameter = tensor.is_leaf and tensor.requires_grad
    return is_parameter or can_overwrite(tensor, uses)


def _refill_dict(live: dict[Any, Any], saved: dict[Any, Any], uses: UseCounts) -> None:
    """Make `live` equal to `saved`, with the same order of keys."""
    filled = saved
    if live and not uses.owns_its_items(live):
        filled = dict(saved.items())
        for key, value in saved.items():
            if key in live:
                filled[key] = _refill(live[key], value, uses)
    live.clear()
    for key, value in filled.items():  # Not `update`, which for a `Counter` adds the counts.
        live[key] = value


def _refill(live: Any, saved: Any, uses: UseCounts) -> Any:
    """Return the value that belongs in the place of `live`: either `live` itself, now filled, or `saved`.

    This runs for each value of a dict, so all cases are in this one function, where they cost no calls.
    """
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        are_alike = (live.shape, live.dtype, live.layout) == (saved.shape, saved.dtype, saved.layout)
        if are_alike and _is_filled_in_place(live, uses):
            live.detach().copy_(saved)
            return live
        return saved
    if type(live) is not type(saved) or uses[memory_identity(live)] > 1:
        return saved

    if isinstance(live, dict):
        _refill_dict(live, saved, uses)
    elif isinstance(live, list) and uses.owns_its_items(live):
        live[:] = saved
    elif isinstance(live, list):
        live[:] = [*map(_refill, live, saved, itertools.repeat(uses)), *saved[len(live) :]]
    elif type(live) is tuple:  # A tuple cannot change, but the containers in it can.
        return (*map(_refill, live, saved, itertools.repeat(uses)), *saved[len(live) :])
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    elif isinstance(live, deque) and live.maxlen == saved.maxlen:
        live.clear()
        live.extend(saved)
    elif isinstance(live, np.ndarray):
        are_alike = (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if not (are_alike and live.flags.writeable):
            return saved
        live[...] = saved
    elif isinstance(live, torch.Generator | np.random.RandomState):
        live.set_state(saved.get_state())
    elif isinstance(live, np.random.Generator) and type(live.bit_generator) is type(saved.bit_generator):
        live.bit_generator.state = saved.bit_generator.state
    elif isinstance(live, random.Random):
        live.setstate(saved.getstate())
    else:
        return saved
    return live


def _long_containers(node: Any, uses: UseCounts, place: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the place and the object of each long container that a load would fill in place.

    A place is a text such as `dict['replay']deque(1000)`, which is stored in the checkpoint. It names the
    types too, because a load fills a container only from a saved one of the same type.
    """
    if uses[memory_identity(node)] > 1 or not isinstance(node, dict | list | deque):
        return
    place += type(node).__name__
    if isinstance(node, deque):
        place += f"({node.maxlen})"
    if len(node) > tree.LONG:
        yield place, node
    elif not isinstance(node, deque):
        for key, child in tree.children(node):
            if type(key) in ATOMS:
                yield from _long_containers(child, uses, f"{place}[{key!r}]")


def _overwritten_addresses(node: Any, uses: UseCounts) -> Iterator[int]:
    """Yield the address of each tensor and array below `node` that a load will write into exactly once."""
    if isinstance(node, torch.Tensor):
        if _is_filled_in_place(node, uses) and uses[memory_identity(node)] == 1:
            yield data_address(node)
    elif isinstance(node, np.ndarray):
        if uses[memory_identity(node)] <= 1 and node.flags.writeable:
            yield node.ctypes.data
    elif isinstance(node, dict | list) or type(node) is tuple:
        if uses[memory_identity(node)] > 1 or uses.owns_its_items(node):
            return  # The load replaces this container, or all of its items.
        for child in items_of(node):
            if type(child) not in ATOMS:
                yield from _overwritten_addresses(child, uses)
