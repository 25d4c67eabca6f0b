"""Refills a tracked dict so that the user's references into it stay good."""

from __future__ import annotations

import gc
import itertools
import operator
import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from preempt._checkpoint import tree
from preempt._checkpoint.codec import local_part
from preempt._checkpoint.digests import ATOMS, is_dense

_SEARCHED_LEVELS = 8


def identity(value: Any) -> Hashable:
    """Equal for two values if writing into one could change the other."""
    value = local_part(value)
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        return value.device, value.untyped_storage().data_ptr()
    return id(value.base if isinstance(value, np.ndarray) and value.base is not None else value)


class Uses(Counter[Hashable]):
    """How often the tracked states have each container, and each piece of memory."""

    def count_in(self, node: Any) -> None:
        key = identity(node)
        self[key] += 1
        # What it holds has been counted twice by now, and it may hold itself.
        if self[key] > 2 or not isinstance(node, dict | list | tuple):
            return
        if len(node) > tree.LONG and _has_its_items_alone(node):
            self["alone", id(node)] = 1
            return
        for child in _values(node):
            if type(child) not in ATOMS:
                self.count_in(child)

    def has_its_items_alone(self, container: Any) -> bool:
        """If so, nobody could tell whether its items are filled or replaced, and replacing is far quicker."""
        return ("alone", id(container)) in self


def _values(node: Any) -> Iterable[Any]:
    return node.values() if isinstance(node, dict) else node


def _has_its_items_alone(container: Any) -> bool:
    """Whether it holds no tensor, and nothing else refers to any object in it that can change.

    This takes one level of the container at a time, so that all loops run in C.
    """
    level = list(_values(container))
    for _ in range(_SEARCHED_LEVELS):
        present = set(map(type, level))
        kinds = {cls for cls in present - ATOMS if not issubclass(cls, np.generic)}
        if not kinds:
            return True
        if any(issubclass(cls, torch.Tensor | defaultdict) for cls in kinds):  # A factory may not be saved.
            return False
        if kinds != present:
            level = _of_kinds(level, kinds)
        if _has_a_view(level, kinds):
            return False
        only_in_a_container: list[Any] = [[]]
        if _most_references(level) > _most_references(only_in_a_container.copy()):
            return False
        opened = {cls for cls in kinds if issubclass(cls, dict | list | tuple)}
        level = gc.get_referents(*(level if opened == kinds else _of_kinds(level, opened)))
        if not opened <= tree.BRANCHES:  # An object refers to its class, if that is written in Python.
            level = [each for each in level if type(each) is not type]
    return False


def _of_kinds(objects: list[Any], kinds: set[type]) -> list[Any]:
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def _has_a_view(objects: list[Any], kinds: set[type]) -> bool:
    """Whether an array among them uses the memory of something else."""
    array_kinds = {cls for cls in kinds if issubclass(cls, np.ndarray)}
    arrays = _of_kinds(objects, array_kinds) if array_kinds else []
    return not set(map(type, map(operator.attrgetter("base"), arrays))) <= {type(None)}


def _most_references(objects: list[Any]) -> int:
    return max(map(sys.getrefcount, objects))


def refill(live: dict[Any, Any], saved: dict[Any, Any], uses: Uses) -> None:
    """Make `live` equal to `saved`, writing into the dicts, lists, tensors and generators that it has.

    Not into one that the tracked states have twice: a script that starts with
    `best = {"weights": model.state_dict()}` would have the model overwritten by its best weights.
    """

    def fill(old: Any, new: Any) -> Any:
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            alike = (old.shape, old.dtype, old.layout) == (new.shape, new.dtype, new.layout)
            if alike and _is_written_into(old, uses):
                old.detach().copy_(new)
                return old
            return new
        if type(old) is not type(new) or uses[identity(old)] > 1:
            return new
        if isinstance(old, dict):
            fill_dict(old, new)
        elif isinstance(old, list):
            old[:] = new if uses.has_its_items_alone(old) else [*map(fill, old, new), *new[len(old) :]]
        elif type(old) is tuple:
            return (*map(fill, old, new), *new[len(old) :])
        elif isinstance(old, set) or (isinstance(old, deque) and old.maxlen == new.maxlen):
            old.clear()
            (old.update if isinstance(old, set) else old.extend)(new)
        elif (
            isinstance(old, np.ndarray)
            and (old.shape, old.dtype) == (new.shape, new.dtype)
            and old.flags["W"]
        ):
            old[...] = new
        elif isinstance(old, torch.Generator | np.random.RandomState):
            old.set_state(new.get_state())
        elif isinstance(old, np.random.Generator) and type(old.bit_generator) is type(new.bit_generator):
            old.bit_generator.state = new.bit_generator.state
        elif isinstance(old, random.Random):
            old.setstate(new.getstate())
        else:
            return new
        return old

    def fill_dict(old: dict[Any, Any], new: dict[Any, Any]) -> None:
        filled = new
        if old and not uses.has_its_items_alone(old):
            filled = {key: fill(old[key], value) if key in old else value for key, value in new.items()}
        old.clear()
        for key, value in filled.items():  # A Counter's `update` adds.
            old[key] = value

    fill_dict(live, saved)


def long_containers(node: Any, uses: Uses, place: str = "") -> Iterator[tuple[str, Any]]:
    """Those that `refill` would fill from a saved container in the same place, which also names the types."""
    if uses[identity(node)] > 1 or not isinstance(node, dict | list | deque):
        return
    place += f"{type(node).__name__}({node.maxlen})" if isinstance(node, deque) else type(node).__name__
    if len(node) > tree.LONG:
        yield place, node
    elif not isinstance(node, deque):
        for key, child in tree.children(node):
            if type(key) in ATOMS:
                yield from long_containers(child, uses, f"{place}[{key!r}]")


def written_into(node: Any, uses: Uses) -> Iterator[int]:
    """The address of each tensor and array in a dict that `refill` would write into, and only once."""
    if isinstance(node, torch.Tensor):
        if _is_written_into(node, uses) and uses[identity(node)] == 1:
            yield address(node)
    elif isinstance(node, np.ndarray):
        if uses[identity(node)] <= 1 and node.flags["W"]:
            yield node.ctypes.data
    elif (isinstance(node, dict | list) or type(node) is tuple) and uses[identity(node)] <= 1:
        for child in () if uses.has_its_items_alone(node) else _values(node):
            if type(child) not in ATOMS:
                yield from written_into(child, uses)


def address(tensor: Any) -> int:
    """0 for a tensor that is not a plain one, or a shard of such."""
    local = local_part(tensor)
    return int(local.data_ptr()) if is_dense(local) else 0


def is_sole_owner(tensor: torch.Tensor, uses: Uses) -> bool:
    return uses[identity(tensor)] == 1 and _owns_memory(tensor)


def _is_written_into(tensor: torch.Tensor, uses: Uses) -> bool:
    # A parameter must stay the one that its optimizer has.
    return (tensor.is_leaf and tensor.requires_grad) or is_sole_owner(tensor, uses)


def _owns_memory(tensor: torch.Tensor) -> bool:
    """False for what cannot be written into: a result with a graph, or an expanded or inference tensor."""
    if tensor.layout is not torch.strided or tensor.requires_grad or tensor.is_inference():
        return False
    return 0 not in tensor.stride()
